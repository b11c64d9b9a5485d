"""The per-rank steps of a routing: each rank sorts its own tokens, and sends them to the experts.

What a rank sorts is no shard of what the unsharded call sorts, so these steps make values of their
own, named `.../own`. Once unsorted, the rows are true shards of the program's value again.
"""

import dataclasses
from collections.abc import Callable

from hp_explore.display import listed
from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.analysis.moe_match import Role, RoutedCall, Routing
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.inference.passes.insert_reshards import ValueLayouts
from hp_explore.inference.solver.localise import compute_step, local_call
from hp_explore.inference.solver.solve import PricingContext, solve
from hp_explore.inference.solver.strategy import Strategy
from hp_explore.inference.steps import Cause, Reshard, ShardedValue
from hp_explore.layout import Axis, Hop, Layout, Split
from hp_explore.layout.split import Blocks, axes_of, is_even, tidy, ways
from hp_explore.rules import kernels, rule_for
from hp_explore.rules.per_rank import Extent, LocalCall, Positions

Explain = Callable[[Call, Strategy, int, Layout], Cause]
_STAY = PricingContext(may_invent=False)


def routed_steps(routing: Routing, held: ValueLayouts, pins: ResolvedPins) -> "RoutedSteps | None":
    """None where nothing is gained, or where the plan speaks of the sorted values themselves."""
    pinned = [pins.values, *pins.entering.values(), *pins.leaving.values()]
    if any(not routing.meanings.keys().isdisjoint(values) for values in pinned):
        return None
    first = _around(next(iter(routing.parts)).region)
    if any((_around(call.region) - first) & pins.stage_starts.keys() for call in routing.parts):
        return None
    split = held.home[routing.ids].layout.dims[0]
    if not is_even(routing.tokens, split) or any(isinstance(t, Blocks) and t.sizes for t in split):
        return None
    axis = _expert_axis(routing, pins)
    if axis and not any(map(axis.overlaps, axes_of(split))):
        split = (*split, axis) if is_even(routing.tokens, (*split, axis)) else split
    if ways(split) == 1:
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
    """The one axis over which all of its weights are dealt by expert, if there is such an axis."""
    splits: set[Split] = set()
    for weight in routing.weights:
        stack = stack_of(weight)
        pin = stack and (pins.used.get(stack) or pins.stored.get(stack))
        splits.add(pin.layout.dims[0] if pin else ())
    if len(splits) > 1 or any(part.sized for part in routing.parts.values()):
        return None
    (split,) = splits
    even = len(split) == 1 and is_even(routing.weights[0].type.shape[0], split)
    return axes_of(split)[0] if even and ways(split) > 1 else None


