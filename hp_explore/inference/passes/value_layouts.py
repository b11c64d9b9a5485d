"""The layouts in which each value is held, while `propagate` walks the program."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from hp_explore.display import listed
from hp_explore.errors import LayoutError, PlanError
from hp_explore.graph.program import Region, Value
from hp_explore.graph.wording import value_words
from hp_explore.inference.analysis.pins import Pin
from hp_explore.inference.passes.state import NeededLayout, Why
from hp_explore.inference.steps import SUBJECT, Cause, Send, ShardedValue
from hp_explore.layout import Layout, route
from hp_explore.layout.wording import axes_words, parts_note


class ValueLayouts:
    """Each value's current layout, its resharded copies, and the steps so far."""

    def __init__(self, stage: int | None) -> None:
        self.stage = stage
        self.steps: list[Any] = []
        self.current: dict[Value, ShardedValue] = {}  # The layout that the next call starts from.
        self.stages: dict[Value, dict[int, None]] = {}  # Of each source, the stages that read it.
        self._made_at: dict[Value, int] = {}
        self._copies: dict[object, list[ShardedValue]] = {}
        self._copied: list[Value] = []
        self._sent: dict[ShardedValue, ShardedValue] = {}

    def add(self, value: Value, layout: Layout) -> ShardedValue:
        """Records a value that the next step makes."""
        self.current[value] = local = ShardedValue(value, layout, self.stage)
        self._made_at[value] = len(self.steps)
        return local

    def stand_in(self, value: Value, other: Value) -> None:
        """From now on, `other` is held wherever `value` is."""
        self.current[other], self._made_at[other] = self.current[value], self._made_at[value]
        if value in self._copies:
            self._copies[other] = self._copies[value]

    def next_stage(self, stage: int) -> None:
        self.stage = stage
        self._copies.clear()

    def layouts(self, value: Value, region: Region) -> tuple[Layout, ...]:
        """The value's current layout, and then those of its copies."""
        copies = self._copies.get((value, region) if value.is_stored else value, ())
        return (self.current[value].layout, *[copy.layout for copy in copies])

    def obtain(self, value: Value, layout: Layout, region: Region, why: Why) -> ShardedValue:
        """The value in `layout`. If it is not held so yet, a step records the need."""
        current = self._in_this_stage(value, region)
        if current.layout == layout:
            return current
        if (
            value.ragged is not None
            and layout.dims[value.ragged] != current.layout.dims[value.ragged]
        ):
            raise LayoutError(
                f"{value_words(value)} cannot become {layout}: a router decides the length of "
                f"dimension {value.ragged}, so it is sharded only as its tokens are."
            )
        # A module keeps its copies of parameters to itself, so that a gathered one is soon freed.
        copies = self._copies.setdefault((value, region) if value.is_stored else value, [])
        for copy in copies:
            if copy.layout == layout:
                return copy
        target = ShardedValue(value, layout, self.stage)
        self.steps.append(NeededLayout((current, *copies), target, region, why))
        copies.append(target)
        self._copied.append(value)
        if len(layout.partials) < len(current.layout.partials) and not value.is_stored:
            self.current[value] = target  # Later calls start from the reduced value.
        return target

    def required(self, value: Value, layout: Layout, region: Region, because: str) -> ShardedValue:
        text = f"{SUBJECT} must be {layout}, because {because}.{parts_note(layout)}"
        return self.obtain(value, layout, region, lambda held: Cause(text, subject=value))

    def pinned(self, value: Value, pin: Pin, region: Region, name: str = "") -> ShardedValue:
        """The value as `pin` wants it. `name` tells apart two outputs that are one value."""
        why = functools.partial(_pin_cause, value, pin, region, name)
        return self.obtain(value, pin.layout, region, why)

    def dtypes_of_terms(self, local: ShardedValue) -> set[torch.dtype]:
        """The dtypes of the calls that made the terms of a partial sum."""
        found, waiting = set(), {local}
        for step in reversed(self.steps):
            if made := waiting.intersection(step.makes):
                waiting -= made
                passed = {each for each in step.reads if each.layout.partials}
                terms = {axis for each in passed for axis, _ in each.layout.partials}
                is_made_here = any(x[0] not in terms for each in made for x in each.layout.partials)
                if is_made_here and not isinstance(step, NeededLayout):
                    found |= {each.value.type.dtype for each in made}
                waiting |= passed
            if not waiting:
                break
        return found | {each.value.type.dtype for each in waiting}

    def check_sole_holder(self, source: Value, update: ShardedValue | None) -> None:
        """Refuses a write to what another stage holds too, since that copy would go stale."""
        if update is None or update.stage is None:
            return
        stages = self.stages.setdefault(source, {})
        stages[update.stage] = None
        if len(stages) > 1 and source.is_stored:
            raise PlanError(
                f"pipeline: stage {update.stage} writes to {source.name}, which stages "
                f"{listed(sorted(stages))} each hold. Put all modules that use it in one stage."
            )

    def _in_this_stage(self, value: Value, region: Region) -> ShardedValue:
        local = self.current[value]
        if self.stage is None:
            return local
        if local.stage is None:
            self.stages.setdefault(value, {})[self.stage] = None
        while local.stage is not None and local.stage < self.stage:
            if local not in self._sent:
                self._sent[local] = ShardedValue(value, local.layout, local.stage + 1)
                self.steps.append(Send(local, self._sent[local], region))
            local = self._sent[local]
        return local

    @contextlib.contextmanager
    def module(self) -> Iterator[None]:
        """A module's steps. Afterwards, copies of the values that it made are out of reach."""
        first_step, first_copy = len(self.steps), len(self._copied)
        yield
        copied = self._copied[first_copy:]
        self._copied[first_copy:] = [v for v in copied if self._made_at.get(v, 0) < first_step]
        for value in copied:
            if self._made_at.get(value, 0) >= first_step:
                self._copies.pop(value, None)

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Any]]:
        """Steps that may not run. Afterwards, nothing that they reshard is held."""
        outer = self.steps, dict(self.current), self._copies
        self.steps = []
        self._copies = {key: list(copies) for key, copies in self._copies.items()}
        yield self.steps
        self.steps, self.current, self._copies = outer


def _pin_cause(value: Value, pin: Pin, region: Region, name: str, held: Layout) -> Cause:
    subject: Value | Region = value
    what = f"{SUBJECT}, where it is used," if pin.section == "params_used" else SUBJECT
    if pin.section not in ("values", "params_used"):
        side = "input" if pin.section == "module_inputs" else "output"
        tensors = region.inputs if side == "input" else region.outputs
        name = name or next(key for key in tensors if tensors[key] is value)
        what = f"{side} {name}" if len(tensors) > 1 else f"the {side}"
        subject, what = region, f"{what} of {SUBJECT}" if region.name else what
    text = f"The plan pins {what} to {pin.layout}, but it arrives as {held}"
    hops = route(held, pin.layout, value.type.shape)
    if reduced := [axis for axis, _ in held.partials if str(axis) not in pin.layout.partial]:
        text += f": each rank along {listed(reduced)} holds only a partial result"
    text += f".{parts_note(held, pin.layout)}"
    gathers = [hop.kind for hop in hops] == ["all_gather"]
    if gathers and pin.section == "params_used" and value.kind == "param":
        axes = axes_words(hops[0].axes)
        text = f"FSDP: {SUBJECT} is stored sharded over {axes}, and all-gathered before use."
    remedy = f"Pin it to {held}, or remove the pin."
    return Cause(text, remedy, (pin.section, pin.key), subject=subject)
