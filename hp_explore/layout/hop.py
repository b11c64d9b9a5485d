"""One step of a route between layouts, and the bytes that it sends."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hp_explore.layout.layout import Layout
from hp_explore.layout.split import Axis, Split, as_group, axes_of, segments, ways

LOCAL_KINDS = frozenset({"slice", "pend"})

# Past this many sender-receiver pairs, an irregular exchange is bounded instead of counted.
_MOST_PAIRS_COUNTED = 4096


@dataclass(frozen=True, slots=True)
class Hop:
    """One step from `source` to `target`, within each group `mesh.group(rank, axes)`.

    - `slice`: each rank keeps a part of what it holds.
    - `pend`: each rank makes what it holds a partial result of `reduction`, by filling in the
      reduction's neutral element wherever another rank of the group contributes.
    - `all_reduce`, `reduce_scatter`: the group's tensors are combined by `reduction`, and each
      rank gets the part of the result that `target` gives it.
    - `all_gather`, `all_to_all`: the group's members hold disjoint parts, and each rank gets from
      each member what `target` gives it of that member's part.
      An `all_to_all` that leaves the layout as it is sends rows to experts, taken to be even.
    - `permute`: each rank gets one member's entire shard, see `sender`.
      One that leaves the layout as it is stands for a shift between neighbours, inside a call.
    """

    kind: str
    axes: tuple[Axis, ...]
    source: Layout
    target: Layout
    reduction: str | None = None

    @property
    def communicates(self) -> bool:
        return self.kind not in LOCAL_KINDS

    def sender(self, rank: int) -> int:
        """The rank whose shard `rank` gets in a `permute`. Each rank sends exactly once."""
        mesh = self.source.mesh
        group = mesh.group(rank, self.axes)
        holds = {member: _piece(self.source, member) for member in group}
        wants = {member: _piece(self.target, member) for member in group}
        if holds[rank] == wants[rank]:
            return rank
        moving = [member for member in group if holds[member] != wants[member]]
        takers = [member for member in moving if wants[member] == wants[rank]]
        givers = [member for member in moving if holds[member] == wants[rank]]
        return givers[takers.index(rank)]

    def elements(self, shape: Sequence[int], *, exact: bool = True) -> float:
        """Elements that the busiest device sends. `exact=False` bounds irregular exchanges."""
        if not self.communicates:
            return 0
        members = ways(self.axes)
        if self.kind == "all_gather":
            return math.prod(self.target.local_shape(shape)) * (members - 1) / members
        held = math.prod(self.source.local_shape(shape))
        if self.kind == "permute":
            return held
        if self.kind == "all_reduce":
            return 2 * held * (members - 1) / members
        if self.kind == "reduce_scatter":
            if ways(self.target.split_axes) == ways(self.source.split_axes) * members:
                return held * (members - 1) / members
            # The target is sharded on other axes too, and what no member keeps is not sent.
            return math.prod(self.target.local_shape(shape)) * (members - 1)
        if self.source == self.target or self._is_transpose():
            return held * (members - 1) / members
        if exact:
            involved = {axis.name: axis.full_size for axis in self.axes + self._new_axes()}
            if math.prod(involved.values()) * members <= _MOST_PAIRS_COUNTED:
                return _counted_once(self, tuple(shape), tuple(involved.items()))
        kept = [axis for axis in self.target.split_axes if any(map(axis.overlaps, self.axes))]
        return held * min(members - 1, max(1, members / ways(kept)))

    def _new_axes(self) -> tuple[Axis, ...]:
        pairs = zip(self.source.dims, self.target.dims, strict=True)
        return axes_of([term for old, new in pairs for term in new[shared_length(old, new) :]])

    def _is_transpose(self) -> bool:
        """Whether the group's axes only change dimension: the textbook all-to-all."""
        pairs = zip(self.source.dims, self.target.dims, strict=True)
        nested = all(shared_length(old, new) == min(len(old), len(new)) for old, new in pairs)
        return nested and as_group(self._new_axes()) == as_group(self.axes)

    def _counted(self, shape: Sequence[int], involved: dict[str, int]) -> int:
        mesh = self.source.mesh
        origin = dict.fromkeys(mesh.shape, 0)
        places = [
            origin | dict(zip(involved, at, strict=True))
            for at in itertools.product(*map(range, involved.values()))
        ]

        pieces: dict[tuple[range, ...], int] = {}  # Many ranks have the same of one dimension.

        def along(size: int, split: Split) -> list[int]:
            names, found = [axis.name for axis in axes_of(split)], {}
            keys = [tuple(map(at.get, names)) for at in places]
            for key, at in dict(zip(keys, places, strict=True)).items():
                found[key] = pieces.setdefault(tuple(segments(size, split, at)), len(pieces))
            return [found[key] for key in keys]

        def boxes(layout: Layout) -> dict[int, tuple[int, ...]]:
            columns = map(along, shape, layout.dims)
            return dict(zip(ranks, zip(*columns, strict=True), strict=True))

        ranks = list(map(mesh.rank_at, places))
        holds, wants, runs = boxes(self.source), boxes(self.target), list(pieces)
        overlap = functools.cache(lambda one, other: _overlap(runs[one], runs[other]))
        most = 0
        while holds:
            group = mesh.group(next(iter(holds)), self.axes)
            # Per dimension and piece, how much of it each member wants.
            wanted = list(zip(*[wants[peer] for peer in group], strict=True))
            shares = functools.cache(lambda piece, by: [overlap(piece, other) for other in by])
            for position, rank in enumerate(group):
                sent = list(map(math.prod, zip(*map(shares, holds.pop(rank), wanted), strict=True)))
                most = max(most, sum(sent) - sent[position])
        return most


@functools.lru_cache(maxsize=1024)
def _counted_once(hop: Hop, shape: tuple[int, ...], involved: tuple[tuple[str, int], ...]) -> int:
    """Caches the count, which takes milliseconds and is the same for every layer."""
    return hop._counted(shape, dict(involved))


def shared_length(first: Split, second: Split) -> int:
    """How many leading terms two splits share, up to their last shared axis."""
    shared = 0
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            break
        if isinstance(one, Axis):
            shared = index + 1
    return shared


def _piece(layout: Layout, rank: int) -> tuple[int, ...]:
    """Which piece of each evenly sharded dimension `rank` holds."""
    at = layout.mesh.coordinates(rank)
    pieces = []
    for split in layout.dims:
        piece = 0
        for term in split:
            if isinstance(term, Axis):
                piece = piece * term.size + term.position(at)
        pieces.append(piece)
    return tuple(pieces)


def _overlap(first: Sequence[range], second: Sequence[range]) -> int:
    total = one = other = 0
    while one < len(first) and other < len(second):
        a, b = first[one], second[other]
        total += max(0, min(a.stop, b.stop) - max(a.start, b.start))
        one, other = (one + 1, other) if a.stop <= b.stop else (one, other + 1)
    return total
