"""Presets: the standard ways to parallelise a model, found from its graph and not its names."""

from collections.abc import Mapping, Sequence
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.graph.program import Program
from hp_explore.layout import Axis, Mesh
from hp_explore.plan import Pipeline, Plan
from hp_explore.plan.precision import Precision
from hp_explore.planning.presets.borders import pin_block_borders
from hp_explore.planning.presets.context import check_attention, split_context
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.experts import experts_replicated, pin_dispatch, shard_experts
from hp_explore.planning.presets.gathers import shard_again
from hp_explore.planning.presets.inputs import batch_dims, divides, split_batch
from hp_explore.planning.presets.stages import split_into_stages
from hp_explore.planning.presets.step import (
    check_loss_chunks,
    check_recompute,
    microbatches_for,
    schedule_for,
)
from hp_explore.planning.presets.tensor import shard_weights
from hp_explore.planning.presets.warning import warn_of_replication, without_warnings
from hp_explore.planning.presets.zero import shard_state
from hp_explore.rules.from_plans import as_planned

__all__ = ["preset", "without_warnings"]

# Experts may be sharded over an axis that has another of these roles.
_MAY_SHARE = ({"expert", "data"}, {"expert", "tensor"}, {"expert", "context"})


@collector_paused()
def preset(
    program: Program,
    mesh: Mesh,
    *,
    data: str | None = None,
    tensor: str | None = None,
    sequence: bool = False,
    zero: int = 0,
    context: str | None = None,
    attention: str | None = None,
    expert: str | None = None,
    pipeline: str | None = None,
    microbatches: int | None = None,
    replicate: str | None = None,
    schedule: str | None = None,
    virtual_stages: int | None = None,
    recompute: bool | str | Sequence[str] | None = None,
    precision: str | Mapping[str, Any] | Precision | None = None,
    loss_chunks: int | None = None,
) -> Plan:
    """Write a standard plan, in which each named mesh axis has that role. Every role is optional.

    `sequence=True` shards tokens over the tensor axis between blocks. `zero` is the ZeRO stage,
    from 0 to 3 (FSDP), over the data, context and expert axes. `replicate` shards the batch as
    `data` does, but ZeRO leaves it out (HSDP). Outputs are pinned so that none is a partial sum.
    With `context`, `attention` is "ulysses" (the default), "ring" or "all_gather".

    `microbatches` splits each replica's batch: without a pipeline that is gradient accumulation,
    and a pipeline gets up to four a rank by default. `schedule` is "1f1b", "gpipe", "interleaved"
    or "zero_bubble", with `virtual_stages` on each rank: two by default if interleaved.
    `recompute` is "layers", "attention", "pointwise" or patterns for modules. `precision` is a
    name such as "bf16", and `loss_chunks` the number of parts in which the loss is computed.
    """
    if not isinstance(program, Program) or not isinstance(mesh, Mesh):
        raise TypeError("preset takes a Program from hp.trace, and an hp.Mesh.")
    roles = {"data": data, "tensor": tensor, "context": context, "expert": expert}
    axes = _axes(mesh, roles | {"pipeline": pipeline, "replicate": replicate})
    _check_options(sequence, zero, tensor, data or context or (expert != tensor and expert) or None)
    attention = check_attention(attention, context)
    schedule, virtual = schedule_for(pipeline, schedule, virtual_stages)
    step: dict[str, Any] = {
        "recompute": recompute,
        "precision": precision,
        "loss_chunks": loss_chunks,
    }
    asked = Plan(mesh, microbatches=microbatches, **step)

    draft = DraftPlan(as_planned(program, asked), mesh)  # A precision may rename casts.
    check_recompute(draft, asked.recompute)
    check_loss_chunks(draft, asked.loss_chunks)
    batch = batch_dims(draft) if axes.keys() - {"tensor", "pipeline"} else {}
    for axis in _in_mesh_order(mesh, axes.get("replicate"), axes.get("data")):
        split_batch(draft, batch, axis)
    replicas = [axes.get("data"), axes.get("context")]
    if "expert" in axes:
        shard_experts(draft, axes["expert"])
        # Outside the experts, an axis with no other role holds more replicas.
        if list(axes.values()).count(axes["expert"]) == 1 and divides(draft, batch, axes["expert"]):
            split_batch(draft, batch, axes["expert"])
            replicas.append(axes["expert"])
    given = None if microbatches is None else asked.microbatches
    count = microbatches_for(draft, given, stages := axes.get("pipeline"), virtual)
    if stages:
        starts = split_into_stages(draft, stages, virtual)
        step["pipeline"] = Pipeline(stages.name, starts, count, schedule)
    columns = shard_weights(draft, axes["tensor"]) if "tensor" in axes else []
    if "context" in axes:
        with experts_replicated(draft):
            split_context(draft, batch, axes["context"], attention)
    if draft.mixes_samples:
        for axis in _in_mesh_order(mesh, *replicas, axes.get("replicate")):
            shard_again(draft, axis)
    if "expert" in axes:
        pin_dispatch(draft, axes["expert"])
    if "tensor" in axes:
        pin_block_borders(draft, axes["tensor"], columns, sequence)
    if zero:
        shard_state(draft, _in_mesh_order(mesh, *replicas), zero)
    warn_of_replication(draft.pin_outputs(), axes.get("tensor"))
    return draft.plan().replace(microbatches=count, **step)


def _in_mesh_order(mesh: Mesh, *axes: Axis | None) -> list[Axis]:
    return sorted(filter(None, axes), key=lambda axis: list(mesh.shape).index(axis.name))


def _axes(mesh: Mesh, roles: dict[str, str | None]) -> dict[str, Axis]:
    """Check the roles and look up their axes. An axis of size 1 shards nothing, and is left out."""
    named = {role: name for role, name in roles.items() if name is not None}
    for role, name in named.items():
        if not isinstance(name, str):
            example = next(iter(mesh.shape))
            raise PlanError(f"{role} names a mesh axis, as in {role}={example!r}; got {name!r}.")
        sharing = [other for other in named if named[other] == name]
        if len(sharing) > 1 and set(sharing) not in _MAY_SHARE:
            raise PlanError(f"{' and '.join(sharing)} are all on {name}; give each its own axis.")
    return {role: axis for role, name in named.items() if (axis := mesh.axis(name)).size > 1}


def _check_options(
    sequence: object, zero: object, tensor: str | None, replicas: str | None
) -> None:
    if not isinstance(sequence, bool):
        raise PlanError(f"sequence is True or False, and uses the tensor axis; got {sequence!r}.")
    if sequence and tensor is None:
        raise PlanError("sequence=True shards tokens over the tensor axis, so give tensor= too.")
    if type(zero) is not int or not 0 <= zero <= 3:
        raise PlanError(f"zero is a ZeRO stage: 0, 1, 2 or 3; got {zero!r}.")
    if zero and replicas is None:
        raise PlanError(
            f"zero={zero} shards state over the data axis, and never over replicate=, so give "
            "data= too."
        )
