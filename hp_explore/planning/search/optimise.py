"""Optimises the plan on one mesh: solve, turn the solution into pins, and estimate the result."""

import contextlib
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from hp_explore.errors import ExploreError, LayoutError
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.inference import RankProgram, partition
from hp_explore.inference.analysis.pins import resolve_pins
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.layout import Axis
from hp_explore.plan import Plan
from hp_explore.plan.plan import sharding_axes
from hp_explore.planning.search.candidates import Candidate, Candidates
from hp_explore.planning.search.integer_program import Solution
from hp_explore.planning.search.problem import AutogradNeeds, SearchProblem
from hp_explore.planning.search.reshards import may_reshard
from hp_explore.planning.search.search_graph import SearchGraph
from hp_explore.planning.search.solution_pins import SolutionPins, each_split, every_plan
from hp_explore.planning.search.solving import Solver

FEW_CALLS = 24  # Up to here nothing is folded, and every layout of every value is considered.
_MOST_PAIRS = 60_000  # Of layouts, in one integer program; two axes get three times this.
_MOST_PINNINGS = 8
_MOST_REFITS = 4
_MOST_EXCLUDED = 12
_MOST_ENUMERATED = 2000
_SAME = 1e-7  # Times this close differ by the rounding of bytes.
_SWEEPS, _MOST_STARTS = 2, 3
_NEAR_THE_BOUND = 0.15
# Saving a share of the memory is worth this many times that share of the time.
_MEMORY_WEIGHT, _HEAVY_MEMORY_WEIGHT = 1.0, 1000.0


def step_of(plan: Plan) -> dict[str, Any]:
    """The parts of a plan that an integer program does not decide."""
    return {name: getattr(plan, name) for name in ("mesh", "pipeline", "microbatches", "recompute")}


