"""A per-rank program, with the look-ups that pictures need. Each is built on first use."""

import itertools
from collections.abc import Sequence
from functools import cached_property

from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.collectives import collectives_of, list_collectives
from hp_explore.inference.steps import (
    Collective,
    Enter,
    Exchange,
    Leave,
    RankProgram,
    Reshard,
    Send,
    ShardedValue,
    Source,
    Step,
    all_steps,
)
from hp_explore.layout import Layout

Focus = Region | Call


class ProgramIndex:
    def __init__(self, rank_program: RankProgram) -> None:
        self.rank_program = rank_program
        self.program, self.plan = rank_program.program, rank_program.plan
        self.mesh = rank_program.mesh
        self._sent: dict[object, dict[int, Collective]] = {}

    @cached_property
    def steps(self) -> list[Step]:
        return list(all_steps(self.rank_program.steps))

    @cached_property
    def collectives(self) -> list[Collective]:
        return list_collectives(self.rank_program)

    @cached_property
    def _holders(self) -> list[Step | Source]:
        return [*self.steps, *self.rank_program.sources.values()]

    @cached_property
    def _positions(self) -> dict[object, int]:
        return dict(zip(self._holders, itertools.count(), strict=False))

    def sent_by(self, step: object) -> dict[int, Collective]:
        """A step's or source's collectives, by the numbers with which controls name them.

        A number does not count other steps' collectives, so that a paint need not list those.
        """
        if not isinstance(step, Reshard | Send | Exchange | Source) or step not in self._positions:
            return {}
        if step not in self._sent:
            numbers = itertools.count(self._positions[step], len(self._holders))
            self._sent[step] = dict(
                zip(numbers, collectives_of(self.rank_program, step), strict=False)
            )
        return self._sent[step]

    def numbered(self) -> dict[int, Collective]:
        return {n: each for step in self._holders for n, each in self.sent_by(step).items()}

    def find(self, number: int) -> Collective | None:
        """The collective of this number, or None if an edit has removed it since the click."""
        return self.sent_by(self._holders[number % len(self._holders)]).get(number)

    def collective(self, number: int) -> Collective:
        return self.sent_by(self._holders[number % len(self._holders)])[number]

    @cached_property
    def _enters(self) -> dict[Region, Enter]:
        return {step.region: step for step in self.steps if type(step) is Enter}

    @cached_property
    def _leaves(self) -> dict[Region, Leave]:
        return {step.region: step for step in self.steps if type(step) is Leave}

    def leaving(self, region: Region) -> dict[str, Layout]:
        """The layouts of a module's results."""
        return self._leaves[region].layouts

    @property
    def has_gradients(self) -> bool:
        return any(source.grad is not None for source in self.rank_program.sources.values())

    def steps_of(self, focus: Focus) -> Sequence[Step]:
        """A module's steps, or a call's with the reshards of its operands and pinned results."""
        if isinstance(focus, Region):
            if not focus.parent:
                return self.steps
            first, last = self._enters[focus], self._leaves[focus]
            return self.steps[self._positions[first] : self._positions[last] + 1]
        own = [step for step in self.steps if step.recorded_call is focus]
        wanted = {local for step in own for local in step.reads}
        made = {local for step in own for local in step.makes}
        for step in reversed(self.steps):
            if isinstance(step, Reshard | Send) and step.target in wanted:
                wanted.add(step.source)
                own.append(step)
            elif isinstance(step, Reshard) and step.source in made and _is_for_a_value_pin(step):
                own.append(step)
        chosen = set(own)
        return [step for step in self.steps if step in chosen]

    def local_of(self, value: Value, layout: Layout, near: Focus) -> ShardedValue:
        """How the ranks hold `value` in `layout`, preferably in the steps of `near`."""
        for steps in (self.steps_of(near), self.steps):
            for step in steps:
                for local in (*step.makes, *step.reads):
                    if local.value is value and local.layout == layout:
                        return local
        source = self.rank_program.sources.get(value)
        if source and source.local.layout == layout:
            return source.local
        return ShardedValue(value, layout)


def _is_for_a_value_pin(reshard: Reshard) -> bool:
    return reshard.cause.pin is not None and reshard.cause.pin[0] == "values"
