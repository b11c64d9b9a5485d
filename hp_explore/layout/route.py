"""The cheapest way from one layout to another.

A route shrinks the tensor first (slices, then reduce-scatters), all-reduces the rest,
and then exchanges data once: in that exchange each rank receives only what it lacks.
"""

import functools
import itertools
from collections.abc import Sequence

from hp_explore.layout.hop import Hop, shared_length
from hp_explore.layout.layout import Layout, reduction_runs
from hp_explore.layout.split import (
    Axis,
    Blocks,
    Split,
    as_group,
    axes_of,
    blocks_of,
    cut_axes,
    is_even,
    join_axes,
    tidy,
    ways,
)

Route = tuple[Hop, ...]

# Starting a collective takes about as long as sending this many bytes over a fast link.
LATENCY_BYTES = 1 << 20


@functools.lru_cache(maxsize=16384)
def route(source: Layout, target: Layout, shape: tuple[int, ...]) -> Route:
    """The hops from `source` to `target` for a tensor of `shape`; none if they mean the same."""
    if source == target:
        return ()
    parts = tuple(axis for axis in source.axes + target.axes if axis.is_part)
    here, goal = _comparable(source, shape, parts), _comparable(target, shape, parts)
    return _Walk(here, goal, shape, parts).hops()


def price(hops: Route, shape: Sequence[int], itemsize: float) -> float:
    """What a route costs, in bytes: those that it sends, and a charge for each collective."""
    return sum(
        LATENCY_BYTES + hop.elements(shape, exact=False) * itemsize
        for hop in hops
        if hop.communicates
    )


@functools.lru_cache(maxsize=16384)
def reshard_cost(source: Layout, target: Layout, shape: tuple[int, ...], itemsize: float) -> float:
    return price(route(source, target, shape), shape, itemsize)


def _comparable(layout: Layout, shape: tuple[int, ...], parts: tuple[Axis, ...]) -> Layout:
    """The same layout in a spelling where equal meaning gives equal terms."""
    dims = tuple(map(_comparable_split, shape, layout.dims, itertools.repeat(parts)))
    partials = tuple(
        (part, reduction)
        for axis, reduction in layout.partials
        if axis.size > 1
        for part in axes_of(cut_axes((axis,), parts))
    )
    is_same = (dims, partials) == (layout.dims, layout.partials)
    return layout if is_same else Layout(layout.mesh, dims, partials)


@functools.lru_cache(maxsize=4096)
def _comparable_split(size: int, split: Split, parts: tuple[Axis, ...]) -> Split:
    split = tidy(
        blocks_of(term.sizes) if isinstance(term, Blocks) and term.sizes else term
        for term in split
        if isinstance(term, Blocks) or term.size > 1
    )
    return cut_axes(split, parts) if parts and is_even(size, split) else split


