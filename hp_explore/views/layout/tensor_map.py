"""The tensor map: which rank holds which part of a tensor, as SVG.

Two dimensions form a grid: sharded ones, where there is a choice. If more are sharded, each piece
of those gets a grid of its own.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from markupsafe import Markup

from hp_explore.layout import Layout
from hp_explore.views.html import svg
from hp_explore.views.html.markup import Child, tag
from hp_explore.views.html.palette import NEUTRAL, device_colour, device_hue
from hp_explore.views.layout.devices import Positions, sample, selector
from hp_explore.views.layout.geometry import GAP, Band, bands_of, between_elements, slabs_of, ticks
from hp_explore.views.layout.layout_summary import partial_text
from hp_explore.views.layout.pieces import (
    Holders,
    Piece,
    empty_places,
    holders_of,
    nominal_shape,
    pieces_of,
)

_SIGNS = {"sum": "+", "prod": "×", "max": "∨", "min": "∧", "avg": "∘"}
_UNSPLIT = Piece(range(1), ())
_LINE = svg.CHIP_HEIGHT + 3
_MOST_LINES = 8  # Of devices, from top to bottom. Past it, a cell names only some of its replicas.
_MOST_CELLS = 40  # Of a grid. Past it, rows are left out as in the picture of the mesh.
_MOST_DEVICES_IN_FULL = 16  # On a larger mesh they are always left out.
_MOST_ELEMENTS_RULED = 32


def tensor_map_svg(
    layout: Layout,
    shape: Sequence[int] | None = None,
    *,
    width: int = 200,
    on: Positions = (),
    names: Sequence[str | None] = (),
) -> Markup:
    """The map of a tensor of `shape`, about `width` wide. Without a shape it shows no indices.

    `on` keeps the tensor to some of the devices, such as one stage of a pipeline. `names` are
    what the dimensions are called.
    """
    return _drawn(layout, None if shape is None else tuple(shape), width, on, tuple(names))


@functools.lru_cache(maxsize=256)
def _drawn(
    layout: Layout,
    shape: tuple[int, ...] | None,
    width: int,
    on: Positions,
    names: tuple[str | None, ...],
) -> Markup:
    if shape is not None:
        layout.check(shape)
        if 0 in shape:
            return svg.placeholder("no elements")
    return _Map(layout, shape, width, on).svg(dict(enumerate(names)))


def _positions(pieces: Sequence[Piece]) -> Positions:
    return tuple(position for piece in pieces for position in piece.positions or ())


def _slice_text(indices: range, size: int) -> str:
    if len(indices) == size:
        return ":"
    return str(indices.start) if len(indices) == 1 else f"{indices.start}:{indices.stop}"


class _Map:
    def __init__(
        self, layout: Layout, shape: tuple[int, ...] | None, width: int, on: Positions
    ) -> None:
        self.layout, self.mesh, self.on = layout, layout.mesh, on
        self.shape = nominal_shape(layout) if shape is None else shape
        self.numbered = shape is not None
        by_merit = sorted(range(layout.ndim), key=lambda dim: bool(layout.dims[dim]))
        self.drawn, self.hidden = sorted(by_merit[-2:]), sorted(by_merit[:-2])
        self.sizes = [self.shape[dim] for dim in self.drawn]
        self.slabs = slabs_of([self._pieces(dim, most=4) for dim in self.hidden])
        self.left = (
            svg.text_width(str(self.sizes[0]), 10) + 6 if self.numbered and layout.ndim > 1 else 2
        )
        room, tall = self._proportions(width - self.left - 8)
        self._arrange(room, tall, most_columns=12)
        if self.width > 1.4 * width:
            self._arrange(room, tall, most_columns=4)

    def _pieces(self, dim: int, most: int) -> list[Piece]:
        return pieces_of(self.shape[dim], self.layout.dims[dim], most, head=3 if most > 4 else 2)

    def _arrange(self, room: float, tall: float, most_columns: int) -> None:
        columns = self._pieces(self.drawn[-1], most_columns) if self.drawn else [_UNSPLIT]
        rows = self._pieces(self.drawn[0], most=12) if len(self.drawn) > 1 else [_UNSPLIT]
        is_large = self.mesh.size > _MOST_DEVICES_IN_FULL and len(rows) > 2
        if len(rows) * len(columns) > _MOST_CELLS or is_large:
            rows = self._pieces(self.drawn[0], most=4)
        corner = [
            next(p for p in reversed(pieces) if p.positions is not None)
            for pieces in (rows, columns)
        ]
        last_slab = next(slab for slab in reversed(self.slabs) if slab is not None)
        holders = holders_of(self.layout, _positions((*last_slab, *corner)), self.on)
        self.most_lines = max(1, min(4, _MOST_LINES // (len(rows) * len(self.slabs))))
        if is_large:
            self.most_lines = 1
        self.spacing = 11 if holders.terms > 1 else 2
        self.chip = svg.chip_width(self.mesh, holders.places)
        fitting = int((room / len(columns) - 6 + self.spacing) // (self.chip + self.spacing))
        self.per_line = 2 ** int(math.log2(max(1, fitting)))
        chips = self._chip_lines(holders)
        self.chip = svg.chip_width(
            self.mesh, [place for line in chips for place in line if place is not None]
        )
        least = max(map(len, chips)) * (self.chip + self.spacing) - self.spacing + 5
        self.columns = bands_of(columns, room, least)
        self.rows = bands_of(rows, tall, len(chips) * _LINE + 3)
        self.width = self.columns[-1].start + self.columns[-1].length
        self.height = self.rows[-1].start + self.rows[-1].length

    def _proportions(self, room: float) -> tuple[float, float]:
        if len(self.sizes) < 2:
            return room if self.sizes else room / 2, 40
        ratio = (self.sizes[0] / self.sizes[1]) ** 0.5 if self.numbered else 0.7
        tallest = room * 0.66 / len(self.slabs) ** 0.75
        across = room if len(self.slabs) > 1 else room * min(1, max(0.7, 0.8 / ratio))
        return across, min(tallest, max(room * 0.36, room * ratio * 0.75))

    def _chip_lines(self, holders: Holders) -> list[list[int | None]]:
        if holders.terms > 1:
            rows = [row or [None] for row in holders.rows]
            return rows if len(rows) <= max(2, self.most_lines) else [rows[0], [None]]
        places = [row[0] if row else None for row in holders.rows]
        room = max(2, self.per_line * self.most_lines)
        if len(places) > room:
            places = [*places[:2], None, places[-1]] if room >= 4 else [places[0], None]
        return [places[at : at + self.per_line] for at in range(0, len(places), self.per_line)]

    def svg(self, names: dict[int, str | None]) -> Markup:
        marks: list[Child] = []
        y = 16.0 if self.numbered and self.shape else 2.0
        deep = len(self.shape) > 2
        if self.numbered and self.shape:
            marks.append(svg.placed(self.left, 7, ticks(self.columns, self.left, across=True)))
        for slab in self.slabs:
            if slab is None:
                marks.append(svg.text(self.left + self.width / 2, y + 4, "⋮"))
                y += GAP
                continue
            marks.append(svg.placed(self.left, y, self._grid(slab)))
            y += self.height + (10 if deep else 7)
            if deep and self.numbered and len(self.slabs) > 1:
                held = self._slices(slab)
                marks.append(
                    svg.text(
                        self.left, y + 3, f"[{held}]", "start", font_size=10, fill_opacity=0.75
                    )
                )
                y += 16
        width = self.left + self.width + 8
        if deep:
            down, across = (names.get(dim) or f"dim {dim}" for dim in self.drawn)
            caption = f"↓ {down},  → {across}"
            marks.append(
                svg.text(self.left, y + 3, caption, "start", font_size=10, fill_opacity=0.75)
            )
            y, width = y + 12, max(width, self.left + svg.text_width(caption, 9))
        if (empty := empty_places(self.layout, self.shape, self.on) if self.numbered else []) != []:
            row, reach = self._empty(empty)
            marks.append(svg.placed(2, y, row))
            y, width = y + _LINE, max(width, reach + 2)
        label = f"Tensor map of {self.layout}"
        return svg.picture(width, y, marks, label=label)

    def _grid(self, slab: tuple[Piece, ...]) -> list[Child]:
        marks: list[Child] = []
        if len(self.shape) > 2:
            right, bottom = self.width, self.height
            sheets = "".join(
                f"M{right:.1f} {n}h{n}V{bottom + n:.1f}H{n}v{-min(n, 3)}" for n in (3, 6)
            )
            marks.append(svg.lines(sheets, 0.35))
        if self.numbered and len(self.shape) > 1:
            marks.append(ticks(self.rows, self.left, across=False))
        marks.append(self._rules)
        for row, column in itertools.product(self.rows, self.columns):
            if row.piece.positions is not None and column.piece.positions is not None:
                marks.append(self._cell(slab, row, column))
            else:
                dots = "⋯" if row.piece.positions is not None else "⋮"
                marks.append(
                    svg.text(column.start + column.length / 2, row.start + row.length / 2, dots)
                )
        return marks

    def _cell(self, slab: tuple[Piece, ...], row: Band, column: Band) -> Markup:
        pieces = (*slab, row.piece, column.piece)
        positions = _positions(pieces)
        holders = holders_of(self.layout, positions, self.on)
        frame = column.start, row.start, column.length, row.length
        fill, opacity = self._tint(holders)
        return tag(
            "g",
            tag("title", self._tip(pieces[len(pieces) - self.layout.ndim :], holders)),
            svg.box(*frame, fill, fill_opacity=opacity, stroke="currentColor", stroke_opacity=0.6),
            holders.terms > 1 and svg.hatching(*frame),
            self._chips(holders, *frame),
            data_on=selector(self.mesh, positions + self.on),
        )

    def _tint(self, holders: Holders) -> tuple[str, float]:
        places = holders.places
        if len(places) == 1:
            return device_colour(self.mesh, places[0]), 0.4
        hues = {device_hue(self.mesh, place) for place in places}
        return (hues.pop(), 0.25) if len(hues) == 1 else (NEUTRAL, 0.18)

    @functools.cached_property
    def _rules(self) -> Markup | None:
        """Faint lines between the elements of a small tensor, where there is no hatching."""
        is_small = self.numbered and max(self.sizes, default=0) <= _MOST_ELEMENTS_RULED
        if not is_small or holders_of(self.layout, (), self.on).terms > 1:
            return None
        path = "".join(
            [f"M{x:.1f} 0v{self.height:.1f}" for x in between_elements(self.columns)]
            + [f"M0 {y:.1f}h{self.width:.1f}" for y in between_elements(self.rows)]
        )
        return svg.lines(path, 0.12) if path else None

    def _chips(
        self, holders: Holders, left: float, top: float, width: float, height: float
    ) -> list[Markup]:
        lines, marks = self._chip_lines(holders), []
        step = self.chip + self.spacing
        signs = {_SIGNS[reduction] for _, reduction in self.layout.partials}
        sign = signs.pop() if len(signs) == 1 else "∘"
        for number, line in enumerate(lines):
            y = top + (height - len(lines) * _LINE + 3) / 2 + number * _LINE
            for index, place in enumerate(line):
                x = left + (width - len(line) * step + self.spacing) / 2 + index * step
                if place is None:
                    marks.append(svg.text(x + self.chip / 2, y + 6, "…"))
                else:
                    marks.append(svg.chip(self.mesh, place, x, y, self.chip))
                if index and holders.terms > 1:
                    marks.append(svg.text(x - self.spacing / 2, y + 8, sign, font_weight=700))
        return marks

    def _slices(self, pieces: Sequence[Piece]) -> str:
        """The pieces as Python slices. The hidden dimensions' come first, then any drawn ones'."""
        runs = {
            dim: piece.indices for dim, piece in zip(self.hidden + self.drawn, pieces, strict=False)
        }
        return ", ".join(
            _slice_text(runs.get(dim, range(n)), n) for dim, n in enumerate(self.shape)
        )

    def _tip(self, pieces: Sequence[Piece], holders: Holders) -> str:
        where = f"[{self._slices(pieces)}]: " if self.numbered else ""
        if holders.terms > 1:
            return f"{where}a {partial_text(self.layout)} over {holders.terms:,} ranks"
        if holders.replicas > 1:
            return f"{where}replicated on {holders.replicas:,} ranks"
        return f"{where}on rank {self.mesh.ranks[holders.places[0]]} alone"

    def _empty(self, places: list[int] | None) -> tuple[list[Markup], float]:
        if places is None:
            return [svg.text(0, 8, "some ranks may hold nothing", "start")], 170
        marks, x = [svg.text(0, 8, "empty on", "start")], 58.0
        chip = svg.chip_width(self.mesh, places)
        for index in sample(len(places), 6):
            gap = svg.text(x + chip / 2, 6, "…")
            marks.append(gap if index is None else svg.chip(self.mesh, places[index], x, 0, chip))
            x += chip + 3
        return marks, x
