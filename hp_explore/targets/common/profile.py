"""What a run measured, beside what the cost model expects."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from hp_explore.cost import Cost
from hp_explore.display import bytes_text, seconds_text
from hp_explore.inference.steps import Exchange, RankProgram
from hp_explore.schedule.orders import FORWARD
from hp_explore.targets.job import Timing

_LINES_SHOWN = 20


@dataclass(frozen=True, repr=False)
class Profile:
    """A run's timings as `rows`, each with its `estimate` for one device of `hardware`."""

    rows: tuple[Timing, ...]
    device: str
    hardware: str
    peak_memory: int | None
    estimated_memory: int

    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for row in self.rows:
            name = f"{row.kind} over {', '.join(row.axes)}" if row.axes else row.name
            groups["whole pass" if row.kind == "pass" else name, row.phase].append(row)
        slowest = sorted(groups.items(), key=lambda item: -sum(row.seconds for row in item[1]))
        table = [("", "phase", "count", "measured", "estimated")]
        for (name, phase), rows in slowest[:_LINES_SHOWN]:
            estimates = [row.estimate for row in rows if row.estimate is not None]
            expected = seconds_text(sum(estimates)) if estimates else "-"
            measured = seconds_text(sum(row.seconds for row in rows))
            table.append((name, phase, str(len(rows)), measured, expected))
        peak = "-" if self.peak_memory is None else bytes_text(self.peak_memory)
        table.append(("peak GPU memory", "", "", peak, bytes_text(self.estimated_memory)))
        width = max(len(row[0]) for row in table)
        lines = [f"{a:<{width}}  {b:<8}{c:>6}{d:>11}{e:>11}" for a, b, c, d, e in table]
        title = f"One rank, measured on {self.device} and estimated for {self.hardware}"
        return "\n".join([title, *lines])


def profile_of(
    rank_program: RankProgram, cost: Cost, timings: Sequence[Timing], device: str, peak: int | None
) -> Profile:
    # A run times one rank of each stage on the entire batch, so the stages and microbatches add up.
    expected: dict[tuple[object, object, str], float] = collections.defaultdict(float)
    for (kind, _), tasks in cost.simulation.step.passes.items():
        phase = "forward" if kind == FORWARD else "backward"
        for task in (task for task in tasks if not task.messages):
            expected[task.step, None, phase] += task.seconds * rank_program.plan.microbatches
    for collective, *_, seconds in cost.sent:
        expected[collective.step, collective.hop, collective.phase] += seconds
    passes: dict[str, float] = collections.defaultdict(float)
    for (_, _, phase), seconds in expected.items():
        passes[phase] += seconds

    # A ring sends along one hop many times.
    repeats = collections.Counter((x.step, x.hop, x.phase) for x in timings if x.kind == "permute")

    def estimated(timing: Timing) -> Timing:
        seconds = passes[timing.phase] if timing.kind == "pass" else None
        if timing.step is not None:
            key = timing.step, timing.hop, timing.phase
            seconds = expected[key] / (
                repeats[key] if isinstance(timing.step, Exchange) and timing.hop else 1
            )
        return dataclasses.replace(timing, estimate=seconds)

    memory = cost.total_memory - cost.memory["optimizer"]  # A run has no optimizer.
    return Profile(tuple(map(estimated, timings)), device, cost.hardware.name, peak, memory)
