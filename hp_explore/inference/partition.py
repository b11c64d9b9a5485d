"""From a program and a plan to the per-rank program: the passes, in order."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path

from hp_explore.errors import LayoutError, PlanError
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.graph.program import Program
from hp_explore.inference.analysis.pins import Pin, ResolvedPins, resolve_pins
from hp_explore.inference.analysis.program_facts import ProgramFacts, facts_of
from hp_explore.inference.passes.backward import derive_gradients
from hp_explore.inference.passes.hoist import place
from hp_explore.inference.passes.propagate import ForwardPass, Policy
from hp_explore.inference.passes.propagate_back import wanted_layouts
from hp_explore.inference.passes.slice_pushdown import sink_slices
from hp_explore.inference.repeats.runs import skips_in, uniform_runs
from hp_explore.inference.repeats.unroll import Sketch
from hp_explore.inference.steps import (
    RankProgram,
    Reshard,
    Send,
    Source,
    Step,
    all_steps,
    steps_of_kind,
)
from hp_explore.layout.route import price, route
from hp_explore.plan import Plan
from hp_explore.rules.from_plans import with_rules

# Up to this many calls, a second policy is tried as well, and the cheaper outcome is kept.
_SMALL_PROGRAM = 32


@collector_paused()
def partition(
    program: Program,
    plan: Plan,
    *,
    strict: bool = False,
    preview: Callable[[Sketch], None] | None = None,
) -> RankProgram:
    """Where repeated layers are copied, `preview` gets all the rest just before that."""
    if not isinstance(program, Program) or not isinstance(plan, Plan):
        raise TypeError("infer takes a Program from hp.trace, and an hp.Plan.")
    program = with_rules(program, plan.rules)
    survey = facts_of(program)
    pins = _pins(survey, plan)
    if strict:
        return _without_communication(survey, plan, pins)
    policy = Policy(wanted_layouts(survey, pins))
    if len(survey.calls) <= _SMALL_PROGRAM:
        return _cheapest(survey, plan, pins, policy)
    if not (sketch := _sketch(survey, plan, pins, policy)):
        return _finished(ForwardPass(survey, plan, pins, policy), plan)
    if preview:
        preview(sketch)
    return sketch.stamped()


def _without_communication(survey: ProgramFacts, plan: Plan, pins: ResolvedPins) -> RankProgram:
    # Without lookahead, the first move stands at the very call that cannot do without it.
    forward = ForwardPass(survey, plan, pins, Policy({}, looks_ahead=False))
    _refuse_communication(forward.held.steps)
    return _finished(forward, plan)


def _sketch(survey: ProgramFacts, plan: Plan, pins: ResolvedPins, policy: Policy) -> Sketch | None:
    """None if there are no repeated layers that come out alike."""
    if not (stretches := uniform_runs(survey, pins, policy.wanted)):
        return None
    skipping = dataclasses.replace(policy, skips=skips_in(stretches))
    sketch = Sketch(_finished(ForwardPass(survey, plan, pins, skipping), plan), stretches)
    return sketch if sketch.is_sound else None


def _cheapest(survey: ProgramFacts, plan: Plan, pins: ResolvedPins, policy: Policy) -> RankProgram:
    forward = ForwardPass(survey, plan, pins, policy)
    if len(survey.calls) > 1 and _price(forward):
        others = [dataclasses.replace(policy, bold=True), Policy({}, looks_ahead=False)]
        rivals = [ForwardPass(survey, plan, pins, other) for other in others]
        forward = min(forward, *rivals, key=_price)
    return _finished(forward, plan)


def _finished(forward: ForwardPass, plan: Plan) -> RankProgram:
    survey, pins, program = forward.survey, forward.pins, forward.survey.program
    steps = sink_slices(forward.held.steps, forward.pinned)
    sources = {
        value: Source(local, tuple(forward.held.stages.get(value, ())))
        for value, local in forward.sources.items()
    }
    if any(local.value.type.requires_grad for local in forward.outputs):
        steps = derive_gradients(steps, forward.outputs, sources, survey, pins)
    for value in program.params.values():
        if value.type.requires_grad:
            _plan_update(sources[value], pins.optimizer.get(value))
    for marker, locals_ in forward.boundaries.items():
        marker.layouts = {name: local.layout for name, local in locals_.items()}
    axis = plan.mesh.axis(plan.pipeline.axis) if plan.pipeline else None
    if survey.modules:
        steps = place(steps, pins.stage_starts)
    return RankProgram(program, plan, sources, steps, forward.outputs, forward.updates, axis)


def _plan_update(source: Source, pin: Pin | None) -> None:
    stored, shape = source.local.layout.with_partials(), source.local.value.type.shape
    source.optimizer = state = pin.layout if pin else source.grad or stored
    if source.grad is not None and not source.grad is state is stored:
        source.to_optimizer = route(source.grad, state, shape)
        source.cut, source.uncut = route(stored, state, shape), route(state, stored, shape)


def _pins(survey: ProgramFacts, plan: Plan) -> ResolvedPins:
    differences = plan.model.differences(survey.program) if plan.model else []
    note = f" The plan was made for something else: {' '.join(differences)}" if differences else ""
    try:
        pins = resolve_pins(survey, plan)
    except (LayoutError, PlanError) as error:
        raise type(error)(f"{error}{note}") from None
    if note:
        warnings.warn(note.strip(), stacklevel=5)
    return pins


def _price(forward: ForwardPass) -> float:
    moves = steps_of_kind(Reshard, forward.held.steps)
    return sum(
        price(move.forward, move.source.value.type.shape, move.source.value.type.dtype.itemsize)
        for move in moves
    )


def _refuse_communication(steps: list[Step]) -> None:
    for step in all_steps(steps):
        if isinstance(step, Send):
            raise LayoutError("Pipeline stages send values to each other, which strict forbids.")
        if isinstance(step, Reshard) and step.communicates:
            cause, where = step.cause, step.region.name
            if cause.call and cause.call.spans:
                span = cause.call.spans[-1]
                where += f" ({Path(span.file).name}:{span.line})"
            raise LayoutError(f"{where and where.strip() + ': '}{cause.why} {cause.remedy}".strip())
