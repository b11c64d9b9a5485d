"""What each way to run a call costs: its moves now, those left for later, and its work."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hp_explore.inference.solver.reshard_cost import plain_price, reshard_cost
from hp_explore.inference.solver.strategy import Strategy, may_reduce, realise
from hp_explore.layout import Axis, Layout, Mesh, Split
from hp_explore.layout.layout import is_plain
from hp_explore.layout.split import ways
from hp_explore.rules.rule import Dims, Linear, Rule

# Arithmetic that takes as long as sending one byte, on current accelerators.
FLOPS_PER_BYTE = 2000

_WHOLE: Iterator[Split] = itertools.repeat(())

# The split of each factor, and per axis the reduction that stays pending.
State = tuple[dict[str, Split], dict[Axis, tuple[str, Linear]]]
Held = tuple[tuple[Layout, ...], ...]


class PricingContext(NamedTuple):
    """What is known of the rest of the program."""

    wanted: tuple[Layout | None, ...] = ()  # Per result, the layout that a later pin asks for.
    settles: bool = False  # A pending result would have to be reduced later anyway.
    may_invent: bool = True  # An axis may move to a dimension where nothing had it.
    stored: frozenset[int] = frozenset()  # Parameters: not moved just to save a later move.
    reduce_now: frozenset[int] = frozenset()  # Operands that several calls need reduced.


class Prices:
    """In bytes; infinite for a state that cannot be had."""

    def __init__(self, rule: Rule, mesh: Mesh, held: Held, outlook: PricingContext) -> None:
        self.rule, self.mesh, self.held, self.outlook = rule, mesh, held, outlook
        self.like = [layouts[0] for layouts in held]
        self.fixed: dict[int, Layout] = {}  # Operands that must end up in these layouts.
        self._choices: dict[object, Strategy | None] = {}

    def choice(self, state: State) -> Strategy | None:
        key = (frozenset(state[0].items()), *state[1].items())
        if key not in self._choices:
            self._choices[key] = self._realised(state)
        return self._choices[key]

    def _realised(self, state: State) -> Strategy | None:
        return realise(self.rule, self.mesh, *state, self.like)

    def cheapest(
        self, states: Iterable[State], least: float = math.inf
    ) -> tuple[State | None, float]:
        """The first of the cheapest, if it costs less than `least`, and what it costs."""
        best = None
        for state in states:
            total = self.moves(state, least)
            if total < least:
                total += self.later(state)
                total += total and self.work(state)
                if total < least:
                    best, least = state, total
        return best, least

    def splits_of(self, state: State, operand: int) -> Sequence[Split]:
        return self._possible(state).operands[operand].dims

    def moves(self, state: State, bound: float = math.inf) -> float:
        """What the operands' moves cost. Counting may stop at `bound`."""
        choice = self.choice(state)
        if not choice or any(choice.operands[i] != layout for i, layout in self.fixed.items()):
            return math.inf
        total = 0.0
        for operand, held, needed in zip(
            self.rule.op.operands, self.held, choice.operands, strict=True
        ):
            if needed.partials and operand.index not in self.rule.addends:
                # Padding a shard into a summand would only hide its gather in a later reduction.
                split = held[0].split_axes
                if any(axis.overlaps(other) for axis, _ in needed.partials for other in split):
                    return math.inf
            size = operand.dtype.itemsize
            total += min([reshard_cost(layout, needed, operand.shape, size) for layout in held])
        return total

    def later(self, state: State) -> float:
        if not self.outlook.settles and not any(self.outlook.wanted):
            return 0
        total, made = 0.0, self._possible(state).results
        wanted = self.outlook.wanted or (None,) * len(made)
        for result, layout, goal in zip(self.rule.op.results, made, wanted, strict=True):
            if goal is None and self.outlook.settles:
                goal = layout.with_partials()
            if goal is not None:
                total += reshard_cost(layout, goal, result.shape, result.dtype.itemsize)
        return total

    def work(self, state: State) -> float:
        """The arithmetic on one rank. Between equal moves, it favours the one that divides it."""
        work = self.rule.work / ways(sum(state[0].values(), ()))
        if state[1]:
            # A full-size tensor that must first be made a summand is better reduced beforehand.
            needed = self._possible(state).operands
            work += sum(
                operand.numel
                for operand, now, then in zip(self.rule.op.operands, self.like, needed, strict=True)
                if len(then.partials) > len(now.partials) and operand.index not in self.rule.addends
            )
        return work / FLOPS_PER_BYTE

    def _possible(self, state: State) -> Strategy:
        choice = self.choice(state)
        assert choice is not None
        return choice


class PlainPrices(Prices):
    """The same prices without building layouts, where each dimension is split as its factor is."""

    def __init__(self, rule: Rule, mesh: Mesh, held: Held, outlook: PricingContext) -> None:
        super().__init__(rule, mesh, held, outlook)
        self._known: list[dict[Sequence[Split], float]] = [
            {layout.dims: 0 for layout in layouts} for layouts in held
        ]

    def _realised(self, state: State) -> Strategy:
        rule, splits = self.rule, state[0]
        operands = []
        for dims, held in zip(rule.operands, self.like, strict=True):
            cuts = _cuts(splits, dims)
            operands.append(held if cuts == held.dims else Layout(self.mesh, cuts))
        left: Any = [(axis, "sum") for f in splits if f in rule.reductions for axis in splits[f]]
        results = [Layout(self.mesh, _cuts(splits, dims), tuple(left)) for dims in rule.results]
        return Strategy(rule, splits, state[1], tuple(operands), tuple(results))

    def splits_of(self, state: State, operand: int) -> Sequence[Split]:
        return _cuts(state[0], self.rule.operands[operand])

    def moves(self, state: State, bound: float = math.inf) -> float:
        total, factors = 0.0, self.rule.operands
        for index, known in enumerate(self._known):
            needed = _cuts(state[0], factors[index])
            if index in self.fixed and needed != self.fixed[index].dims:
                return math.inf
            least = known.get(needed)
            if least is None:
                least, operand = math.inf, self.rule.op.operands[index]
                for layout in self.held[index]:
                    price = plain_price(layout.dims, needed, operand.shape, operand.dtype.itemsize)
                    least = price if price < least else least
                known[needed] = least
            total += least
            if total >= bound:
                break
        return total


def _cuts(splits: Mapping[Any, Split], dims: Dims) -> tuple[Split, ...]:
    return tuple(map(splits.get, dims, _WHOLE))


def prices_for(rule: Rule, mesh: Mesh, held: Held, outlook: PricingContext) -> Prices:
    plain = _is_plain_rule(rule) and all(map(is_plain, filter(None, sum(held, outlook.wanted))))
    return (PlainPrices if plain else Prices)(rule, mesh, held, outlook)


@functools.lru_cache(maxsize=8192)
def _is_plain_rule(rule: Rule) -> bool:
    if rule.addends or rule.shape_only or rule.aligned or rule.is_compound:
        return False
    return all(how == "sum" and may_reduce(rule, f, ()) for f, how in rule.reductions.items())
