"""Turns a trainer's job into the standard plan that it runs."""

import itertools
from collections.abc import Iterator
from typing import Any

from hp_explore.errors import ExploreError, PlanError
from hp_explore.graph.program import Program
from hp_explore.importers.placements import live_axes
from hp_explore.importers.trainers.job import TrainerJob
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.plan.precision import Precision
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.stages import stage_units
from hp_explore.planning.standard.decoder import SIZE_WORDS, decoder_of, weights_dtype
from hp_explore.planning.standard.limits import global_batch
from hp_explore.planning.standard.record import (
    StandardPlan,
    layer_names,
    recomputing_every,
    recomputing_first,
)


def plan_of_job(
    program: Program, job: TrainerJob, where: Mesh | int | None = None
) -> tuple[Plan, list[str]]:
    """Give the plan, and notes on all in which it or the program differs from the job."""
    devices = where.size if isinstance(where, Mesh) else where
    degrees, notes = job.all_degrees(devices), list(_other_model(program, job))
    if job.devices and devices not in (None, job.devices):
        notes.append(f"The job has {job.devices:,} devices, and the plan the given {devices:,}.")
    job = job.with_degrees(job, degrees) if job.with_degrees else job
    try:
        standard = _with_roles(job, degrees, notes)
        standard = _with_microbatches(program, job, _on_mesh(standard, where), notes)
        standard = _with_recomputation(program, job, _with_stages(program, job, standard))
        plan = standard._replace(precision=_precision(program, job)).plan_for(program)
    except ExploreError as error:
        raise PlanError(" ".join([f"{job.name}: {error}", *notes])) from None
    return plan, [*notes, *job.notes]


def _precision(program: Program, job: TrainerJob) -> Precision | None:
    """Give None where the job runs the model in the dtype that it has."""
    dtype = weights_dtype(program)
    is_plain = job.precision == Precision(dtype) and (job.is_autocast or dtype == "float32")
    return None if is_plain else job.precision


def _on_mesh(standard: StandardPlan, where: Mesh | int | None) -> StandardPlan:
    """Take the given mesh's names for the axes, if it has the same sizes."""
    if not isinstance(where, Mesh) or not isinstance(where.ranks, range):
        return standard
    own, given = live_axes(standard.mesh), live_axes(where)
    if [standard.mesh.shape[name] for name in own] != [where.shape[name] for name in given]:
        return standard
    if any(name in own and name != ours for ours, name in zip(own, given, strict=True)):
        return standard
    roles: dict[str, Any] = {role: given[own.index(name)] for role, name in standard.roles.items()}
    return standard._replace(mesh=where, **roles)


def _other_model(program: Program, job: TrainerJob) -> Iterator[str]:
    decoder = decoder_of(program)
    differing = [
        f"{size:,} {SIZE_WORDS[name]}, not {getattr(decoder, name):,}"
        for name, size in job.model.items()
        if decoder and size != getattr(decoder, name)
    ]
    if differing:
        yield f"The job's model is not the traced one: it has {'; '.join(differing)}."
    if job.tokens and (tokens := input_sizes(program)[1]) and tokens != job.tokens:
        yield (
            f"The job has {job.tokens:,} tokens a sample and the trace {tokens:,}; for its "
            f"estimate, trace with tokens={job.tokens}."
        )


def _with_roles(job: TrainerJob, degrees: dict[str, int], notes: list[str]) -> StandardPlan:
    tensor, context, data = (degrees.get(role, 1) for role in ("tensor", "context", "data"))
    zero = job.zero
    if data == context == 1:  # With nothing to shard over, replicas are plain data parallelism.
        degrees, zero = degrees | {"data": (data := degrees.get("replicate", 1)), "replicate": 1}, 0
    inside, shared = job.expert_tensor or tensor, None
    own = job.expert * inside // tensor
    if job.expert > 1 and (job.expert, inside) == (tensor, 1):
        shared = "tensor"
    elif job.expert > 1 and (job.expert, inside) == (context, tensor):
        shared = "context"
    elif job.expert > 1:
        if not own or data % own:
            raise PlanError(
                f"Its {job.expert} groups of experts do not divide data parallelism of {data}, and "
                "are not its tensor or context axis either. Is the number of devices right?"
            )
        degrees = degrees | {"data": data // own, "expert": own}
        if inside != tensor or context > 1:
            notes.append(
                f"Its {job.expert} groups of experts span several axes, which a plan cannot say. "
                f"It has expert {own} × tensor {tensor}: the same weights on a device, but other "
                "collectives."
            )
    standard = StandardPlan.of_degrees(job.order, **degrees)
    standard = standard._replace(expert=getattr(standard, shared or "expert"))
    return standard._replace(
        sequence=job.sequence and tensor > 1,
        attention=job.attention if context > 1 else "ulysses",
        zero=zero * standard.holds_copies,
    )


def _with_microbatches(
    program: Program, job: TrainerJob, standard: StandardPlan, notes: list[str]
) -> StandardPlan:
    traced, stated = global_batch(program), job.global_batch(standard.mesh.size)
    size, replicas = job.microbatch, standard.replicas
    if stated and stated % (replicas * (size or 1)):
        raise PlanError(
            f"Its batch of {stated:,} is no multiple of {replicas:,} replicas × {size or 1} "
            "samples. Is the number of devices right?"
        )
    count = traced // (replicas * size) if size else job.microbatches or 1
    if not count or traced % (replicas * count * (size or 1)):
        parts = f"microbatches of {size}" if size else f"{count:,} microbatches"
        raise PlanError(
            f"The traced batch of {traced:,} does not split into {replicas:,} replicas with "
            f"{parts}. Trace with batch={stated or replicas * (size or count)}."
        )
    if stated and stated != traced:
        notes.append(
            f"The job has a batch of {stated:,} and the trace {traced:,}; for its estimate, trace "
            f"with batch={stated}."
        )
    elif not (stated or size or job.microbatches):
        notes.append("It gives no batch size, so the plan has one microbatch.")
    return standard._replace(microbatches=count)


def _with_stages(program: Program, job: TrainerJob, standard: StandardPlan) -> StandardPlan:
    if not standard.pipeline or job.layers_by_stage is None:
        return standard
    layers, ranks = layer_names(program), standard.degree("pipeline")
    counts = job.layers_by_stage(len(layers))
    if sum(counts) != len(layers) or len(counts) % ranks or min(counts) < 0 or 0 in counts[1:-1]:
        raise PlanError(
            f"Its {len(counts):,} stages hold {sum(counts):,} layers, which does not give each of "
            f"{ranks} ranks as many stages of the traced {len(layers)} layers."
        )
    # A last stage without layers holds the head.
    units = layers if counts[-1] else [*layers, stage_units(DraftPlan(program, standard.mesh))[-1]]
    virtual = len(counts) // ranks
    return standard._replace(
        starts=tuple(units[at] for at in itertools.accumulate(counts[:-1])),
        virtual_stages=virtual,
        schedule="interleaved" if virtual > 1 and job.schedule == "1f1b" else job.schedule,
    )


def _with_recomputation(program: Program, job: TrainerJob, standard: StandardPlan) -> StandardPlan:
    recompute, ranks = job.recompute, standard.degree("pipeline")
    if job.recomputes_first:
        recompute = recomputing_first(program, standard.starts, job.recomputes_first)
    elif job.recomputes_every:
        recompute = recomputing_every(program, standard.starts, ranks, job.recomputes_every)
    return standard._replace(recompute=recompute)
