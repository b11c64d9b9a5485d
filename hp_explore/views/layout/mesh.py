"""The mesh as a flat SVG grid."""

import functools
import itertools
from typing import Any

from markupsafe import Markup

from hp_explore.layout import Axis, Mesh
from hp_explore.layout.split import ways
from hp_explore.views.html import svg
from hp_explore.views.html.markup import Child
from hp_explore.views.layout.devices import digits, first_place, nth_positions, sample

_GAP = 14  # The room for devices that are left out.


def device_text(mesh: Mesh, place: int) -> str:
    at = zip(mesh.shape, digits(place, list(mesh.shape.values())), strict=True)
    return f"rank {mesh.ranks[place]}: {', '.join(f'{name}={index}' for name, index in at)}"


def _offsets(shown: list[int | None], step: float) -> list[float]:
    return list(itertools.accumulate((_GAP if n is None else step for n in shown), initial=0.0))


def mesh_svg(mesh: Mesh, *, across: bool = False) -> Markup:
    """The mesh's grids as one picture."""
    return svg.stack(*mesh_grids(mesh), across=across, gap=10, label=str(mesh))


@functools.lru_cache(maxsize=32)
def mesh_grids(mesh: Mesh) -> tuple[Markup, ...]:
    """The last two axes as a grid, once for each position on the axes before them."""
    axes = [mesh.axis(name) for name in mesh.shape]
    outer = axes[:-2]
    return tuple(
        svg.picture(_GAP, _GAP, svg.text(7, 7, "…"), label="more devices")
        if index is None
        else _grid(mesh, axes, index)
        for index in sample(ways(outer), 4, head=2)
    )


def _grid(mesh: Mesh, axes: list[Axis], index: int) -> Markup:
    outer = nth_positions(axes[:-2], index)
    columns = sample(axes[-1].size, 8)
    rows = sample(axes[-2].size if len(axes) > 1 else 1, 4, head=2)
    side = 30 if len(columns) <= 4 and not outer else 22
    wide = max(side, svg.chip_width(mesh, [0, mesh.size - 1]))
    xs, ys = _offsets(columns, wide + 3), _offsets(rows, side + 3)
    heading = ", ".join(f"{axis.name}={at}" for axis, at in outer)
    left = 22 + svg.text_width(str(axes[-2].size - 1), 10) if len(axes) > 1 else 2
    top = 30 + (16 if heading else 0)
    tick: dict[str, Any] = {"font_size": 10, "opacity": 0.75}
    marks: list[Child] = [svg.text(left, top - 23, f"{axes[-1].name} →", "start", font_weight=600)]
    if heading:
        marks.append(svg.text(0, 7, heading, "start", fill_opacity=0.75))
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
