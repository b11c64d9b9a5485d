"""The data-parallel part of a plan, as `fully_shard` can express it."""

from collections.abc import Iterator
from dataclasses import dataclass

from hp_explore.exporters.hooks.check import HookedModel
from hp_explore.exporters.refusal import refuse
from hp_explore.graph.program import Value
from hp_explore.importers.placements import live_axes, nested, on_axes
from hp_explore.layout import Layout


@dataclass(frozen=True)
class DataParallel:
    """Gradients are added up over `replicas` and `shards`; parameters are stored over `shards`."""

    replicas: tuple[str, ...]
    shards: tuple[str, ...]
    idle: tuple[str, ...]  # Along these, ranks only repeat each other's work.


def data_parallel(hooked: HookedModel) -> DataParallel:
    rank_program = hooked.rank_program
    program, sources = rank_program.program, rank_program.sources
    others = [name for name in live_axes(rank_program.mesh) if name not in hooked.axes]

    def among(values: list[Value]) -> tuple[str, ...]:
        used = {axis.name for value in values for axis in sources[value].local.layout.axes}
        return tuple(name for name in others if name in used)

    batch, shards = among([*program.inputs.values()]), among([*program.params.values()])
    trains = any(sources[value].grad for value in program.params.values())
    replicas = tuple(name for name in batch if name not in shards and trains)
    idle = tuple(name for name in others if name not in replicas + shards)
    found = DataParallel(replicas, shards, idle)
    refuse(hooked.title, _unlike_fully_shard(hooked, found))
    return found


def _unlike_fully_shard(hooked: HookedModel, data: DataParallel) -> Iterator[str]:
    rank_program, mesh = hooked.rank_program, hooked.rank_program.mesh
    live, reduced = live_axes(mesh), data.replicas + data.shards
    for value, source in rank_program.sources.items():
        stored = on_axes(source.local.layout, live)
        if value.kind == "input":
            continue
        if value.kind != "param":
            if stored.axes:
                yield f"The {value.kind} {value.name} is {stored}, and only weights are sharded."
            continue
        if reduced and not value.type.ndim:
            yield f"{value.name} is a scalar, which fully_shard does not take."
            continue
        rows = tuple(map(mesh.axis, data.shards))
        fsdp = Layout.replicated(mesh, stored.ndim).with_dim(0, rows) if rows else None
        used = on_axes(stored, hooked.axes)
        if stored != (expected := nested(used, fsdp) if fsdp else used):
            yield f"{value.name} is stored as {stored}, where fully_shard has {expected}."
        for what, kept in (("gradient", source.grad), ("optimizer state", source.optimizer)):
            if kept is not None and on_axes(kept, live) != stored:
                yield (
                    f"The {what} of {value.name} is {kept}, and fully_shard keeps it as the "
                    f"parameter is stored, {stored}. Use ZeRO stage 0 or 3."
                )
    for name, local in zip(rank_program.program.outputs, rank_program.outputs, strict=True):
        split = {axis.name for axis in local.layout.split_axes}
        if local.grad and (copies := [axis for axis in reduced if axis not in split]):
            yield (
                f"Output {name} is {local.layout}, not sharded over {copies[0]}, so summing the "
                "ranks' gradients would count it several times."
            )
