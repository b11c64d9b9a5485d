"""The forward pass: walk the program, solve each call, and insert the moves that it needs."""

import dataclasses
import functools
from collections.abc import Sequence

from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.analysis.moe_match import Routing
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.later import Later
from hp_explore.inference.passes.control import add_control
from hp_explore.inference.passes.experts import RoutedSteps, routed_steps
from hp_explore.inference.passes.insert_reshards import ValueLayouts, Why
from hp_explore.inference.passes.precedents import Precedents
from hp_explore.inference.repeats.runs import Skips
from hp_explore.inference.solver.localise import compute_step, expansion_of, needs_expansion
from hp_explore.inference.solver.reasons import reshard_reason
from hp_explore.inference.solver.reshard_cost import reshard_cost
from hp_explore.inference.solver.solve import PricingContext, solve
from hp_explore.inference.solver.strategy import Strategy
from hp_explore.inference.steps import (
    SUBJECT,
    Cause,
    Compute,
    Enter,
    Leave,
    ShardedValue,
)
from hp_explore.layout import Layout
from hp_explore.plan import Plan
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound


@dataclasses.dataclass(slots=True)
class Policy:
    """How far ahead the choice at each call looks."""

    wanted: dict[Value, Layout]
    looks_ahead: bool = True
    bold: bool = False  # Move an axis to a new dimension even where more calls follow.
    skips: Skips = dataclasses.field(default_factory=dict)


