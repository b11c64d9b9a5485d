"""A tensor map as plain data: the pieces of each dimension and the devices that hold them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hp_explore.layout import Axis, Layout, Split
from hp_explore.layout.split import axes_of, piece_lengths, ways, without
from hp_explore.views.layout.devices import (
    Positions,
    digits,
    first_place,
    nth_positions,
    place_stride,
    sample,
)

_MOST_DEVICES_SCANNED = 256


@dataclass(frozen=True, slots=True)
class Piece:
    """A range of a dimension's indices, on the devices at `positions`; None if it is not drawn."""

    indices: range
    positions: Positions | None


@dataclass(frozen=True, slots=True)
class Holders:
    """The devices that hold one cell: a row per replica, and an entry per term of a partial sum.

    A long row or list of rows has None for what is left out.
    """

    rows: list[list[int | None] | None]
    replicas: int
    terms: int

    @property
    def places(self) -> list[int]:
        return [place for row in self.rows if row for place in row if place is not None]

    def shifted(self, by: int) -> "Holders":
        rows = [row and [None if at is None else at + by for at in row] for row in self.rows]
        return Holders(rows, self.replicas, self.terms)


def pieces_of(size: int, split: Split, most: int, head: int = 3) -> list[Piece]:
    """The dimension's pieces that are not empty, in global order; past `most`, a sample."""
    counts = [term.size if isinstance(term, Axis) else term.number for term in split]
    pieces: list[Piece] = []
    reached = 0
    for index in sample(math.prod(counts), most, head):
        piece = None if index is None else _piece(size, split, digits(index, counts))
        if piece and piece.indices:
            if piece.indices.start > reached:
                pieces.append(Piece(range(reached, piece.indices.start), None))
            pieces.append(piece)
            reached = piece.indices.stop
    return [*pieces, Piece(range(reached, size), None)] if reached < size else pieces


def _piece(size: int, split: Split, chosen: Sequence[int]) -> Piece:
    run, positions, mirrored = range(size), [], False
    for term, digit in zip(split, chosen, strict=True):
        if isinstance(term, Axis):
            step = -(-len(run) // term.size)
            run = run[step * digit : step * (digit + 1)]
            positions.append((term, term.size - 1 - digit if mirrored else digit))
        elif term.sizes:
            run = run[sum(term.sizes[:digit]) :][: term.sizes[digit]]
        else:
            step, mirrored = len(run) // term.number, mirrored or (term.zigzag and digit > 0)
            run = run[step * digit : step * (digit + 1)]
    return Piece(run, tuple(positions))


def replica_axes(layout: Layout, on: Positions = ()) -> tuple[Axis, ...]:
    """The axes, or parts of axes, along which a tensor is replicated."""
    mesh = layout.mesh
    every = (mesh.axis(name) for name, size in mesh.shape.items() if size > 1)
    return without(every, (*layout.axes, *(axis for axis, _ in on)))


def holders_of(layout: Layout, positions: Positions, on: Positions = ()) -> Holders:
    """The holders of the cell at `positions`. `on` keeps the tensor to a pipeline stage."""
    return _first_holders(layout, on).shifted(first_place(layout.mesh, positions))


@functools.lru_cache(maxsize=256)
def _first_holders(layout: Layout, on: Positions) -> Holders:
    mesh, replicating = layout.mesh, replica_axes(layout, on)
    partial = sorted(
        (axis for axis, _ in layout.partials), key=lambda axis: -place_stride(mesh, axis)
    )
    replicas, terms = ways(replicating), ways(partial)
    first = first_place(mesh, on)

    def row(replica: int) -> list[int | None]:
        start = first + first_place(mesh, nth_positions(replicating, replica))
        return [
            None if index is None else start + first_place(mesh, nth_positions(partial, index))
            for index in sample(terms, 4, head=2)
        ]

    shown = sample(replicas, 8 if terms == 1 else 4, head=2)
    return Holders(
        [None if replica is None else row(replica) for replica in shown], replicas, terms
    )


def empty_places(layout: Layout, shape: Sequence[int], on: Positions = ()) -> list[int] | None:
    """The places that the split leaves with nothing; None if too many devices to look at."""
    splits = zip(shape, layout.dims, strict=True)
    if 0 in shape or not any(
        axes_of(split) and 0 in (piece_lengths(n, split) or ()) for n, split in splits
    ):
        return []
    if layout.mesh.size > _MOST_DEVICES_SCANNED:
        return None
    return [
        place
        for place, rank in enumerate(layout.mesh.ranks)
        if 0 in layout.local_shape(shape, rank)
        and all(axis.position(layout.mesh.coordinates(rank)) == at for axis, at in on)
    ]


def nominal_shape(layout: Layout) -> tuple[int, ...]:
    """A shape for drawing a layout that has no tensor: the smallest that it shards evenly."""

    def length(split: Split) -> int:
        if not split:
            return 1
        term = split[0]
        if isinstance(term, Axis):
            return term.size * length(split[1:])
        return sum(term.sizes) or term.number * length(split[1:])

    return tuple(map(length, layout.dims))
