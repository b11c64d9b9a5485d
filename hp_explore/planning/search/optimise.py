"""The best plans on one mesh: solve, turn the solution into pins, and check it by the estimate."""

import heapq
import itertools
from collections.abc import Sequence

from hp_explore.graph.gc_pause import collector_paused
from hp_explore.inference import RankProgram, partition
from hp_explore.inference.analysis.pins import resolve_pins
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.layout import Axis
from hp_explore.plan import Plan
from hp_explore.planning.search.candidates import Candidate, Candidates
from hp_explore.planning.search.integer_program import IntegerProgram, Solution
from hp_explore.planning.search.network import Network
from hp_explore.planning.search.problem import Needs, Problem, splitting_axes
from hp_explore.planning.search.reshards import is_landmark
from hp_explore.planning.search.solution_pins import SolutionPins, each_split, every_plan
from hp_explore.planning.search.solving import Solver

FEW_CALLS = 24  # Up to here nothing is folded, and every layout of every value is considered.
_MOST_PAIRS = 60_000  # Of layouts, in one integer program; two axes are worth more patience.
_MOST_PINNINGS = 8
_MOST_REFITS = 4
_MOST_EXCLUDED = 12
_MOST_ENUMERATED = 2000
_SAME = 1e-7  # Times this close differ by the rounding of bytes.
_SWEEPS = 2
# Leaner plans trade time for memory: halving the memory is worth this much of the time.
_LEAN, _LEANEST = 1.0, 1000.0


