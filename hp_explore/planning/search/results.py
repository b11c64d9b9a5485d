"""The result of a search: plans that fit, or an error that says why there are none."""

import dataclasses
import math
from collections.abc import Iterator

from hp_explore.cost import HARDWARE, Cost
from hp_explore.cost.step_costs import StepCosts
from hp_explore.display import bytes_text, seconds_text
from hp_explore.errors import PlanError
from hp_explore.plan import Plan
from hp_explore.planning.search.candidates import Candidate, Candidates

_MOST_PLANS = 12


class Plans(list[Plan]):
    """The plans that fit, the fastest first, with a `Cost` and a label for each.

    `gap` is the share of the first plan's time that a better one on its mesh might still save, or
    None where the search proved no bound. `timed_out` says that the time limit cut it short.
    """

    def __init__(self, candidates: list[Candidate], gap: float | None, timed_out: bool) -> None:
        super().__init__(candidate.plan for candidate in candidates)
        self.costs: list[Cost] = [candidate.cost for candidate in candidates]
        self.labels: list[str] = [candidate.label for candidate in candidates]
        self.gap, self.timed_out = gap, timed_out

    def __repr__(self) -> str:
        gap = "no bound on the gap" if self.gap is None else f"gap {self.gap:.1%}"
        lines = [f"Plans by estimated time ({gap}{'; stopped at the time limit' * self.timed_out})"]
        rows = zip(self, self.costs, self.labels, strict=False)
        for index, (plan, cost, label) in enumerate(rows):
            figures = f"{seconds_text(cost.seconds):>9}{bytes_text(cost.total_memory):>10}"
            lines.append(f"{index:>2}{figures}  {plan.mesh}  {label}")
        return "\n".join(lines)


class NothingFits(PlanError):
    """No plan was found within the memory limit. `closest` is the one that needs least."""

    def __init__(self, message: str, closest: Plan | None = None) -> None:
        super().__init__(message)
        self.closest = closest


def chosen(candidates: Candidates) -> list[Candidate]:
    """Pick the Pareto front of time and memory, and then the fastest of the rest."""
    distinct: dict[object, Candidate] = {}
    for candidate in sorted(filter(candidates.fits, candidates), key=candidates.rank):
        # Plans whose figures read the same count as one.
        figures = seconds_text(candidate.cost.seconds), bytes_text(candidate.cost.total_memory)
        distinct.setdefault(figures, candidate)
    front, rest, least = list[Candidate](), list[Candidate](), math.inf
    for candidate in distinct.values():
        (front if candidate.cost.total_memory < least else rest).append(candidate)
        least = min(least, candidate.cost.total_memory)
    return sorted((front + rest)[:_MOST_PLANS], key=candidates.rank)


def nothing_fits(candidates: Candidates, pinned: bool) -> NothingFits:
    closest, limit = candidates.best, candidates.limit
    cost, total = closest.cost, closest.cost.total_memory
    kinds = ", ".join(f"{kind} {bytes_text(size)}" for kind, size in cost.memory.items() if size)
    lines = [
        f"No plan fits in {bytes_text(limit)} a device. The closest, on {closest.plan.mesh}, needs "
        f"{bytes_text(total)}, which is {bytes_text(total - limit)} too much ({kinds}).",
        "What would fit:",
        *(f"- {remedy}" for remedy in _remedies(candidates, closest)),
    ]
    if pinned:
        lines.append("Without your pins, a plan may need less memory.")
    if candidates.timed_out:
        lines.append(f"The search stopped at its time limit of {candidates.time_limit:g} s.")
    if limit < 1000 < total:
        lines.append(f"memory is in bytes: for {limit:g} GB, write {limit:g}e9.")
    return NothingFits("\n".join(lines), closest.plan)


def _remedies(candidates: Candidates, closest: Candidate) -> Iterator[str]:
    settings, cost, limit = candidates.settings, closest.cost, candidates.limit
    total = cost.total_memory
    if settings.training:
        costs = StepCosts(closest.ranks, dataclasses.replace(settings, recompute=("layers",)))
        if (needed := Cost(costs).total_memory) <= limit:
            yield f"recompute=True, with which it needs {bytes_text(needed)}"
    room = limit - (total - cost.memory["activations"])
    batch = next((v.type.shape[0] for v in candidates.program.inputs.values() if v.type.ndim), 1)
    if room > 0 and (smaller := math.floor(batch * room / cost.memory["activations"])):
        yield f"a batch of about {smaller:,} in place of {batch:,}"
    devices = closest.plan.mesh.size
    yield f"about {devices * math.ceil(total / limit):,} devices, if the model divides that far"
    larger = [name for name, each in HARDWARE.items() if each.memory >= total]
    named = f", as on {larger[0]}" if larger and limit >= settings.hardware.memory else ""
    yield f"{bytes_text(total)} a device{named}"
