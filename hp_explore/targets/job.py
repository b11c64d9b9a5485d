"""What a target's runnable is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from hp_explore.graph.program import Call, Value
from hp_explore.inference.steps import Collective, Compute, Reshard, Send, ShardedValue, Source
from hp_explore.layout import Hop, Layout
from hp_explore.targets.ranks import Shards

Progress = Callable[[float, str], None]


@dataclass(frozen=True, slots=True)
class Timing:
    """The measured time of one local call, one collective or a whole pass, for one rank."""

    kind: str  # "call", "pass", or the collective's kind.
    name: str
    module: str
    phase: str
    seconds: float
    axes: tuple[str, ...] = ()
    bytes: int = 0
    step: Compute | Reshard | Send | Source | None = field(default=None, repr=False)
    hop: Hop | None = field(default=None, repr=False)
    estimate: float | None = None  # Seconds, in the rows of `Run.profile`.

    @classmethod
    def of(cls, listed: Collective, seconds: float) -> "Timing":
        step = listed.step
        assert step is not None
        name = (step.local if isinstance(step, Source) else step.source).value.name
        facts = listed.axes, listed.bytes, step, listed.hop
        return cls(listed.kind, name, listed.module, listed.phase, seconds, *facts)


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
    """The random numbers that each rank drew in one operator of `step`, or what it drew from."""

    step: Compute
    shards: Shards


@dataclass(frozen=True)
class Job:
    """One pass. `cotangents` has the gradient's shards for each output, or is None for no backward.

    `sources` and `cotangents` are on the CPU, and `tensors` has the sources whole.
    `observe` is told of every intermediate value, where the target can see them.
    """

    tensors: Mapping[Value, torch.Tensor]
    sources: Mapping[Value, Shards]
    cotangents: Sequence[Shards | None] | None
    devices: Sequence[torch.device]
    seed: int
    progress: Progress | None = None
    observe: Callable[[ShardedValue, Shards], None] | None = None
    draws: list[Draw] = field(default_factory=list)  # The target adds what the ranks draw.
    in_float64: bool = False  # Whatever the traced dtypes. Only the local target is asked to.


@dataclass
class Outcome:
    """What a pass made. `updates` are the sources that it wrote to."""

    outputs: list[Shards]
    gradients: dict[Value, Shards] = field(default_factory=dict)
    gradient_layouts: dict[Value, Layout] = field(default_factory=dict)
    updates: dict[Value, Shards] = field(default_factory=dict)
    timings: Callable[[], list[Timing]] = list
    peak_memory: int | None = None
    device: str = ""  # Where it ran, if that is not on the job's devices.
    notes: list[str] = field(default_factory=list)


Runnable = Callable[[Job], Outcome]
