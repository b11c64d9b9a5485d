"""The job that a target's runnable is given, and the outcome that it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from hp_explore.graph.program import Call, Value
from hp_explore.graph.wording import module_words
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
    """The tensor that a run got wrong, and the first call at which it diverged."""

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
        module = f" in {module_words(self.module)}" if self.module else ""
        place = f" ({self.place})" if self.place else ""
        return f"{text} The first call that diverges is {self.call.op.name}{module}{place}."


class Fault(Exception):
    """The per-rank program cannot go on. The run is then wrong, and raises nothing."""

    def __init__(self, mismatch: Mismatch) -> None:
        super().__init__(str(mismatch))
        self.mismatch = mismatch


@dataclass(frozen=True, slots=True)
class Draw:
    """Each rank's random numbers from one kernel of `step`, or an operand that decided them."""

    step: Compute
    shards: Shards
    microbatches: Sequence["Draw"] = ()  # If each drew its own part of the batch's numbers.


@dataclass(frozen=True)
class Job:
    """One forward pass to run, and a backward pass unless `cotangents` is None.

    `tensors` has the unsharded inputs, parameters and buffers, and `sources` their shards, on the
    CPU. `cotangents` has the shards of each output's gradient. `observe` is called with every
    intermediate value, if the target can see them.
    """

    tensors: Mapping[Value, torch.Tensor]
    sources: Mapping[Value, Shards]
    cotangents: Sequence[Shards | None] | None
    devices: Sequence[torch.device]
    seed: int
    progress: Progress | None = None
    observe: Callable[[ShardedValue, Shards], None] | None = None
    draws: list[Draw] = field(default_factory=list)  # The target adds the ranks' random numbers.
    in_float64: bool = False  # Overrides the traced dtypes. Only for the local target.


@dataclass
class Outcome:
    """The shards that a pass computed. `updates` are the sources that it wrote in place."""

    outputs: list[Shards]
    gradients: dict[Value, Shards] = field(default_factory=dict)
    gradient_layouts: dict[Value, Layout] = field(default_factory=dict)
    updates: dict[Value, Shards] = field(default_factory=dict)
    timings: Callable[[], list[Timing]] = list
    peak_memory: int | None = None
    device: str = ""  # Where it ran, if that is not on the job's devices.
    notes: list[str] = field(default_factory=list)


Runnable = Callable[[Job], Outcome]
