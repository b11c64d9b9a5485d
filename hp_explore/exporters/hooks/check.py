"""Whether hooks on an unmodified model do exactly what a plan does, and which hooks."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import nn

from hp_explore.exporters.hooks.extract import Hook, HookReader
from hp_explore.exporters.hooks.masks import side_values
from hp_explore.exporters.hooks.parallel_modules import (
    ModuleKind,
    is_within,
    unowned_splits,
    weighted_modules,
)
from hp_explore.exporters.hooks.validate import differences_on_shards
from hp_explore.exporters.refusal import refuse
from hp_explore.graph.program import Region, Value
from hp_explore.graph.walk import ancestors
from hp_explore.importers.placements import live_axes, on_axes, transfers
from hp_explore.inference import RankProgram, partition
from hp_explore.inference.steps import Compute, Control, Reshard, ShardedValue
from hp_explore.layout import Layout
from hp_explore.layout.split import without
from hp_explore.plan.patterns import escape
from hp_explore.rules import rule_for


@dataclass(frozen=True)
class Hooked:
    """`rank_program` is the plan's, with each sum finished by the module that makes it."""

    form: str
    rank_program: RankProgram
    axes: tuple[str, ...]
    hooks: dict[Region, Hook]
    side: set[Value]

    def rehearse(self) -> None:
        """Refuse unless the model's own code, given shards, makes the plan's local calls."""
        refuse(self.form, differences_on_shards(self.rank_program, self.hooks, self.side))


def tensor_axes(rank_program: RankProgram) -> tuple[str, ...]:
    """The axes that split a weight while an operator combines it with something else."""
    used = {
        axis.name
        for step in rank_program.steps
        if isinstance(step, Compute) and len(step.operands) > 1
        for local in step.operands
        if local.value.kind == "param"
        for axis in local.layout.axes
    }
    return tuple(name for name in live_axes(rank_program.mesh) if name in used)


def one_tensor_axis(rank_program: RankProgram, form: str) -> tuple[str, ...]:
    """The axis that splits weights, if there is one, for a format that has no second."""
    axes = tensor_axes(rank_program)
    if len(axes) > 1:
        refuse(form, [f"It splits weights over one axis, and the plan over {' and '.join(axes)}."])
    return axes


def hooked(
    rank_program: RankProgram, axes: Collection[str], form: str, *, injections: bool = False
) -> Hooked:
    """The hooks on `axes`, or an `ExportError` for the format called `form`."""
    refuse(form, _out_of_reach(rank_program, injections))
    side = side_values(rank_program.program)
    weighted = weighted_modules(rank_program, axes)
    refuse(form, unowned_splits(rank_program, axes, weighted))
    finished = _with_sums_finished(rank_program, weighted, axes)
    weighted = weighted_modules(finished, axes)
    reader = HookReader(finished, axes, weighted, side)
    refuse(form, [*reader.reasons, *_lost_summands(finished, axes, weighted)])
    refuse(form, [*_other_traffic(rank_program, reader, side), *_unlike_calls(reader.hooks)])
    return Hooked(form, finished, tuple(axes), reader.hooks, side)


def _out_of_reach(rank_program: RankProgram, injections: bool) -> Iterator[str]:
    program, plan = rank_program.program, rank_program.plan
    if not isinstance(program.root.callee, nn.Module):
        yield f"It works on modules, and {program.name} is a function."
    if plan.pipeline:
        yield f"It has no pipeline stages, and the plan has them on {plan.pipeline.axis}."
    if plan.module_overrides:
        yield "It has no module_overrides."
    if plan.injections and not injections:
        yield "It has no injections."
    for step in rank_program.steps:
        if isinstance(step, Control):
            yield f"{step.region.name or program.name} calls torch.{step.call.op.name}."


def _with_sums_finished(
    rank_program: RankProgram, weighted: dict[Region, ModuleKind], axes: Collection[str]
) -> RankProgram:
    """Inference lets a sum stay pending through dropout and the like; these libraries do not."""
    makers: dict[ShardedValue, list[Region]] = {}
    made = {region.result: region for region in weighted if isinstance(region.result, Value)}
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
        if region.parent and weighted[region] is not ModuleKind.INJECTED
    }
    plan = rank_program.plan
    finishing = plan.replace(module_outputs=plan.module_outputs | pins, model=None)
    return partition(rank_program.program, finishing)


def _lost_summands(
    rank_program: RankProgram, axes: Collection[str], weighted: dict[Region, ModuleKind]
) -> Iterator[str]:
    """Where a whole tensor meets split work outside the modules that the library runs."""
    for step in rank_program.steps:
        if not isinstance(step, Compute) or not any(local.grad for local in step.results):
            continue
        if is_within(step.region, weighted):
            continue
        divided = [axis for axis in step.split if axis.name in axes]
        ignored = rule_for(step.call.op).shape_only
        for index, local in enumerate(step.operands):
            # On a part of an axis, the module that made the copies adds up their gradients.
            has = {axis.name for axis in local.layout.axes}
            whole = [axis for axis in without(divided, local.layout.axes) if axis.name not in has]
            if whole and local.grad and index not in ignored:
                yield (
                    f"{local.value.name.lstrip(':')} is whole on {whole[0]} and meets split work "
                    f"in {step.region.name or 'the model'}, so each rank would be left with only "
                    "a summand of its gradient."
                )


def _other_traffic(
    rank_program: RankProgram, reader: HookReader, side: set[Value]
) -> Iterator[str]:
    # What only Python's own branches read need not move: each rank may take its own path.
    outputs = rank_program.program.outputs.values()
    needed = {*outputs, *(value for call in ancestors(outputs) for value in call.operands)}
    planned = transfers(
        (step.forward, value)
        for step in rank_program.steps
        if isinstance(step, Reshard) and (value := step.source.value).kind != "param"
        if value not in side or value in needed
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
        if other != hook and (hook.kind or hook.moves or other.kind or other.moves):
            yield f"{region.name} is called several times, and would need other hooks each time."
