"""The part of `propagate` for a mixture of experts: each rank sorts and dispatches its own tokens.

What a rank sorts is no shard of what the unsharded call sorts, so these steps make values of their
own, named `.../own`. Once unsorted, the rows are true shards of the program's value again.
"""

import dataclasses
import functools

from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.analysis.moe_counts import reshaped_from
from hp_explore.inference.analysis.moe_match import Role, RoutedCall, Routing, rows_dim
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.inference.passes.value_layouts import ValueLayouts
from hp_explore.inference.solver.localise import local_call
from hp_explore.inference.solver.reasons import operand_cause
from hp_explore.inference.solver.solve import PricingContext, solve
from hp_explore.inference.solver.strategy import Strategy
from hp_explore.inference.steps import SUBJECT, Cause, Compute, Reshard, ShardedValue
from hp_explore.layout import Axis, Hop, Layout, Split
from hp_explore.layout.split import Blocks, axes_of, is_even, tidy, ways
from hp_explore.layout.wording import axes_words, parts_note
from hp_explore.rules import kernels, rule_for
from hp_explore.rules.per_rank import LocalCall, Positions

_STAY = PricingContext(may_shard_new_dims=False)


def routed_steps(routing: Routing, held: ValueLayouts, pins: ResolvedPins) -> "RoutedSteps | None":
    """A routing's steps; None if no tokens are sharded, or the plan pins the sorted values."""
    pinned = [pins.values, *pins.entering.values(), *pins.leaving.values()]
    if any(not routing.roles.keys().isdisjoint(values) for values in pinned):
        return None
    first = _around(next(iter(routing.parts)).region)
    if any((_around(call.region) - first) & pins.stage_starts.keys() for call in routing.parts):
        return None
    # A count may come before the ids are flattened for the sort.
    ids = next(value for value in reshaped_from(routing.ids) if value in held.current)
    split = held.current[ids].layout.dims[routing.token_dim]
    if ids is not routing.ids and not is_even(ids.type.shape[0], split):
        return None
    if not is_even(routing.tokens, split) or any(isinstance(t, Blocks) and t.sizes for t in split):
        return None
    axis = _expert_axis(routing, pins)
    if axis and not any(map(axis.overlaps, axes_of(split))):
        split = (*split, axis) if is_even(routing.tokens, (*split, axis)) else split
    if ways(split) == 1 or not all(is_even(size, split) for size in routing.counted):
        return None
    return RoutedSteps(routing, held, split, axis if axis in split else None)


def _around(region: Region | None) -> set[Region]:
    return {region, *_around(region.parent)} if region else set()


def stack_of(weight: Value) -> Value | None:
    """The parameter that has this weight's experts as its first dimension."""
    while (call := weight.producer) is not None:
        rule = rule_for(call.op)
        if len(call.operands) != 1 or not rule.results[0][:1] == rule.operands[0][:1] != (None,):
            return None
        weight = call.operands[0]
    return weight


def _expert_axis(routing: Routing, pins: ResolvedPins) -> Axis | None:
    """The one axis over which all of a routing's weights are sharded by expert, if any."""
    splits: set[Split] = set()
    for weight in routing.weights:
        stack = stack_of(weight)
        pin = stack and (pins.used.get(stack) or pins.stored.get(stack))
        splits.add(pin.layout.dims[0] if pin else ())
    if len(splits) != 1 or any(part.sized for part in routing.parts.values()):
        return None
    (split,) = splits
    even = len(split) == 1 and is_even(routing.weights[0].type.shape[0], split)
    return axes_of(split)[0] if even and ways(split) > 1 else None


