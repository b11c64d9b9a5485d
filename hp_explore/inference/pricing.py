"""What each way to run a call costs: its moves now, those left for later, and its work."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hp_explore.inference.choice import Choice, may_reduce, realise
from hp_explore.inference.move_prices import is_plain, move_price, plain_price
from hp_explore.layout import Axis, Layout, Mesh, Split
from hp_explore.layout.split import ways
from hp_explore.rules.rule import Linear, Rule

# Arithmetic that takes as long as sending one byte, on current accelerators.
FLOPS_PER_BYTE = 2000

# The split of each factor, and per axis the reduction that stays pending.
State = tuple[dict[str, Split], dict[Axis, tuple[str, Linear]]]
Held = tuple[tuple[Layout, ...], ...]


class Outlook(NamedTuple):
    """What is known of the rest of the program."""

    wanted: tuple[Layout | None, ...] = ()  # Per result, the layout that a later pin asks for.
    settles: bool = False  # A pending result would have to be reduced later anyway.
    may_invent: bool = True  # An axis may move to a dimension where nothing had it.
    stored: frozenset[int] = frozenset()  # Parameters: not moved just to save a later move.
    reduce_now: frozenset[int] = frozenset()  # Operands that several calls need reduced.


class Prices:
    """In bytes; infinite for a state that cannot be had."""

    def __init__(self, rule: Rule, mesh: Mesh, held: Held, outlook: Outlook) -> None:
        self.rule, self.mesh, self.held, self.outlook = rule, mesh, held, outlook
        self.like = [layouts[0] for layouts in held]
        self.fixed: dict[int, Layout] = {}  # Operands that must end up in these layouts.
        self._totals: dict[object, float] = {}
        self._choices: dict[object, Choice | None] = {}

    def choice(self, state: State) -> Choice | None:
        key = (frozenset(state[0].items()), *state[1].items())
        if key not in self._choices:
            self._choices[key] = realise(self.rule, self.mesh, *state, self.like)
        return self._choices[key]

    def total(self, state: State) -> float:
        key = (frozenset(state[0].items()), *state[1].items())
        total = self._totals.get(key)
        if total is None:
            total = self.moves(state)
            if total < math.inf:
                total += self.later(state)
                total += total and self.work(state)
            self._totals[key] = total
        return total

    def splits_of(self, state: State, operand: int) -> Sequence[Split]:
        return self._possible(state).operands[operand].dims

    def moves(self, state: State) -> float:
        choice = self.choice(state)
        if not choice or any(choice.operands[i] != layout for i, layout in self.fixed.items()):
            return math.inf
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
            total += min([move_price(layout, needed, operand.shape, size) for layout in held])
        return total

    def later(self, state: State) -> float:
        if not self.outlook.settles and not any(self.outlook.wanted):
            return 0
        total, made = 0.0, self._possible(state).results
        wanted = self.outlook.wanted or (None,) * len(made)
        for result, layout, goal in zip(self.rule.op.results, made, wanted, strict=True):
            if goal is None and self.outlook.settles:
                goal = layout.with_pending()
            if goal is not None:
                total += move_price(layout, goal, result.shape, result.dtype.itemsize)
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
                if len(then.pending) > len(now.pending) and operand.index not in self.rule.addends
            )
        return work / FLOPS_PER_BYTE

    def _possible(self, state: State) -> Choice:
        choice = self.choice(state)
        assert choice is not None
        return choice


class PlainPrices(Prices):
    """The same prices without building layouts, where every dimension is split as its factor is."""

    def splits_of(self, state: State, operand: int) -> Sequence[Split]:
        split_of = state[0].get
        return tuple([split_of(dim, ()) for dim in self.rule.operands[operand]])  # type: ignore[arg-type]

    def moves(self, state: State) -> float:
        total = 0.0
        for operand, held in zip(self.rule.op.operands, self.held, strict=True):
            needed = self.splits_of(state, operand.index)
            if self.fixed and operand.index in self.fixed:
                total += 0 if needed == self.fixed[operand.index].dims else math.inf
            least, shape, size = math.inf, operand.shape, operand.dtype.itemsize
            for layout in held:
                price = (
                    0 if layout.dims == needed else plain_price(layout.dims, needed, shape, size)
                )
                least = price if price < least else least
            total += least
        return total


def prices_for(rule: Rule, mesh: Mesh, held: Held, outlook: Outlook) -> Prices:
    plain = (
        not (rule.addends or rule.shape_only or rule.is_compound)
        and all(how == "sum" and may_reduce(rule, f, ()) for f, how in rule.reductions.items())
        and all(map(is_plain, filter(None, sum(held, outlook.wanted))))
    )
    return (PlainPrices if plain else Prices)(rule, mesh, held, outlook)
