"""From a program and a plan to the per-rank program: the passes, in order."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from hp_explore.errors import LayoutError, PlanError
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.graph.program import Program
from hp_explore.graph.spans import place
from hp_explore.graph.wording import module_words
from hp_explore.inference.analysis.pins import ResolvedPins, resolve_pins
from hp_explore.inference.analysis.program_facts import ProgramFacts, facts_of
from hp_explore.inference.analysis.step_check import check_step
from hp_explore.inference.passes.backward import derive_gradients, plan_updates
from hp_explore.inference.passes.hoist import hoist
from hp_explore.inference.passes.insert_reshards import insert_reshards
from hp_explore.inference.passes.localise_calls import localise_calls
from hp_explore.inference.passes.propagate import Policy, propagate
from hp_explore.inference.passes.propagate_back import terms_of_sums, wanted_layouts
from hp_explore.inference.passes.slice_pushdown import push_down_slices
from hp_explore.inference.passes.state import PassState, ShardedCall
from hp_explore.inference.repeats.runs import skips_in, uniform_runs
from hp_explore.inference.repeats.unroll import unroll
from hp_explore.inference.steps import RankProgram, Reshard, Send, all_steps, steps_of_kind
from hp_explore.inference.verify import verify
from hp_explore.layout.route import price
from hp_explore.plan import Plan
from hp_explore.rules.from_plans import as_planned, as_traced

# Up to this many calls, other policies are tried as well, and the cheapest outcome is kept.
_SMALL_PROGRAM = 32
_NO_LOOKAHEAD = Policy({}, looks_ahead=False)


@collector_paused()
def partition(program: Program, plan: Plan, *, strict: bool = False) -> RankProgram:
    """Infers every layout. With `strict`, raises where the forward pass would communicate."""
    if not isinstance(program, Program) or not isinstance(plan, Plan):
        raise TypeError("infer takes a Program from hp.trace, and an hp.Plan.")
    facts = facts_of(as_planned(program, plan))
    pins = _pins(facts, plan)

    def start(policy: Policy) -> PassState:
        state = propagate(facts, plan, pins, policy)
        _check(state.ranks, propagate)
        return _run(state, insert_reshards)

    def finish(state: PassState) -> RankProgram:
        return _run(
            state, localise_calls, push_down_slices, derive_gradients, plan_updates, hoist
        ).ranks

    if strict:
        # Without lookahead, the first collective stands at the very call that needs it.
        return finish(_without_communication(start(_NO_LOOKAHEAD)))
    wanted = wanted_layouts(facts, pins)
    policy = Policy(wanted, terms_of_sums(facts, wanted))
    if len(facts.calls) <= _SMALL_PROGRAM:
        return finish(_cheapest(start, policy))
    if runs := uniform_runs(facts, pins, policy.wanted):
        ranks = finish(start(dataclasses.replace(policy, skips=skips_in(runs))))
        if unroll(ranks, runs):
            _check(ranks, unroll)
            return ranks
    return finish(start(policy))


def _run(state: PassState, *passes: Callable[[PassState], None]) -> PassState:
    for each in passes:
        each(state)
        _check(state.ranks, each)
    return state


def _check(ranks: RankProgram, last_pass: Callable[..., object]) -> None:
    if os.environ.get("HP_EXPLORE_VERIFY"):  # The tests set it.
        verify(ranks, after=last_pass.__name__)


def _pins(facts: ProgramFacts, plan: Plan) -> ResolvedPins:
    differences = plan.model.differences(as_traced(facts.program)) if plan.model else []
    note = f" The plan was made for something else: {' '.join(differences)}" if differences else ""
    try:
        pins = resolve_pins(facts, plan)
        check_step(facts, plan, pins)
    except (LayoutError, PlanError) as error:
        raise type(error)(f"{error}{note}") from None
    if note:
        warnings.warn(note.strip(), stacklevel=5)
    return pins


def _cheapest(start: Callable[[Policy], PassState], policy: Policy) -> PassState:
    state = start(policy)
    if len(state.facts.calls) <= 1 or not _price(state):
        return state
    others = [dataclasses.replace(policy, shards_new_dims=True), _NO_LOOKAHEAD]
    return min(state, *map(start, others), key=_price)


def _price(state: PassState) -> float:
    return sum(
        price(step.forward, step.source.value.type.shape, step.source.value.type.dtype.itemsize)
        for step in steps_of_kind(Reshard, state.ranks.steps)
    )


def _without_communication(state: PassState) -> PassState:
    for step in all_steps(state.ranks.steps):
        if isinstance(step, Send):
            raise LayoutError("Pipeline stages send values to each other, which strict forbids.")
        if isinstance(step, ShardedCall) and step.implementation:
            raise LayoutError(
                f"{place(step.call.region.name, step.call.spans)}{step.call.op.name} needs the "
                f"neighbours' shards ({step.implementation.name}), which strict forbids."
            )
        if isinstance(step, Reshard) and step.communicates:
            cause, where = step.cause, step.region.name and module_words(step.region.name)
            if cause.call and cause.call.spans:
                span = cause.call.spans[-1]
                line = f"{Path(span.file).name}:{span.line}"
                where = f"{where} ({line})" if where else line
            raise LayoutError(f"{where and where + ': '}{cause.why} {cause.remedy}".strip())
    return state
