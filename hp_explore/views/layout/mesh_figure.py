"""The mesh in three dimensions, as the dict of a plotly figure."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from hp_explore.layout import Mesh
from hp_explore.views.html.palette import NEUTRAL, device_colour, ink_on
from hp_explore.views.layout.devices import sample
from hp_explore.views.layout.mesh import device_text

# In depth, downwards and across, as in the flat grid. None lifts the pen.
Point = Sequence[float | None]
_LIFTED: Point = (None, None, None)
_MOST_NUMBERED = 24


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
        "annotations": _names(labels, counts) + _numbers(mesh, points, places),
        "aspectmode": "manual",
        "aspectratio": {"x": 2.3, "y": 3.2, "z": 3},
        "camera": {
            "eye": {"x": 0.62, "y": -1.7, "z": 0.62},
            "projection": {"type": "orthographic"},
        },
    }
    layout = {
        "scene": scene,
        "height": 230,
        "showlegend": False,
        "margin": dict.fromkeys("lrtb", 0),
        "uirevision": str(mesh),
    }
    return {
        "data": [_wires(points, counts), _devices(mesh, points, places)],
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


def _label(point: Point, text: str, **font: Any) -> dict[str, Any]:
    """Unlike a trace's text, an annotation keeps its size at any depth."""
    return dict(zip("yzx", point, strict=True), text=text, font=font, showarrow=False)


def _names(labels: list[str], counts: list[int]) -> list[dict[str, Any]]:
    """Each axis's name, beside the middle of an edge that runs along it."""
    deep, down, across = (count - 1 for count in counts)
    out = 0.45 + max(counts) / 16
    beside = [
        (deep / 2, down + out * 0.7, across + out * 0.7),
        (0, down / 2, -out - 0.15),
        (0, down + out, across / 2),
    ]
    return [_label(at, f"<b>{name}</b>") for at, name in zip(beside, labels, strict=True) if name]


def _numbers(mesh: Mesh, points: Sequence[Point], places: list[int]) -> list[dict[str, Any]]:
    return [
        _label(point, str(mesh.ranks[place]), color=ink_on(device_colour(mesh, place)), size=11)
        for point, place in zip(points, places, strict=True)
        if len(places) <= _MOST_NUMBERED
    ]


def _devices(mesh: Mesh, points: Sequence[Point], places: list[int]) -> dict[str, Any]:
    size = 11 if len(places) <= _MOST_NUMBERED else 8 if len(places) <= 64 else 4
    colours = [device_colour(mesh, place) for place in places]
    return _trace(
        points,
        mode="markers",
        marker={"size": size, "color": colours, "opacity": 1},
        hovertext=[device_text(mesh, place) for place in places],
        hoverinfo="text",
        customdata=places,
        meta="devices",
    )
