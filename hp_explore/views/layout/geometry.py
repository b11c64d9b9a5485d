"""Where a tensor map's pieces lie on the page, and the indices along its edges."""

import math
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from hp_explore.views.html import svg
from hp_explore.views.layout.devices import digits, sample
from hp_explore.views.layout.pieces import Piece

GAP = 16  # The room for pieces that are left out.


@dataclass(frozen=True, slots=True)
class Band:
    """A piece, and where it lies on the page."""

    piece: Piece
    start: float
    length: float


def bands_of(pieces: list[Piece], room: float, least: float) -> list[Band]:
    shown = [len(piece.indices) for piece in pieces if piece.positions is not None]
    scale = (room - GAP * (len(pieces) - len(shown))) / sum(shown)
    # Stretch a little, so that a short piece with room for its devices still looks short.
    scale = max(scale, min(least / min(shown), 1.5 * least / max(shown)))
    bands, start = [], 0.0
    for piece in pieces:
        length = GAP if piece.positions is None else max(least, len(piece.indices) * scale)
        bands.append(Band(piece, start, length))
        start += length
    return bands


def between_elements(bands: list[Band]) -> list[float]:
    """Where one element ends and the next begins, inside the bands that are shown."""
    return [
        band.start + band.length * n / len(band.piece.indices)
        for band in bands
        if band.piece.positions is not None
        for n in range(1, len(band.piece.indices))
    ]


def ticks(bands: list[Band], margin: float, *, across: bool) -> list[Markup]:
    """The index at which each band starts, where there is room. `margin` is that at the left."""
    end = bands[-1].start + bands[-1].length
    final = str(bands[-1].piece.indices.stop)
    style: dict[str, Any] = {"font_size": 10, "fill_opacity": 0.75}
    if not across:
        marks = [svg.text(-4, end - 2, final, "end", **style)]
        starts = [band for band in bands if band.start + 13 < end]
        return marks + [
            svg.text(-4, b.start + 2, b.piece.indices.start, "end", **style) for b in starts
        ]
    marks, free = [svg.text(end + 3, 0, final, "end", **style)], -math.inf
    for band in bands:
        number = str(band.piece.indices.start)
        half = svg.text_width(number, 10) / 2
        x = max(band.start, half - margin)
        if free <= x - half and x + half <= end - svg.text_width(final, 10):
            marks.append(svg.text(x, 0, number, **style))
            free = x + half + 3
    return marks


def slabs_of(leading: list[list[Piece]]) -> list[tuple[Piece, ...] | None]:
    """One entry per grid: a piece of each leading dimension, or None where grids are left out."""
    counts = [len(pieces) for pieces in leading]
    slabs: list[tuple[Piece, ...] | None] = []
    for index in sample(math.prod(counts), 8, head=2):
        slab = (
            None
            if index is None
            else tuple(p[n] for p, n in zip(leading, digits(index, counts), strict=True))
        )
        if slab is not None and all(piece.positions is not None for piece in slab):
            slabs.append(slab)
        elif slabs[-1] is not None:
            slabs.append(None)
    return slabs
