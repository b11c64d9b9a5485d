"""The per-rank program cut into module calls, and what crosses the boundary of each."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.codegen.containers import substituted
from hp_explore.graph.program import Region, Value
from hp_explore.inference.steps import (
    Block,
    Compute,
    Control,
    Enter,
    Leave,
    Local,
    Move,
    RankProgram,
    Send,
    Step,
    all_steps,
    makes,
    reads,
)


@dataclass(eq=False)
class Frame:
    """One call of a module. `items` are its own steps, and a frame for each module it calls."""

    region: Region
    parent: Frame | None
    entering: Mapping[str, Any]
    leaving: Mapping[str, Any] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    reads: dict[Local, None] = field(default_factory=dict)  # Made outside and used inside.
    gives: dict[Local, None] = field(default_factory=dict)  # Made inside and used outside.
    arguments: dict[Value, Local] = field(default_factory=dict)  # What its caller passes,
    results: dict[Value, Local] = field(default_factory=dict)  # and what it returns.
    updates: dict[Value, Local] = field(default_factory=dict)  # The sources that it writes back.
    result: Any = None  # As `region.result`, with the keys of `results` in it.
    stages: set[int] = field(default_factory=set)
    depth: int = 0
    leak: str = ""  # Why it cannot be a function of its arguments alone, if it cannot.

    @property
    def module(self) -> torch.nn.Module | None:
        callee = self.region.callee
        return callee if isinstance(callee, torch.nn.Module) else None

    def attribute(self, value: Value) -> str | None:
        """Where the module keeps a parameter, buffer or other tensor."""
        if value.data is None or value.kind == "input":
            return None
        return self._path_to(value.data, value.name, *value.other_names)

    def path_of(self, child: Frame) -> str | None:
        """Where the module keeps one that it calls, which may also be known by other names."""
        if self.module is None or child.module is self.module:
            return None
        inside = (name for name, each in self.module.named_modules() if each is child.module)
        return self._path_to(child.module, child.region.name) or next(inside, None)

    def _path_to(self, wanted: Any, *names: str) -> str | None:
        prefix = f"{self.region.name}." if self.region.name else ""
        paths = (name[len(prefix) :] for name in names if name.startswith(prefix))
        return next((path for path in paths if _found_at(self.module, path) is wanted), None)

    @functools.cached_property
    def children(self) -> list[Frame]:
        return [item for item in self.items if isinstance(item, Frame)]

    @property
    def kept(self) -> list[Local]:
        """What must exist when it returns."""
        return [*self.results.values(), *self.updates.values(), *self.gives]

    def walk(self) -> Iterator[Item]:
        """Everything inside, in order."""
        for item in self.items:
            yield item
            if isinstance(item, Frame):
                yield from item.walk()


Item = Compute | Move | Send | Control | Frame


def _found_at(module: Any, path: str) -> Any:
    for key in path.split("."):
        module = getattr(module, key, None) if isinstance(module, torch.nn.Module) else None
    return module


def uses(step: Step | Frame) -> Sequence[Local]:
    """The locals that a step reads and does not make itself."""
    if isinstance(step, Control):
        return [*step.operands, *(local for block in step.blocks for local in _free_in(block))]
    return list(step.arguments.values()) if isinstance(step, Frame) else reads(step)


def traced_value(local: Local) -> Value:
    """The program's value that it stands for. A rank that sorts its own tokens has its own."""
    value = local.value
    made = value.producer.results if value.producer else ()
    if not made or value in made:
        return value
    return next((each for each in made if value.name.startswith(f"{each.name}/")), value)


def made_by(item: Step | Frame) -> Sequence[Local]:
    if not isinstance(item, Frame):
        return makes(item)
    return [local for local in item.results.values() if local not in item.arguments.values()]


def communicates(move: Move) -> bool:
    return any(hop.communicates for hop in move.forward)


def needed_items(items: Sequence[Item], kept: Iterable[Local]) -> list[Item]:
    """`items` without the calls and slices whose results nothing uses."""
    live, found = set(kept), []
    for item in reversed(items):
        if isinstance(item, Compute):
            is_pure = bool(item.results) and item.has_rule and not item.call.op.random
        else:
            is_pure = isinstance(item, Move) and not communicates(item)
        if not is_pure or not live.isdisjoint(made_by(item)):
            live.update(uses(item))
            found.append(item)
    return found[::-1]


def _free_in(block: Block) -> list[Local]:
    made = {*block.arguments, *(local for step in block.steps for local in makes(step))}
    used = [*(local for step in block.steps for local in uses(step)), *block.results]
    return [local for local in used if local not in made]


