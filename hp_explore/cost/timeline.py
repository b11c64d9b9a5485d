"""The timeline of a simulated step, as events on each pipeline rank's streams."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hp_explore.cost.simulate import RankRun, Simulation
from hp_explore.cost.streams import PassTimes
from hp_explore.cost.tasks import COMPUTE, Task
from hp_explore.inference.steps import Collective, Source, Step
from hp_explore.schedule.orders import FORWARD, Pass


@dataclass(frozen=True, slots=True)
class Event:
    """A call, a collective or a whole pass, on one stream of one pipeline rank."""

    name: str
    kind: str  # "compute", or the collective's kind.
    phase: str  # "forward", "backward" or "optimizer".
    module: str
    stage: int  # The position on the pipeline's axis.
    start: float
    seconds: float
    stream: str = COMPUTE
    microbatch: int | None = None  # None for what runs once in a step.
    virtual_stage: int = 0  # Which of that rank's stages.
    step: Step | Source | None = field(default=None, repr=False, compare=False)
    collective: Collective | None = field(default=None, repr=False, compare=False)


class Timeline:
    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        is_complete = simulation.simulated is simulation.schedule
        self.runs = simulation.runs if is_complete else simulation.run(simulation.schedule)
        self._update_start = simulation.update_start(self.runs)
        # The totals of very many microbatches extend a steady state, which is not quite exact.
        end = self._update_start + max(update.seconds for update in simulation.updates)
        self.scale = sum(simulation.totals[:3]) / end if end else 1

    @property
    def call_count(self) -> int:
        return sum(len(times.spans) for run in self.runs for _, _, times in run.passes)

    def only(self, keeps: Callable[[Pass, float, float], bool]) -> "Timeline":
        """Give the timeline with only the passes for which `keeps(pass, start, end)` holds."""
        part, scale = copy.copy(self), self.scale
        part.runs = []
        for run in self.runs:
            passes = [
                (start, work, times)
                for start, work, times in run.passes
                if keeps(work, start * scale, (start + times.seconds) * scale)
            ]
            part.runs.append(run._replace(passes=passes))
        return part

    def events(self, by_call: bool) -> Iterator[Event]:
        for rank, run in enumerate(self.runs):
            yield from sorted(self._events_of(rank, run, by_call), key=lambda event: event.start)

    def _events_of(self, rank: int, run: RankRun, by_call: bool) -> Iterator[Event]:
        for start, work, times in run.passes:
            for offset, task in times.spans if by_call else _summary(work, times):
                if task.seconds:
                    yield self._event(rank, start + offset, task, work)
        for start, work, task in run.deferred:
            yield self._event(rank, start, task, work)
        for offset, task in self.simulation.reductions[rank].spans:
            yield self._event(rank, run.drained + offset, task, None, "backward")
        for offset, task in self.simulation.updates[rank].spans:
            yield self._event(rank, self._update_start + offset, task, None, "optimizer")

    def _event(
        self, rank: int, start: float, task: Task, work: Pass | None, phase: str = ""
    ) -> Event:
        collective, kind, _ = task.messages[0] if task.messages else (None, "compute", 0)
        return Event(
            task.name,
            kind,
            phase or ("forward" if work and work.kind == FORWARD else "backward"),
            task.module,
            rank,
            start * self.scale,
            task.seconds * self.scale,
            task.stream,
            work and work.microbatch,
            work.stage // self.simulation.schedule.ranks if work else 0,
            collective.step if collective else task.step,
            collective,
        )


def _summary(work: Pass, times: PassTimes) -> Iterator[tuple[float, Task]]:
    """Give a pass as one task, and each stream's collectives as one, from the first of them."""
    yield 0, Task(work.kind, times.seconds)
    streams: dict[str, tuple[float, Task]] = {}
    for offset, task in times.spans:
        if task.stream != COMPUTE:
            total = Task(task.name, 0, stream=task.stream, messages=task.messages)
            _, total = streams.setdefault(task.stream, (offset, total))
            total.seconds += task.seconds
            total.name = task.name if task.name == total.name else "collectives"
    yield from streams.values()
