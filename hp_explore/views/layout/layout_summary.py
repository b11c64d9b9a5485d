"""A layout in words and in its peers' notations. Loads no torch."""

import functools
import math
from collections.abc import Callable

from markupsafe import Markup

from hp_explore.errors import LayoutError
from hp_explore.layout import Layout
from hp_explore.layout.peers import placements_text
from hp_explore.layout.split import is_even, ways
from hp_explore.views.html.markup import Child, tag
from hp_explore.views.html.words import bytes_text
from hp_explore.views.layout.devices import Positions
from hp_explore.views.layout.pieces import copy_axes


def layout_html(layout: Layout) -> Markup:
    return tag("code", str(layout), cls="hpx-layout")


def sharing_text(layout: Layout, on: Positions = ()) -> str:
    """Such as "2 pieces, 4 copies"."""
    pieces, copies = ways(layout.split_axes), ways(copy_axes(layout, on))
    parts = [f"{pieces:,} pieces" if pieces > 1 else "whole"]
    if copies > 1:
        parts.append(f"{copies:,} copies")
    if layout.partials:
        parts.append(f"{' and '.join(dict.fromkeys(layout.partial.values()))} pending")
    return ", ".join(parts)


def _peer_form(spell: Callable[[], object]) -> Markup:
    try:
        return tag("code", str(spell()))
    except LayoutError as refusal:
        return tag("span", "cannot say it", title=str(refusal), cls="hpx-refused")


@functools.lru_cache(maxsize=256)
def facts_html(
    layout: Layout,
    shape: tuple[int, ...] | None = None,
    itemsize: int = 0,
    stages: tuple[int, ...] = (),
    on: Positions = (),
) -> Markup:
    rows: dict[str, Child] = {"held": sharing_text(layout, on)}
    if stages:
        rows["stage"] = ", ".join(map(str, stages)) + (
            " (the first is drawn)" if stages[1:] else ""
        )
    if shape is not None:
        local = layout.local_shape(shape)
        uneven = "" if all(map(is_even, shape, layout.dims)) else "up to "
        rows["local"] = (
            uneven,
            tag("code", str(list(local))),
            ", ",
            tag("span", bytes_text(math.prod(local) * itemsize), cls="hpx-unbroken"),
        )
    rows["map"] = _peer_form(lambda: layout.tensor_map)
    rows["DTensor"] = _peer_form(lambda: placements_text(layout))
    tips = {
        "map": "HyperParallel's tensor map: mesh axes counted from the right, -1 for whole",
        "local": "What one rank holds",
    }
    entries = [
        (tag("dt", name, title=tips.get(name)), tag("dd", value)) for name, value in rows.items()
    ]
    return tag("dl", entries, cls="hpx-facts")
