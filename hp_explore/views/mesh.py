"""The mesh as a flat SVG grid and as a plotly figure in three dimensions."""

import functools
import itertools
import math
from typing import Any

from markupsafe import Markup

from hp_explore.layout import Axis, Mesh
from hp_explore.layout.split import ways
from hp_explore.views import svg
from hp_explore.views.devices import digits, first_place, nth_positions, sample
from hp_explore.views.markup import Child
from hp_explore.views.palette import NEUTRAL, device_colour, ink_on

_GAP = 14  # The room for devices that are left out.


def device_text(mesh: Mesh, place: int) -> str:
    at = zip(mesh.shape, digits(place, list(mesh.shape.values())), strict=True)
    return f"rank {mesh.ranks[place]}: {', '.join(f'{name}={index}' for name, index in at)}"


def _offsets(shown: list[int | None], step: float) -> list[float]:
    return list(itertools.accumulate((_GAP if n is None else step for n in shown), initial=0.0))


@functools.lru_cache(maxsize=32)
def mesh_svg(mesh: Mesh, *, across: bool = False) -> Markup:
    """The last two axes as a grid, once for each position on the axes before them."""
    axes = [mesh.axis(name) for name in mesh.shape]
    outer = axes[:-2]
    grids = [
        svg.picture(_GAP, _GAP, svg.text(7, 7, "…"), label="more devices")
        if index is None
        else _grid(mesh, axes, index)
        for index in sample(ways(outer), 4, head=2)
    ]
    return svg.stack(*grids, across=across, gap=10, label=str(mesh))


def _grid(mesh: Mesh, axes: list[Axis], index: int) -> Markup:
    outer = nth_positions(axes[:-2], index)
    columns = sample(axes[-1].size, 8)
    rows = sample(axes[-2].size, 4, head=2) if len(axes) > 1 else [0]
    side = 30 if len(columns) <= 4 and not outer else 22
    wide = max(side, svg.chip_width(mesh, [0, mesh.size - 1]))
    xs, ys = _offsets(columns, wide + 3), _offsets(rows, side + 3)
    heading = ", ".join(f"{axis.name}={at}" for axis, at in outer)
    left = 22 + svg.text_width(str(axes[-2].size - 1), 10) if len(axes) > 1 else 2
    top = 30 + (16 if heading else 0)
    tick = {"font_size": 10, "opacity": 0.75}
    marks: list[Child] = [svg.text(left, top - 23, f"{axes[-1].name} →", "start", font_weight=600)]
    if heading:
        marks.append(svg.text(0, 7, heading, "start", opacity=0.75))
    if len(axes) > 1:
        turned = svg.text(
            -top, 7, f"← {axes[-2].name}", "end", font_weight=600, transform="rotate(-90)"
        )
        numbers = [
            svg.text(left - 4, top + y + side / 2, row, "end", **tick)
            for row, y in zip(rows, ys, strict=False)
            if row is not None
        ]
        marks += [turned, numbers]
    for column, x in zip(columns, xs, strict=False):
        if column is not None:
            marks.append(svg.text(left + x + wide / 2, top - 8, column, **tick))
        for row, y in zip(rows, ys, strict=False):
            if row is None or column is None:
                dots = "⋯" if row is not None else "⋮" if column is not None else ""
                dx, dy = (5, side / 2) if column is None else (wide / 2, 5)
                marks.append(svg.text(left + x + dx, top + y + dy, dots))
                continue
            place = first_place(mesh, outer) + row * axes[-1].size + column
            marks.append(
                svg.chip(mesh, place, left + x, top + y, wide, side, device_text(mesh, place))
            )
    width = max(left + xs[-1], svg.text_width(heading), left + svg.text_width(f"{axes[-1].name} →"))
    name_length = svg.text_width(f"← {axes[-2].name}") if len(axes) > 1 else 0
    return svg.picture(width, top + max(ys[-1], name_length), marks, label=heading or str(mesh))


@functools.lru_cache(maxsize=8)
def mesh_figure(mesh: Mesh) -> Any:
    """Devices as points, joined along each axis. Axes before the last three share the depth."""
    import plotly.graph_objects as go

    names, sizes = list(mesh.shape), list(mesh.shape.values())
    extents = [math.prod(sizes[:-2]), *[1, *sizes][-2:]]
    titles = [" × ".join(names[:-2]), *["", *names][-2:]]
    shown = [[n for n in sample(extent, 8, head=7) if n is not None] for extent in extents]
    points = list(itertools.product(*(range(len(kept)) for kept in shown)))
    places = [
        (shown[0][z] * extents[1] + shown[1][y]) * extents[2] + shown[2][x] for z, y, x in points
    ]
    colours = [device_colour(mesh, place) for place in places]

    links: list[tuple[int | None, ...]] = []
    for point, axis in itertools.product(points, range(3)):
        if point[axis] == 0:
            far = (*point[:axis], len(shown[axis]) - 1, *point[axis + 1 :])
            links += [point, far, (None, None, None)]

    def xyz(triples: Any) -> dict[str, Any]:
        return dict(zip("yzx", zip(*triples, strict=True), strict=True))

    few = len(places) <= 64
    devices = go.Scatter3d(
        **xyz(points),
        mode="markers+text" if few else "markers",
        marker={
            "size": (15 if len(places) <= 16 else 10) if few else 5,
            "color": colours,
            "opacity": 1,
        },
        text=[str(mesh.ranks[place]) for place in places],
        textposition="middle center",
        textfont={"color": [ink_on(colour) for colour in colours], "size": 12},
        hovertext=[device_text(mesh, place) for place in places],
        hoverinfo="text",
        customdata=places,
        meta="devices",
    )
    wires = go.Scatter3d(
        **xyz(links), mode="lines", line={"color": NEUTRAL, "width": 2}, hoverinfo="skip"
    )
    scene: dict[str, Any] = {
        f"{letter}axis": {
            "title": {"text": title},
            "tickvals": list(range(len(kept))),
            "ticktext": list(map(str, kept)),
            "range": [len(kept) - 0.5, -0.5] if letter == "z" else [-0.5, len(kept) - 0.5],
            "visible": bool(title),
            "showgrid": False,
            "zeroline": False,
            "showspikes": False,
        }
        for letter, title, kept in zip("yzx", titles, shown, strict=True)
    }
    longest = max(map(len, shown))
    scene["aspectratio"] = {
        letter: 1.3 * (len(kept) / longest) ** 0.7
        for letter, kept in zip("yzx", shown, strict=True)
    }
    scene["camera"] = {"eye": {"x": 0.9, "y": -1.9, "z": 0.7}}
    margin = dict.fromkeys("lrtb", 0)
    layout = {"scene": scene, "showlegend": False, "margin": margin, "template": "none"}
    return go.Figure([wires, devices], layout=layout)
