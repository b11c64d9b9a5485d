"""The simulation of a step: every rank's passes in the schedule's order, and then the update."""

import dataclasses
import functools
from collections import Counter
from typing import NamedTuple

from hp_explore.cost.streams import PassTimes, run_pass
from hp_explore.cost.tasks import Task, TrainingStep, When
from hp_explore.schedule.orders import Pass, Schedule, Sender, sequence_of

# Up to this many passes are all simulated. Past it, the steady state is extended.
_MOST_PASSES = 20_000


Started = tuple[float, Pass, PassTimes]


class RankRun(NamedTuple):
    passes: list[Started]
    deferred: list[tuple[float, Pass, Task]]  # The reductions that ran beside later passes.
    computed: float  # When its last pass ends,
    drained: float  # and when those reductions do.


class Totals(NamedTuple):
    """Seconds of the busiest rank, which waits for the others during `bubble`."""

    compute: float
    communication: float
    bubble: float
    host: float  # The part of `compute` in which the device waits for the host.


class Simulation:
    def __init__(self, step: TrainingStep, interference: float) -> None:
        self.step, self.schedule, self._interference = step, step.schedule, interference
        self._whens = {key: {task.when for task in tasks} for key, tasks in step.passes.items()}
        self._variant = functools.cache(self._run_variant)
        self.reductions = [run_pass(tasks, interference) for tasks in step.reductions]
        self.updates = [run_pass(tasks, interference) for tasks in step.updates]
        self.simulated = self._shortened()
        self.runs = self.run(self.simulated)
        self.totals = self._totals()

    def run(self, schedule: Schedule) -> list[RankRun]:
        """Start each pass once its rank is free and its input has arrived."""
        passes: list[list[Started]] = [[] for _ in range(schedule.ranks)]
        deferred: list[list[tuple[float, Pass, Task]]] = [[] for _ in range(schedule.ranks)]
        free, reducing = [0.0] * schedule.ranks, [0.0] * schedule.ranks
        arrived: dict[Sender, float] = {None: 0}
        usual = {key: self._times(*key) for key in self.step.passes}
        ends = (0, last := schedule.microbatches - 1)
        for rank, work, needed in sequence_of(schedule):
            kind, stage, microbatch = work
            times = usual[kind, stage]
            if microbatch in ends:
                times = self._times(kind, stage, microbatch == 0, microbatch == last)
            start = max(free[rank], arrived[needed])
            free[rank], arrived[work] = start + times.seconds, start + times.sent
            passes[rank].append((start, work, times))
            for ready, task in times.deferred:
                deferred[rank].append((begins := max(reducing[rank], start + ready), work, task))
                reducing[rank] = begins + task.seconds
        return list(map(RankRun, passes, deferred, free, map(max, free, reducing)))

    def update_start(self, runs: list[RankRun]) -> float:
        return max(
            run.drained + last.seconds for run, last in zip(runs, self.reductions, strict=True)
        )

    def _times(
        self, kind: str, stage: int, is_first: bool = False, is_last: bool = False
    ) -> PassTimes:
        whens = self._whens[kind, stage]
        return self._variant(
            kind, stage, is_first and When.FIRST in whens, is_last and When.LAST in whens
        )

    def _run_variant(self, kind: str, stage: int, is_first: bool, is_last: bool) -> PassTimes:
        return run_pass(self.step.passes[kind, stage], self._interference, is_first, is_last)

    def _shortened(self) -> Schedule:
        """Give the schedule, or one with only enough microbatches to reach its steady state."""
        schedule = self.schedule
        enough = 3 * max(schedule.round, 2)
        is_small = schedule.microbatches * len(self.step.passes) <= _MOST_PASSES
        if schedule.microbatches <= enough or (is_small and schedule.ranks > 1):
            return schedule
        return dataclasses.replace(schedule, microbatches=enough)

    def _totals(self) -> Totals:
        simulated, left_out = (
            self.simulated,
            self.schedule.microbatches - self.simulated.microbatches,
        )
        steady: list[list[PassTimes]] = [[] for _ in self.runs]
        for kind, stage in self.step.passes:
            steady[stage % simulated.ranks].append(self._times(kind, stage))
        end = self.update_start(self.runs)
        if left_out:
            fewer = dataclasses.replace(simulated, microbatches=simulated.microbatches * 2 // 3)
            added = simulated.microbatches - fewer.microbatches
            period = (end - self.update_start(self.run(fewer))) / added
            end += left_out * max(period, *(sum(each.seconds for each in own) for own in steady))
        end += max(update.seconds for update in self.updates)
        ranks = []
        for rank, run in enumerate(self.runs):
            parts = Counter(times for _, _, times in run.passes)
            parts.update(dict.fromkeys(steady[rank], left_out))
            parts.update([self.reductions[rank], self.updates[rank]])
            compute = sum(times.compute * count for times, count in parts.items())
            waiting = sum(times.communication * count for times, count in parts.items())
            waiting += run.drained - run.computed
            bubble = max(0, end - compute - waiting) if simulated.ranks > 1 else 0
            ranks.append(
                Totals(compute, waiting, bubble, sum(t.host * n for t, n in parts.items()))
            )
        return min(ranks, key=lambda totals: totals.bubble)