class Optimiser:
    """`base` has the mesh, the user's pins and the pipeline, none of which it changes."""

    @collector_paused()
    def __init__(self, trials: Candidates, base: Plan, needs: Needs) -> None:
        self.trials, self.base, self.needs = trials, base, needs
        program, self.axes = trials.program, splitting_axes(base)
        pins, few = resolve_pins(facts_of(program), base), len(program.calls) <= FEW_CALLS
        self.network = Network(program, pins, fold=not few)
        self.exhaustive = few and self._pairs(len(self.axes), everywhere=True) <= _MOST_PAIRS
        self.bound: float | None = None  # Seconds, once a program has decided all axes together.
        self._solver: Solver | None = None
        # The model knows nothing of what happens inside a branch or loop.
        self._complete = not any(call.bodies for call in program.calls)

    def _pairs(self, axes: int, everywhere: bool = False) -> int:
        """About how many pairs of layouts a program over this many axes would weigh."""
        return sum(
            (net.value.type.ndim + 2) ** (2 * axes)
            for net in self.network.nets
            for port in net.readers
            if everywhere
            or (net.value.kind == "result" and any(map(is_landmark, (net.origin.node, port.node))))
        )

    def run(self) -> None:
        count = len(self.axes)
        at_once = self.exhaustive or self._pairs(count) <= _MOST_PAIRS * (3 if count == 2 else 1)
        width = count if at_once else 2 if self._pairs(2) <= _MOST_PAIRS else 1
        if width == count:
            self._improve(self.axes, self._examples())
            return
        # Too many axes to decide at once: decide a few, with the others as in the best plan so far.
        for _ in range(_SWEEPS):
            before = self._best()
            for free in itertools.combinations(reversed(self.axes), width):
                if self.trials.has_time():
                    self._improve(free, [self._best().ranks])
            if self._best() is before:
                return

    def _own_trials(self) -> list[Candidate]:
        place = (self.base.mesh, self.base.pipeline)
        return [each for each in self.trials if (each.plan.mesh, each.plan.pipeline) == place]

    def _best(self) -> Candidate:
        own = self._own_trials() or [self.trials.add(self.base, "as pinned")]
        return min(own, key=self.trials.rank)

    def _examples(self) -> list[RankProgram]:
        examples = [each.ranks for each in self._own_trials()]
        if self.exhaustive:
            # A plain split of a source may become one in blocks further on.
            program = self.trials.program
            for source, axis in itertools.product(program.sources, self.axes):
                plans = each_split(self.base, program, source, axis)
                examples += [partition(program, plan) for plan in plans]
        return examples

    def _improve(self, free: tuple[Axis, ...], examples: list[RankProgram]) -> None:
        trials = self.trials
        problem = Problem(
            self.network, self.needs, trials.settings, self.base, free, examples, self.exhaustive
        )
        self._solver = solver = Solver(IntegerProgram(problem, trials.pulse), trials)
        if self.exhaustive and self._complete:
            self._prove(solver)
        else:
            self._fit(solver)
        if trials.has_time() and not trials.fits(self._best()):
            self.lean(_LEANEST)

    def _solve(
        self, solver: Solver, limit: float, excluded: Sequence[Solution] = ()
    ) -> Solution | None:
        """The next solution, if it promises to beat the best plan so far."""
        if limit <= 0 or not self.trials.has_time():
            return None
        solution = solver.solve(limit, excluded=excluded)
        covers_all = self._complete and solver.model.problem.free == self.axes
        if solution and covers_all and self.bound is None:
            self.bound = solution.bound
        promising = solution and solution.seconds < self.trials.seconds_to_beat * (1 - _SAME)
        return solution if promising else None

    def _fit(self, solver: Solver) -> None:
        trials, limit = self.trials, self.trials.limit
        for attempt in range(_MOST_REFITS):
            if not (solution := self._solve(solver, limit)):
                return
            trial = self._realise(solver.model.problem, solution, "searched")
            if trials.fits(trial):
                return
            # The model misses a little of the memory: ask it for that much less, and a margin.
            missed = trial.cost.total_memory - solution.memory
            limit = min(limit, trials.limit - missed) - 0.002 * 4**attempt * trials.limit

    def _prove(self, solver: Solver) -> None:
        """Go through the solutions, best first, until none could beat the best plan."""
        trials, excluded = self.trials, list[Solution]()
        while len(excluded) < _MOST_EXCLUDED:
            if not (solution := self._solve(solver, trials.limit, excluded)):
                return
            self._realise(solver.model.problem, solution, "searched")
            if trials.seconds_to_beat <= solution.seconds * (1 + _SAME):
                return
            excluded.append(solution)
        # Inference keeps going its own way under these pins, so see where others lead it.
        plans = every_plan(self.base, trials.program, _MOST_ENUMERATED)
        judged = (trials.judge(plan, "searched") for plan in plans if trials.has_time())
        trials += heapq.nsmallest(1, judged, key=trials.rank)

    def lean(self, worth: float = _LEAN) -> None:
        """Add a plan that gives up time for memory."""
        if self._solver and self.trials.has_time():
            cost = self._best().cost
            solution = self._solver.solve(None, worth * cost.seconds / max(1, cost.total_memory))
            if solution and solution.memory < 0.98 * cost.total_memory:
                self._realise(self._solver.model.problem, solution, "searched, less memory")

    @collector_paused()
    def _realise(self, problem: Problem, solution: Solution, label: str) -> Candidate:
        """The plan that comes nearest to the solution; of those that reach it, the shortest."""
        pinning, trials = SolutionPins(problem, solution), self.trials
        if len(trials.program.calls) > FEW_CALLS:
            pinning.pin_moves()
        slack, missed = (_SAME, _SAME) if self.exhaustive else (1e-3, 0.05)
        tried = [trials.judge(pinning.plan(), label)]
        for _ in range(_MOST_PINNINGS):
            cost = tried[-1].cost
            reached = cost.seconds <= solution.seconds * (1 + slack) and (
                trials.fits(tried[-1]) or cost.total_memory <= solution.memory * (1 + missed)
            )
            if reached or not (
                pinning.pin_moves() or pinning.pin_first_difference(tried[-1].ranks)
            ):
                break
            tried.append(trials.judge(pinning.plan(), label))
            if not trials.has_time():
                break
        nearest = min(tried, key=trials.rank)
        trials.append(nearest)
        return nearest
