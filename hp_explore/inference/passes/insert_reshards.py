"""Where each value is held while a program is walked, and the moves that get it elsewhere."""

import contextlib
from collections.abc import Callable, Iterator

from hp_explore.display import listed
from hp_explore.errors import PlanError
from hp_explore.graph.program import Region, Value
from hp_explore.inference.analysis.pins import Pin
from hp_explore.inference.later import Later
from hp_explore.inference.solver.reshard_cost import reshard_cost
from hp_explore.inference.steps import SUBJECT, Cause, Reshard, Send, ShardedValue, Step
from hp_explore.layout import Layout, route

# Why a value moves, given the layout that it leaves.
Why = Callable[[Layout], Cause | Later[Cause]]

_PINNED = {
    "outputs": "output {name}",
    "values": "{name}",
    "params_used": "{name}, where it is used,",
    "module_inputs": "an input of {name}",
    "module_outputs": "an output of {name}",
}


class ValueLayouts:
    def __init__(self, stage: int | None) -> None:
        self.stage = stage
        self.steps: list[Step] = []
        self.home: dict[Value, ShardedValue] = {}  # The layout that the next call starts from.
        self.stages: dict[Value, dict[int, None]] = {}  # Of each source, the stages that read it.
        self._born: dict[Value, int] = {}
        self._copies: dict[object, list[ShardedValue]] = {}
        self._copied: list[Value] = []
        self._sent: dict[ShardedValue, ShardedValue] = {}

    def add(self, value: Value, layout: Layout, stage: int | None) -> ShardedValue:
        self.home[value] = local = ShardedValue(value, layout, stage)
        self._born[value] = len(self.steps)
        return local

    def stand_in(self, value: Value, other: Value) -> None:
        """From now on, `other` is held wherever `value` is."""
        self.home[other], self._born[other] = self.home[value], self._born[value]
        if value in self._copies:
            self._copies[other] = self._copies[value]

    def next_stage(self, stage: int) -> None:
        self.stage = stage
        self._copies.clear()

    def layouts(self, value: Value, region: Region) -> tuple[Layout, ...]:
        """Its own layout, and the others that have been paid for."""
        home = self.home[value].layout
        copies = self._copies.get((value, region) if value.is_stored else value)
        return (home, *(copy.layout for copy in copies)) if copies else (home,)

    def obtain(self, value: Value, layout: Layout, region: Region, cause: Why) -> ShardedValue:
        """The value in `layout`, moved there from the nearest layout that it already has."""
        home = self.home[value] if self.stage is None else self.in_this_stage(value, region)
        if home.layout == layout:
            return home
        # A module keeps its own parameters' moves, so that a gathered one is soon let go.
        copies = self._copies.setdefault((value, region) if value.is_stored else value, [])
        for copy in copies:
            if copy.layout == layout:
                return copy
        shape, itemsize = value.type.shape, value.type.dtype.itemsize
        source = home
        if copies:
            source = min(
                home, *copies, key=lambda at: reshard_cost(at.layout, layout, shape, itemsize)
            )
        target = ShardedValue(value, layout, self.stage)
        hops = route(source.layout, layout, shape)
        self.steps.append(
            Reshard(source, target, hops, region, cause(source.layout), stage=self.stage)
        )
        copies.append(target)
        self._copied.append(value)
        finished = len(layout.partials) < len(home.layout.partials)
        if finished and not value.is_stored:
            self.home[value] = target
        return target

    def required(self, value: Value, layout: Layout, region: Region, because: str) -> ShardedValue:
        def cause(held: Layout) -> Cause:
            return Cause(f"{value.name} must be {layout}, because {because}.")

        return self.obtain(value, layout, region, cause)

    def pinned(self, value: Value, pin: Pin, region: Region, name: str = "") -> ShardedValue:
        """`name` is an output's."""

        def cause(held: Layout) -> Cause:
            what = _PINNED[pin.section].format(name=name or SUBJECT)
            unfinished = [axis for axis in held.partial if axis not in pin.layout.partial]
            part = f": each rank along {', '.join(unfinished)} holds only part of the result"
            return Cause(
                f"The plan pins {what} to {pin.layout}, and it arrives as {held}"
                f"{part if unfinished else ''}.",
                f"Pin it to {held}, or remove the pin.",
                pin=(pin.section, pin.key),
                subject=None if name else region if pin.section.startswith("module") else value,
            )

        return self.obtain(value, pin.layout, region, cause)

    def check_sole_holder(self, source: Value, update: ShardedValue | None) -> None:
        """Another stage's copy of a written source would be stale in the next step."""
        if update is None or update.stage is None:
            return
        stages = self.stages.setdefault(source, {})
        stages[update.stage] = None
        if len(stages) > 1 and source.is_stored:
            raise PlanError(
                f"pipeline: stage {update.stage} writes to {source.name}, which stages "
                f"{listed(sorted(stages))} each hold. Put all modules that use it in one stage."
            )

    def in_this_stage(self, value: Value, region: Region) -> ShardedValue:
        assert self.stage is not None
        local = self.home[value]
        if local.stage is None:
            self.stages.setdefault(value, {})[self.stage] = None
        while local.stage is not None and local.stage < self.stage:
            if local not in self._sent:
                self._sent[local] = ShardedValue(value, local.layout, local.stage + 1)
                self.steps.append(Send(local, self._sent[local], region))
            local = self._sent[local]
        return local

    def enter_module(self) -> tuple[int, int]:
        return len(self.steps), len(self._copied)

    def leave_module(self, first_step: int, first_copy: int) -> None:
        """Copies of the values that were made inside it are now out of reach."""
        if not (copied := self._copied[first_copy:]):
            return
        self._copied[first_copy:] = [value for value in copied if self._born[value] < first_step]
        for value in copied:
            if self._born[value] >= first_step:
                self._copies.pop(value, None)

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Step]]:
        """Steps that may not run: nothing that they move is there afterwards."""
        outer = self.steps, dict(self.home), self._copies
        steps: list[Step] = []
        self.steps = steps
        self._copies = {key: list(copies) for key, copies in self._copies.items()}
        yield steps
        self.steps, self.home, self._copies = outer
