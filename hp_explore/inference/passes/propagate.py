"""Walks the program in order, and chooses each call's strategy.

A strategy is cheap if its operands are already held in the layouts that it needs. So this pass also
tracks those layouts, and records where a new one is needed. Later passes make the collectives and
the local calls.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.analysis.moe_match import Routing
from hp_explore.inference.analysis.pins import Pin, ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.passes.control import add_control, add_guard
from hp_explore.inference.passes.experts import RoutedSteps, routed_steps
from hp_explore.inference.passes.padding import PaddedWindows
from hp_explore.inference.passes.state import PassState, ShardedCall
from hp_explore.inference.passes.value_layouts import ValueLayouts
from hp_explore.inference.repeats.runs import Skips
from hp_explore.inference.solver.localise import expansion_of, needs_expansion, splits_any
from hp_explore.inference.solver.reasons import operand_cause
from hp_explore.inference.solver.solve import Held, PricingContext, solve
from hp_explore.inference.solver.strategy import Strategy, factor_splits
from hp_explore.inference.steps import Enter, Leave, RankProgram, ShardedValue, Source
from hp_explore.layout import Layout, route
from hp_explore.layout.route import reshard_cost
from hp_explore.plan import Plan
from hp_explore.rules import rule_for
from hp_explore.rules.dims import is_inexact
from hp_explore.rules.rule import Implementation, Rule


@dataclasses.dataclass(frozen=True)
class Policy:
    """What the choice at each call takes into account, and which repeated layers are skipped."""

    wanted: dict[Value, Layout]
    terms: Collection[Value] = ()  # Partial sums that are better reduced once they are added up.
    looks_ahead: bool = True
    shards_new_dims: bool = False  # An axis may go to a new dimension even where more calls follow.
    skips: Skips = dataclasses.field(default_factory=dict)


def propagate(facts: ProgramFacts, plan: Plan, pins: ResolvedPins, policy: Policy) -> PassState:
    return _Propagation(facts, plan, pins, policy).run()


class _Propagation:
    def __init__(self, facts: ProgramFacts, plan: Plan, pins: ResolvedPins, policy: Policy) -> None:
        self.facts, self.plan, self.pins, self.policy = facts, plan, pins, policy
        self.held = ValueLayouts(0 if plan.pipeline else None)
        self.boundaries: dict[Enter | Leave, dict[str, ShardedValue]] = {}
        self.pinned: set[ShardedValue] = set()
        self.sources: dict[Value, Source] = {}
        self.updates: dict[Value, ShardedValue] = {}
        self.routed: dict[Routing, RoutedSteps | None] = {}
        self.padding = PaddedWindows(facts, pins, self.held)

    def run(self) -> PassState:
        program, plan, held, root = (
            self.facts.program,
            self.plan,
            self.held,
            self.facts.program.root,
        )
        for value in program.sources:
            pin = self.pins.stored.get(value)
            layout = pin.layout if pin else Layout.replicated(plan.mesh, value.type.ndim)
            held.current[value] = local = ShardedValue(value, layout)
            self.sources[value] = Source(local)
        self._mark(Enter(root, {}), self._current(root.inputs))
        self._nodes(root.nodes)
        self._write_back(root)
        named = {name: self._output(name, value) for name, value in root.outputs.items()}
        self._mark(Leave(root, {}), named)
        outputs = tuple(named.values())
        self.pinned.update(outputs, self.updates.values())
        for value, stages in held.stages.items():
            self.sources[value].stages = tuple(stages)
        axis = plan.mesh.axis(plan.pipeline.axis) if plan.pipeline else None
        ranks = RankProgram(program, plan, self.sources, held.steps, outputs, self.updates, axis)
        return PassState(ranks, self.facts, self.pins, self.pinned, self.boundaries)

    def _write_back(self, region: Region) -> None:
        """Gives each written source its last version, in the stage that made that."""
        for source, last in self.facts.program.updates.items():
            if last in self.held.current and source not in self.updates:
                stored, because = self.sources[source].local.layout, f"it updates {source.name}"
                self.updates[source] = self.held.required(last, stored, region, because)
            self.held.check_sole_holder(source, self.updates.get(source))

    def _output(self, name: str, value: Value) -> ShardedValue:
        root = self.facts.program.root
        if pin := self.pins.outputs.get(name):
            return self.held.pinned(value, pin, root, name)
        return self.held.required(value, self.held.current[value].layout, root, "it is an output")

    def _current(self, values: dict[str, Value]) -> dict[str, ShardedValue]:
        current = self.held.current
        return {name: current[value] for name, value in values.items() if value in current}

    def _mark(self, marker: Enter | Leave, values: dict[str, ShardedValue]) -> None:
        self.boundaries[marker] = values
        self.held.steps.append(marker)

    def _apply(self, pins: dict[Value, Pin], region: Region) -> None:
        for value, pin in pins.items():
            local = self.held.pinned(value, pin, region)
            self.held.current[local.value] = local
            self.pinned.add(local)

    def _nodes(self, nodes: Sequence[Call | Region]) -> None:
        pins = self.pins.values
        for node in nodes:
            if isinstance(node, Region):
                self._module(node)
                continue
            if node.bodies:
                add_control(node, self.held, self.plan.mesh, self._nodes)
            elif not node.results:
                add_guard(node, self.held, self.plan.mesh)
            elif not self._is_left_out(node):
                self._call(node, self.facts)
            if pins:
                self._apply({v: pins[v] for v in node.results if v in pins}, node.region)

    def _is_left_out(self, call: Call) -> bool:
        """Whether nothing reads the call's results, and it would have to communicate."""
        if call not in self.facts.unused or call in self.facts.routings:
            return False
        if not self.pins.values.keys().isdisjoint(call.results):
            return False
        rule, layouts = rule_for(call.op), [self.held.current[v].layout for v in call.operands]
        strategy = solve(rule, self.plan.mesh, tuple((at,) for at in layouts), PricingContext())
        return needs_expansion(rule, layouts) or any(
            reshard_cost(now, then, value.type.shape, 1)
            for value, now, then in zip(call.operands, layouts, strategy.operands, strict=True)
        )

    def _module(self, region: Region) -> None:
        held = self.held
        if region in self.policy.skips:
            for value, other in self.policy.skips[region]:
                held.stand_in(value, other)
            return
        if region in self.pins.stage_starts:
            self._write_back(region.parent or region)
            held.next_stage(self.pins.stage_starts[region])
        held.steps.append(enter := Enter(region, {}))
        with held.module():
            entering = self.pins.entering.get(region, {})
            before = {value: held.current[value] for value in entering}
            self._apply(entering, region)
            self.boundaries[enter] = self._current(region.inputs)
            self._nodes(region.nodes)
            # A pin on an input holds inside the module only, but a reduced sum stays reduced.
            held.current.update({v: at for v, at in before.items() if not at.layout.partials})
            self._apply(self.pins.leaving.get(region, {}), region)
        self._mark(Leave(region, {}), self._current(region.outputs))

    def _call(self, call: Call, facts: ProgramFacts, part_of: Call | None = None) -> None:
        held, rule, region = self.held, rule_for(call.op), call.region
        stored = {value: held.current[value] for value in call.operands if value in self.pins.used}
        for value in stored:
            held.current[value] = held.pinned(value, self.pins.used[value], region)
        layouts = tuple(held.layouts(value, region) for value in call.operands)
        routed = self._routed(facts.routings[call]) if call in facts.routings else None
        if routed:
            self.pinned.update(routed.add(call))
        if (routed and not routed.is_also_plain(call)) or self.padding.add(call):
            pass
        elif rule.expansion and needs_expansion(rule, [each[0] for each in layouts]):
            self._expand(call, part_of)
        else:
            rule = self._rounding_terms(call, rule) or rule
            strategy, how = self._strategy(rule, layouts, self._context(call, facts, part_of))
            why = functools.partial(operand_cause, call, strategy, part_of=part_of)
            operands = tuple(
                held.obtain(value, strategy.operands[index], region, functools.partial(why, index))
                for index, value in enumerate(call.operands)
            )
            results = tuple(map(held.add, call.results, strategy.results))
            step = ShardedCall(call, strategy, operands, results, held.stage, part_of, how)
            held.steps.append(step)
        held.current.update(stored)

    def _rounding_terms(self, call: Call, rule: Rule) -> Rule | None:
        """A cast's other rule, if its operand's terms were no more precise when they were made."""
        offer = next((each.rule for each in rule.implementations if each.rule.rounds_terms), None)
        if offer is None or not (local := self.held.current[call.operands[0]]).layout.partials:
            return None
        return offer if self.held.dtypes_of_terms(local) == {call.results[0].type.dtype} else None

    def _strategy(
        self, rule: Rule, layouts: Held, context: PricingContext
    ) -> tuple[Strategy, Implementation | None]:
        """Uses an implementation only to keep a split with which an operand arrives."""
        for offer in rule.implementations:
            is_wanted = (
                offer.by_default or self.plan.implementations.get(rule.op.name) == offer.name
            )
            if is_wanted and splits_any(offer.rule, offer.factors, [each[0] for each in layouts]):
                strategy = solve(offer.rule, self.plan.mesh, layouts, context)
                if splits_any(offer.rule, offer.factors, strategy.operands):
                    return strategy, offer if offer.communication else None
        return solve(rule, self.plan.mesh, layouts, context), None

    def _routed(self, routing: Routing) -> RoutedSteps | None:
        if routing not in self.routed:
            self.routed[routing] = routed_steps(routing, self.held, self.pins)
        return self.routed[routing]

    def _context(self, call: Call, facts: ProgramFacts, part_of: Call | None) -> PricingContext:
        policy, context = self.policy, facts.context(call)
        new_dims = policy.shards_new_dims or (part_of is None and context.may_shard_new_dims)
        if not policy.looks_ahead:
            return PricingContext(may_shard_new_dims=new_dims)
        wanted = tuple(map(policy.wanted.get, call.results))
        if call.results and call.results[0] in policy.terms:
            held = (self.held.current[value] for value in call.operands if value in policy.terms)
            wanted = () if any(local.layout.partials for local in held) else wanted
        return context._replace(wanted=wanted, may_shard_new_dims=new_dims)

    def _expand(self, call: Call, part_of: Call | None) -> None:
        """Walks the rule's simpler calls in place of `call`, on its operands and results."""
        simpler = expansion_of(rule_for(call.op))
        before = self._slice_labels(call)
        facts = ProgramFacts(simpler)
        ours = dict(zip(simpler.inputs.values(), call.operands, strict=True))
        ours |= dict(zip(simpler.outputs.values(), call.results, strict=True))
        facts.uses |= {ours[v]: facts.uses.get(v, 0) for v in simpler.inputs.values()}
        for inner in simpler.calls:
            inner.region, inner.spans = call.region, call.spans
            inner.operands = tuple(ours.get(value, value) for value in inner.operands)
            for value in inner.results:
                value.name = f"{call.results[0].name}/{value.name.lstrip(':')}"
            inner.results = tuple(ours.get(value, value) for value in inner.results)
            self._call(inner, facts, part_of or call)
        self.held.current.update(before)

    def _slice_labels(self, call: Call) -> dict[Value, ShardedValue]:
        """Slices integer operands like the first, at once, and returns how they were held.

        One slice can then move up past the reshape that flattens them, where any size works.
        """
        rule, held = rule_for(call.op), self.held
        now = [held.current[value] for value in call.operands]
        splits = factor_splits(rule.operands[0], rule.op.operands[0], now[0].layout)
        before = {}
        for local, dims in zip(now[1:], rule.operands[1:], strict=True):
            value, kind = local.value, local.value.type
            if is_inexact(kind) or not all(isinstance(dim, str) for dim in dims):
                continue
            wanted = Layout(self.plan.mesh, tuple(splits.get(str(dim), ()) for dim in dims))
            if [hop.kind for hop in route(local.layout, wanted, kind.shape)] == ["slice"]:
                because = f"each rank computes its own part of {call.op.name}"
                before[value] = local
                held.current[value] = held.required(value, wanted, call.region, because)
        return before