class RoutedSteps:
    """Makes the steps of one routing. `split` shards its tokens, and `axis` its experts."""

    def __init__(
        self, routing: Routing, held: ValueLayouts, split: Split, axis: Axis | None
    ) -> None:
        self.routing, self.held, self.split, self.axis = routing, held, split, axis
        self.axes = axes_of(split)
        # A count for each expert from every rank; the last axis is that of the exchange.
        self.senders = tuple(sorted(self.axes, key=lambda each: each == axis))
        self.own: dict[Value, Value] = {}  # With the rank that has the token.
        self.away: dict[Value, ShardedValue] = {}  # With the rank that has the expert.
        self.exchanged: dict[ShardedValue, ShardedValue] = {}

    def add(self, call: Call) -> tuple[ShardedValue, ...]:
        """Appends the steps of one call, and returns its results."""
        part, region = self.routing.parts[call], call.region
        now = [self._layout(value) for value in call.operands]
        others = self._on_other_axes(call, part, now)
        strategy = self._with_token_split(call, part, others)
        away = self._runs_at_experts(call, part, now, strategy, others)
        if away and part.kind == "experts":
            assert self.axis is not None
            rows, weight, offsets = strategy.operands
            needed = (rows, weight.with_dim(0, (self.axis,)), offsets)
            strategy = dataclasses.replace(strategy, operands=needed)

        def operand(index: int, value: Value) -> ShardedValue:
            layout = strategy.operands[index]
            if away and self.routing.roles.get(value) is Role.OFFSETS:
                return self._table(region)
            if away and index in part.carrying and self._is_away(value, layout):
                return self.away[value]
            why = functools.partial(self._cause, call, others, index, layout)
            local = self.held.obtain(self._at_token(value, region), layout, region, why)
            return self._exchange(local, region) if away and index in part.carrying else local

        operands = tuple(map(operand, range(len(now)), call.operands))
        made = zip(call.results, strategy.results, strict=True)
        results = tuple(self._hold(value, layout, away) for value, layout in made)
        local, why = self._local_call(call, part, strategy, away), self._why(away)
        step = Compute(call, local, operands, results, region, why, stage=self.held.stage)
        step.split, step.passed, step.idle = strategy.split_axes, strategy.passed, others.idle
        self.held.steps.append(step)
        return results

    def is_also_plain(self, call: Call) -> bool:
        """Whether the call counts tokens, and other calls want the count over all ranks too."""
        return self.routing.counts_all and call.results[0] in self.routing.totals

    def _layout(self, value: Value) -> Layout:
        if value in self.away:
            return self.away[value].layout
        return self.held.current[self.own.get(value, value)].layout

    def _is_away(self, value: Value, layout: Layout) -> bool:
        return value in self.away and self.away[value].layout == layout

    def _on_other_axes(self, call: Call, part: RoutedCall, now: list[Layout]) -> Strategy:
        """The solver's strategy for the axes that do not shard the tokens."""
        rest = [self._without_tokens(at, False) for at in now]
        for index in part.carrying:
            rest[index] = rest[index].with_dim(self._dim(call.operands[index]), ())
        if part.kind in ("index", "invert"):
            rest = [Layout.replicated(at.mesh, at.ndim) for at in now]
        return solve(rule_for(call.op), now[0].mesh, tuple((layout,) for layout in rest), _STAY)

    def _with_token_split(self, call: Call, part: RoutedCall, others: Strategy) -> Strategy:
        operands = tuple(
            self._with_tokens(call.operands[index], layout) if index in part.carrying else layout
            for index, layout in enumerate(others.operands)
        )
        results = tuple(map(self._with_tokens, call.results, others.results))
        splits = {**others.splits, part.factor or "pair": self.split}
        return Strategy(others.rule, splits, others.passes, operands, results)

    def _without_tokens(self, layout: Layout, carrying: bool) -> Layout:
        def stays(term: object) -> bool:
            return not isinstance(term, Axis) or not any(map(term.overlaps, self.axes))

        dims = tuple(tidy(filter(stays, split)) for split in layout.dims)
        rest = Layout(layout.mesh, dims, tuple(p for p in layout.partials if stays(p[0])))
        return rest.with_dim(0, ()) if carrying else rest

    def _with_tokens(self, value: Value, layout: Layout) -> Layout:
        if value is self.routing.ids:
            return layout.with_dim(self.routing.token_dim, self.split)
        # An expert's rows have no blocks: the router decides how many each rank has.
        rows = self.split if value.ragged is None else self.axes
        return layout.with_dim(self._dim(value), self.senders if self._is_count(value) else rows)

    def _dim(self, value: Value) -> int:
        return self.routing.token_dims.get(value, rows_dim(value))

    def _is_count(self, value: Value) -> bool:
        return self.routing.roles.get(value) in (Role.COUNTS, Role.OFFSETS)

    def _runs_at_experts(
        self, call: Call, part: RoutedCall, now: list[Layout], strategy: Strategy, others: Strategy
    ) -> bool:
        if self.axis is None or part.kind != "each":
            return self.axis is not None and part.kind == "experts"
        if others.idle or part.carrying <= strategy.rule.shape_only:
            return False
        values = [call.operands[index] for index in part.carrying]
        # Looking up an expert's bias where it is needed sends one number a row, not the row.
        looks_up = [self.routing.roles[value] for value in values] == [Role.KEYS]
        if looks_up and self.routing.offsets in self.own:
            return call.results[0].type.requires_grad
        # A rank's number of rows depends on the data, so it cannot be resharded there.
        away = [index for index in part.carrying if call.operands[index] in self.away]
        return bool(away) and all(now[index] == strategy.operands[index] for index in away)

    def _hold(self, value: Value, layout: Layout, away: bool) -> ShardedValue:
        held = self.held
        if value not in self.routing.roles:
            return held.add(value, layout)
        shape = value.type.shape
        if self._is_count(value):
            shape = (shape[0] * ways(self.axes),)
        own = Value(
            f"{value.name}/own",
            "result",
            dataclasses.replace(value.type, shape=shape),
            value.producer,
            ragged=value.ragged,
        )
        held.current[value] = local = held.add(own, layout)
        if away:
            local.ragged, self.away[value] = True, local
        else:
            local.ragged, self.own[value] = value.ragged is not None, own
        return local

    def _at_token(self, value: Value, region: Region) -> Value:
        if value in self.away and value not in self.own:
            self.own[value] = self._exchange(self.away[value], region).value
        return self.own.get(value, value)

    def _table(self, region: Region) -> ShardedValue:
        """The offsets of all ranks that exchange rows with this one."""
        assert self.routing.offsets is not None
        offsets = self.own[self.routing.offsets]
        layout = self.held.current[offsets].layout.with_dim(0, self.senders[:-1])
        cause = Cause(
            f"Each rank along {self.axis} learns how many tokens the others have for each expert.",
            self._remedy(),
            call=offsets.producer,
        )
        return self.held.obtain(offsets, layout, region, lambda _: cause)

    def _exchange(self, source: ShardedValue, region: Region) -> ShardedValue:
        """Sends rows to the ranks that have their experts (dispatch), or back (combine)."""
        assert self.axis is not None
        if source not in self.exchanged:
            where = "back" if source.ragged else "sent"
            name = f"{source.value.name.rpartition('/')[0]}/{where}"
            value = dataclasses.replace(source.value, name=name)
            self.exchanged[source] = target = self.held.add(value, source.layout)
            target.ragged = not source.ragged
            why = (
                "Each row goes back to the rank that has its token."
                if source.ragged
                else f"The experts are sharded over {self.axis}, so each row goes to the rank "
                "that has its expert."
            )
            cause = Cause(
                f"{why} The bytes assume even routing.", self._remedy(), call=value.producer
            )
            hop = Hop("all_to_all", (self.axis,), source.layout, source.layout)
            table, stage = self._table(region), self.held.stage
            self.held.steps.append(
                Reshard(source, target, (hop,), region, cause, stage=stage, offsets=table)
            )
        return self.exchanged[source]

    def _remedy(self) -> str:
        return f"Replicate the experts over {self.axis}."

    def _local_call(
        self, call: Call, part: RoutedCall, strategy: Strategy, away: bool
    ) -> LocalCall:
        op = call.op
        if part.kind == "invert":
            return LocalCall(kernels.invert_order, op.operands[:2])
        if part.kind == "experts" and away:
            assert self.axis is not None
            experts = op.operands[1].shape[0]
            own = Positions(experts, (self.axis,))
            return LocalCall(kernels.own_experts, (op.fn, *op.operands, own, experts))
        return (
            LocalCall(op.fn, op.args, op.kwargs) if part.kind == "index" else local_call(strategy)
        )

    def _cause(
        self, call: Call, others: Strategy, index: int, needed: Layout, was: Layout
    ) -> Cause:
        if self._without_tokens(was, False) == was or was.dims[0] == needed.dims[0]:
            return operand_cause(call, others, index, self._without_tokens(was, True))
        return Cause(
            f"{SUBJECT} is {was}, but the tokens are routed as {needed}.{parts_note(was, needed)}",
            f"Give it the layout {needed} from the start.",
            call=call,
            subject=call.operands[index],
        )

    def _why(self, away: bool) -> str:
        if away:
            return (
                f"Each rank along {self.axis} works on the rows that were sent to its own experts. "
                "How many those are depends on the data; the sizes shown assume even routing."
            )
        return (
            f"Each token meets its experts on its own, so the ranks along {axes_words(self.axes)} "
            "sort and unsort only their own tokens."
        )