class _Walk:
    """Goes from `here` to `goal`, and notes each hop."""

    def __init__(
        self, here: Layout, goal: Layout, shape: tuple[int, ...], parts: tuple[Axis, ...]
    ) -> None:
        self.here, self.goal, self.shape, self.parts = here, goal, shape, parts
        self.taken: list[Hop] = []

    def hops(self) -> Route:
        self._slice()
        if self.here.partials:
            self._reduce()
        self._exchange()
        self._slice()
        if self.goal.partials:
            self._make_partial()
        return tuple(self.taken)

    def _go(
        self, kind: str, axes: Sequence[Axis], to: Layout, reduction: str | None = None
    ) -> None:
        group, source, target = tuple(axes), self.here, to
        if self.parts:
            group, source, target = axes_of(join_axes(group)), self._spelt(source), self._spelt(to)
        self.taken.append(Hop(kind, group, source, target, reduction))
        self.here = to

    def _with_dims(self, dims: Sequence[Split]) -> Layout:
        return Layout(self.here.mesh, tuple(dims), self.here.partials)

    def _spelt(self, layout: Layout) -> Layout:
        dims = zip(self.shape, layout.dims, strict=True)
        joined = tuple(join_axes(split) if is_even(n, split) else split for n, split in dims)
        return Layout(layout.mesh, joined, layout.partials)

    def _grown(self, busy: Sequence[Axis]) -> tuple[list[Split], list[Axis]]:
        """Each dimension split further towards the goal, as far as no `busy` axis is needed."""
        dims, added = list(self.here.dims), []
        for dim, (now, wanted) in enumerate(zip(self.here.dims, self.goal.dims, strict=True)):
            if wanted[: len(now)] != now:
                continue
            for index in range(len(now), len(wanted)):
                term = wanted[index]
                if isinstance(term, Axis):
                    if any(map(term.overlaps, busy)):
                        break
                    dims[dim] = wanted[: index + 1]
                    added.append(term)
        return dims, added

    def _slice(self) -> None:
        if self.here.dims == self.goal.dims:
            return
        dims, added = self._grown(self.here.axes)
        if added:
            self._go("slice", added, self._with_dims(dims))

    def _reduce(self) -> None:
        partials, wanted = self.here.partials, self.goal.partials
        if self.here.with_partials(wanted) == self.here:
            return
        reductions = {reduction for _, reduction in partials + wanted}
        commute = len(reductions) == 1 or reductions == {"sum", "avg"}
        due = tuple(entry for entry in partials if not (commute and entry in wanted))
        for reduction, axes in reduction_runs(due):
            self._reduce_over(axes, reduction)

    def _reduce_over(self, axes: tuple[Axis, ...], reduction: str) -> None:
        def remaining(done: Sequence[Axis]) -> tuple[tuple[Axis, str], ...]:
            return tuple(entry for entry in self.here.partials if entry[0] not in done)

        mesh = self.here.mesh
        goal_dim = {term: dim for dim, split in enumerate(self.goal.dims) for term in split}
        scattered = [axis for axis in axes if axis in goal_dim]
        if scattered:
            dims, added = self._grown([axis for axis in self.here.axes if axis not in scattered])
            for axis in scattered:
                if axis not in added:
                    # Its place in the goal is not free yet; the exchange will put it there.
                    dims[goal_dim[axis]] += (axis,)
            to = Layout(mesh, tuple(dims), remaining(scattered))
            in_order = [axis for split in dims for axis in split if axis in scattered]
            self._go("reduce_scatter", in_order, to, reduction)
        if others := [axis for axis in axes if axis not in scattered]:
            self._go("all_reduce", others, self.here.with_partials(remaining(others)), reduction)
        self._slice()

    def _exchange(self) -> None:
        here, goal = self.here, self.goal
        if here.dims == goal.dims:
            return
        # Axes that become partial need no data: their ranks pad what they hold.
        padded: set[Axis] = set()
        if goal.partials and not here.partials and len(reduction_runs(goal.partials)) == 1:
            padded = {axis for axis, reduction in goal.partials if reduction != "avg"}
        leaving: list[Axis] = []
        arriving: list[Axis] = []
        dims = list(goal.dims)
        for dim, (now, wanted) in enumerate(zip(here.dims, goal.dims, strict=True)):
            if now == wanted:
                continue
            shared = shared_length(now, wanted)
            if shared == len(wanted) and padded.issuperset(axes_of(now[shared:])):
                dims[dim] = now
                continue
            leaving += axes_of(now[shared:])
            arriving += axes_of(wanted[shared:])
        if not leaving:
            return
        to = self._with_dims(dims)
        if not arriving:
            self._go("all_gather", leaving, to)
        elif self._same_pieces(to) and _independent(both := set(leaving + arriving)):
            self._go("permute", as_group(both), to)
        else:
            self._go("all_to_all", leaving, to)

    def _same_pieces(self, other: Layout) -> bool:
        """Whether both layouts have the same shards, only on different ranks."""
        return all(
            now == wanted
            or (
                ways(now) == ways(wanted)
                and size % ways(now) == 0
                and not any(isinstance(term, Blocks) for term in now + wanted)
            )
            for size, now, wanted in zip(self.shape, self.here.dims, other.dims, strict=True)
        )

    def _make_partial(self) -> None:
        new = tuple(entry for entry in self.goal.partials if entry not in self.here.partials)
        # The reduction that applies last is introduced first.
        for reduction, axes in reversed(reduction_runs(new)):
            partials = (*((axis, reduction) for axis in axes), *self.here.partials)
            self._go("pend", axes, Layout(self.here.mesh, self.goal.dims, partials), reduction)


def _independent(axes: set[Axis]) -> bool:
    return not any(one.overlaps(other) for one, other in itertools.combinations(axes, 2))
