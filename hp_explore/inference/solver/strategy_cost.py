"""What a call's strategies cost: their reshards now, those left for later, and their arithmetic."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hp_explore.inference.solver.strategy import Strategy, realise
from hp_explore.layout import Axis, Layout, Mesh, Split
from hp_explore.layout.route import reshard_cost
from hp_explore.layout.split import ways
from hp_explore.rules.rule import Linear, Rule

# Arithmetic that takes as long as sending one byte, on current accelerators.
FLOPS_PER_BYTE = 2000

# The split of each factor, and per axis the reduction that stays partial.
State = tuple[dict[str, Split], dict[Axis, tuple[str, Linear]]]
Held = tuple[tuple[Layout, ...], ...]


class PricingContext(NamedTuple):
    """What is known of the rest of the program."""

    wanted: tuple[Layout | None, ...] = ()  # Per result, the layout that a later pin asks for.
    reduced_later: bool = False  # A partial result would have to be reduced later anyway.
    may_shard_new_dims: bool = True  # An axis may shard a dimension that no operand has on it.
    stored: frozenset[int] = frozenset()  # Parameters: not resharded just to save a later one.
    reduce_now: frozenset[int] = frozenset()  # Operands that several calls need reduced.
    later_share: float = 1  # Of the result's bytes, those that a later reduction would send.


class Prices:
    """The costs of one call's states, in bytes. A state that cannot be had costs infinity."""

    def __init__(self, rule: Rule, mesh: Mesh, held: Held, context: PricingContext) -> None:
        self.rule, self.mesh, self.held, self.context = rule, mesh, held, context
        self.like = [layouts[0] for layouts in held]
        self.fixed: dict[int, Layout] = {}  # Operands that must end up in these layouts.
        self._strategies: dict[object, Strategy | None] = {}

    def strategy(self, state: State) -> Strategy | None:
        key = (frozenset(state[0].items()), *state[1].items())
        if key not in self._strategies:
            self._strategies[key] = realise(
                self.rule, self.mesh, *state, self.like, self.context.wanted
            )
        return self._strategies[key]

    def cheapest(
        self, states: Iterable[State], least: float = math.inf
    ) -> tuple[State | None, float]:
        """The first of the cheapest states, if it costs less than `least`, and what it costs."""
        best = None
        for state in states:
            total = self.reshards(state, least)
            if total < least:
                total += self.later(state)
                total += total and self.work(state)
                if total < least:
                    best, least = state, total
        return best, least

    def splits_of(self, state: State, operand: int) -> Sequence[Split]:
        return self._possible(state).operands[operand].dims

    def reshards(self, state: State, bound: float = math.inf) -> float:
        """What the operands' reshards cost. Counting may stop at `bound`."""
        strategy = self.strategy(state)
        if not strategy or any(strategy.operands[i] != layout for i, layout in self.fixed.items()):
            return math.inf
        total = 0.0
        for operand, held, needed in zip(
            self.rule.op.operands, self.held, strategy.operands, strict=True
        ):
            if needed.partials and operand.index not in self.rule.addends:
                # A shard padded to a partial sum only hides its gather in a later reduction.
                split = held[0].split_axes
                if any(axis.overlaps(other) for axis, _ in needed.partials for other in split):
                    return math.inf
            size = operand.dtype.itemsize
            total += min([reshard_cost(layout, needed, operand.shape, size) for layout in held])
            if total >= bound:
                break
        return total

    def later(self, state: State) -> float:
        """What it will cost to reshard the results for the calls and pins that follow."""
        if not self.context.reduced_later and not any(self.context.wanted):
            return 0
        total, made = 0.0, self._possible(state).results
        wanted = self.context.wanted or (None,) * len(made)
        for result, layout, goal in zip(self.rule.op.results, made, wanted, strict=True):
            if goal is None and self.context.reduced_later:
                size = result.dtype.itemsize * self.context.later_share
                total += reshard_cost(layout, layout.with_partials(), result.shape, size)
            elif goal is not None:
                total += reshard_cost(layout, goal, result.shape, result.dtype.itemsize)
        return total

    def work(self, state: State) -> float:
        """The arithmetic on one rank. Between equal reshards, it favours dividing the work."""
        work = self.rule.work / ways(sum(state[0].values(), ()))
        if state[1]:
            # A full-size tensor that must first be made partial is better reduced beforehand.
            needed = self._possible(state).operands
            work += sum(
                operand.numel
                for operand, now, then in zip(self.rule.op.operands, self.like, needed, strict=True)
                if len(then.partials) > len(now.partials) and operand.index not in self.rule.addends
            )
        return work / FLOPS_PER_BYTE

    def _possible(self, state: State) -> Strategy:
        strategy = self.strategy(state)
        assert strategy is not None
        return strategy
