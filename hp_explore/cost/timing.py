"""A step's time: its totals, and each call and collective in order."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from hp_explore.cost.step_costs import StepCosts, TimedCollective
from hp_explore.inference.steps import Collective, Compute, Source, Step


@dataclass(frozen=True, slots=True)
class Event:
    """A call or collective of one stage, for all microbatches together."""

    name: str
    kind: str  # "compute", or the collective's kind.
    phase: str  # "forward", "backward" or "optimizer".
    module: str
    stage: int
    start: float
    seconds: float
    step: Step | Source | None = field(default=None, repr=False, compare=False)
    collective: Collective | None = field(default=None, repr=False, compare=False)


def equal_stages_bubble(stages: int, microbatches: int) -> float:
    """The bubble that `step_times` finds if all stages are equal, as a share of a stage's work."""
    return (stages - 1) / microbatches


def step_times(costs: StepCosts) -> tuple[float, float, float]:
    """Return the busiest stage's seconds of compute, of communication, and of pipeline bubble."""
    compute, communication, updates, reductions = ([0.0] * len(costs.stages) for _ in range(4))
    recomputed = costs.settings.recomputed
    for step, work in costs.calls.items():
        compute[step.stage or 0] += work.forward * (2 if step.region in recomputed else 1)
    for step, work in costs.differentiated.items():
        compute[step.stage or 0] += work.backward
    for timed in costs.timed_collectives:
        total = reductions if isinstance(timed.collective.step, Source) else communication
        for stage in timed.stages:
            total[stage] += timed.seconds + timed.again
    for weight in costs.weights:
        for stage in weight.stages:
            updates[stage] += weight.seconds

    # One microbatch passes through every stage, and the others queue at the slowest.
    passes, count = [a + b for a, b in zip(compute, communication, strict=True)], costs.microbatches
    ends = [a + b for a, b in zip(updates, reductions, strict=True)]
    busiest = max(costs.stages, key=lambda stage: passes[stage] + ends[stage])
    waiting = (sum(passes) - max(passes)) / count + max(passes) - passes[busiest]
    bubble = waiting + max(ends) - ends[busiest]
    return compute[busiest] + updates[busiest], communication[busiest] + reductions[busiest], bubble


def events_of(costs: StepCosts) -> list[Event]:
    """Lay out the timeline. A stage starts when the first microbatch reaches it."""
    events, clocks = list(_in_order(costs)), [0.0] * len(costs.stages)
    for event in events:
        for later in costs.stages[event.stage + 1 :] if event.phase == "forward" else ():
            clocks[later] += event.seconds / costs.microbatches
    for index, event in enumerate(events):
        events[index] = replace(event, start=clocks[event.stage])
        clocks[event.stage] += event.seconds
    return events


def _in_order(costs: StepCosts) -> Iterator[Event]:
    timed_collectives: dict[tuple[object, str], list[TimedCollective]] = defaultdict(list)
    for timed in costs.timed_collectives:
        timed_collectives[timed.collective.step, timed.collective.phase].append(timed)

    def sent(step: Step | Source, phase: str, again: bool = False) -> Iterator[Event]:
        for each in timed_collectives.get((step, phase), ()):
            made, seconds = each.collective, each.again if again else each.seconds
            name = f"{made.kind} over {', '.join(made.axes)}" + (", again" if again else "")
            for stage in each.stages if seconds else ():
                when = "backward" if again else phase
                yield Event(name, made.kind, when, made.module, stage, 0, seconds, step, made)

    def called(step: Compute, phase: str, seconds: float, note: str = "") -> Iterator[Event]:
        if seconds:
            name, stage = step.call.op.name + note, step.stage or 0
            yield Event(name, "compute", phase, step.region.name, stage, 0, seconds, step)

    def forward(step: Step, again: bool = False) -> Iterator[Event]:
        if isinstance(step, Compute) and step.results:
            phase, note = ("backward", ", again") if again else ("forward", "")
            yield from called(step, phase, costs.calls[step].forward, note)
        yield from sent(step, "forward", again)

    waiting: dict[object, list[Step]] = defaultdict(list)
    recomputed = costs.settings.recomputed
    for step in costs.steps:
        yield from forward(step)
        if step.region in recomputed:
            waiting[recomputed[step.region]].append(step)
    for step in reversed(costs.steps):
        for inside in waiting.pop(recomputed.get(step.region), ()):
            yield from forward(inside, again=True)
        if isinstance(step, Compute) and step in costs.differentiated:
            yield from called(step, "backward", costs.calls[step].backward)
        yield from sent(step, "backward")
    for source in reversed(costs.ranks.sources.values()):
        yield from sent(source, "backward")
    for stage in costs.stages:
        if seconds := sum(weight.seconds for weight in costs.weights if stage in weight.stages):
            yield Event("update", "compute", "optimizer", "", stage, 0, seconds)