class Optimiser:
    """Adds candidates that keep the mesh, the user's pins and the step of `base`."""

    @collector_paused()
    def __init__(self, candidates: Candidates, base: Plan, presets: Iterable[Plan]) -> None:
        """`presets` have the pins and step of `base`. Their layouts are offered too."""
        self.candidates, self.base, self._presets = candidates, base, presets
        program, self.axes = candidates.program, sharding_axes(base)
        self.settings = candidates.settings.under(program, base)
        self.needs = AutogradNeeds(program, self.settings, base.recompute)
        pins, few = resolve_pins(facts_of(program), base), len(program.calls) <= FEW_CALLS
        self.graph = SearchGraph(program, pins, fold=not few)
        self.exhaustive = few and self._pairs(len(self.axes), everywhere=True) <= _MOST_PAIRS
        self.bound: float | None = None  # Seconds, once a program has decided all axes together.
        self._solver: Solver | None = None
        # The integer program does not see inside a branch or loop.
        self._complete = not any(call.bodies for call in program.calls)

    def _pairs(self, axes: int, everywhere: bool = False) -> int:
        """Estimate how many pairs of layouts an integer program over this many axes would have."""
        return sum(
            (edge.value.type.ndim + 2) ** (2 * axes)
            for edge in self.graph.edges
            for port in edge.readers
            if everywhere or (edge.value.kind == "result" and may_reshard(edge, port))
        )

    def run(self) -> None:
        count = len(self.axes)
        at_once = self.exhaustive or self._pairs(count) <= _MOST_PAIRS * (3 if count == 2 else 1)
        width = count if at_once else 2 if self._pairs(2) <= _MOST_PAIRS else 1
        if width == count:
            self._improve(self.axes, self._examples())
            return
        # Too many axes to decide at once: decide a few, with the others as in the best plan so far.
        for plan in itertools.islice(self._presets, _MOST_STARTS):
            with contextlib.suppress(ExploreError):
                self.candidates.add(plan, "preset")
        for _ in range(_SWEEPS):
            before = self._best()
            for free in itertools.combinations(reversed(self.axes), width):
                if self.candidates.has_time():
                    self._improve(free, [self._best().ranks])
            if self._best() is before:
                return

    def _own_candidates(self) -> list[Candidate]:
        return [each for each in self.candidates if step_of(each.plan) == step_of(self.base)]

    def _best(self) -> Candidate:
        own = self._own_candidates() or [self.candidates.add(self.base, "as pinned")]
        return min(own, key=self.candidates.rank)

    def _examples(self) -> list[RankProgram]:
        examples = [each.ranks for each in self._own_candidates()]
        program, plans = self.candidates.program, list(self._presets)
        if self.exhaustive:
            # A plain shard of a source may become a layout with blocks further on.
            for source, axis in itertools.product(program.sources, self.axes):
                plans += each_split(self.base, program, source, axis)
        for plan in plans:
            with contextlib.suppress(ExploreError):
                examples.append(partition(program, plan))
        return examples

    def _improve(self, free: tuple[Axis, ...], examples: list[RankProgram]) -> None:
        candidates = self.candidates
        given = self.graph, self.needs, self.settings, self.base, free, examples
        # The integer program adds times up, and cannot see how much of them overlaps. The most
        # gives a lower bound. If no plan comes near that, little overlaps: solve for none.
        for exposed in (candidates.settings.trainer.interference, 1):
            problem = SearchProblem(*given, self.exhaustive, exposed)
            self._solver = solver = Solver(problem, candidates)
            if self.exhaustive and self._complete:
                self._prove(solver)
            else:
                self._fit(solver)
            near = 1 + (_SAME if self.exhaustive else _NEAR_THE_BOUND)
            if candidates.seconds_to_beat <= (self.bound or 0) * near or not candidates.has_time():
                break
        if candidates.has_time() and not candidates.fits(self._best()):
            self.trade_time_for_memory(_HEAVY_MEMORY_WEIGHT)

    def _solve(self, solver: Solver, limit: float, excluded: Sequence[Solution]) -> Solution | None:
        """Return the next solution, if it promises to beat the best plan so far."""
        if limit <= 0 or not self.candidates.has_time():
            return None
        solution = solver.solve(limit, excluded=excluded)
        covers_all = self._complete and solver.problem.free == self.axes
        if solution and covers_all and self.bound is None and solver.problem.exposed < 1:
            self.bound = solution.bound
        promising = solution and solution.seconds < self.candidates.seconds_to_beat * (1 - _SAME)
        return solution if promising else None

    def _fit(self, solver: Solver) -> None:
        candidates, limit = self.candidates, self.candidates.limit
        for attempt in range(_MOST_REFITS):
            if not (solution := self._solve(solver, limit, ())):
                return
            candidate = self._add_plan(solver.problem, solution, "searched")
            if candidate is None or candidates.fits(candidate):
                return
            # The integer program misses some memory: lower its limit by that, and a margin.
            missed = candidate.cost.total_memory - solution.memory
            limit = min(limit, candidates.limit - missed) - 0.002 * 4**attempt * candidates.limit

    def _prove(self, solver: Solver) -> None:
        """Go through the solutions, best first, until none could beat the best plan."""
        candidates, excluded = self.candidates, list[Solution]()
        while len(excluded) < _MOST_EXCLUDED:
            if not (solution := self._solve(solver, candidates.limit, excluded)):
                return
            self._add_plan(solver.problem, solution, "searched")
            if candidates.seconds_to_beat <= solution.seconds * (1 + _SAME):
                return
            excluded.append(solution)
        # Inference reached none of these solutions, so enumerate the plans instead.
        if self.base.microbatches > 1:
            return  # Some of them would not leave every rank its microbatches.
        plans = every_plan(self.base, candidates.program, _MOST_ENUMERATED)
        tried = (candidates.estimate(plan, "searched") for plan in plans if candidates.has_time())
        candidates += heapq.nsmallest(1, tried, key=candidates.rank)

    def trade_time_for_memory(self, worth: float = _MEMORY_WEIGHT) -> None:
        if self._solver and self.candidates.has_time():
            cost = self._best().cost
            solution = self._solver.solve(None, worth * cost.seconds / max(1, cost.total_memory))
            if solution and solution.memory < 0.98 * cost.total_memory:
                self._add_plan(self._solver.problem, solution, "searched, less memory")

    @collector_paused()
    def _add_plan(self, problem: SearchProblem, solution: Solution, label: str) -> Candidate | None:
        try:
            self.candidates.append(self._nearest(problem, solution, label))
        except LayoutError:
            if self.base.microbatches == 1:
                raise
            return None  # It shards an unnamed batch further than the microbatches allow.
        return self.candidates[-1]

    def _nearest(self, problem: SearchProblem, solution: Solution, label: str) -> Candidate:
        """Add pins until inference reaches the solution, and give the best of those plans."""
        pinning, candidates = SolutionPins(problem, solution), self.candidates
        if len(candidates.program.calls) > FEW_CALLS:
            pinning.pin_reshards()
        slack, missed = (_SAME, _SAME) if self.exhaustive else (1e-3, 0.05)
        tried = [candidates.estimate(pinning.plan(), label)]
        for _ in range(_MOST_PINNINGS):
            ranks, cost = tried[-1][:2]
            reached = cost.seconds <= solution.seconds * (1 + slack) and (
                candidates.fits(tried[-1]) or cost.total_memory <= solution.memory * (1 + missed)
            )
            if reached or not (pinning.pin_reshards() or pinning.pin_first_difference(ranks)):
                break
            tried.append(candidates.estimate(pinning.plan(), label))
            if not candidates.has_time():
                break
        return min(tried, key=candidates.rank)
