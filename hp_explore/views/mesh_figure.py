"""The mesh in three dimensions, as the dict of a plotly figure."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from hp_explore.layout import Mesh
from hp_explore.views.devices import sample
from hp_explore.views.mesh import device_text
from hp_explore.views.palette import NEUTRAL, device_colour, ink_on

# In depth, downwards and across, as in the flat grid. None lifts the pen.
Point = Sequence[float | None]
_LIFTED: Point = (None, None, None)


@functools.lru_cache(maxsize=8)
def mesh_figure(mesh: Mesh) -> dict[str, Any]:
    """Devices as points, joined along each axis. Axes before the last three share the depth."""
    names, sizes = list(mesh.shape), list(mesh.shape.values())
    extents = [math.prod(sizes[:-2]), *[1, *sizes][-2:]]
    titles = [" × ".join(names[:-2]), *["", *names][-2:]]
    shown = [[n for n in sample(extent, 8, head=7) if n is not None] for extent in extents]
    counts = list(map(len, shown))
    points = list(itertools.product(*map(range, counts)))
    places = [
        (shown[0][deep] * extents[1] + shown[1][row]) * extents[2] + shown[2][column]
        for deep, row, column in points
    ]
    labels = [
        title and (title if count == extent else f"{title} ({count} of {extent:,})")
        for title, count, extent in zip(titles, counts, extents, strict=True)
    ]
    span = max(*counts, 3) / 2 + 0.9
    scene: dict[str, Any] = {
        f"{letter}axis": {
            "visible": False,
            "range": [
                (count - 1) / 2 + side * span for side in ((1, -1) if letter == "z" else (-1, 1))
            ],
        }
        for letter, count in zip("yzx", counts, strict=True)
    }
    scene |= {
        "aspectmode": "manual",
        "aspectratio": {"x": 2, "y": 2.6, "z": 2.2},
        "camera": {
            "eye": {"x": 0.62, "y": -1.7, "z": 0.62},
            "projection": {"type": "orthographic"},
        },
    }
    layout = {
        "scene": scene,
        "showlegend": False,
        "margin": dict.fromkeys("lrtb", 0),
        "uirevision": str(mesh),
    }
    return {
        "data": [_wires(points, counts), _names(labels, counts), _devices(mesh, points, places)],
        "layout": layout,
    }


def _trace(points: Iterable[Point], **style: Any) -> dict[str, Any]:
    return {
        "type": "scatter3d",
        "hoverinfo": "skip",
        **dict(zip("yzx", zip(*points, strict=True), strict=False)),
        **style,
    }


def _wires(points: Sequence[tuple[int, ...]], counts: list[int]) -> dict[str, Any]:
    """Each stops short of its two devices, so as not to cross their numbers."""
    ends: list[Point] = []
    for point, axis in itertools.product(points, range(3)):
        if point[axis] + 1 < counts[axis]:
            ends += [
                (*point[:axis], point[axis] + part, *point[axis + 1 :]) for part in (0.25, 0.75)
            ]
            ends.append(_LIFTED)
    return _trace(ends, mode="lines", line={"color": NEUTRAL, "width": 3})


def _names(labels: list[str], counts: list[int]) -> dict[str, Any]:
    """Each axis's name, beside the middle of an edge that runs along it."""
    deep, down, across = (count - 1 for count in counts)
    out = 0.5 + max(counts) / 16
    beside = [
        (deep / 2, down + out, across + out),
        (0, down / 2, -out - 0.15),
        (0, down + out, across / 2),
    ]
    return _trace(
        beside, mode="text", text=labels, textposition="middle center", textfont={"size": 13}
    )


def _devices(mesh: Mesh, points: Sequence[Point], places: list[int]) -> dict[str, Any]:
    colours, few = [device_colour(mesh, place) for place in places], len(places) <= 32
    return _trace(
        points,
        mode="markers+text" if few else "markers",
        marker={
            "size": (12 if len(places) <= 16 else 9) if few else 5,
            "color": colours,
            "opacity": 1,
        },
        text=[str(mesh.ranks[place]) for place in places],
        textposition="middle center",
        textfont={"color": list(map(ink_on, colours)), "size": 12},
        hovertext=[device_text(mesh, place) for place in places],
        hoverinfo="text",
        customdata=places,
        meta="devices",
    )
