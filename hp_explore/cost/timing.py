"""A step's time: its totals, and each call and collective in order."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_explore.cost.step_costs import StepCosts, TimedCollective
from hp_explore.inference.steps import Collective, Compute, Source, Step


class Times(NamedTuple):
    """Seconds of the busiest stage. It waits for the other stages during `bubble`."""

    compute: float
    communication: float
    bubble: float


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


def step_times(costs: StepCosts) -> Times:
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
    return Times(
        compute[busiest] + updates[busiest],
        communication[busiest] + reductions[busiest],
        waiting + max(ends) - ends[busiest],
    )


def events_of(costs: StepCosts) -> list[Event]:
    """A stage starts once the first microbatch has come through the stages before it."""
    entries = list(_in_order(costs))
    clocks = [0.0] * len(costs.stages)
    for _, _, phase, _, stage, seconds, *_ in entries:
        for later in costs.stages[stage + 1 :] if phase == "forward" else ():
            clocks[later] += seconds / costs.microbatches
    events = []
    for name, kind, phase, module, stage, seconds, step, collective in entries:
        events.append(
            Event(name, kind, phase, module, stage, clocks[stage], seconds, step, collective)
        )
        clocks[stage] += seconds
    return events


_Entry = tuple[str, str, str, str, int, float, Step | Source | None, Collective | None]


def _in_order(costs: StepCosts) -> Iterator[_Entry]:
    timed_collectives: dict[tuple[object, str], list[TimedCollective]] = defaultdict(list)
    for timed in costs.timed_collectives:
        timed_collectives[timed.collective.step, timed.collective.phase].append(timed)

    def sent(step: Step | Source, phase: str, again: bool = False) -> Iterator[_Entry]:
        for each in timed_collectives.get((step, phase), ()):
            made, seconds = each.collective, each.again if again else each.seconds
            name = f"{made.kind} over {', '.join(made.axes)}" + (", again" if again else "")
            for stage in each.stages if seconds else ():
                when = "backward" if again else phase
                yield name, made.kind, when, made.module, stage, seconds, step, made

    def called(step: Compute, phase: str, seconds: float, note: str = "") -> Iterator[_Entry]:
        if seconds:
            name, stage = step.call.op.name + note, step.stage or 0
            yield name, "compute", phase, step.region.name, stage, seconds, step, None

    def forward(step: Step, again: bool = False) -> Iterator[_Entry]:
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
            yield "update", "compute", "optimizer", "", stage, seconds, None, None
