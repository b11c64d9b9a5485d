"""Finds the hooks that make an unmodified model do exactly what a plan does, or refuses."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import nn

from hp_explore.codegen.file.step_notes import not_expressed
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.exporters.hooks.extract import Hook, HookReader
from hp_explore.exporters.hooks.masks import mask_values
from hp_explore.exporters.hooks.parallel_modules import (
    ModuleKind,
    is_within,
    parallel_modules,
    unsupported_shards,
)
from hp_explore.exporters.hooks.stubs import Attributes
from hp_explore.exporters.hooks.validate import validate_hooks
from hp_explore.exporters.refusal import ExportError, refuse
from hp_explore.graph.program import Region, Value
from hp_explore.graph.walk import ancestors
from hp_explore.graph.wording import module_words, value_words
from hp_explore.importers.placements import live_axes, on_axes, transfers
from hp_explore.inference import RankProgram, partition
from hp_explore.inference.steps import Compute, Control, Reshard, ShardedValue
from hp_explore.layout import Layout
from hp_explore.layout.split import without
from hp_explore.layout.wording import axes_words
from hp_explore.plan.patterns import escape
from hp_explore.rules import rule_for


@dataclass(frozen=True)
class HookedModel:
    """A plan as hooks. In `rank_program`, each partial sum is reduced by the module making it."""

    title: str
    rank_program: RankProgram
    axes: tuple[str, ...]
    hooks: dict[Region, Hook]
    masks: set[Value]

    def validate(self, attributes: Attributes | None = None) -> None:
        try:
            validate_hooks(self.rank_program, self.hooks, self.masks, attributes or {})
        except Rejected as reason:
            raise ExportError(self.title, [str(reason)]) from None


def tensor_axes(rank_program: RankProgram) -> tuple[str, ...]:
    """The axes over which a weight is sharded while an operator computes with it."""
    used = {
        axis.name
        for step in rank_program.steps
        if isinstance(step, Compute) and len(step.operands) > 1
        for local in step.operands
        if local.value.kind == "param"
        for axis in local.layout.axes
    }
    return tuple(name for name in live_axes(rank_program.mesh) if name in used)


def one_tensor_axis(rank_program: RankProgram, title: str) -> tuple[str, ...]:
    """The tensor-parallel axis, if there is one, for a format that allows no second."""
    axes = tensor_axes(rank_program)
    if len(axes) > 1:
        refuse(title, [f"It shards weights over one axis, and the plan over {' and '.join(axes)}."])
    return axes


def hooked(
    rank_program: RankProgram,
    axes: Collection[str],
    title: str,
    *,
    injections: bool = False,
    whole_step: bool = False,
) -> HookedModel:
    """The hooks on `axes`, or an `ExportError` that names the format by its `title`."""
    refuse(title, () if whole_step else not_expressed(rank_program))
    refuse(title, _unsupported_features(rank_program, injections))
    masks = mask_values(rank_program.program)
    parallel = parallel_modules(rank_program, axes)
    refuse(title, unsupported_shards(rank_program, axes, parallel))
    reduced = _with_sums_reduced(rank_program, parallel, axes)
    parallel = parallel_modules(reduced, axes)
    reader = HookReader(reduced, axes, parallel, masks)
    refuse(title, [*reader.reasons, *_unreduced_gradients(reduced, axes, parallel)])
    refuse(title, [*_other_collectives(rank_program, reader, masks), *_unlike_calls(reader.hooks)])
    return HookedModel(title, reduced, tuple(axes), reader.hooks, masks)


def _unsupported_features(rank_program: RankProgram, injections: bool) -> Iterator[str]:
    program, plan = rank_program.program, rank_program.plan
    if not isinstance(program.root.callee, nn.Module):
        yield f"It works on modules, and {program.name} is a function."
    if plan.pipeline:
        yield f"It has no pipeline stages, and the plan has them on {plan.pipeline.axis}."
    if program.root.has_autocast:
        yield f"{program.name} was traced with torch.autocast, whose casts it would leave out."
    if plan.module_overrides:
        yield "It has no module_overrides."
    if plan.injections and not injections:
        yield "It has no injections."
    for step in rank_program.steps:
        if isinstance(step, Control):
            yield f"{module_words(step.region.name)} calls torch.{step.call.op.name}."


def _with_sums_reduced(
    rank_program: RankProgram, parallel: dict[Region, ModuleKind], axes: Collection[str]
) -> RankProgram:
    """Reduces each partial sum where it is made, as these libraries do and inference need not."""
    makers: dict[ShardedValue, list[Region]] = {}
    made = {region.result: region for region in parallel if isinstance(region.result, Value)}
    goals: dict[Region, Layout] = {}
    left: set[Region] = set()
    for step in rank_program.steps:
        if isinstance(step, Compute):
            passed = [region for local in step.operands for region in makers.get(local, ())]
            for local in step.results:
                if on_axes(local.layout, axes).partials:
                    makers[local] = [made[local.value]] if local.value in made else passed
                    if local.value in made:
                        goals[made[local.value]] = local.layout.with_partials()
            left.update(passed)
        elif isinstance(step, Reshard) and step.source in makers:
            if step.target.layout.partials:
                makers[step.target] = makers[step.source]
                continue
            for region in makers[step.source]:
                if region.result.type.shape == step.target.value.type.shape:
                    goals[region] = step.target.layout
    left.update(region for local in rank_program.outputs for region in makers.get(local, ()))
    if not left:
        return rank_program
    pins = {
        escape(region.name): {0: goal}
        for region, goal in goals.items()
        if region.parent and parallel[region] is not ModuleKind.INJECTED
    }
    plan = rank_program.plan
    reducing = plan.replace(module_outputs=plan.module_outputs | pins, model=None)
    return partition(rank_program.program, reducing)


def _unreduced_gradients(
    rank_program: RankProgram, axes: Collection[str], parallel: dict[Region, ModuleKind]
) -> Iterator[str]:
    """A reason for each replicated tensor whose gradient no hook would reduce."""
    for step in rank_program.steps:
        if not isinstance(step, Compute) or not any(local.grad for local in step.results):
            continue
        if is_within(step.region, parallel):
            continue
        divided = [axis for axis in step.split if axis.name in axes]
        ignored = rule_for(step.call.op).shape_only
        for index, local in enumerate(step.operands):
            # On a part of an axis, the module that replicated the tensor sums its gradient.
            has = {axis.name for axis in local.layout.axes}
            copies = [axis for axis in without(divided, local.layout.axes) if axis.name not in has]
            if copies and local.grad and index not in ignored:
                yield (
                    f"{value_words(local.value)} is replicated over {axes_words(copies[:1])} and "
                    f"meets sharded work in {module_words(step.region.name)}, so each rank would "
                    "be left with only a partial sum of its gradient."
                )


def _other_collectives(
    rank_program: RankProgram, reader: HookReader, masks: set[Value]
) -> Iterator[str]:
    # What only Python's own branches read needs no reshard: each rank may take its own path.
    outputs = rank_program.program.outputs.values()
    needed = {*outputs, *(value for call in ancestors(outputs) for value in call.operands)}
    planned = transfers(
        (step.forward, value)
        for step in rank_program.steps
        if isinstance(step, Reshard) and (value := step.source.value).kind != "param"
        if value not in masks or value in needed
    )
    made = transfers(reader.routes)
    for (kind, axes, size), count in (made - planned).items():
        yield f"Its hooks would add {count} × {kind} over {axes} ({size:,} bytes) to the plan's."
    for (kind, axes, size), count in (planned - made).items():
        yield f"Its hooks would not make {count} × {kind} over {axes} ({size:,} bytes) of the plan."


def _unlike_calls(hooks: dict[Region, Hook]) -> Iterator[str]:
    first: dict[str, Hook] = {}
    for region, hook in hooks.items():
        other = first.setdefault(region.name, hook)
        if other != hook and (hook.kind or hook.reshards or other.kind or other.reshards):
            yield f"{module_words(region.name)} would need other hooks on each of its calls."