class RoutedSteps:
    def __init__(
        self, routing: Routing, held: ValueLayouts, split: Split, axis: Axis | None
    ) -> None:
        self.routing, self.held, self.split, self.axis = routing, held, split, axis
        self.axes = axes_of(split)
        # A count for each expert from every rank; the last axis is that of the exchange.
        self.senders = tuple(sorted(self.axes, key=lambda each: each == axis))
        self.own: dict[Value, Value] = {}  # With the rank that has the token.
        self.away: dict[Value, ShardedValue] = {}  # With the rank that has the expert.
        self.dealt: dict[ShardedValue, ShardedValue] = {}

    def add(self, call: Call, explain: Explain) -> tuple[ShardedValue, ...]:
        """Append the steps of one call, and return its results."""
        part, region = self.routing.parts[call], call.region
        now = [self._layout(value) for value in call.operands]
        choice = self._choice(call, part, now)
        away = self._runs_at_experts(call, part, now, choice)
        if away and part.kind == "experts":
            assert self.axis is not None
            rows, weight, offsets = choice.operands
            operands = (rows, weight.with_dim(0, (self.axis,)), offsets)
            choice = dataclasses.replace(choice, operands=operands)

        def operand(index: int, value: Value) -> ShardedValue:
            layout = choice.operands[index]
            if away and self.routing.meanings.get(value) is Role.OFFSETS:
                return self._table(region)
            if away and index in part.carrying and self._is_away(value, layout):
                return self.away[value]
            at_home = self._at_home(value, region)
            local = self.held.obtain(
                at_home, layout, region, lambda was: self._cause(explain, call, choice, index, was)
            )
            return self._exchange(local, region) if away and index in part.carrying else local

        operands_ = tuple(map(operand, range(len(now)), call.operands))
        made = zip(call.results, choice.results, strict=True)
        results = tuple(self._hold(value, layout, away) for value, layout in made)
        step = compute_step(call, choice, operands_, results, region, self.held.stage)
        step.local, step.has_rule = self._local_call(call, part, choice, away), True
        step.reason = self._why(away)
        self.held.steps.append(step)
        return results

    def _layout(self, value: Value) -> Layout:
        if value in self.away:
            return self.away[value].layout
        return self.held.home[self.own.get(value, value)].layout

    def _is_away(self, value: Value, layout: Layout) -> bool:
        return value in self.away and self.away[value].layout == layout

    def _choice(self, call: Call, part: RoutedCall, now: list[Layout]) -> Strategy:
        """The solver's choice on the other axes, with the tokens' split put back."""
        rule = rule_for(call.op)
        rest = [self._without_tokens(at, index in part.carrying) for index, at in enumerate(now)]
        if part.kind in ("index", "invert"):
            rest = [Layout.replicated(at.mesh, at.ndim) for at in now]
        choice = solve(rule, now[0].mesh, tuple((layout,) for layout in rest), _STAY)
        operands = tuple(
            self._with_tokens(value, layout) if index in part.carrying else layout
            for index, (value, layout) in enumerate(
                zip(call.operands, choice.operands, strict=True)
            )
        )
        results = tuple(map(self._with_tokens, call.results, choice.results))
        splits = {**choice.splits, part.factor or "pair": self.split}
        return _Routed(rule, splits, choice.passes, operands, results, choice)

    def _without_tokens(self, layout: Layout, carrying: bool) -> Layout:
        def stays(term: object) -> bool:
            return not isinstance(term, Axis) or not any(map(term.overlaps, self.axes))

        dims = tuple(tidy(filter(stays, split)) for split in layout.dims)
        rest = Layout(layout.mesh, dims, tuple(p for p in layout.partials if stays(p[0])))
        return rest.with_dim(0, ()) if carrying else rest

    def _with_tokens(self, value: Value, layout: Layout) -> Layout:
        return layout.with_dim(0, self.senders if self._is_count(value) else self.split)

    def _is_count(self, value: Value) -> bool:
        return self.routing.meanings.get(value) in (Role.COUNTS, Role.OFFSETS)

    def _runs_at_experts(
        self, call: Call, part: RoutedCall, now: list[Layout], choice: Strategy
    ) -> bool:
        if self.axis is None or part.kind != "each":
            return self.axis is not None and part.kind == "experts"
        if choice.idle or part.carrying <= choice.rule.shape_only:
            return False
        values = [call.operands[index] for index in part.carrying]
        # Looking up an expert's bias where it is needed sends one number a row, not the row.
        looks_up = [self.routing.meanings[value] for value in values] == [Role.KEYS]
        if looks_up and self.routing.offsets in self.own:
            return call.results[0].type.requires_grad
        # A rank's number of rows depends on the data, so no other move can be made there.
        away = [index for index in part.carrying if call.operands[index] in self.away]
        return bool(away) and all(now[index] == choice.operands[index] for index in away)

    def _hold(self, value: Value, layout: Layout, away: bool) -> ShardedValue:
        held = self.held
        if value not in self.routing.meanings:
            return held.add(value, layout, held.stage)
        shape = value.type.shape
        if self._is_count(value):
            shape = (shape[0] * ways(self.axes),)
        own = Value(
            f"{value.name}/own",
            "result",
            dataclasses.replace(value.type, shape=shape),
            value.producer,
        )
        held.home[value] = local = held.add(own, layout, held.stage)
        if away:
            local.ragged, self.away[value] = True, local
        else:
            self.own[value] = own
        return local

    def _at_home(self, value: Value, region: Region) -> Value:
        if value in self.away and value not in self.own:
            self.own[value] = self._exchange(self.away[value], region).value
        return self.own.get(value, value)

    def _table(self, region: Region) -> ShardedValue:
        """The offsets of all ranks that exchange rows with this one."""
        assert self.routing.offsets is not None
        offsets = self.own[self.routing.offsets]
        layout = self.held.home[offsets].layout.with_dim(0, self.senders[:-1])
        cause = Cause(
            f"Each rank along {self.axis} learns how many tokens the others have for each expert.",
            self._remedy(),
            call=offsets.producer,
        )
        return self.held.obtain(offsets, layout, region, lambda _: cause)

    def _exchange(self, source: ShardedValue, region: Region) -> ShardedValue:
        """To the ranks that have the rows' experts, or back from there."""
        assert self.axis is not None
        if source not in self.dealt:
            where = "back" if source.ragged else "sent"
            name = f"{source.value.name.rpartition('/')[0]}/{where}"
            value = dataclasses.replace(source.value, name=name)
            self.dealt[source] = target = self.held.add(value, source.layout, self.held.stage)
            target.ragged = not source.ragged
            why = (
                "Each row goes back to the rank that has its token."
                if source.ragged
                else f"The experts are dealt over {self.axis}, so each row goes to the rank that "
                "has its expert."
            )
            cause = Cause(
                f"{why} The bytes assume even routing.", self._remedy(), call=value.producer
            )
            hop = Hop("all_to_all", (self.axis,), source.layout, source.layout)
            table, stage = self._table(region), self.held.stage
            self.held.steps.append(
                Reshard(source, target, (hop,), region, cause, stage=stage, offsets=table)
            )
        return self.dealt[source]

    def _remedy(self) -> str:
        return f"Keep every expert on all ranks along {self.axis}."

    def _local_call(self, call: Call, part: RoutedCall, choice: Strategy, away: bool) -> LocalCall:
        op = call.op
        if part.kind == "invert":
            return LocalCall(kernels.invert_order, op.operands[:2])
        if part.kind == "experts" and away:
            assert self.axis is not None
            experts = op.operands[1].shape[0]
            own = Positions(experts, (self.axis,))
            return LocalCall(kernels.own_experts, (op.fn, *op.operands, own, experts))
        return LocalCall(op.fn, op.args, op.kwargs) if part.kind == "index" else local_call(choice)

    def _cause(
        self, explain: Explain, call: Call, choice: Strategy, index: int, was: Layout
    ) -> Cause:
        assert isinstance(choice, _Routed)
        value, needed = call.operands[index], choice.operands[index]
        if self._without_tokens(was, False) == was or was.dims[0] == needed.dims[0]:
            return explain(call, choice.others, index, self._without_tokens(was, True))
        return Cause(
            f"{value.name} is {was}, but the tokens are routed as {needed}.",
            f"Give it the layout {needed} from the start.",
            call=call,
        )

    def _why(self, away: bool) -> str:
        if away:
            return (
                f"Each rank along {self.axis} works on the rows that were sent to its own experts. "
                "How many those are depends on the data; the sizes shown assume even routing."
            )
        return (
            f"Each token meets its experts on its own, so the ranks along {listed(self.axes)} "
            "sort and unsort only their own tokens."
        )


@dataclasses.dataclass(eq=False)
class _Routed(Strategy):
    others: Strategy  # What the solver chose for the axes that do not split the tokens.

    @property
    def idle(self) -> tuple[Extent, ...]:
        return self.others.idle
