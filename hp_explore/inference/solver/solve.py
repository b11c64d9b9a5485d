"""The one solver: from a rule and the operands' layouts to the cheapest way to run the call.

Where the operands agree, their splits are simply merged. Otherwise the solver tries every
placement of the axes if there are few, and else starts from the best of the operands' own splits
and improves that one mesh axis at a time.
"""

import functools
from collections.abc import Iterator, Sequence

from hp_explore.inference.solver.strategy import Strategy, evenly, factor_splits, may_pass
from hp_explore.inference.solver.strategy_cost import Held, Prices, PricingContext, State
from hp_explore.layout import Axis, Mesh, Split
from hp_explore.layout.split import axes_of, cut_axes, tidy, ways
from hp_explore.rules.rule import Rule

_MOST_PLACEMENTS = 128  # Three axes on a matrix product have 106.


@functools.lru_cache(maxsize=16384)
def solve(rule: Rule, mesh: Mesh, held: Held, context: PricingContext) -> Strategy:
    """The cheapest strategy. `held` has each operand's layout, and then those of its copies."""
    search = _Search(rule, mesh, held, context)
    strategy = search.prices.strategy(search.best())
    assert strategy is not None, "gathering everything is always possible"
    return strategy


class _Search:
    def __init__(self, rule: Rule, mesh: Mesh, held: Held, context: PricingContext) -> None:
        self.rule, self.context = rule, context
        self.prices = Prices(rule, mesh, held, context)
        self.like = like = self.prices.like
        op = rule.op
        offers = list(map(factor_splits, rule.operands, op.operands, like))
        for dims, result, layout in zip(rule.results, op.results, context.wanted, strict=False):
            if layout is not None:
                offers.append(factor_splits(dims, result, layout))
        self.axes = [axis for layout in like for axis in layout.axes]
        offered = [term for offer in offers for split in offer.values() for term in split]
        self.offered = axes_of(offered)
        self.has_blocks = len(self.offered) < len(offered)
        self.parts = [axis for axis in (*self.axes, *self.offered) if axis.is_part]
        if self.parts:
            offers = [{f: self._in_parts(f, s) for f, s in offer.items()} for offer in offers]
        splittable = rule.splittable
        # What each operand, and each result that a pin wants, proposes for the factors.
        self.offers = [{f: s for f, s in offer.items() if f in splittable} for offer in offers]
        self.passable = [
            (part, reduction, group)
            for index, layout in enumerate(like)
            for axis, reduction in layout.partials
            if index not in context.reduce_now
            for group in rule.linear_in
            if index in group.operands and may_pass(rule, reduction, group)
            for part in axes_of(cut_axes((axis,), self.parts))
        ]

    def _in_parts(self, factor: str, split: Split) -> Split:
        return cut_axes(split, self.parts) if evenly(self.rule, factor, split) else split

    def best(self) -> State:
        prices = self.prices
        merged = self._merged(range(len(self.like)))
        if prices.reshards(merged, bound=1) == 0:
            if prices.later(merged) == 0:
                return merged
            if strategy := prices.strategy(merged):
                prices.fixed = {index: strategy.operands[index] for index in self.context.stored}
        everyone = range(len(self.offers))
        firsts = everyone[len(everyone) == len(self.like) :]  # Operand 0 led in `merged`.
        starts = [merged, *(self._merged([first, *everyone]) for first in firsts)]
        placements = self._placements()
        best, least = prices.cheapest(starts + [(splits, {}) for splits in placements or [{}]])
        best = best or merged
        return best if placements else self._improved(best, least)

    def _placements(self) -> list[dict[str, Split]]:
        """Every way to put the axes on factors, in every order; none if that is not simple."""
        if self.parts or self.passable or self.has_blocks:
            return []
        rule, context = self.rule, self.context
        axes = dict.fromkeys([*self.axes, *self.offered])
        if len(axes) > 3:
            return []
        # A new split must not leave ranks idle, nor a reduction that nobody pays for.
        paid = context.reduced_later or (context.wanted and all(context.wanted))
        new = [
            f
            for f in rule.splittable
            if context.may_shard_new_dims and (paid or f not in rule.reductions)
        ]
        found: list[dict[str, Split]] = [{}]
        for axis in axes:
            offered = [f for offer in self.offers for f, split in offer.items() if axis in split]
            for splits in found[:]:
                for factor in dict.fromkeys(offered + new):
                    split = splits.get(factor, ())
                    if factor in offered or ways(split) * axis.size <= rule.sizes.get(factor, 0):
                        for at in range(len(split), -1, -1):
                            found.append(splits | {factor: (*split[:at], axis, *split[at:])})
            if len(found) > _MOST_PLACEMENTS:
                return []
        return found

    def _improved(self, state: State, least: float) -> State:
        axes = list(dict.fromkeys(axes_of(cut_axes(self.axes, self.parts))))
        # Each axis in turn, until none has a better place.
        unchanged = turn = 0
        while unchanged < len(axes):
            others = self._alternatives(state, axes[turn % len(axes)])
            better, least = self.prices.cheapest(others, least)
            state, unchanged, turn = better or state, 0 if better else unchanged + 1, turn + 1
        return state

    def _merged(self, order: Sequence[int]) -> State:
        """The offers in this order, each taken as far as it fits with those before it."""
        splits: dict[str, Split] = {}
        taken: list[Axis] = []
        for index in dict.fromkeys(order):
            for factor, split in self.offers[index].items():
                length = len(splits.get(factor, ()))
                if split[:length] != splits.get(factor, ()):
                    continue
                for end, term in enumerate(split[length:], length + 1):
                    if isinstance(term, Axis):
                        if term in taken or (self.parts and any(map(term.overlaps, taken))):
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
        splits, passes = bare = self._without(state, (axis,))
        yield bare
        offered = False
        for offer in self.offers:
            for factor, split in offer.items():
                if axis in split:
                    offered = True
                    for prefix in dict.fromkeys([split, split[: split.index(axis) + 1]]):
                        others, kept = self._without(state, prefix) if prefix[1:] else bare
                        yield others | {factor: prefix}, kept
                    yield splits | {factor: (*splits.get(factor, ()), axis)}, passes
        for passable, reduction, group in self.passable:
            if passable == axis:
                yield splits, passes | {axis: (reduction, group)}
        if self.context.may_shard_new_dims and not (offered and self._stays(state, axis)):
            for factor in self.rule.splittable:
                split = (*splits.get(factor, ()), axis)
                reduced = factor in self.rule.reductions
                if not reduced and ways(split) <= self.rule.sizes.get(factor, 0):
                    yield splits | {factor: split}, passes

    def _stays(self, state: State, axis: Axis) -> bool:
        """Whether `axis` splits a factor, and every operand that uses it keeps it where it is."""
        if axis not in sum(state[0].values(), ()):
            return False
        for index, now in enumerate(self.like):
            if axis in now.axes:
                for old, new in zip(now.dims, self.prices.splits_of(state, index), strict=True):
                    if (axis in old) != (axis in new):
                        return False
        return True

    def _without(self, state: State, terms: Split) -> State:
        splits, passes = state
        gone = axes_of(terms)
        if self.parts:
            used = axes_of(sum(splits.values(), tuple(passes)))
            gone = tuple([axis for axis in used if any(map(axis.overlaps, gone))])
        kept = {}
        for factor, split in splits.items():
            rest = tuple([term for term in split if term not in gone])
            if left := tidy(rest) if self.has_blocks and rest != split else rest:
                kept[factor] = left
        return kept, passes and {axis: how for axis, how in passes.items() if axis not in gone}
