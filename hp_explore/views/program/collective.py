"""One collective, close up: what it takes, what it leaves, and among which ranks."""

from collections.abc import Sequence

from markupsafe import Markup

from hp_explore.inference.steps import Collective
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import ways, without
from hp_explore.views.html.markup import join, note, tag
from hp_explore.views.html.svg import fitted
from hp_explore.views.html.words import bytes_text, counted, type_text
from hp_explore.views.layout.devices import first_place, nth_positions, sample
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.layout.tensor_map import tensor_map_svg
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import moved_local
from hp_explore.views.program.tensors import short_name, shown

_DOES = {
    "all_gather": "Every rank of a group gets the others' pieces.",
    "all_reduce": "The ranks of a group combine their parts, and each gets the result.",
    "reduce_scatter": "The ranks of a group combine their parts, and each keeps one piece.",
    "all_to_all": "The ranks of a group trade pieces, so that another dimension is split.",
    "permute": "Each rank passes its whole shard to one other.",
    "send": "Each rank passes its shard to its peer in the other stage.",
}


def collective_html(
    scene: ProgramIndex, collective: Collective, names: Sequence[str | None] = ()
) -> Markup:
    local, hop = moved_local(collective), collective.hop
    kind, on = local.value.type, shown(scene, "", "", local).on
    name = "the gradient of " * collective.of_gradient
    name += short_name(local.value, scene.program.root)

    def end(title: str, layout: Layout) -> Markup:
        picture = fitted(tensor_map_svg(layout, kind.shape, on=on, names=names))
        return tag("figure", tag("figcaption", title, " ", layout_html(layout)), picture)

    words = (
        tag("p", _DOES.get(collective.kind)),
        note(f"It carries {name}, ", tag("code", type_text(kind.dtype, kind.shape)), "."),
        note(f"The busiest device sends {bytes_text(collective.bytes)}."),
        hop is not None and note(_groups_text(scene.mesh, hop.axes)),
    )
    ends = hop is not None and (
        end("before", hop.source),
        tag("span", "→", cls="hpx-sign"),
        end("after", hop.target),
    )
    return join(tag("div", ends, tag("div", words), cls="hpx-hop"))


def _groups_text(mesh: Mesh, axes: tuple[Axis, ...]) -> str:
    others = without(map(mesh.axis, mesh.shape), axes)

    def group(index: int) -> str:
        start = first_place(mesh, nth_positions(others, index))
        members = (
            "…" if n is None else str(mesh.ranks[start + first_place(mesh, nth_positions(axes, n))])
            for n in sample(ways(axes), 8)
        )
        return f"({', '.join(members)})"

    listed = ("…" if index is None else group(index) for index in sample(ways(others), 4, head=2))
    return f"{counted(ways(others), 'group')} of {ways(axes):,}: {' '.join(listed)}"
