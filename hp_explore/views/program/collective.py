"""One collective, close up: what it takes, what it leaves, and among which ranks."""

from collections.abc import Sequence

from markupsafe import Markup

from hp_explore.graph.wording import value_words
from hp_explore.inference.steps import Collective, Exchange
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import ways, without
from hp_explore.layout.wording import axes_words
from hp_explore.views.html.markup import join, note, tag
from hp_explore.views.html.svg import fitted
from hp_explore.views.html.words import bytes_text, counted, type_text
from hp_explore.views.layout.devices import first_place, nth_positions, sample
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.layout.tensor_map import tensor_map_svg
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import value_sent
from hp_explore.views.program.tensors import shown

WHAT_IT_DOES = {
    "all_gather": "An all-gather gives every rank the others' shards, and adds nothing",
    "reduce_scatter": "A reduce-scatter combines partial results and leaves each rank one shard",
    "all_reduce": "An all-reduce combines partial results and replicates the answer on every rank",
    "all_to_all": "An all-to-all trades parts of shards, so that another dimension is sharded",
    "permute": "A permute only swaps entire shards between ranks",
    "send": "A send passes each rank's shard to its peer in another pipeline stage",
}
_SHIFT = "Each rank sends to its neighbour in a ring, and the layout stays as it is"


def collective_html(
    index: ProgramIndex, collective: Collective, names: Sequence[str | None] = ()
) -> Markup:
    local, hop = value_sent(collective), collective.hop
    kind, on = local.value.type, shown(index, "", "", local).on
    name = "the gradient of " * collective.of_gradient + value_words(local.value)

    def end(title: str, layout: Layout) -> Markup:
        picture = fitted(tensor_map_svg(layout, kind.shape, on=on, names=names))
        return tag("figure", tag("figcaption", title, " ", layout_html(layout)), picture)

    does = _SHIFT if isinstance(collective.step, Exchange) else WHAT_IT_DOES[collective.kind]
    words = (
        tag(
            "p",
            f"{does}.",
        ),
        note(f"It carries {name}, ", tag("code", type_text(kind.dtype, kind.shape)), "."),
        note(f"The busiest device sends {bytes_text(collective.bytes)}."),
        hop is not None and note(_groups_text(index.mesh, hop.axes)),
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
    groups = f"{counted(ways(others), 'group')} of {ways(axes):,}"
    return f"{groups} along {axes_words(axes)}: {' '.join(listed)}"