class Outline:
    """The frames of a per-rank program. Modules inside a branch or loop get none."""

    def __init__(self, ranks: RankProgram) -> None:
        self.ranks = ranks
        self.frames: dict[Region, Frame] = {}
        self.in_control: dict[Region, Frame] = {}  # Each with the frame around its branch or loop.
        self._made_in: dict[Local, Frame] = {}
        self._source_users: dict[Value, list[Frame]] = {}
        self.root = self._nest(ranks.steps)
        for local in ranks.outputs:
            self._use(local, self.root)
        for source, last in ranks.updates.items():
            owner = self._writer(source, last)
            owner.updates[source] = last
            self._use(last, owner)
        inputs = ranks.program.inputs.values()
        self.root.arguments = {value: ranks.sources[value].local for value in inputs}
        self._bind(self.root)
        # One value may be returned twice, in two layouts.
        self.root.result = substituted(self.root.region.result, Value, self._next_output)

    def _next_output(self, value: Value) -> Value:
        self.root.results[own := copy.copy(value)] = self.ranks.outputs[len(self.root.results)]
        return own

    @functools.cached_property
    def stored(self) -> dict[int, Local]:
        """How each of the model's own tensors is stored, by the tensor's id."""
        sources = self.ranks.sources.items()
        return {id(value.data): source.local for value, source in sources if value.kind != "input"}

    def stored_in(self, frame: Frame) -> list[Local]:
        """The parameters and buffers whose shapes the frame's Python code could read."""
        module = frame.module
        tensors = [*module.parameters(), *module.buffers()] if module is not None else []
        return [self.stored[id(tensor)] for tensor in tensors if id(tensor) in self.stored]

    def _nest(self, steps: Sequence[Step]) -> Frame:
        frame: Any = None
        for step in steps:
            if isinstance(step, Enter):
                inner = Frame(
                    step.region, frame, step.layouts, depth=frame.depth + 1 if frame else 0
                )
                if frame:
                    frame.items.append(inner)
                    self._check_reach(inner)
                frame = self.frames[step.region] = inner
            elif isinstance(step, Leave):
                frame.leaving = step.layouts
                if frame.parent:
                    frame.parent.stages |= frame.stages
                    frame = frame.parent
            else:
                frame.items.append(step)
                if isinstance(step, Control):
                    inside = (each for each in all_steps([step]) if isinstance(each, Enter))
                    self.in_control.update({each.region: frame for each in inside})
                for local in uses(step):
                    self._use(local, frame)
                for local in makes(step):
                    self._made_in[local] = frame
                    if local.stage is not None:
                        frame.stages.add(local.stage)
                if isinstance(step, Send):
                    frame.stages.add(step.source.stage)
        return frame

    def _check_reach(self, frame: Frame) -> None:
        """Only the root is sure to get at a module that its caller does not own."""
        if frame.parent is None or frame.parent.path_of(frame) is not None:
            return
        frame.leak = "its caller does not hold it as a submodule"
        name = frame.region.name
        while (frame := frame.parent or frame).parent:
            frame.leak = f"it calls {name}, which is no submodule of it"

    def _use(self, local: Local, user: Frame) -> None:
        maker = self._made_in.get(local)
        if maker is user:
            return
        if maker is None:
            value = local.value
            self._source_users.setdefault(value, []).append(user)
            while user.parent and not self._holds(user, value):
                user.reads[local] = None
                user = user.parent
            return
        while user is not maker:
            assert user.parent is not None or maker.parent is not None
            if user.depth >= maker.depth and user.parent:
                user.reads[local] = None
                user = user.parent
            elif maker.parent:
                maker.gives[local] = None
                maker = maker.parent

    def _holds(self, frame: Frame, value: Value) -> bool:
        """Whether a frame gets at a source without being passed it."""
        if value.kind == "input" or value in frame.region.inputs.values():
            return False
        return bool(frame.attribute(value)) or self.is_closed_over(value)

    def is_closed_over(self, value: Value) -> bool:
        """Whether the file keeps this source itself, because no module of the model does."""
        root = self.frames[self.ranks.program.root]
        return value.kind != "input" and root.attribute(value) is None

    def _writer(self, source: Value, last: Local) -> Frame:
        """A module writes its own buffer back, unless others read it too."""
        maker = self._made_in.get(last, self.root)
        alone = all(user is maker for user in self._source_users.get(source, ()))
        return maker if alone and maker.attribute(source) else self.root

    def _bind(self, frame: Frame) -> None:
        """Choose the local that each argument and result of the frame's children stands for."""
        seen: dict[Value, list[Local]] = {v: [local] for v, local in frame.arguments.items()}

        def nearest(value: Value, layout: Any) -> Local | None:
            known = seen.get(value)
            if not known and value in self.ranks.sources:
                known = [self.ranks.sources[value].local]
            known = [x for x in known or () if x.layout == layout] or known
            return known[-1] if known else None

        for item in frame.items:
            if isinstance(item, Frame):
                inputs = item.region.inputs
                item.arguments = self._crossing(item, item.reads, inputs, "reads")
                for name, value in inputs.items():
                    if value not in item.arguments:
                        if local := nearest(value, item.entering.get(name)):
                            item.arguments[value] = local
                        else:
                            item.leak = f"its argument {name} comes from elsewhere"
                if {local.stage for local in item.arguments.values()} - {None, *item.stages}:
                    item.leak = "one of its arguments stays in an earlier pipeline stage"
                self._bind(item)
            for local in item.results.values() if isinstance(item, Frame) else makes(item):
                seen.setdefault(traced_value(local), []).append(local)
        if frame.parent is None:
            return
        outputs, frame.result = frame.region.outputs, frame.region.result
        frame.results = self._crossing(frame, frame.gives, outputs, "makes")
        for name, value in outputs.items():
            if value not in frame.results:
                if local := nearest(value, frame.leaving.get(name)):
                    frame.results[value] = local
                else:
                    frame.leak = f"its result {name} comes from elsewhere"
        if len(frame.stages) > 1:
            frame.leak = "it lies in several pipeline stages"

    def _crossing(
        self, frame: Frame, crossing: Mapping[Local, None], named: Mapping[str, Value], verb: str
    ) -> dict[Value, Local]:
        found: dict[Value, Local] = {}
        for local in crossing:
            value = traced_value(local)
            if local.ragged:
                frame.leak = "the number of its rows depends on the routing"
            if value not in named.values():
                frame.leak = f"it {verb} {value.name}, which is neither argument nor result"
            elif found.setdefault(value, local) is not local:
                frame.leak = f"it {verb} {value.name} in two layouts"
        return found
