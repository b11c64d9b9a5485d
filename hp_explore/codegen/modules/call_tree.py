"""Groups the steps of a per-rank program into a tree of module calls."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hp_explore.codegen.modules.module_call import ModuleCall, traced_value
from hp_explore.graph.program import Region, Value
from hp_explore.graph.pytree import map_only
from hp_explore.graph.wording import module_words, value_words
from hp_explore.inference.steps import (
    Enter,
    Leave,
    RankProgram,
    Send,
    ShardedValue,
    Step,
    steps_of_kind,
)


class CallTree:
    """The module calls of a per-rank program, without those inside a branch or loop."""

    def __init__(self, ranks: RankProgram) -> None:
        self.ranks = ranks
        self.by_region: dict[Region, ModuleCall] = {}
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
        return iter(self.by_region.values())

    def _nest(self, steps: Sequence[Step]) -> ModuleCall:
        call: Any = None
        for step in steps:
            if isinstance(step, Enter):
                inner = ModuleCall(step.region, call, self.ranks, step.layouts)
                if call:
                    inner.depth = call.depth + 1
                    call.items.append(inner)
                    self._check_reach(inner)
                call = self.by_region[step.region] = inner
            elif isinstance(step, Leave):
                call.leaving = step.layouts
                if call.parent:
                    call.parent.stages |= call.stages
                    call = call.parent
            else:
                call.items.append(step)
                self.in_control |= {each.region: call for each in steps_of_kind(Enter, [step])}
                for local in step.reads:
                    self._use(local, call)
                for local in step.makes:
                    self._made_in[local] = call
                    if local.stage is not None:
                        call.stages.add(local.stage)
                if isinstance(step, Send):
                    call.stages.add(step.source.stage)
        return call

    def _check_reach(self, call: ModuleCall) -> None:
        """Inlines, up to the root, a module that is no submodule of its caller."""
        if call.parent is None or call.parent.path_of(call) is not None:
            return
        call.why_inlined = "its caller does not hold it as a submodule"
        name = call.region.name
        while (call := call.parent or call).parent:
            call.why_inlined = f"it calls {module_words(name)}, which is no submodule of it"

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

    def _holds(self, call: ModuleCall, value: Value) -> bool:
        """Whether a module call can reach a source without being passed it."""
        if value.kind == "input" or value in call.region.inputs.values():
            return False
        return bool(call.attribute(value)) or self.is_closed_over(value)

    def is_closed_over(self, value: Value) -> bool:
        """Whether the file keeps this source itself, because no module of the model does."""
        root = self.by_region[self.ranks.program.root]
        return value.kind != "input" and root.attribute(value) is None

    def _writer(self, source: Value, last: ShardedValue) -> ModuleCall:
        """The call that writes a source back: its own module, unless others read it too."""
        maker = self._made_in.get(last, self.root)
        alone = all(user is maker for user in self._source_users.get(source, ()))
        return maker if alone and maker.attribute(source) else self.root

    def _bind(self, call: ModuleCall) -> None:
        """Chooses the sharded value for each argument and result of a call and its children."""
        seen: dict[Value, list[ShardedValue]] = {v: [local] for v, local in call.arguments.items()}

        def nearest(value: Value, layout: Any) -> ShardedValue | None:
            known = seen.get(value)
            if not known and value in self.ranks.sources:
                known = [self.ranks.sources[value].local]
            known = [x for x in known or () if x.layout == layout] or known
            return known[-1] if known else None

        for item in call.items:
            if isinstance(item, ModuleCall):
                inputs = item.region.inputs
                item.arguments = self._at_boundary(item, item.takes, inputs, "reads")
                for name, value in inputs.items():
                    if value not in item.arguments:
                        if local := nearest(value, item.entering.get(name)):
                            item.arguments[value] = local
                        else:
                            item.why_inlined = f"its argument {name} comes from elsewhere"
                if {local.stage for local in item.arguments.values()} - {None, *item.stages}:
                    item.why_inlined = "one of its arguments stays in an earlier pipeline stage"
                self._bind(item)
            for local in item.results.values() if isinstance(item, ModuleCall) else item.makes:
                seen.setdefault(traced_value(local), []).append(local)
        if call.parent is None:
            return
        outputs, call.result = call.region.outputs, call.region.result
        call.results = self._at_boundary(call, call.gives, outputs, "makes")
        for name, value in outputs.items():
            if value not in call.results:
                if local := nearest(value, call.leaving.get(name)):
                    call.results[value] = local
                else:
                    call.why_inlined = f"its result {name} comes from elsewhere"
        if len(call.stages) > 1:
            call.why_inlined = "it lies in several pipeline stages"

    def _at_boundary(
        self, call: ModuleCall, used: Iterable[ShardedValue], named: Mapping[str, Value], verb: str
    ) -> dict[Value, ShardedValue]:
        found: dict[Value, ShardedValue] = {}
        for local in used:
            value = traced_value(local)
            if local.ragged:
                call.why_inlined = "the number of its rows depends on the routing"
            if value not in named.values():
                call.why_inlined = f"it {verb} {value_words(value)}, which is no argument or result"
            elif found.setdefault(value, local) is not local:
                call.why_inlined = f"it {verb} {value_words(value)} in two layouts"
        return found
