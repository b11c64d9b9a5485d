"""The collective player, on its own."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch

from hp_explore.course.board import Board
from hp_explore.course.pictures import Picture
from hp_explore.errors import LayoutError, suggest
from hp_explore.layout import REDUCTIONS, Mesh
from hp_explore.views.html import svg
from hp_explore.views.html.markup import Child
from hp_explore.views.player.frames import RankColumns, player_html
from hp_explore.views.player.from_collective import MOST_RANKS, chunk_of, chunks_of, example_chunks
from hp_explore.views.player.hops import ring

KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
_FLOAT32_BYTES = 4


class Player(Board):
    def __init__(self, columns: RankColumns) -> None:
        self._columns = columns
        super().__init__()

    def _draw(self) -> Child:
        reduces = self._columns.animation.reduction
        stripes = "The stripes under a number show which ranks have gone into it."
        return player_html(self._columns, *([stripes] if reduces else []))

    def save(self, path: str | os.PathLike[str], *, hop: int = -1) -> None:
        """Write the state after a hop as an SVG file. Hop 0 is the start."""
        count = len(self._columns.animation.frames)
        if type(hop) is not int or not -count <= hop < count:
            raise LayoutError(f"This collective has hops 0 to {count - 1}, and no hop {hop!r}.")
        columns, hop = self._columns, hop % count
        title = f"{columns.animation.kind.replace('_', '-').capitalize()}. {columns.title(hop)}"
        captions = columns.animation.frames[hop].caption, *columns.notes
        Picture(svg.captioned(columns.picture(hop), title, *captions)).save(path)


def play(kind: str, ranks: int | Sequence[Any] = 4, *, reduction: str = "sum") -> Player:
    """Watch a collective hop by hop. `ranks` is their number, or a list of each one's values."""
    kind = str(kind).replace("-", "_")
    if kind not in KINDS:
        raise LayoutError(f"The player knows {', '.join(KINDS)}.{suggest(kind, KINDS)}")
    if reduction not in REDUCTIONS:
        raise LayoutError(f"{reduction!r:.60} is not a reduction; use {', '.join(REDUCTIONS)}.")
    count = ranks if isinstance(ranks, int) else len(ranks)
    if not 2 <= count <= MOST_RANKS:
        raise LayoutError(f"The player shows 2 to {MOST_RANKS} ranks, not {count}.")
    if isinstance(ranks, int):
        chunks = example_chunks(kind, count, _FLOAT32_BYTES)
    else:
        held = [torch.as_tensor(values, dtype=torch.float64) for values in ranks]
        if "reduce" in kind and len({values.shape for values in held}) > 1:
            shapes = ", ".join(str(list(values.shape)) for values in held)
            raise LayoutError(f"To be reduced, the ranks' values need one shape; got {shapes}.")
        chunks = [
            [chunk_of(values, rank)] if kind == "all_gather" else chunks_of(values, rank, count)
            for rank, values in enumerate(held)
        ]
        # They are sent as float32, and added up in float64 so that typed decimals stay as typed.
        chunks = [
            [dataclasses.replace(each, bytes=each.bytes / 2) for each in own] for own in chunks
        ]
    return Player(RankColumns(ring(kind, chunks, reduction), Mesh(ring=count), range(count)))
