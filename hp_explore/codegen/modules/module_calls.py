"""The per-rank program cut into module calls, with the arguments and results of each."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hp_explore.codegen.modules.module_call import ModuleCall, traced_value
from hp_explore.graph.program import Region, Value
from hp_explore.graph.pytree import map_only
from hp_explore.inference.steps import (
    Enter,
    Leave,
    RankProgram,
    Send,
    ShardedValue,
    Step,
    steps_of_kind,
)


class ModuleCalls:
    """The frames of a per-rank program. Modules inside a branch or loop get none."""

    def __init__(self, ranks: RankProgram) -> None:
        self.ranks = ranks
        self.frames: dict[Region, ModuleCall] = {}
        self.in_control: dict[Region, ModuleCall] = {}  # The call around each branch or loop.
        self._made_in: dict[ShardedValue, ModuleCall] = {}
        self._source_users: dict[Value, list[ModuleCall]] = {}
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
        self.root.result = map_only(self.root.region.result, Value, self._next_output)

    def _next_output(self, value: Value) -> Value:
        self.root.results[own := copy.copy(value)] = self.ranks.outputs[len(self.root.results)]
        return own

    def __iter__(self) -> Iterator[ModuleCall]:
        return iter(self.frames.values())

    def _nest(self, steps: Sequence[Step]) -> ModuleCall:
        frame: Any = None
        for step in steps:
            if isinstance(step, Enter):
                inner = ModuleCall(step.region, frame, self.ranks, step.layouts)
                if frame:
                    inner.depth = frame.depth + 1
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
                self.in_control |= {each.region: frame for each in steps_of_kind(Enter, [step])}
                for local in step.reads:
                    self._use(local, frame)
                for local in step.makes:
                    self._made_in[local] = frame
                    if local.stage is not None:
                        frame.stages.add(local.stage)
                if isinstance(step, Send):
                    frame.stages.add(step.source.stage)
        return frame

    def _check_reach(self, frame: ModuleCall) -> None:
        """Only the root is sure to get at a module that its caller does not own."""
        if frame.parent is None or frame.parent.path_of(frame) is not None:
            return
        frame.leak = "its caller does not hold it as a submodule"
        name = frame.region.name
        while (frame := frame.parent or frame).parent:
            frame.leak = f"it calls {name}, which is no submodule of it"

    def _use(self, local: ShardedValue, user: ModuleCall) -> None:
        maker = self._made_in.get(local)
        if maker is user:
            return
        if maker is None:
            value = local.value
            self._source_users.setdefault(value, []).append(user)
            while user.parent and not self._holds(user, value):
                user.takes[local] = None
                user = user.parent
            return
        while user is not maker:
            assert user.parent is not None or maker.parent is not None
            if user.depth >= maker.depth and user.parent:
                user.takes[local] = None
                user = user.parent
            elif maker.parent:
                maker.gives[local] = None
                maker = maker.parent

    def _holds(self, frame: ModuleCall, value: Value) -> bool:
        """Whether a frame gets at a source without being passed it."""
        if value.kind == "input" or value in frame.region.inputs.values():
            return False
        return bool(frame.attribute(value)) or self.is_closed_over(value)

    def is_closed_over(self, value: Value) -> bool:
        """Whether the file keeps this source itself, because no module of the model does."""
        root = self.frames[self.ranks.program.root]
        return value.kind != "input" and root.attribute(value) is None

    def _writer(self, source: Value, last: ShardedValue) -> ModuleCall:
        """A module writes its own buffer back, unless others read it too."""
        maker = self._made_in.get(last, self.root)
        alone = all(user is maker for user in self._source_users.get(source, ()))
        return maker if alone and maker.attribute(source) else self.root

    def _bind(self, frame: ModuleCall) -> None:
        """Choose the local that each argument and result of the frame's children stands for."""
        seen: dict[Value, list[ShardedValue]] = {v: [local] for v, local in frame.arguments.items()}

        def nearest(value: Value, layout: Any) -> ShardedValue | None:
            known = seen.get(value)
            if not known and value in self.ranks.sources:
                known = [self.ranks.sources[value].local]
            known = [x for x in known or () if x.layout == layout] or known
            return known[-1] if known else None

        for item in frame.items:
            if isinstance(item, ModuleCall):
                inputs = item.region.inputs
                item.arguments = self._at_boundary(item, item.takes, inputs, "reads")
                for name, value in inputs.items():
                    if value not in item.arguments:
                        if local := nearest(value, item.entering.get(name)):
                            item.arguments[value] = local
                        else:
                            item.leak = f"its argument {name} comes from elsewhere"
                if {local.stage for local in item.arguments.values()} - {None, *item.stages}:
                    item.leak = "one of its arguments stays in an earlier pipeline stage"
                self._bind(item)
            for local in item.results.values() if isinstance(item, ModuleCall) else item.makes:
                seen.setdefault(traced_value(local), []).append(local)
        if frame.parent is None:
            return
        outputs, frame.result = frame.region.outputs, frame.region.result
        frame.results = self._at_boundary(frame, frame.gives, outputs, "makes")
        for name, value in outputs.items():
            if value not in frame.results:
                if local := nearest(value, frame.leaving.get(name)):
                    frame.results[value] = local
                else:
                    frame.leak = f"its result {name} comes from elsewhere"
        if len(frame.stages) > 1:
            frame.leak = "it lies in several pipeline stages"

    def _at_boundary(
        self, frame: ModuleCall, used: Iterable[ShardedValue], named: Mapping[str, Value], verb: str
    ) -> dict[Value, ShardedValue]:
        found: dict[Value, ShardedValue] = {}
        for local in used:
            value = traced_value(local)
            if local.ragged:
                frame.leak = "the number of its rows depends on the routing"
            if value not in named.values():
                frame.leak = f"it {verb} {value.name}, which is neither argument nor result"
            elif found.setdefault(value, local) is not local:
                frame.leak = f"it {verb} {value.name} in two layouts"
        return found
