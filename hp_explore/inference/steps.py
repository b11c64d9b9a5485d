"""The per-rank program: local calls and explicit reshards, forward and backward.

Pictures, cost, runs and code all read this, and choose no layouts themselves.

The backward pass runs the steps in reverse. Autograd differentiates a `Compute` on each rank
alone, and a `Reshard` sends its gradient along `backward`. `ShardedValue.grad` is the layout of
the gradient that the ranks then hold.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from hp_explore.graph.analysis_cache import Analyses
from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.graph.wording import module_words, sentence, value_words
from hp_explore.layout import Axis, Hop, Layout, Mesh, Route
from hp_explore.plan import Plan
from hp_explore.rules.per_rank import Communication, Extent, LocalCall
from hp_explore.rules.rule import Implementation

SUBJECT = "\0"
S = TypeVar("S", bound="BaseStep")


@dataclass(eq=False, slots=True)
class ShardedValue:
    """A value as the ranks hold it. One value may be held in several layouts."""

    value: Value
    layout: Layout
    stage: int | None = None  # Its pipeline stage; None for a source, and without a pipeline.
    grad: Layout | None = None  # None where no gradient reaches it.
    ragged: bool = False  # Rows at their experts: a rank's number of them depends on the data.


class Cause(NamedTuple):
    """Why a value is resharded, and what would avoid it."""

    text: str  # With `SUBJECT` for the name of `subject`, so that it holds for other layers too.
    remedy: str = ""
    pin: tuple[str, str] | None = None  # The plan's section and key, if a pin is the cause.
    call: Call | None = None  # The operator, if that is the cause.
    subject: Value | Region | None = None

    @property
    def why(self) -> str:
        if not (of := self.subject):
            return self.text
        name = value_words(of) if isinstance(of, Value) else module_words(of.name)
        return sentence(self.text.replace(SUBJECT, name))


class BaseStep:
    """What every kind of step can be asked. Code that needs no more than this tests no kinds."""

    __slots__ = ()

    def __str__(self) -> str:
        from hp_explore.inference.printer import step_text

        return step_text(self)

    @property
    def reads(self) -> Sequence[ShardedValue]:
        """The values that it takes from earlier steps or from the sources."""
        return ()

    @property
    def makes(self) -> Sequence[ShardedValue]:
        return ()

    @property
    def communicates(self) -> bool:
        """Whether it sends data to another rank in the forward pass."""
        return False

    @property
    def recorded_call(self) -> Call | None:
        """The call of the traced program that it carries out, or is a part of."""
        return None

    @property
    def inner_blocks(self) -> Sequence[Block]:
        return ()


@dataclass(eq=False, slots=True)
class Compute(BaseStep):
    """Each rank calls `local` on its own `operands`. A step without results is a guard.

    If one of the `idle` extents is 0 on a rank, that rank has no work and the operator may not
    accept its empty operands: each result there is its reduction's neutral element (0 if it is
    not partial), in its local shape.

    Random operators draw from one stream per position on the `split` axes: replicas stay equal.
    """

    call: Call
    local: LocalCall
    operands: tuple[ShardedValue, ...]
    results: tuple[ShardedValue, ...]
    region: Region
    why: str
    split: tuple[Axis, ...] = ()  # The axes over which the work is divided.
    passed: tuple[tuple[Axis, str], ...] = ()  # Partial reductions that pass through it.
    idle: tuple[Extent, ...] = ()
    has_rule: bool = True
    part_of: Call | None = None  # The program's call, where that was expanded into simpler ones.
    stage: int | None = None

    @property
    def reads(self) -> Sequence[ShardedValue]:
        return self.operands

    @property
    def makes(self) -> Sequence[ShardedValue]:
        return self.results

    @property
    def recorded_call(self) -> Call:
        return self.part_of or self.call


@dataclass(eq=False, slots=True)
class Exchange(Compute):
    """A call that the ranks carry out together, by a named implementation of its rule.

    Its layouts follow `implementation.rule`, and `communication` says what is sent and computed.
    """

    implementation: Implementation = None  # type: ignore[assignment]
    communication: Communication = None  # type: ignore[assignment]

    @property
    def communicates(self) -> bool:
        return True

    @property
    def source(self) -> ShardedValue:
        """The value that it sends, or the first of them."""
        return self.operands[self.communication.forward[0].operand]


@dataclass(eq=False, slots=True)
class Reshard(BaseStep):
    """The same value in another layout, or with its gradient in another. A route may be empty.

    With `regather`, the target is a gathered parameter that is freed after use, as in FSDP:
    `forward` runs again in the backward pass.

    With `offsets`, its one all-to-all takes rows that are sorted by expert to the ranks that have
    those experts (if the target is `ragged`) or back; `kernels.expert_traffic` says which go where.
    The gradient goes the other way.
    """

    source: ShardedValue
    target: ShardedValue
    forward: Route
    region: Region
    cause: Cause
    backward: Route = ()
    regather: bool = False
    stage: int | None = None
    offsets: ShardedValue | None = None

    @property
    def reads(self) -> Sequence[ShardedValue]:
        return (self.source, self.offsets) if self.offsets else (self.source,)

    @property
    def makes(self) -> Sequence[ShardedValue]:
        return (self.target,)

    @property
    def communicates(self) -> bool:
        return any(hop.communicates for hop in self.forward)


@dataclass(eq=False, slots=True)
class Send(BaseStep):
    """Each rank of `source.stage` sends its shard to its peer in `target.stage`.

    The gradient, if `target.grad` is set, comes back the same way.
    """

    source: ShardedValue
    target: ShardedValue
    region: Region

    @property
    def reads(self) -> Sequence[ShardedValue]:
        return (self.source,)

    @property
    def makes(self) -> Sequence[ShardedValue]:
        return (self.target,)

    @property
    def communicates(self) -> bool:
        return True


@dataclass(eq=False, slots=True)
class Block:
    """The per-rank program of a `Body`. It may read values that were made before it."""

    arguments: tuple[ShardedValue, ...]
    steps: list[Step]
    results: tuple[ShardedValue, ...]

    @property
    def reads(self) -> list[ShardedValue]:
        """The values that it takes from outside itself."""
        made = {*self.arguments, *(value for step in self.steps for value in step.makes)}
        used = [*(value for step in self.steps for value in step.reads), *self.results]
        return [value for value in used if value not in made]


@dataclass(eq=False, slots=True)
class Control(BaseStep):
    """A `cond` or `while_loop`, with its parts as in `Call`. Conditions are replicated."""

    call: Call
    operands: tuple[ShardedValue, ...]
    results: tuple[ShardedValue, ...]
    blocks: tuple[Block, ...]
    region: Region
    stage: int | None = None

    @property
    def reads(self) -> Sequence[ShardedValue]:
        return [*self.operands, *(value for block in self.blocks for value in block.reads)]

    @property
    def makes(self) -> Sequence[ShardedValue]:
        return self.results

    @property
    def communicates(self) -> bool:
        return any(step.communicates for block in self.blocks for step in block.steps)

    @property
    def recorded_call(self) -> Call:
        return self.call

    @property
    def inner_blocks(self) -> Sequence[Block]:
        return self.blocks


@dataclass(eq=False, slots=True)
class Enter(BaseStep):
    """A module's steps begin. `layouts` are those of `region.inputs`, once pins are applied.

    A reshard that several modules share stands in the nearest region around all of them, so a
    module may read another `ShardedValue` of an input value than the one that its caller first had.
    """

    region: Region
    layouts: dict[str, Layout]


@dataclass(eq=False, slots=True)
class Leave(BaseStep):
    """A module's steps end. `layouts` are those of `region.outputs`."""

    region: Region
    layouts: dict[str, Layout]


