"""Solving the integer program with HiGHS: its relaxation first, and branching only if need be."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, linprog, milp
from scipy.sparse import csr_array, vstack

from hp_explore.planning.search.candidates import Candidates
from hp_explore.planning.search.integer_program import IntegerProgram, Solution, Vector
from hp_explore.planning.search.problem import SearchProblem

# Closer than this to the bound, a better plan would be lost in the estimate's own error.
_GOOD_ENOUGH = 0.01
_EPSILON = 1e-6
_OBJECTIVE_SIZE = 1e6  # Far above HiGHS's absolute tolerances.
_BRANCHING_SHARE = 1 / 6  # Of the time limit, for all wide branching on one model.
_SECONDS_BETWEEN_CHECKS = 0.05


class Solver:
    def __init__(self, problem: SearchProblem, candidates: Candidates) -> None:
        self.problem, self.candidates = problem, candidates
        self.model = model = IntegerProgram(problem, candidates.check_cancelled)
        count = len(model.seconds)
        self._equal, self._at_most = model.equal.matrix(count), model.at_most.matrix(count)
        self._branching_seconds = _BRANCHING_SHARE * candidates.time_limit
        self._tolerance = 0 if problem.exhaustive else _GOOD_ENOUGH

    def solve(
        self, limit: float | None, byte_seconds: float = 0, excluded: Sequence[Solution] = ()
    ) -> Solution | None:
        """Find the fastest solution within `limit` bytes. Each byte adds `byte_seconds` to it."""
        model = self.model
        costs = model.seconds + byte_seconds * model.memory
        least = sum(costs[at.start : at.stop].min() for at in model.columns.values())
        scale = _OBJECTIVE_SIZE / (least or costs.max() or 1)
        costs = costs * scale
        rows, bounds = self._constraints(limit, excluded)
        constraints = (rows, bounds, self._equal, model.equal.bounds)
        options = {"time_limit": self._seconds_left()}
        relaxed = self._in_thread(linprog, costs, *constraints, bounds=(0, 1), options=options)
        if relaxed.status != 0:
            return None
        values, bound = relaxed.x, relaxed.fun
        decided = values[: model.decisions]
        if np.abs(decided - decided.round()).max() > _EPSILON:
            found = self._integral(costs, rows, bounds, relaxed)
            if found is None:
                return None
            values, bound = found
        return model.solution(values, 0 if byte_seconds else bound / scale)

    def _constraints(
        self, limit: float | None, excluded: Sequence[Solution]
    ) -> tuple[csr_array, list[float]]:
        rows, bounds = [self._at_most], list(self.model.at_most.bounds)
        if limit is not None:
            rows.append(csr_array([self.model.memory / limit]))
            bounds.append(1)
        for solution in excluded:
            row = np.zeros(len(self.model.seconds))
            row[list(solution.columns)] = 1
            rows.append(csr_array([row]))
            bounds.append(len(solution.columns) - 1)
        return vstack(rows, format="csr"), bounds

    def _integral(
        self, costs: Vector, rows: csr_array, bounds: list[float], relaxed: Any
    ) -> tuple[Vector, float] | None:
        """Branch among the options that the relaxation mixes, then among all that might help."""
        decisions = self.model.decisions
        mixed = np.ones(len(costs), dtype=bool)
        mixed[:decisions] = relaxed.x[:decisions] > _EPSILON
        best, bound = self._branch(costs, rows, bounds, mixed), relaxed.fun
        slack = np.inf if best is None else costs @ best[0] - bound
        if slack > self._tolerance * bound + _EPSILON and self._branching_seconds > 0:
            # Raising a variable from 0 to 1 costs at least its reduced cost.
            hopeful = relaxed.lower.marginals <= slack + _EPSILON
            hopeful[self.model.first_peak :] = True
            started = time.monotonic()
            better = self._branch(costs, rows, bounds, hopeful)
            self._branching_seconds -= time.monotonic() - started
            if better:
                bound = max(bound, min(better[1], bound + slack))
                best = better if costs @ better[0] < relaxed.fun + slack else best
        return None if best is None else (best[0], bound)

    def _branch(
        self, costs: Vector, rows: csr_array, bounds: list[float], allowed: Any
    ) -> tuple[Vector, float] | None:
        (kept,) = np.nonzero(allowed)
        equal = self.model.equal.bounds
        seconds = min(self._seconds_left(), _BRANCHING_SHARE * self.candidates.time_limit)
        found = self._in_thread(
            milp,
            costs[kept],
            integrality=kept < self.model.decisions,
            bounds=Bounds(0, 1),
            constraints=[
                LinearConstraint(self._equal[:, kept], equal, equal),
                LinearConstraint(rows[:, kept], ub=bounds),
            ],
            options={"time_limit": seconds, "mip_rel_gap": self._tolerance},
        )
        if found.x is None:
            return None
        values = np.zeros(len(costs))
        values[kept] = found.x
        return values, found.mip_dual_bound

    def _seconds_left(self) -> float:
        return max(0.01, self.candidates.seconds_left())

    def _in_thread(self, solve: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Run HiGHS in a thread that a cancelled search abandons: it cannot be interrupted."""
        pool = ThreadPoolExecutor(1, "hp_explore search")
        try:
            outcome = pool.submit(solve, *args, **options)
            while wait([outcome], _SECONDS_BETWEEN_CHECKS).not_done:
                self.candidates.check_cancelled()
            return outcome.result()
        finally:
            pool.shutdown(wait=False)