class ForwardPass:
    def __init__(
        self, survey: ProgramFacts, plan: Plan, pins: ResolvedPins, policy: Policy
    ) -> None:
        self.survey, self.mesh, self.pins, self.policy = survey, plan.mesh, pins, policy
        self.held = ValueLayouts(0 if plan.pipeline else None)
        self.boundaries: dict[Enter | Leave, dict[str, ShardedValue]] = {}
        self.pinned: set[ShardedValue] = set()
        self.sources: dict[Value, ShardedValue] = {}
        self.updates: dict[Value, ShardedValue] = {}
        self.routed: dict[Routing, RoutedSteps | None] = {}
        self.precedents = Precedents(survey, self.held, policy.wanted)
        program = survey.program
        for value in program.sources:
            pin = pins.stored.get(value)
            layout = pin.layout if pin else _whole(plan.mesh, len(value.type.shape))
            self.sources[value] = self.held.add(value, layout, None)

        root = program.root
        self._mark(Enter(root, {}), root.inputs)
        self._nodes(root.nodes)
        self._write_back(root)
        self.outputs = tuple(self._output(name, value) for name, value in root.outputs.items())
        self.pinned.update(self.outputs, self.updates.values())
        self._mark(Leave(root, {}), {})
        self.boundaries[self.held.steps[-1]] = dict(zip(root.outputs, self.outputs, strict=True))  # type: ignore[index]

    def _write_back(self, region: Region) -> None:
        """Give each written source its last version, in the stage that made that."""
        for source, last in self.survey.program.updates.items():
            if last in self.held.home and source not in self.updates:
                stored, because = self.sources[source].layout, f"{source.name} is written to"
                self.updates[source] = self.held.required(last, stored, region, because)
            self.held.check_sole_holder(source, self.updates.get(source))

    def _output(self, name: str, value: Value) -> ShardedValue:
        root = self.survey.program.root
        if pin := self.pins.outputs.get(name):
            return self.held.pinned(value, pin, root, name)
        return self.held.required(value, self.held.home[value].layout, root, "")

    def _mark(self, marker: Enter | Leave, values: dict[str, Value]) -> None:
        home = self.held.home
        self.boundaries[marker] = {name: home[v] for name, v in values.items() if v in home}
        self.held.steps.append(marker)

    def _nodes(self, nodes: Sequence[Call | Region]) -> None:
        ordinary, used = self.precedents.situations, self.pins.used.keys()
        for node in nodes:
            if isinstance(node, Region):
                self._module(node)
                continue
            if node in ordinary and used.isdisjoint(node.operands):
                if not self.precedents.follow(node):
                    self._call(node, node.region, self.survey, None)
            elif node.bodies:
                add_control(node, self.held, self.mesh, self._nodes)
            elif node in self.survey.unused and self._is_not_worth_a_move(node):
                continue
            elif node.results:
                self._call(node, node.region, self.survey, None)
            else:
                self._guard(node)
            for value in node.results if self.pins.values else ():
                if pin := self.pins.values.get(value):
                    self._settle(self.held.pinned(value, pin, node.region))

    def _is_not_worth_a_move(self, call: Call) -> bool:
        """Whether a call whose results nothing reads is left out, since it would communicate."""
        if call in self.survey.routings or not self.pins.values.keys().isdisjoint(call.results):
            return False
        rule, layouts = rule_for(call.op), [self.held.home[v].layout for v in call.operands]
        choice = solve(rule, self.mesh, tuple((layout,) for layout in layouts), PricingContext())
        return needs_expansion(rule, layouts) or any(
            reshard_cost(now, then, value.type.shape, 1)
            for value, now, then in zip(call.operands, layouts, choice.operands, strict=True)
        )

    def _settle(self, local: ShardedValue) -> None:
        self.held.home[local.value] = local
        self.pinned.add(local)

    def _module(self, region: Region) -> None:
        held = self.held
        if region in self.policy.skips:
            for value, other in self.policy.skips[region]:
                held.stand_in(value, other)
            return
        if region in self.pins.stage_starts:
            self._write_back(region.parent or region)
            held.next_stage(self.pins.stage_starts[region])
        enter = Enter(region, {})
        self._mark(enter, region.inputs)
        start = held.enter_module()
        if entering := self.pins.entering.get(region):
            before = {value: held.home[value] for value in entering}
            for value, pin in entering.items():
                self._settle(held.pinned(value, pin, region))
            self.boundaries[enter] = {name: held.home[v] for name, v in region.inputs.items()}
            self._nodes(region.nodes)
            # A pin on an input holds inside the module only, but a finished sum stays finished.
            held.home.update({v: at for v, at in before.items() if not at.layout.partials})
        else:
            self._nodes(region.nodes)
        if leaving := self.pins.leaving.get(region):
            for value, pin in leaving.items():
                self._settle(held.pinned(value, pin, region))
        held.leave_module(*start)
        self._mark(Leave(region, {}), region.outputs)

    def _call(self, call: Call, region: Region, survey: ProgramFacts, part_of: Call | None) -> None:
        held, rule = self.held, rule_for(call.op)
        restore = {}
        for value in call.operands if self.pins.used else ():
            if (pin := self.pins.used.get(value)) and value not in restore:
                restore[value] = held.home[value]
                held.home[value] = held.pinned(value, pin, region)
        layouts = tuple([held.layouts(value, region) for value in call.operands])
        if call in survey.routings and (routed := self._routed(survey.routings[call])):
            self.pinned.update(routed.add(call, _cause))
        elif rule.expansion and needs_expansion(rule, [each[0] for each in layouts]):
            self._expand(call, region, part_of)
        else:
            choice = solve(rule, self.mesh, layouts, self._outlook(call, survey, part_of))
            operands: list[ShardedValue] = []
            for value, layout in zip(call.operands, choice.operands, strict=True):
                cause: Why = functools.partial(Later, _cause, call, choice, len(operands))
                cause = _as_part_of(part_of) if part_of else cause
                operands.append(held.obtain(value, layout, region, cause))
            made = zip(call.results, choice.results, strict=True)
            results = tuple([held.add(value, layout, held.stage) for value, layout in made])
            step = compute_step(call, choice, tuple(operands), results, region, held.stage, part_of)
            held.steps.append(step)
            if call in self.precedents.situations:
                self.precedents.note(step, layouts)
        held.home.update(restore)

    def _routed(self, routing: Routing) -> RoutedSteps | None:
        if routing not in self.routed:
            self.routed[routing] = routed_steps(routing, self.held, self.pins)
        return self.routed[routing]

    def _outlook(self, call: Call, survey: ProgramFacts, part_of: Call | None) -> PricingContext:
        policy, outlook = self.policy, survey.outlook(call)
        may_invent = policy.bold or (part_of is None and outlook.may_invent)
        if not policy.looks_ahead:
            return PricingContext(may_invent=may_invent)
        wanted = tuple(map(policy.wanted.get, call.results))
        return PricingContext(
            wanted, outlook.settles, may_invent, outlook.stored, outlook.reduce_now
        )

    def _expand(self, call: Call, region: Region, part_of: Call | None) -> None:
        """Run the rule's simpler calls in place of `call`, on its operands and for its results."""
        rule = rule_for(call.op)
        assert rule.expansion is not None
        simpler = expansion_of(rule)
        survey = ProgramFacts(simpler)
        ours = dict(zip(simpler.inputs.values(), call.operands, strict=True))
        ours |= dict(zip(simpler.outputs.values(), call.results, strict=True))
        survey.uses |= {ours[v]: survey.uses.get(v, 0) for v in simpler.inputs.values()}
        first = len(self.held.steps)
        for inner in simpler.calls:
            inner.region, inner.spans = region, call.spans
            inner.operands = tuple(ours.get(value, value) for value in inner.operands)
            for value in inner.results:
                value.name = f"{call.results[0].name}/{value.name.lstrip(':')}"
            inner.results = tuple(ours.get(value, value) for value in inner.results)
            self._call(inner, region, survey, part_of or call)
        for step in self.held.steps[first:]:
            if isinstance(step, Compute):
                step.reason = rule.expansion.because

    def _guard(self, call: Call) -> None:
        """Python read this value, so each rank checks that it is the one that was traced."""
        layouts = [self.held.home[value].layout for value in call.operands]
        # That all of them are true, or none is, each rank can check on its own part.
        local = (
            {True: {"min"}, False: {"max"}}.get(call.observed)
            if type(call.observed) is bool
            else None
        )
        if len(layouts) != 1 or set(layouts[0].partial.values()) != local or layouts[0].split_axes:
            layouts = [Layout.replicated(self.mesh, layout.ndim) for layout in layouts]
        because = "Python reads its value, and all ranks must take the same path"
        operands = tuple(
            self.held.required(value, layout, call.region, because)
            for value, layout in zip(call.operands, layouts, strict=True)
        )
        choice = Strategy(rule_for(call.op), {}, {}, tuple(layouts), ())
        step = compute_step(call, choice, operands, (), call.region, self.held.stage)
        step.reason, step.has_rule = (
            "Each rank checks that Python reads what it did in the trace.",
            True,
        )
        self.held.steps.append(step)


# Precedents know layouts by identity.
_whole = functools.lru_cache(maxsize=256)(Layout.replicated)


def _as_part_of(call: Call) -> Why:
    expansion = rule_for(call.op).expansion
    assert expansion is not None
    remedy = "Keep whole the dimensions that it reduces."
    return lambda held: Cause(expansion.because, remedy, call=call)


def _cause(call: Call, choice: Strategy, index: int, held: Layout) -> Cause:
    value, operand = call.operands[index], call.op.operands[index]
    if value.kind != "result":
        return Cause(*reshard_reason(choice, operand, held, SUBJECT), call=call, subject=value)
    role = f"the {Bound(call.op).name_of(operand) or 'operand'} of {call.op.name}"
    return Cause(*reshard_reason(choice, operand, held, role), call=call)
