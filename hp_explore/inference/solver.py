"""The one solver: from a rule and the operands' layouts to the cheapest way to run the call.

Where the operands agree, their splits are simply merged. Otherwise the solver starts from each
operand's own splits and improves the best start one mesh axis at a time.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hp_explore.inference.choice import Choice, Passes, evenly, factor_splits, may_pass, realise
from hp_explore.layout import Axis, Layout, Mesh, Split, route
from hp_explore.layout.route import price
from hp_explore.layout.split import axes_of, cut_axes, tidy, ways
from hp_explore.rules.rule import Linear, Rule

# Arithmetic that takes as long as sending one byte, on current accelerators.
FLOPS_PER_BYTE = 2000

State = tuple[dict[str, Split], dict[Axis, tuple[str, Linear]]]


class Outlook(NamedTuple):
    """What is known of the rest of the program."""

    wanted: tuple[Layout | None, ...] = ()  # Per result, the layout that a later pin asks for.
    settles: bool = False  # A pending result would have to be reduced later anyway.
    may_invent: bool = True  # An axis may move to a dimension where nothing had it.
    stored: frozenset[int] = frozenset()  # Parameters: not moved just to save a later move.
    reduce_now: frozenset[int] = frozenset()  # Operands that several calls need reduced.


@functools.lru_cache(maxsize=16384)
def solve(rule: Rule, mesh: Mesh, held: tuple[tuple[Layout, ...], ...], outlook: Outlook) -> Choice:
    """`held` has, per operand, its layout and then any others in which it already exists."""
    return _Search(rule, mesh, held, outlook).best()


def move_price(source: Layout, target: Layout, shape: tuple[int, ...], itemsize: int) -> float:
    return 0 if source == target else price(route(source, target, shape), shape, itemsize)


class _Search:
    def __init__(
        self, rule: Rule, mesh: Mesh, held: tuple[tuple[Layout, ...], ...], outlook: Outlook
    ) -> None:
        self.rule, self.mesh, self.held, self.outlook = rule, mesh, held, outlook
        self.like = [layouts[0] for layouts in held]
        self.fixed: dict[int, Layout] = {}
        self.seen: dict[object, tuple[float, Choice | None]] = {}
        op = rule.op
        offers = list(map(factor_splits, rule.operands, op.operands, self.like))
        for dims, result, layout in zip(rule.results, op.results, outlook.wanted, strict=False):
            if layout is not None:
                offers.append(factor_splits(dims, result, layout))
        self.axes = [axis for layout in self.like for axis in layout.axes]
        offered = [axis for offer in offers for split in offer.values() for axis in axes_of(split)]
        self.parts = [axis for axis in self.axes + offered if axis.size < axis.full_size]
        self.offers = [
            {f: self._in_parts(f, split) for f, split in offer.items() if f in rule.splittable}
            for offer in offers
        ]
        self.passable = [
            (part, reduction, group)
            for index, layout in enumerate(self.like)
            if index not in outlook.reduce_now
            for axis, reduction in layout.pending
            for group in rule.linear_in
            if index in group.operands and may_pass(rule, reduction, group)
            for part in axes_of(cut_axes((axis,), self.parts))
        ]

    def _in_parts(self, factor: str, split: Split) -> Split:
        if self.parts and evenly(self.rule, factor, split):
            return cut_axes(split, self.parts)
        return split

    def best(self) -> Choice:
        operands = range(len(self.held))
        merged = self._merged(operands)
        choice = realise(self.rule, self.mesh, *merged, self.like)
        if choice is not None and self._moves(choice) == 0:
            if self._later(choice) == 0:
                return choice
            self.fixed = {index: choice.operands[index] for index in self.outlook.stored}
        everyone = range(len(self.offers))
        starts = [merged, *(self._merged([first, *everyone]) for first in everyone), ({}, {})]
        state = min(starts, key=self._price)
        axes = axes_of(cut_axes(self.axes, self.parts))
        improved = True
        while improved:
            improved = False
            for axis in dict.fromkeys(axes):
                trial = min(self._alternatives(state, axis), key=self._price)
                if self._price(trial) < self._price(state):
                    state, improved = trial, True
        choice = self._evaluated(state)[1]
        assert choice is not None, "gathering everything is always possible"
        return choice

    def _merged(self, order: Sequence[int]) -> State:
        """The offers in this order, each taken as far as it fits with those before it."""
        splits: dict[str, Split] = {}
        taken: list[Axis] = []
        for index in order:
            for factor, split in self.offers[index].items():
                length = len(splits.get(factor, ()))
                if split[:length] != splits.get(factor, ()):
                    continue
                for end, term in enumerate(split[length:], length + 1):
                    if isinstance(term, Axis):
                        if any(map(term.overlaps, taken)):
                            break
                        taken.append(term)
                        splits[factor] = split[:end]
        passes = {}
        for axis, reduction, group in self.passable:
            if not any(map(axis.overlaps, taken)):
                taken.append(axis)
                passes[axis] = (reduction, group)
        return splits, passes

    def _alternatives(self, state: State, axis: Axis) -> Iterator[State]:
        splits, passes = bare = _without(state, (axis,))
        yield bare
        offered = False
        for offer in self.offers:
            for factor, split in offer.items():
                if axis in split:
                    offered = True
                    for prefix in dict.fromkeys([split, split[: split.index(axis) + 1]]):
                        others, kept = _without(state, axes_of(prefix))
                        yield others | {factor: prefix}, kept
                    yield splits | {factor: (*splits.get(factor, ()), axis)}, passes
        for passable, reduction, group in self.passable:
            if passable == axis:
                yield splits, passes | {axis: (reduction, group)}
        placed = offered and any(axis in split for split in state[0].values())
        if self.outlook.may_invent and not (placed and self._stays(state, axis)):
            for factor in self.rule.splittable:
                split = (*splits.get(factor, ()), axis)
                # A new split must not leave ranks idle, nor a reduction that nobody pays for.
                roomy = ways(split) <= self.rule.sizes.get(factor, 0)
                if roomy and factor not in self.rule.reductions:
                    yield splits | {factor: split}, passes

    def _stays(self, state: State, axis: Axis) -> bool:
        """Whether every operand that uses `axis` keeps it where it is."""
        choice = self._evaluated(state)[1]
        return choice is not None and all(
            [axis in split for split in now.dims] == [axis in split for split in then.dims]
            for now, then in zip(self.like, choice.operands, strict=True)
            if axis in now.axes
        )

    def _price(self, state: State) -> float:
        return self._evaluated(state)[0]

    def _evaluated(self, state: State) -> tuple[float, Choice | None]:
        key = (frozenset(state[0].items()), tuple(state[1].items()))
        if key not in self.seen:
            choice = realise(self.rule, self.mesh, *state, self.like)
            total = math.inf
            if choice and all(choice.operands[i] == layout for i, layout in self.fixed.items()):
                total = self._moves(choice) + self._later(choice)
                total += total and self._work(choice)
            self.seen[key] = (total, choice)
        return self.seen[key]

    def _moves(self, choice: Choice) -> float:
        total = 0.0
        for operand, held, needed in zip(
            self.rule.op.operands, self.held, choice.operands, strict=True
        ):
            if needed.pending and operand.index not in self.rule.addends:
                # Padding a shard into a summand would only hide its gather in a later reduction.
                split = held[0].split_axes
                if any(axis.overlaps(other) for axis, _ in needed.pending for other in split):
                    return math.inf
            size = operand.dtype.itemsize
            total += min(move_price(layout, needed, operand.shape, size) for layout in held)
        return total

    def _later(self, choice: Choice) -> float:
        total = 0.0
        wanted = self.outlook.wanted or (None,) * len(choice.results)
        for result, layout, goal in zip(self.rule.op.results, choice.results, wanted, strict=True):
            if goal is None and self.outlook.settles:
                goal = layout.with_pending()
            if goal is not None:
                total += move_price(layout, goal, result.shape, result.dtype.itemsize)
        return total

    def _work(self, choice: Choice) -> float:
        """The arithmetic on one rank. Between equal moves, it favours the one that divides it."""
        op = self.rule.op
        flops = max(self.rule.flops, *(tensor.numel for tensor in op.operands + op.results), 1)
        # A full-size tensor that must first be made a summand is better reduced before the call.
        padded = sum(
            operand.numel
            for operand, now, then in zip(op.operands, self.like, choice.operands, strict=True)
            if len(then.pending) > len(now.pending) and operand.index not in self.rule.addends
        )
        return (flops / ways(choice.split_axes) + padded) / FLOPS_PER_BYTE


def _without(state: tuple[dict[str, Split], Passes], axes: Sequence[Axis]) -> State:
    def clashes(term: object) -> bool:
        return isinstance(term, Axis) and any(map(term.overlaps, axes))

    splits = {
        factor: tidy(term for term in split if not clashes(term))
        for factor, split in state[0].items()
    }
    passes = {axis: how for axis, how in state[1].items() if not clashes(axis)}
    return {factor: split for factor, split in splits.items() if split}, passes
