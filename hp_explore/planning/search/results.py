"""The result of a search: plans that fit, or an error that says why none was found."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from hp_explore.cost import HARDWARE, Cost
from hp_explore.cost.calibration import TIED_WITHIN
from hp_explore.cost.step_costs import StepCosts
from hp_explore.display import bytes_text, seconds_text
from hp_explore.errors import PlanError
from hp_explore.plan import Plan
from hp_explore.planning.search.candidates import Candidate, Candidates
from hp_explore.planning.search.job import Job, family
from hp_explore.planning.standard.record import step_words

TIES = f"Plans marked = are tied, within {TIED_WITHIN:.0%} of the fastest; the simplest is first."
_MOST_PLANS = 12
_LEANER = 0.85  # A plan of a family that is shown already must need less than this share of memory.


class Plans(list[Plan]):
    """The plans that fit, the fastest first, with an entry each in `costs`, `labels` and `reasons`.

    `tied` numbers those that the estimate cannot tell from the fastest, the simplest first, and
    `order` continues with the rest. `gap` is the share of the fastest plan's time that other
    layouts might still save, or None where no bound was proved. `notes` has the warnings.
    """

    def __init__(
        self, found: list[Candidate], search: Candidates, gap: float | None, notes: Sequence[str]
    ) -> None:
        super().__init__(candidate.plan for candidate in found)
        self.costs: list[Cost] = [candidate.cost for candidate in found]
        self.labels: list[str] = list(map(_label, found))
        self.gap, self.timed_out, self.limit = gap, search.timed_out, search.limit
        stopped = f"{out_of_time(search)} Better plans may exist."
        self.notes: list[str] = [*[stopped] * self.timed_out, *notes]
        fastest, *others = self.costs
        near = sum(cost.seconds <= fastest.seconds * (1 + TIED_WITHIN) for cost in self.costs)
        simplest = sorted(range(near), key=lambda index: _complexity(found[index]))
        self.tied: list[int] = simplest if near > 1 else []
        self.order: list[int] = [*simplest, *range(near, len(found))]
        self.reasons: list[str] = ["The fastest.", *(why_slower(each, fastest) for each in others)]

    def __repr__(self) -> str:
        gap = "" if self.gap is None else f" (gap {self.gap:.1%})"
        lines = [*self.notes, f"Plans by estimated time{gap}"]
        if self.tied:
            lines[-1] += f". {TIES}"
        for index in self.order if len(self) == len(self.order) else range(len(self)):
            cost, mark = self.costs[index], "=" if index in self.tied else " "
            figures = f"{seconds_text(cost.seconds):>9}{cost.mfu:>5.0%} MFU"
            memory = bytes_text(cost.total_memory)
            lines.append(f"{f'[{index}]':>4} {mark}{figures}{memory:>10}  {self[index].mesh}")
            lines.append(f"{'':8}{self.labels[index]}. {self.reasons[index]}")
        return "\n".join(lines)


class NothingFits(PlanError):
    """No plan was found within the memory limit. `closest` is the one that needs least."""

    def __init__(self, message: str, closest: Plan | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.closest, self.timed_out = closest, timed_out


def chosen(candidates: Candidates) -> list[Candidate]:
    """Pick the fastest of each family, and those that need much less memory than any faster one."""
    found, seen, least = list[Candidate](), set[object](), math.inf
    for candidate in sorted(filter(candidates.fits, candidates), key=candidates.rank):
        cost, standard = candidate.cost, candidate.standard
        # Plans whose figures read the same count as one.
        figures = seconds_text(cost.seconds), bytes_text(cost.total_memory)
        kind = family(standard) if standard else (candidate.plan.mesh, candidate.label)
        if figures not in seen and (kind not in seen or cost.total_memory < _LEANER * least):
            found.append(candidate)
            seen |= {figures, kind}
            least = min(least, cost.total_memory)
    return found[:_MOST_PLANS]


def _label(candidate: Candidate) -> str:
    plan = candidate.plan
    if candidate.standard:
        return candidate.label
    return ", ".join([candidate.label, *step_words(plan.microbatches, plan.recompute)])


def _complexity(candidate: Candidate) -> float:
    """Count what has to be set up, and can go wrong. Layouts that no preset has count most."""
    if (standard := candidate.standard) is None:
        return math.inf if candidate.label.startswith("searched") else 0
    extras = standard.virtual_stages > 1, standard.schedule == "zero_bubble", standard.recompute
    return 2 * len(standard.roles.keys() - {"data"}) + sum(map(bool, extras))


def beside(name: str, cost: Cost, best: Cost) -> str:
    """Compare a plan that the user has with the fastest that was found."""
    has = f"{name} takes {seconds_text(cost.seconds)} a step ({cost.mfu:.0%} MFU)"
    devices, others = (each.costs.ranks.mesh.size for each in (cost, best))
    if not cost.fits:
        return f"{has}, and needs {bytes_text(cost.total_memory)}, which does not fit."
    if devices != others:
        return f"{has} on {devices:,} devices."
    if cost.seconds < best.seconds:
        return f"{has}: less than these, which keep within the trainer's and the memory's limits."
    is_tied = cost.seconds <= best.seconds * (1 + TIED_WITHIN)
    return f"{has}. " + (
        "It is tied with the fastest." if is_tied else f"It is {why_slower(cost, best)}"
    )


def why_slower(cost: Cost, best: Cost) -> str:
    """Name the part of the step in which `cost` loses most to `best`."""
    if not (behind := cost.seconds / (best.seconds or 1) - 1) > 1e-4:
        return "As fast as the fastest."
    hosts = [each.simulation.totals.host for each in (cost, best)]
    more = {
        "bubble": cost.bubble - best.bubble,
        "communication": cost.communication - best.communication,
        "host": hosts[0] - hosts[1],
        "compute": cost.compute - best.compute - hosts[0] + hosts[1],
    }
    part = max(more, key=more.__getitem__)
    lost = seconds_text(more[part])
    if part == "bubble":
        why = (
            f"its pipeline bubble is {lost} longer"
            if best.bubble
            else f"it has a pipeline bubble of {lost}"
        )
    elif part == "communication":
        why = f"it waits {lost} longer for communication, most of it over {_busiest_axes(cost)}"
    elif part == "host":
        why = f"its kernels are so small that it waits {lost} longer for the host"
    elif _recomputing(cost) - _recomputing(best) > more[part] / 2:
        why = f"it computes for {lost} longer, mostly to recompute activations"
    else:
        uneven = "unequal stages or " * bool(cost.costs.ranks.pipeline)
        why = f"it computes for {lost} longer, through {uneven}less efficient or repeated work"
    return f"{behind:.{int(behind < 0.0995)}%} slower: {why}."


def _busiest_axes(cost: Cost) -> str:
    seconds = Counter[str]()
    for task, count in cost.simulation.step.with_counts():
        for message in task.messages[:1]:
            exposed = 1 if task.blocks else cost.costs.settings.trainer.interference
            seconds[" × ".join(message.collective.axes)] += count * task.seconds * exposed  # type: ignore[assignment]
    return max(seconds, key=seconds.__getitem__)


def _recomputing(cost: Cost) -> float:
    tasks = cost.simulation.step.with_counts()
    again = sum(task.seconds * count for task, count in tasks if task.name.endswith(", again"))
    return again / cost.simulation.schedule.ranks


def out_of_time(candidates: Candidates) -> str:
    return f"The search stopped at the time limit of {candidates.time_limit:g} s."


def nothing_fits(candidates: Candidates, job: Job) -> NothingFits:
    limit, closest = candidates.limit, candidates.best if candidates else None
    if closest is None or candidates.timed_out:
        return NothingFits(
            f"{out_of_time(candidates)} It had not yet found a plan that fits in "
            f"{bytes_text(limit)} a device, and one may well exist. Give it more time.",
            closest and closest.plan,
            timed_out=True,
        )
    cost, total = closest.cost, closest.cost.total_memory
    kinds = ", ".join(f"{kind} {bytes_text(size)}" for kind, size in cost.memory.items() if size)
    runs = "" if job.limits.any_layouts else f" that {job.limits.title} can run"
    lines = [
        f"No plan{runs} fits in {bytes_text(limit)} a device. The closest, on {closest.plan.mesh}, "
        f"needs {bytes_text(total)}, which is {bytes_text(total - limit)} too much ({kinds}).",
        "What would fit:",
        *(f"- {remedy}" for remedy in _remedies(candidates, closest)),
    ]
    if job.pins_layouts or job.step.pipeline or job.step.microbatches > 1:
        lines.append("Without your pins, a plan may need less memory.")
    if limit < 1000 < total:
        lines.append(f"memory is in bytes: for {limit:g} GB, write {limit:g}e9.")
    return NothingFits("\n".join(lines), closest.plan)


def _remedies(candidates: Candidates, closest: Candidate) -> Iterator[str]:
    settings, cost, limit = candidates.settings, closest.cost, candidates.limit
    total, plan = cost.total_memory, closest.plan
    if settings.training and "layers" not in plan.recompute:
        costs = StepCosts(closest.ranks, dataclasses.replace(settings, recompute=("layers",)))
        if (needed := Cost(costs).total_memory) <= limit:
            yield f"recompute=True, with which it needs {bytes_text(needed)}"
    room = limit - (total - cost.memory["activations"])
    batch = next((v.type.shape[0] for v in candidates.program.inputs.values() if v.type.ndim), 1)
    is_whole = plan.microbatches == 1  # Or else a smaller batch only has fewer of them.
    if room > 0 and is_whole and (smaller := math.floor(batch * room / cost.memory["activations"])):
        yield f"a batch of about {smaller:,} in place of {batch:,}"
    yield "more devices, if the model divides that far: hp.scaling finds the fewest"
    larger = [name for name, each in HARDWARE.items() if each.memory >= total]
    named = f", as on {larger[0]}" if larger and limit >= settings.hardware.memory else ""
    yield f"{bytes_text(total)} a device{named}"
