"""What every rank holds after each hop of a collective. Plain numbers; no torch."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

Slot = tuple[int, int]  # A rank's position in the group, and a row of its buffer.

_COMBINE: dict[str, Callable[[float, float], float]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "max": max,
    "min": min,
}


@dataclass(frozen=True, slots=True)
class Chunk:
    values: tuple[float, ...]  # Its first few elements.
    bytes: float
    sources: frozenset[int]  # The ranks whose data is in it.


class Flight(NamedTuple):
    start: Slot
    end: Slot
    piece: Chunk


@dataclass(frozen=True)
class Frame:
    held: dict[Slot, Chunk]
    caption: str
    flights: tuple[Flight, ...] = ()  # What has just arrived.
    sent: tuple[float, ...] = ()  # Bytes that each rank has sent so far.


@dataclass(frozen=True)
class Animation:
    kind: str
    reduction: str | None
    rows: tuple[str, ...]
    frames: tuple[Frame, ...]

    @property
    def ranks(self) -> int:
        return len(self.frames[0].sent)


class _Reel:
    def __init__(self, held: dict[Slot, Chunk], ranks: int, caption: str) -> None:
        self.ranks, self.frames = ranks, [Frame(held, caption, sent=(0,) * ranks)]

    def hop(
        self, moves: Sequence[tuple[Slot, Slot]], caption: str, reduction: str | None, copy: bool
    ) -> None:
        before = self.frames[-1]
        flights = tuple(Flight(start, end, before.held[start]) for start, end in moves)
        held, sent = dict(before.held), list(before.sent)
        for start, end, piece in flights:
            sent[start[0]] += piece.bytes * (start[0] != end[0])
            if not copy:
                del held[start]
        for _, end, piece in flights:
            held[end] = self._combined(piece, held[end], reduction) if reduction else piece
        self.frames.append(Frame(held, caption, flights, tuple(sent)))

    def _combined(self, one: Chunk, other: Chunk, reduction: str) -> Chunk:
        sources = one.sources | other.sources
        values = tuple(map(_COMBINE[reduction], one.values, other.values))
        if reduction == "avg" and len(sources) == self.ranks:
            values = tuple(value / self.ranks for value in values)
        return replace(one, values=values, sources=sources)

    def around(self, lag: int) -> list[tuple[Slot, Slot]]:
        """Each rank passes to the next the piece that is `lag` behind its own."""
        rows = [(rank - lag) % self.ranks for rank in range(self.ranks)]
        return [((rank, row), ((rank + 1) % self.ranks, row)) for rank, row in enumerate(rows)]

    def scatter(self, reduction: str) -> None:
        verb = {"sum": "adds", "avg": "adds", "prod": "multiplies in"}.get(reduction, "compares")
        for lag in range(1, self.ranks):
            caption = f"Each rank passes one piece to the next, which {verb} its own."
            if lag == self.ranks - 1:
                caption = "After this hop, each rank has one piece with every rank's part in it."
            self.hop(self.around(lag), caption, reduction, copy=False)

    def gather(self) -> None:
        for lag in range(self.ranks - 1):
            caption = "Each rank passes on the piece that it has just received."
            if lag == self.ranks - 2:
                caption = "After this hop, every rank has every piece."
            elif lag == 0:
                caption = "Each rank sends a copy of its piece to the next."
            self.hop(self.around(lag), caption, None, copy=True)


def ring(kind: str, pieces: Sequence[Sequence[Chunk]], reduction: str = "sum") -> Animation:
    """`pieces[r][p]` is rank r's piece number p; for an all-gather, its only one."""
    ranks = len(pieces)
    rows = tuple(f"piece {row}" for row in range(ranks))
    if kind == "all_gather":
        held = {(rank, rank): own[0] for rank, own in enumerate(pieces)}
        reel = _Reel(held, ranks, "Each rank has one piece of the tensor.")
        reel.gather()
        return Animation(kind, None, rows, tuple(reel.frames))
    held = {(rank, row): piece for rank, own in enumerate(pieces) for row, piece in enumerate(own)}
    if kind == "all_to_all":
        return _all_to_all(held, ranks)
    reel = _Reel(held, ranks, f"Each rank has its own part of every piece of the {reduction}.")
    reel.scatter(reduction)
    if kind == "all_reduce":
        reel.gather()
    return Animation(kind, reduction, rows, tuple(reel.frames))


def _all_to_all(held: dict[Slot, Chunk], ranks: int) -> Animation:
    reel = _Reel(held, ranks, "Each rank has a piece for every rank, itself included.")
    for ahead in range(1, ranks):
        moves = [
            ((rank, (rank + step) % ranks), ((rank + step) % ranks, ranks + rank))
            for step in ([0, 1] if ahead == 1 else [ahead])
            for rank in range(ranks)
        ]
        whom = "the next rank, and keeps its own" if ahead == 1 else f"the rank {ahead} ahead"
        reel.hop(moves, f"Each rank sends a piece straight to {whom}.", None, copy=False)
    rows = [f"{way} {rank}" for way in ("for", "from") for rank in range(ranks)]
    return Animation("all_to_all", None, tuple(rows), tuple(reel.frames))


def direct(kind: str, shards: Sequence[Chunk | None], receivers: Sequence[int]) -> Animation:
    """Each rank that has a shard gives it whole to its receiver, in one hop."""
    held = {(rank, 0): shard for rank, shard in enumerate(shards) if shard is not None}
    reel = _Reel(held, len(shards), "Each shard has one rank to go to.")
    moves = [((rank, 0), (receivers[rank], 1)) for rank, _ in held]
    reel.hop(moves, "One hop takes every shard there.", None, copy=False)
    return Animation(kind, None, ("before", "after"), tuple(reel.frames))
