"""`Cost`: the estimate as a user reads it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from hp_explore.cost.hardware import Hardware, HardwareSpec
from hp_explore.cost.memory import KINDS, memory_by_stage
from hp_explore.cost.settings import settings_for
from hp_explore.cost.step_costs import StepCosts
from hp_explore.cost.timing import Event, events_of, step_times
from hp_explore.display import bytes_text, seconds_text
from hp_explore.errors import PlanError, suggest
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.inference.steps import Collective, RankProgram

_GROUPINGS: dict[str, Callable[[Collective], str]] = {
    "kind": lambda collective: collective.kind,
    "axis": lambda collective: ", ".join(collective.axes),
    "module": lambda collective: collective.module,
    "phase": lambda collective: collective.phase,
}


class Cost:
    """The estimated time of one step, and the peak memory of a device. See `Sharded.cost`.

    `seconds` is `compute + communication + bubble`. `memory` has bytes by kind.
    """

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self.hardware: Hardware = costs.settings.hardware
        self.training: bool = costs.settings.training
        self.compute, self.communication, self.bubble = step_times(costs)
        self._memory_uses = max(memory_by_stage(costs), key=lambda held: sum([h[0] for h in held]))
        totals = dict.fromkeys(KINDS, 0.0)
        for size, kind, _ in self._memory_uses:
            totals[kind] += size
        self.memory: dict[str, int] = {kind: round(size) for kind, size in totals.items()}

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.bubble

    @property
    def total_memory(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.total_memory <= self.hardware.memory

    def bytes_by(self, *groupings: str) -> dict[Any, int]:
        """Bytes sent in a step by "kind", "axis", "module" or "phase"; several give tuple keys."""
        for what in groupings or ("",):
            if what not in _GROUPINGS:
                raise PlanError(
                    f"Bytes are grouped by {', '.join(_GROUPINGS)}, not by {what!r:.60}."
                    + suggest(str(what), _GROUPINGS)
                )
        totals: Counter[Any] = Counter()
        for timed in self._costs.timed_collectives:
            key = tuple(_GROUPINGS[what](timed.collective) for what in groupings)
            totals[key if key[1:] else key[0]] += timed.bytes
        return dict(totals.most_common())

    def memory_by_module(self) -> dict[str, dict[str, int]]:
        """Each module's own part of `memory`, without that of the modules inside it."""
        modules: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(KINDS, 0))
        for size, kind, module in self._memory_uses:
            modules[module][kind] += round(size)
        return dict(modules)

    def timeline(self) -> list[Event]:
        """List the calls and collectives that take time, in order within each stage."""
        return events_of(self._costs)

    def __repr__(self) -> str:
        times = {"compute": self.compute, "communication": self.communication}
        times |= {"pipeline bubble": self.bubble} if self.bubble else {}
        room = self.hardware.memory - self.total_memory
        verdict = "fits" if self.fits else f"{bytes_text(-room)} too much"
        rows = [
            ("time", seconds_text(self.seconds)),
            *((f"  {name}", seconds_text(seconds)) for name, seconds in times.items()),
            ("memory", bytes_text(self.total_memory)),
            *((f"  {kind}", bytes_text(size)) for kind, size in self.memory.items() if size),
        ]
        lines = [f"{name:<18}{figure:>9}" for name, figure in rows]
        lines[len(times) + 1] += f" of {bytes_text(self.hardware.memory)}: {verdict}"
        step = "a training" if self.training else "an inference"
        devices = f"{self._costs.ranks.mesh.size:,} × {self.hardware.name}"
        return "\n".join([f"Estimate of {step} step on {devices}", *lines])


@collector_paused()
def estimate(
    ranks: RankProgram,
    hardware: HardwareSpec = "h100",
    *,
    training: bool = True,
    recompute: bool | str | Sequence[str] = False,
    optimizer: str = "adam",
) -> Cost:
    """Estimate the time and memory of one step. `Sharded.cost` describes the arguments."""
    settings = settings_for(ranks.program, hardware, training, recompute, optimizer)
    return Cost(StepCosts(ranks, settings))