Move, Local = Reshard, ShardedValue  # The names that release 1 gave them.

Step = Compute | Reshard | Send | Control | Enter | Leave


@dataclass(eq=False, slots=True)
class Source:
    """An input, parameter, buffer or constant, as it is stored.

    Once backward has added up a gradient in `local.grad`, it goes along `reduction` to `reduced`.
    That is `grad`, the layout in which it is kept, or under ZeRO 1 the optimizer's part of it.
    A source that several `stages` use also has its gradient summed over those stages.
    """

    local: ShardedValue
    stages: tuple[int, ...] = ()
    grad: Layout | None = None
    reduction: Route = ()
    optimizer: Layout | None = None  # Of a trainable parameter's optimizer state.
    to_optimizer: Route = ()  # Before the optimizer's step: of the gradient, to `optimizer`.
    cut: Route = ()  # Of the parameter, from storage to `optimizer`.
    uncut: Route = ()  # After the step: of the parameter, back to storage.
    reduced: Layout | None = None


@dataclass(frozen=True, slots=True)
class Collective:
    """One collective. `bytes` is what the busiest device sends."""

    kind: str
    axes: tuple[str, ...]
    bytes: int
    phase: str
    module: str
    why: str
    remedy: str = field(default="", repr=False)
    step: Reshard | Send | Exchange | Source | None = field(default=None, repr=False, compare=False)
    hop: Hop | None = field(default=None, repr=False, compare=False)
    # Backward sends weights too: to gather them again, and around the optimizer's step.
    of_gradient: bool = field(default=False, repr=False, compare=False)


@dataclass(eq=False, repr=False)
class RankProgram:
    """What every rank does. `steps` begin by entering `program.root` and end by leaving it."""

    program: Program
    plan: Plan
    sources: dict[Value, Source]
    steps: list[Step]
    outputs: tuple[ShardedValue, ...]  # One for each of `program.outputs`.
    updates: dict[Value, ShardedValue]  # Written source -> its last version, in the stored layout.
    pipeline: Axis | None = None  # No layout uses it; stage `s` is at position `s % size` on it.
    analyses: Analyses = field(default_factory=Analyses, init=False)

    @property
    def mesh(self) -> Mesh:
        return self.plan.mesh

    @property
    def last_stages(self) -> tuple[int, ...]:
        """The stage that gives the outputs, in a tuple that is empty without a pipeline."""
        return (len(self.plan.pipeline.starts),) if self.plan.pipeline else ()

    def positions(self, source: Source) -> tuple[int, ...]:
        """Where on the pipeline's axis the stages are that use a source."""
        size = self.pipeline.size if self.pipeline else 1
        return tuple(sorted({stage % size for stage in source.stages}))

    def __str__(self) -> str:
        from hp_explore.inference.printer import program_text

        return program_text(self)


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps in order, each followed by those of its inner blocks."""
    for step in steps:
        yield step
        for block in step.inner_blocks:
            yield from all_steps(block.steps)


def steps_of_kind(kind: type[S], steps: Sequence[Step]) -> list[S]:
    """The steps of one kind, with those in inner blocks."""
    return [step for step in all_steps(steps) if isinstance(step, kind)]
