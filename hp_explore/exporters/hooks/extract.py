"""Reads a per-rank program as an unmodified model with hooks on its modules.

That is all that DTensor's styles, a tp_plan and plan_overrides can express: each module's code
runs as it is on local tensors, and a tensor is resharded only as it enters or leaves a module.
"""

import functools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_explore.exporters.hooks.parallel_modules import ModuleKind
from hp_explore.graph.program import Region, Value
from hp_explore.graph.wording import module_words, value_words
from hp_explore.importers.placements import live_axes, nested, on_axes
from hp_explore.inference import RankProgram
from hp_explore.inference.passes.hoist import common_region
from hp_explore.inference.steps import Compute, Enter, Leave, Reshard, ShardedValue
from hp_explore.layout import Layout, Route, route
from hp_explore.layout.split import is_even
from hp_explore.layout.wording import parts_note
from hp_explore.rules import rule_for


class HookLayouts(NamedTuple):
    """The layouts of an input or output before and after its hook, on the hooked axes."""

    given: Layout
    wanted: Layout

    @property
    def reshards(self) -> bool:
        return self.given != self.wanted


@dataclass
class Hook:
    """The hooks of one module call, by the names in `Region.inputs` and `Region.outputs`."""

    kind: ModuleKind | None
    inputs: dict[str, HookLayouts] = field(default_factory=dict)
    outputs: dict[str, HookLayouts] = field(default_factory=dict)

    @property
    def reshards(self) -> bool:
        return any(port.reshards for port in (*self.inputs.values(), *self.outputs.values()))


class Read(NamedTuple):
    position: int
    layout: Layout
    region: Region


def direct_inputs(region: Region) -> dict[str, int | str]:
    """The position or keyword of each input that is an argument itself, and is passed once."""
    arguments: list[tuple[int | str, object]] = [*enumerate(region.args), *region.kwargs.items()]
    places = {value: place for place, value in arguments if isinstance(value, Value)}
    passed = list(region.inputs.values())
    named = region.inputs.items()
    return {name: places[v] for name, v in named if v in places and passed.count(v) == 1}


def direct_outputs(region: Region) -> dict[str, int]:
    """The position of each output that is the result itself, or stands once in a plain tuple."""
    result = region.result
    items = result if type(result) is tuple and len(result) > 1 else (result,)
    returned = list(region.outputs.values())
    return {
        str(index): index
        for index, item in enumerate(items)
        if isinstance(item, Value) and returned.count(item) == 1
    }


