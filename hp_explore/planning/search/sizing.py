"""`scaling`: the fewest devices that fit, and the best plan's speed on more of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hp_explore.cost import Cost
from hp_explore.cost.hardware import HardwareSpec, is_number
from hp_explore.display import Drawn, bytes_text, seconds_text
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.plan import Plan
from hp_explore.planning.search.candidates import Candidate, Candidates, Progress
from hp_explore.planning.search.driver import check_arguments
from hp_explore.planning.search.job import Job
from hp_explore.planning.search.results import NothingFits, out_of_time

_MOST_DEVICES = 1 << 15
_POINTS, _MOST_POINTS = 5, 32
_MOST_PROBES = 32  # Between two powers of two.
_DAY, _HOUR = 86_400, 3600


class Row(NamedTuple):
    """The best plan on this many devices. `days` and `gpu_hours` are for the token budget."""

    devices: int
    plan: Plan
    cost: Cost
    label: str
    days: float | None
    gpu_hours: float | None


class Scaling(Drawn, list[Row]):
    """A row for each number of devices on which a plan fits, the fewest first."""

    def __init__(self, rows: list[Row], fewest: int | None, notes: list[str], limit: float) -> None:
        super().__init__(rows)
        self.fewest, self.notes, self.limit = fewest, notes, limit

    @property
    def headline(self) -> str:
        within = f"{bytes_text(self.limit)} of each {self[0].cost.hardware.name}"
        if self.fewest is None:
            return f"The best plans within {within}."
        return f"The fewest devices that were found to fit: {self.fewest:,}, within {within}."

    def table(self) -> list[tuple[str, ...]]:
        """The header and the rows, as text."""
        has_budget = self[0].days is not None
        lines = [("devices", "step", "MFU", "memory", *("days", "GPU-hours") * has_budget, "plan")]
        for devices, _, cost, label, days, hours in self:
            figures = seconds_text(cost.seconds), f"{cost.mfu:.0%}", bytes_text(cost.total_memory)
            budget = (_rounded(days), _rounded(hours)) if days and hours else ()
            lines.append((f"{devices:,}", *figures, *budget, label))
        return lines

    def __repr__(self) -> str:
        rows = (
            "".join(f"{cell:>10}" for cell in row[:-1]) + f"  {row[-1]}" for row in self.table()
        )
        return "\n".join([*self.notes, self.headline, *rows])


def _rounded(number: float) -> str:
    """Three digits, which is more than an estimate has."""
    return f"{float(f'{number:.3g}'):,.0f}" if number >= 100 else f"{number:.3g}"


def scaling(
    program: Program,
    hardware: HardwareSpec = "h100",
    memory: float | None = None,
    *,
    devices: Sequence[int] | None = None,
    token_budget: float | None = None,
    training: bool = True,
    recompute: bool | str | Sequence[str] | None = None,
    optimizer: str = "adam",
    trainer: str = "torch",
    precision: str | Mapping[str, Any] | None = None,
    loss_chunks: int | None = None,
    time_limit: float = 120,
    progress: Progress | None = None,
) -> Scaling:
    """Find the fewest devices that fit, and the best standard plan on those and on more.

    The traced batch stays the same. `devices` lists the numbers to try instead. With a
    `token_budget`, each row has the days and GPU-hours for that many tokens. The other arguments
    are as for `search`.
    """
    counts = _checked(program, devices, token_budget)
    for count in counts or [1]:
        check_arguments(program, count, memory, None, time_limit)
    step: dict[str, Any] = {"recompute": recompute, "precision": precision}
    options: dict[str, Any] = {"training": training, "optimizer": optimizer, "trainer": trainer}
    job = Job(program, hardware, loss_chunks=loss_chunks, **step, **options)
    limit = job.memory_limit(memory)
    search = _Search(job, Candidates(job.program, job.settings, limit, time_limit, progress))
    found = {} if counts else search.fewest()
    fewest = min(found, default=None)
    if fewest:
        first = 1 << fewest.bit_length()
        counts = [count for n in range(_POINTS - 1) if (count := first << n) <= _MOST_DEVICES]
    notes = []
    for done, count in enumerate(counts):
        if best := search.best_on(count, 0.4 + 0.6 * done / len(counts)):
            found[count] = best
        elif not search.candidates.timed_out:
            notes.append(f"No plan was found on {count:,} devices that {search.condition}.")
    if search.candidates.timed_out:
        notes.insert(0, f"{out_of_time(search.candidates)} Rows may be missing, or too slow.")
    if not found:
        none = f"No plan was found on up to {_MOST_DEVICES:,} devices that {search.condition}."
        raise NothingFits("\n".join(notes or [none]), timed_out=search.candidates.timed_out)
    search.candidates.report(1, "Done")
    rows = [_row(count, best, token_budget, job) for count, best in found.items()]
    return Scaling(rows, fewest, notes, limit)


def _checked(program: Any, devices: Any, token_budget: Any) -> list[int]:
    if token_budget is not None:
        if not (is_number(token_budget) and token_budget > 0):
            raise PlanError(f"token_budget is a number, as in 15e12; got {token_budget!r:.60}.")
        if isinstance(program, Program) and not all(input_sizes(program)):
            raise PlanError(f"{program.name} takes no sequences, so it has no tokens to count.")
    if devices is None:
        return []
    is_list = isinstance(devices, list | tuple | range) and 0 < len(devices) <= _MOST_POINTS
    if not is_list or not all(type(count) is int for count in devices):
        raise PlanError(
            f"devices is a list of up to {_MOST_POINTS} numbers, as in [64, 128, 256]; got "
            f"{devices!r:.60}."
        )
    return sorted(set(devices))


def _row(devices: int, best: Candidate, budget: float | None, job: Job) -> Row:
    seconds = budget and budget / (best.cost.tokens_per_second or math.inf)
    days, hours = (seconds / _DAY, seconds / _HOUR * devices) if seconds else (None, None)
    return Row(devices, best.plan.replace(rules=job.rules), best.cost, best.label, days, hours)


class _Search:
    def __init__(self, job: Job, candidates: Candidates) -> None:
        self.job, self.candidates = job, candidates
        runs = "" if job.limits.any_layouts else f", and that {job.limits.title} can run"
        self.condition = f"fits in {bytes_text(candidates.limit)}{runs}"

    def best_on(self, count: int, done: float) -> Candidate | None:
        candidates = self.candidates
        candidates.clear()
        candidates.report(done, f"Searching on {count:,} devices")
        self.job.add_standard(candidates, count, alternatives=False)
        return candidates.best if candidates and candidates.fits(candidates.best) else None

    def fewest(self) -> dict[int, Candidate]:
        for power in range(_MOST_DEVICES.bit_length()):
            most = 1 << power
            for count in self._up_to(most) if self._may_fit(most) else ():
                if self._may_fit(count) and (best := self.best_on(count, 0.3)):
                    return {count: best}
        return {}

    def _up_to(self, most: int) -> Iterator[int]:
        """List the counts above half of `most`: any within a node, and beyond it whole nodes."""
        node = self.job.settings.hardware.node_size
        step = 1 if most <= node else node * math.ceil(most / 2 / node / _MOST_PROBES)
        yield from (count for count in range(step, most, step) if 2 * count > most)
        yield most

    def _may_fit(self, count: int) -> bool:
        """Go by the leanest plan's prediction, which needs no estimate."""
        self.candidates.report(0, f"Trying {count:,} devices")
        limit, plans = self.candidates.limit, self.job.standard_plans(count, 0)
        return bool(plans.best(lambda found: found.memory <= limit, self.candidates.has_time))
