"""What a target's runnable is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.graph.program import Call, Value
from hp_explore.inference.steps import Compute, Local, Move, Send, Source
from hp_explore.layout import Hop
from hp_explore.targets.ranks import Shards

Progress = Callable[[float, str], None]


@dataclass(frozen=True, slots=True)
class Timing:
    """The measured time of one local call or collective, for one rank."""

    kind: str  # "call", or the collective's kind.
    name: str
    module: str
    phase: str
    seconds: float
    step: Compute | Move | Send | Source | None = field(default=None, repr=False)
    hop: Hop | None = field(default=None, repr=False)

    @classmethod
    def of(cls, kind: str, step: Any, hop: Hop | None, phase: str, seconds: float) -> "Timing":
        """Named after `step`. Without one, it is the time of a whole pass."""
        if isinstance(step, Compute):
            name, module = step.call.op.name, step.region.name
        elif isinstance(step, Move | Send):
            name, module = step.source.value.name, step.region.name
        elif isinstance(step, Source):
            name = step.local.value.name
            module = name.rpartition(".")[0]
        else:
            name, module = f"the whole {phase} pass", ""
        return cls(kind, name, module, phase, seconds, step, hop)


@dataclass(frozen=True, slots=True)
class Mismatch:
    """What a run got wrong, and the first call at which it went wrong."""

    what: str
    why: str
    rank: int | None = None
    call: Call | None = field(default=None, repr=False)

    @property
    def module(self) -> str:
        return self.call.region.name if self.call else ""

    @property
    def place(self) -> str:
        """The call's file and line."""
        spans = self.call.spans if self.call else ()
        return f"{spans[-1].file}:{spans[-1].line}" if spans else ""

    def __str__(self) -> str:
        rank = "" if self.rank is None else f" on rank {self.rank}"
        text = f"{self.what[:1].upper()}{self.what[1:]}{rank} {self.why}."
        if self.call is None:
            return text
        module = f" in {self.module}" if self.module else ""
        place = f" ({self.place})" if self.place else ""
        return f"{text} The first call that diverges is {self.call.op.name}{module}{place}."


class Fault(Exception):
    """The per-rank program cannot go on. That makes a run wrong; it is no error of the user's."""

    def __init__(self, mismatch: Mismatch) -> None:
        super().__init__(str(mismatch))
        self.mismatch = mismatch


@dataclass(frozen=True, slots=True)
class Draw:
    """The random numbers that each rank drew in one operator of `step`."""

    step: Compute
    shards: Shards


@dataclass(frozen=True)
class Job:
    """One pass. `cotangents` has the gradient's shards for each output, or is None for no backward.

    `observe` is told of every intermediate value, where the target can see them.
    """

    sources: Mapping[Value, Shards]
    cotangents: Sequence[Shards | None] | None
    devices: Sequence[torch.device]
    seed: int
    progress: Progress | None = None
    observe: Callable[[Local, Shards], None] | None = None
    draws: list[Draw] = field(default_factory=list)  # The target adds what the ranks draw.


@dataclass
class Outcome:
    """`gradients` are in `Source.grad`; `updates` are the sources that the pass wrote to."""

    outputs: list[Shards]
    gradients: dict[Value, Shards] = field(default_factory=dict)
    updates: dict[Value, Shards] = field(default_factory=dict)
    timings: Callable[[], list[Timing]] = list
    peak_memory: int | None = None
    device: str = ""  # Where it ran, if that is not on the job's devices.
    notes: list[str] = field(default_factory=list)


Runnable = Callable[[Job], Outcome]
