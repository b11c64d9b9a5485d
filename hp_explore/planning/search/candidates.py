"""The plans that a search has tried, each inferred and estimated in full, and its clock."""

import time
from collections.abc import Callable
from typing import NamedTuple

from hp_explore.cost.result import Cost
from hp_explore.cost.settings import Settings
from hp_explore.cost.step_costs import StepCosts
from hp_explore.graph.program import Program
from hp_explore.inference import RankProgram, partition
from hp_explore.plan import Plan
from hp_explore.planning.standard.record import StandardPlan

Progress = Callable[[float, str], object]


class Candidate(NamedTuple):
    ranks: RankProgram
    cost: Cost
    label: str
    standard: StandardPlan | None = None

    @property
    def plan(self) -> Plan:
        return self.ranks.plan


class Candidates(list[Candidate]):
    def __init__(
        self,
        program: Program,
        settings: Settings,
        limit: float,
        time_limit: float,
        progress: Progress | None,
    ) -> None:
        self.program, self.settings, self.limit = program, settings, limit
        self.time_limit, self.timed_out = time_limit, False
        self._progress, self._started = progress, time.monotonic()
        self._fraction, self._doing = 0.0, ""

    def estimate(self, plan: Plan, label: str) -> Candidate:
        self.check_cancelled()
        ranks = partition(self.program, plan)
        return Candidate(ranks, Cost(StepCosts(ranks, self.settings)), label)

    def add(self, plan: Plan, label: str) -> Candidate:
        self.append(self.estimate(plan, label))
        return self[-1]

    def fits(self, candidate: Candidate) -> bool:
        return candidate.cost.total_memory <= self.limit

    def rank(self, candidate: Candidate) -> tuple[float, float, int]:
        """The sort key: plans that fit, then fast ones, then small ones. It ignores float noise."""
        memory = candidate.cost.total_memory
        return max(0, memory - self.limit), float(f"{candidate.cost.seconds:.10e}"), memory

    @property
    def best(self) -> Candidate:
        return min(self, key=self.rank)

    @property
    def seconds_to_beat(self) -> float:
        return min((each.cost.seconds for each in self if self.fits(each)), default=float("inf"))

    def report(self, fraction: float, doing: str) -> None:
        self._fraction, self._doing = max(fraction, self._fraction), doing
        self.check_cancelled()

    def check_cancelled(self) -> None:
        """Call `progress`, which cancels the search by raising."""
        if self._progress:
            self._progress(self._fraction, self._doing)

    def seconds_left(self, share: float = 1) -> float:
        self.check_cancelled()
        return self._started + share * self.time_limit - time.monotonic()

    def has_time(self, share: float = 1) -> bool:
        """Whether there is time for optional work. A no sets `timed_out`."""
        left = self.seconds_left(share) > 0
        self.timed_out |= not left
        return left
