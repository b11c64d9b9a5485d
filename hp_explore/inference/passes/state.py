"""What the passes hand on to each other, with the two kinds of step that only they see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hp_explore.graph.program import Call, Region
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.solver.strategy import Strategy
from hp_explore.inference.steps import BaseStep, Cause, Enter, Leave, RankProgram, ShardedValue
from hp_explore.layout import Layout
from hp_explore.rules.rule import Implementation

Why = Callable[[Layout], Cause]  # Why a value is resharded, given the layout that it leaves.


@dataclass(eq=False)
class PassState:
    """`propagate` makes this, and each later pass changes `ranks` in place."""

    ranks: RankProgram
    facts: ProgramFacts
    pins: ResolvedPins
    pinned: set[ShardedValue]  # No pass may change their layouts.
    boundaries: dict[Enter | Leave, dict[str, ShardedValue]]  # Each module's inputs and outputs.


@dataclass(eq=False, slots=True)
class ShardedCall(BaseStep):
    """A call with its strategy. `localise_calls` turns it into a `Compute`."""

    call: Call
    strategy: Strategy
    operands: tuple[ShardedValue, ...]
    results: tuple[ShardedValue, ...]
    stage: int | None
    part_of: Call | None
    implementation: Implementation | None = None

    @property
    def reads(self) -> Sequence[ShardedValue]:
        return self.operands

    @property
    def makes(self) -> Sequence[ShardedValue]:
        return self.results

    @property
    def communicates(self) -> bool:
        return self.implementation is not None


@dataclass(eq=False, slots=True)
class NeededLayout(BaseStep):
    """A value is needed in a new layout. `insert_reshards` turns this into a `Reshard`."""

    held: tuple[ShardedValue, ...]  # The same value, in each layout that it already has.
    target: ShardedValue
    region: Region
    why: Why

    @property
    def reads(self) -> Sequence[ShardedValue]:
        return self.held

    @property
    def makes(self) -> Sequence[ShardedValue]:
        return (self.target,)


def replace_steps(steps: list[Any], kind: type, make: Callable[[Any], BaseStep]) -> None:
    """Puts `make(step)` in place of each step of one kind, in inner blocks too."""
    for index, step in enumerate(steps):
        if isinstance(step, kind):
            steps[index] = make(step)
        for block in step.inner_blocks:
            replace_steps(block.steps, kind, make)
