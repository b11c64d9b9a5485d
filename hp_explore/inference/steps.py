"""The per-rank program: local calls and explicit moves, forward and backward.

Pictures, cost, runs and code all read this, and decide nothing themselves.

The backward pass runs the steps in reverse. Autograd differentiates a `Compute` on each rank
alone, and a `Reshard` sends its gradient along `backward`. `ShardedValue.grad` is the layout of
the gradient that the ranks then hold.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_explore.graph.analysis_cache import Analyses
from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.inference.later import Later, now
from hp_explore.layout import Axis, Hop, Layout, Mesh, Route
from hp_explore.plan import Plan
from hp_explore.rules.per_rank import Extent, LocalCall

SUBJECT = "\0"


@dataclass(eq=False, slots=True)
class ShardedValue:
    """A value as the ranks hold it. One value may be held in several layouts."""

    value: Value
    layout: Layout
    stage: int | None = None  # Its pipeline stage; None for a source, and without a pipeline.
    grad: Layout | None = None  # None where no gradient reaches it.
    ragged: bool = False  # Rows at their experts: a rank's number of them depends on the data.


class Cause(NamedTuple):
    """Why data moves, and what would stop it."""

    text: str  # With `SUBJECT` for the name of `subject`, so that it holds for other layers too.
    remedy: str = ""
    pin: tuple[str, str] | None = None  # The plan's section and key, if a pin is the cause.
    call: Call | None = None  # The operator, if that is the cause.
    subject: Value | Region | None = None

    @property
    def why(self) -> str:
        return self.text.replace(SUBJECT, self.subject.name) if self.subject else self.text


@dataclass(eq=False, slots=True)
class Compute:
    """Each rank calls `local` on its own `operands`. A step without results is a guard.

    If one of the `idle` extents is 0 on a rank, that rank has no work and the operator may not
    accept its empty operands: each result there is its reduction's neutral element (0 if nothing
    is pending), in its local shape.

    Random operators draw from one stream per position on the `split` axes: copies stay equal.
    """

    call: Call
    local: LocalCall
    operands: tuple[ShardedValue, ...]
    results: tuple[ShardedValue, ...]
    region: Region
    reason: str | Later[str]
    split: tuple[Axis, ...] = ()  # The axes over which the work is divided.
    passed: tuple[tuple[Axis, str], ...] = ()  # Pending reductions that go through it.
    idle: tuple[Extent, ...] = ()
    has_rule: bool = True
    part_of: Call | None = None  # The program's call, where that was expanded into simpler ones.
    stage: int | None = None

    @property
    def why(self) -> str:
        return now(self.reason)


@dataclass(eq=False, slots=True)
class Reshard:
    """The same value in another layout, or with its gradient in another. A route may be empty.

    With `regather`, the target is a gathered parameter that is not kept for the backward pass:
    `forward` runs again there.

    With `offsets`, its one all-to-all takes rows that are sorted by expert to the ranks that have
    those experts (if the target is `ragged`) or back; `kernels.expert_traffic` says which go where.
    The gradient goes the other way.
    """

    source: ShardedValue
    target: ShardedValue
    forward: Route
    region: Region
    reason: Cause | Later[Cause]
    backward: Route = ()
    regather: bool = False
    stage: int | None = None
    offsets: ShardedValue | None = None

    @property
    def cause(self) -> Cause:
        return now(self.reason)


@dataclass(eq=False, slots=True)
class Send:
    """Each rank of `source.stage` sends its shard to its peer in `target.stage`.

    The gradient, if `target.grad` is set, comes back the same way.
    """

    source: ShardedValue
    target: ShardedValue
    region: Region


@dataclass(eq=False, slots=True)
class Block:
    """The per-rank program of a `Body`. It may read locals that were made before it."""

    arguments: tuple[ShardedValue, ...]
    steps: list[Step]
    results: tuple[ShardedValue, ...]


@dataclass(eq=False, slots=True)
class Control:
    """A `cond` or `while_loop`, with operands and blocks as in `Call`. Conditions are whole."""

    call: Call
    operands: tuple[ShardedValue, ...]
    results: tuple[ShardedValue, ...]
    blocks: tuple[Block, ...]
    region: Region
    stage: int | None = None


@dataclass(eq=False, slots=True)
class Enter:
    """A module's steps begin. `layouts` are those of `region.inputs`, once pins are applied.

    A move that several modules share stands in the nearest region around all of them, so a
    module may read another `ShardedValue` of an input value than the one that its caller first had.
    """

    region: Region
    layouts: dict[str, Layout]


@dataclass(eq=False, slots=True)
class Leave:
    """A module's steps end. `layouts` are those of `region.outputs`."""

    region: Region
    layouts: dict[str, Layout]


Move, Local = Reshard, ShardedValue  # The names that release 1 gave them.

Step = Compute | Reshard | Send | Control | Enter | Leave


@dataclass(eq=False, slots=True)
class Source:
    """An input, parameter, buffer or constant, as it is stored.

    Once backward has added up a gradient in `local.grad`, it goes along `reduction` to `grad`.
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


@dataclass(slots=True, unsafe_hash=True)  # A frozen one takes three times as long to make.
class Collective:
    """One collective. `bytes` is what the busiest device sends."""

    kind: str
    axes: tuple[str, ...]
    bytes: int
    phase: str
    module: str
    why: str
    remedy: str = field(default="", repr=False)
    step: Reshard | Send | Source | None = field(default=None, repr=False, compare=False)
    hop: Hop | None = field(default=None, repr=False, compare=False)
    # Backward moves weights too: to gather them again, and around the optimizer's step.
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
    pipeline: Axis | None = None  # No layout uses it; stage `s` is position `s` on it.
    analyses: Analyses = field(default_factory=dict, init=False)

    @property
    def mesh(self) -> Mesh:
        return self.plan.mesh


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps in order, each `Control` followed by the steps of its blocks."""
    return _with_blocks(steps) if Control in map(type, steps) else iter(steps)


def _with_blocks(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Control):
            for block in step.blocks:
                yield from all_steps(block.steps)


def reads(step: Step) -> Sequence[ShardedValue]:
    """The locals that a step reads; for a `Control`, also all that its blocks read."""
    if isinstance(step, Compute):
        return step.operands
    if isinstance(step, Reshard) and step.offsets:
        return (step.source, step.offsets)
    if isinstance(step, Reshard | Send):
        return (step.source,)
    if isinstance(step, Control):
        inside = [local for block in step.blocks for inner in block.steps for local in reads(inner)]
        return [*step.operands, *inside, *(local for b in step.blocks for local in b.results)]
    return ()


def makes(step: Step) -> Sequence[ShardedValue]:
    if isinstance(step, Compute | Control):
        return step.results
    return (step.target,) if isinstance(step, Reshard | Send) else ()