class HookReader:
    """Walks the steps, tracking the layout in which the model's own code has each value.

    `hooks` has every module call. `reasons` names each reshard that no hook can make.
    """

    def __init__(
        self,
        rank_program: RankProgram,
        axes: Collection[str],
        parallel: dict[Region, ModuleKind],
        masks: set[Value],
    ) -> None:
        self.hooks: dict[Region, Hook] = {}
        self.routes: list[tuple[Route, Value]] = []
        self.reasons: list[str] = []
        self.reads: dict[Value, list[Read]] = defaultdict(list)
        self._axes, self._parallel, self._masks = axes, parallel, masks
        live = live_axes(rank_program.mesh)
        self._others = [name for name in live if name not in axes]
        self._live = functools.cache(lambda layout: on_axes(layout, live))
        self._index(rank_program)
        self._held = {
            value: self._live(source.local.layout)
            if value.kind == "input"
            else on_axes(source.local.layout, axes)  # Data parallelism gathers it first.
            for value, source in rank_program.sources.items()
        }
        self._walk(rank_program)

    def _index(self, rank_program: RankProgram) -> None:
        self._ends: dict[Region, int] = {}
        self._made_by: dict[ShardedValue, Reshard] = {}
        for position, step in enumerate(rank_program.steps):
            if isinstance(step, Leave):
                self._ends[step.region] = position
            elif isinstance(step, Reshard):
                self._made_by[step.target] = step
            elif isinstance(step, Compute):
                for local in self._operands(step):
                    read = Read(position, self._live(local.layout), step.region)
                    self.reads[local.value].append(read)
        end, root = len(rank_program.steps), rank_program.program.root
        for local in rank_program.outputs:
            self.reads[local.value].append(Read(end, self._live(local.layout), root))

    def _operands(self, step: Compute) -> list[ShardedValue]:
        ignored = rule_for(step.call.op).shape_only
        operands = (local for index, local in enumerate(step.operands) if index not in ignored)
        return [local for local in operands if local.value not in self._masks]

    def _walk(self, rank_program: RankProgram) -> None:
        outside: list[dict[Value, Layout]] = []
        injected: Region | None = None
        for position, step in enumerate(rank_program.steps):
            if isinstance(step, Enter) and injected is None:
                outside.append(self._enter(step.region, position))
                if self.hooks[step.region].kind is ModuleKind.INJECTED:
                    injected = step.region
            elif isinstance(step, Leave) and injected in (None, step.region):
                injected = None
                self._held |= outside.pop()
                self._leave(step.region, position)
            elif isinstance(step, Reshard) and step.offsets:
                self.reasons.append(
                    f"{module_words(step.region.name)} sends tokens to their experts, which no "
                    "hook on a module can do."
                )
                return
            elif isinstance(step, Compute) and step.communicates:
                self.reasons.append(
                    f"{module_words(step.region.name)} passes tensors between neighbouring ranks "
                    f"inside {step.call.op.name}, which no hook on a module can do."
                )
                return
            elif isinstance(step, Compute):
                for local in self._operands(step):
                    self._require(local, step.region)
                self._held |= {local.value: self._live(local.layout) for local in step.results}
        for local in rank_program.outputs:
            if local.value not in self._masks:
                self._require(local, rank_program.program.root)

    def _enter(self, region: Region, position: int) -> dict[Value, Layout]:
        """Hooks the inputs, and returns the caller's layouts of them, which hold again after."""
        hook = self.hooks[region] = Hook(self._parallel.get(region))
        callers = {}
        for name in direct_inputs(region):
            value = region.inputs[name]
            if value not in self._held or value in self._masks or value in region.outputs.values():
                continue
            reads = [r for r in self.reads[value] if position < r.position < self._ends[region]]
            callers[value] = self._held[value]
            # The root's own hook is a last resort: it would hide where the tensor is needed.
            leave_it = region.parent is None and not hook.kind and self._one_module(value, reads)
            hook.inputs[name] = self._port(value, [] if leave_it else reads)
        return callers

    def _leave(self, region: Region, position: int) -> None:
        hook = self.hooks[region]
        for name in direct_outputs(region):
            value = region.outputs[name]
            is_new = value.producer is not None and value not in region.inputs.values()
            if value in self._masks or value not in self._held or not is_new:
                continue
            reads = [read for read in self.reads[value] if read.position > position]
            own = hook.kind not in (None, ModuleKind.SHARED)
            # A gather at the reader lets its backward pass be a reduce-scatter.
            leave_it = not own and not self._held[value].partials and self._one_module(value, reads)
            hook.outputs[name] = self._port(value, [] if leave_it else reads, knows_shape=own)

    def _one_module(self, value: Value, reads: list[Read]) -> bool:
        """Whether one module, other than the root, takes `value` and makes all these reads."""
        regions = [read.region for read in reads]
        around = functools.reduce(common_region, regions) if regions else None
        while around is not None and around.parent is not None:
            if any(around.inputs[name] is value for name in direct_inputs(around)):
                return True
            around = around.parent
        return False

    def _port(self, value: Value, reads: list[Read], knows_shape: bool = False) -> HookLayouts:
        """Reshards `value` here, if all of `reads` want one layout that a hook can give."""
        held, wanted = self._held[value], {read.layout for read in reads}
        given = on_axes(held, self._axes)
        # A hook infers the unsharded shape from a shard's. Only a weight's own style knows it.
        even = knows_shape or all(map(is_even, value.type.shape, given.dims))
        if len(wanted) == 1 and held not in wanted and even:
            (target,) = wanted
            rest = on_axes(held, self._others)
            port = HookLayouts(given, on_axes(target, self._axes))
            if (held, target) == (nested(rest, port.given), nested(rest, port.wanted)):
                self.routes.append((route(held, target, value.type.shape), value))
                self._held[value] = target
                return port
        return HookLayouts(given, given)

    def _require(self, local: ShardedValue, region: Region) -> None:
        held, needed = self._held[local.value], self._live(local.layout)
        if self._parallel.get(region) is ModuleKind.ROWS and local.value.kind == "param":
            needed = needed.with_partials()  # The style sees to it that the bias is added once.
        if held != needed:
            reshard = self._made_by.get(local)
            self.reasons.append(
                f"{value_words(local.value)} goes from {held} to {needed} inside "
                f"{module_words(region.name)}, where no hook on a module can reshard it."
                + parts_note(held, needed)
                + (f" {reshard.cause.why}" if reshard and reshard.forward else "")
            )
