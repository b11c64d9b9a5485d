"""`Cost`: the estimate as a user reads it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hp_explore.cost.activations import Activations
from hp_explore.cost.allocator import allocator_stall
from hp_explore.cost.calibration import CALIBRATIONS, UNCALIBRATED_ERROR
from hp_explore.cost.hardware import Hardware, HardwareSpec
from hp_explore.cost.lowering import lower
from hp_explore.cost.memory import Memory
from hp_explore.cost.messages import Messages
from hp_explore.cost.notes import notes_on, outside_calibration
from hp_explore.cost.settings import settings_for
from hp_explore.cost.simulate import Simulation
from hp_explore.cost.step_costs import StepCosts
from hp_explore.cost.timeline import Event, Timeline
from hp_explore.cost.trainers import Trainer
from hp_explore.display import bytes_text, listed, seconds_text
from hp_explore.errors import PlanError, suggest
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.inference.steps import Collective, RankProgram
from hp_explore.rules import rule_for
from hp_explore.schedule.orders import FORWARD

# Past this many events, a timeline has one for each pass instead of each call.
_MOST_EVENTS = 200_000
_GROUPINGS: dict[str, Callable[["Sent"], str]] = {
    "kind": lambda sent: sent.kind,
    "axis": lambda sent: ", ".join(sent.collective.axes),
    "module": lambda sent: sent.collective.module,
    "phase": lambda sent: sent.collective.phase,
}


class Sent(NamedTuple):
    """A listed collective over the entire step: for all microbatches, and where recomputed."""

    collective: Collective
    kind: str  # As the trainer sends it.
    times: int
    bytes: int
    seconds: float  # On the wire, whether or not the computation hides that.


class Cost:
    """The estimated time of one step, and the peak memory of a device. See `Sharded.cost`.

    `seconds` is `compute + communication + bubble`, where `communication` is what overlap leaves
    exposed. `memory` has bytes by kind.
    """

    def __init__(self, costs: StepCosts) -> None:
        self.costs, settings = costs, costs.settings
        self.hardware: Hardware = settings.hardware
        self.trainer: str = settings.trainer.name
        self.training: bool = settings.training
        activations = Activations(costs)
        step = lower(costs, activations, Messages(costs))
        self.simulation = Simulation(step, settings.trainer.interference)
        self._memory = Memory(costs, activations)
        fullest, self._memory_uses = self._memory.at_peak(self.simulation.runs)
        totals = dict.fromkeys(self._memory.kinds, 0.0)
        for size, kind, _ in self._memory_uses:
            totals[kind] += size
        self.memory: dict[str, int] = {kind: round(size) for kind, size in totals.items()}
        self._stall = allocator_stall(self.memory, self.hardware)
        if self._stall:
            step.passes[FORWARD, fullest].insert(0, self._stall)
            self.simulation = Simulation(step, settings.trainer.interference)
        self.compute, self.communication, self.bubble, _ = self.simulation.totals

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.bubble

    @property
    def total_memory(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.total_memory <= self.hardware.memory

    @functools.cached_property
    def mfu(self) -> float:
        """The model's own arithmetic, as a share of what the devices could do in `seconds`."""
        flops = 0.0
        calls = ((call.op, self.costs.attended.get(call, 1)) for call in self.costs.facts.calls)
        for (op, attended), count in Counter(calls).items():
            if (rule := rule_for(op)).flops:
                factors = [each for each in op.operands if each.index not in rule.addends]
                gradients = min(2, sum(each.requires_grad for each in factors)) * self.training
                flops += count * rule.flops * attended * (1 + gradients * op.grad_enabled)
        peak = self.hardware.flops * self.costs.ranks.mesh.size
        peak *= self.hardware.fp8_speedup if self.costs.settings.device.fp8 else 1
        return flops / (peak * self.seconds) if flops else 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """Tokens a second on all devices together; None for inputs that are no sequences."""
        batch, tokens = input_sizes(self.costs.ranks.program)
        return batch * tokens / self.seconds if batch and tokens and self.seconds else None

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """Warnings: idle devices, and what else makes the figures other than one would expect."""
        return tuple(notes_on(self.costs, self.simulation.totals, self._stall))

    @functools.cached_property
    def uncalibrated(self) -> tuple[str, ...]:
        stalls = ["this step's stalls for memory"] if self._stall else []
        return (*outside_calibration(self.costs), *stalls)

    @property
    def expected_error(self) -> float:
        """The share by which `seconds` may be off. `accuracy` says where that figure comes from."""
        return UNCALIBRATED_ERROR if self.uncalibrated else CALIBRATIONS[self.trainer].error

    @property
    def accuracy(self) -> str:
        error = f"{self.expected_error:.0%}"
        if self.uncalibrated:
            unlike = listed(self.uncalibrated, "or")
            return f"Not calibrated: no measured run covers {unlike}. Allow {error} either way."
        source = CALIBRATIONS[self.trainer].source
        return f"Calibrated: nine in ten step times from {source} are within {error}."

    @functools.cached_property
    def sent(self) -> list[Sent]:
        """What each collective sends in the step. Every table of bytes adds these up."""
        found: dict[int, Sent] = {}
        for task, count in self.simulation.step.with_counts():
            total = sum(message.bytes for message in task.messages)
            for collective, kind, size in task.messages:
                _, _, times, sent, seconds = found.get(id(collective), (None, "", 0, 0, 0))
                seconds += count * task.seconds * (size / total if total else 1)
                sent += round(count * size)
                found[id(collective)] = Sent(collective, kind, times + count, sent, seconds)
        return [found[id(each)] for each in self.costs.collectives if id(each) in found]

    def bytes_by(self, *groupings: str) -> dict[Any, int]:
        """Bytes sent in a step by "kind", "axis", "module" or "phase"; several give tuple keys."""
        for what in groupings or ("",):
            if what not in _GROUPINGS:
                raise PlanError(
                    f"Bytes are grouped by {', '.join(_GROUPINGS)}, not by {what!r:.60}."
                    + suggest(str(what), _GROUPINGS)
                )
        totals: Counter[Any] = Counter()
        for sent in self.sent:
            key = tuple(_GROUPINGS[what](sent) for what in groupings)
            totals[key if key[1:] else key[0]] += sent.bytes
        return dict(totals.most_common())

    def memory_by_module(self) -> dict[str, dict[str, int]]:
        """Each module's own part of `memory`, without that of the modules inside it."""
        modules: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(self.memory, 0))
        for size, kind, module in self._memory_uses:
            modules[module][kind] += round(size)
        return dict(modules)

    def timeline(self, *, calls: bool = True) -> list[Event]:
        """List each microbatch's calls and collectives, in order within each stage.

        Without `calls`, or past 200,000 of them, each forward or backward pass is one event.
        """
        timeline = self.full_timeline
        return list(timeline.events(calls and timeline.call_count <= _MOST_EVENTS))

    def memory_over_time(self) -> list[list[tuple[float, float]]]:
        """For each pipeline stage, list the seconds at which its bytes change, and those bytes."""
        scale, runs = self.full_timeline.scale, enumerate(self.full_timeline.runs)
        return [[(at * scale, size) for at, size in self._memory.over_time(*each)] for each in runs]

    @functools.cached_property
    def full_timeline(self) -> Timeline:
        return Timeline(self.simulation)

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
        lines[0] += f" ({self.mfu:.0%} MFU)" if self.mfu else ""
        step = "a training" if self.training else "an inference"
        devices = f"{self.costs.ranks.mesh.size:,} × {self.hardware.name}"
        title = f"Estimate of {step} step on {devices}, with the trainer {self.trainer}"
        return "\n".join([title, *lines, *self.notes, self.accuracy])


@collector_paused()
def estimate(
    ranks: RankProgram,
    hardware: HardwareSpec = "h100",
    *,
    training: bool = True,
    recompute: bool | str | Sequence[str] | None = None,
    optimizer: str = "adam",
    trainer: str | Trainer = "torch",
) -> Cost:
    """Estimate the time and memory of one step. `Sharded.cost` describes the arguments."""
    settings = settings_for(ranks.program, hardware, training, recompute, optimizer, trainer)
    return Cost(StepCosts(ranks, settings))
