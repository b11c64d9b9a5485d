"""A layout in words and in its peers' notations. Loads no torch."""

import functools
import math
from collections.abc import Callable, Iterable

from markupsafe import Markup

from hp_explore.display import listed
from hp_explore.errors import LayoutError
from hp_explore.layout import Axis, Layout
from hp_explore.layout.peers import placements_text
from hp_explore.layout.split import is_even, ways
from hp_explore.layout.wording import axes_words
from hp_explore.views.html.markup import Child, classes, note, tag
from hp_explore.views.html.words import bytes_text
from hp_explore.views.layout.devices import Positions
from hp_explore.views.layout.pieces import replica_axes


def layout_html(layout: Layout | str, *, pinned: bool = False, title: str | None = None) -> Markup:
    return tag("code", str(layout), cls=classes("hpx-layout", pinned=pinned), title=title)


def partial_text(*layouts: Layout) -> str:
    """Such as "partial sum"; empty if no layout is partial."""
    reductions = dict.fromkeys(how for layout in layouts for _, how in layout.partials)
    return f"partial {listed(reductions)}" if reductions else ""


def sharing_text(layout: Layout, on: Positions = ()) -> str:
    """Such as "2 shards, 4 replicas"."""
    shards, replicas = ways(layout.split_axes), ways(replica_axes(layout, on))
    parts = [f"{shards:,} shards" * (shards > 1), f"{replicas:,} replicas" * (replicas > 1)]
    return ", ".join(filter(None, [*parts, partial_text(layout)])) or "unsharded"


def parts_html(axes: Iterable[Axis]) -> Child:
    """A note that explains those of `axes` that are only a part of a mesh axis, as `tp%2` is."""
    parts = dict.fromkeys(axis for axis in axes if axis.is_part)
    return bool(parts) and note(f"Parts of mesh axes: {axes_words(parts)}.")


def _peer_form(spell: Callable[[], object]) -> Markup:
    try:
        return tag("code", str(spell()))
    except LayoutError as refusal:
        return tag("span", "cannot express it", title=str(refusal), cls="hpx-refused")


def shard_html(layout: Layout, shape: tuple[int, ...], itemsize: int) -> Child:
    """The shape and the bytes of one rank's shard."""
    local = layout.local_shape(shape)
    return (
        "" if all(map(is_even, shape, layout.dims)) else "up to ",
        tag("code", str(list(local))),
        ", ",
        tag("span", bytes_text(math.prod(local) * itemsize), cls="hpx-unbroken"),
    )


@functools.lru_cache(maxsize=256)
def facts_html(
    layout: Layout,
    shape: tuple[int, ...] | None = None,
    itemsize: int = 0,
    stages: tuple[int, ...] = (),
    on: Positions = (),
) -> Markup:
    rows: dict[str, Child] = {"held": sharing_text(layout, on)}
    if parts := [axis for axis in layout.axes if axis.is_part]:
        rows["axes"] = axes_words(parts)
    if stages:
        ((axis, position),) = on
        at = f", at {axis.name}={position}" * (position != stages[0])
        rows["stage"] = ", ".join(map(str, stages)) + (
            " (the first is drawn)" if stages[1:] else at
        )
    if shape is not None:
        rows["local"] = shard_html(layout, shape, itemsize)
    rows["map"] = _peer_form(lambda: layout.tensor_map)
    rows["DTensor"] = _peer_form(lambda: placements_text(layout))
    tips = {
        "map": "HyperParallel's tensor map: mesh axes counted from the right, -1 for unsharded",
        "local": "What one rank holds",
    }
    entries = [
        (tag("dt", name, title=tips.get(name)), tag("dd", value)) for name, value in rows.items()
    ]
    return tag("dl", entries, cls="hpx-facts")
