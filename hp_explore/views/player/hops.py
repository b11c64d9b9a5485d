"""What every rank holds after each hop of a collective. Plain numbers; no torch."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

BufferSlot = tuple[int, int]  # A rank's position in the group, and a row of its buffer.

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


class Transfer(NamedTuple):
    start: BufferSlot
    end: BufferSlot
    chunk: Chunk


@dataclass(frozen=True)
class Frame:
    held: dict[BufferSlot, Chunk]
    caption: str
    transfers: tuple[Transfer, ...] = ()  # What has just arrived.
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


class _FrameBuilder:
    def __init__(self, held: dict[BufferSlot, Chunk], ranks: int, caption: str) -> None:
        self.ranks, self.frames = ranks, [Frame(held, caption, sent=(0,) * ranks)]

    def hop(
        self,
        sends: Sequence[tuple[BufferSlot, BufferSlot]],
        caption: str,
        reduction: str | None,
        copy: bool,
    ) -> None:
        before = self.frames[-1]
        transfers = tuple(Transfer(start, end, before.held[start]) for start, end in sends)
        held, sent = dict(before.held), list(before.sent)
        for start, end, chunk in transfers:
            sent[start[0]] += chunk.bytes * (start[0] != end[0])
            if not copy:
                del held[start]
        for _, end, chunk in transfers:
            held[end] = self._combined(chunk, held[end], reduction) if reduction else chunk
        self.frames.append(Frame(held, caption, transfers, tuple(sent)))

    def _combined(self, one: Chunk, other: Chunk, reduction: str) -> Chunk:
        sources = one.sources | other.sources
        values = tuple(map(_COMBINE[reduction], one.values, other.values))
        if reduction == "avg" and len(sources) == self.ranks:
            values = tuple(value / self.ranks for value in values)
        return replace(one, values=values, sources=sources)

    def around(self, lag: int) -> list[tuple[BufferSlot, BufferSlot]]:
        """Each rank passes to the next the chunk that is `lag` behind its own."""
        rows = [(rank - lag) % self.ranks for rank in range(self.ranks)]
        return [((rank, row), ((rank + 1) % self.ranks, row)) for rank, row in enumerate(rows)]

    def scatter(self, reduction: str) -> None:
        verb = {"sum": "adds", "avg": "adds", "prod": "multiplies in"}.get(reduction, "compares")
        for lag in range(1, self.ranks):
            caption = f"Each rank passes one chunk to the next, which {verb} its own."
            if lag == self.ranks - 1:
                caption = "After this hop, each rank has one chunk that is fully reduced."
            self.hop(self.around(lag), caption, reduction, copy=False)

    def gather(self) -> None:
        for lag in range(self.ranks - 1):
            caption = "Each rank passes on the chunk that it has just received."
            if lag == self.ranks - 2:
                caption = "After this hop, every rank has every chunk."
            elif lag == 0:
                caption = "Each rank sends a copy of its chunk to the next."
            self.hop(self.around(lag), caption, None, copy=True)


def ring(kind: str, chunks: Sequence[Sequence[Chunk]], reduction: str = "sum") -> Animation:
    """A ring collective. `chunks[r][p]` is rank r's chunk p; for an all-gather, its only one."""
    ranks = len(chunks)
    rows = tuple(f"chunk {row}" for row in range(ranks))
    if kind == "all_gather":
        held = {(rank, rank): own[0] for rank, own in enumerate(chunks)}
        builder = _FrameBuilder(held, ranks, "Each rank has one chunk of the tensor.")
        builder.gather()
        return Animation(kind, None, rows, tuple(builder.frames))
    held = {(rank, row): chunk for rank, own in enumerate(chunks) for row, chunk in enumerate(own)}
    if kind == "all_to_all":
        return _all_to_all(held, ranks)
    builder = _FrameBuilder(held, ranks, f"Each rank has a partial {reduction} of every chunk.")
    builder.scatter(reduction)
    if kind == "all_reduce":
        builder.gather()
    return Animation(kind, reduction, rows, tuple(builder.frames))


def _all_to_all(held: dict[BufferSlot, Chunk], ranks: int) -> Animation:
    builder = _FrameBuilder(held, ranks, "Each rank has a chunk for every rank, itself included.")
    for ahead in range(1, ranks):
        sends = [
            ((rank, (rank + step) % ranks), ((rank + step) % ranks, ranks + rank))
            for step in ([0, 1] if ahead == 1 else [ahead])
            for rank in range(ranks)
        ]
        whom = "the next rank, and keeps its own" if ahead == 1 else f"the rank {ahead} ahead"
        builder.hop(sends, f"Each rank sends a chunk straight to {whom}.", None, copy=False)
    rows = [f"{way} {rank}" for way in ("for", "from") for rank in range(ranks)]
    return Animation("all_to_all", None, tuple(rows), tuple(builder.frames))


def direct(kind: str, shards: Sequence[Chunk | None], receivers: Sequence[int]) -> Animation:
    """A collective of one hop, in which each shard goes straight to its receiver."""
    held = {(rank, 0): shard for rank, shard in enumerate(shards) if shard is not None}
    builder = _FrameBuilder(held, len(shards), "Each shard has one rank to go to.")
    sends = [((rank, 0), (receivers[rank], 1)) for rank, _ in held]
    builder.hop(sends, "One hop takes every shard there.", None, copy=False)
    return Animation(kind, None, ("before", "after"), tuple(builder.frames))


def passed_round(shards: Sequence[Chunk], hops: int) -> Animation:
    """Each rank passes on what it has, `hops` times. Row `p` is for the shard of rank `p`."""
    held = {(rank, rank): shard for rank, shard in enumerate(shards)}
    builder = _FrameBuilder(held, len(shards), "Each rank starts with its own block.")
    for lag in range(hops):
        caption = "Each rank works on the block that it has, and passes it to the next."
        if lag == len(shards) - 2:
            caption = "After this hop, every rank has met every block, and has kept none."
        builder.hop(builder.around(lag), caption, None, copy=False)
    rows = tuple(f"chunk {row}" for row in range(len(shards)))
    return Animation("permute", None, rows, tuple(builder.frames))


def borders_sent(borders: Sequence[Chunk], before: bool, after: bool) -> Animation:
    """A halo exchange, in which ranks lend their last rows ahead and their first rows back."""
    ranks = len(borders)
    held = {(rank, row): each for rank, each in enumerate(borders) for row in (0, 1)}
    builder = _FrameBuilder(held, ranks, "A window at the edge of a shard reaches into the next.")
    if before:
        sends = [((rank, 1), (rank + 1, 2)) for rank in range(ranks - 1)]
        builder.hop(sends, "Each rank lends its last rows to the next.", None, copy=True)
    if after:
        sends = [((rank, 0), (rank - 1, 3)) for rank in range(1, ranks)]
        builder.hop(sends, "Each rank lends its first rows to the one before.", None, copy=True)
    rows = ("first rows", "last rows", "halo before", "halo after")
    return Animation("permute", None, rows, tuple(builder.frames))
