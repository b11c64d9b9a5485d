"""A run from start to end: inputs, shards, the target's pass, and the verdict."""

import dataclasses
import gc
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from hp_explore.errors import RunError
from hp_explore.inference.steps import RankProgram
from hp_explore.plan import Plan
from hp_explore.targets.check import device_faults
from hp_explore.targets.check.first_mismatch import blame
from hp_explore.targets.check.reference import Reference
from hp_explore.targets.check.setup import RunSetup
from hp_explore.targets.check.untried_rules import notes_on_untried_rules
from hp_explore.targets.check.verdict import Verdict, judge
from hp_explore.targets.common import limits
from hp_explore.targets.common.gpu import device_failure, device_names, is_device_error
from hp_explore.targets.common.isolation import isolated
from hp_explore.targets.job import Fault, Outcome, Progress, Runnable
from hp_explore.targets.local.values import ValueStore
from hp_explore.targets.microbatches.verdict import check_microbatches
from hp_explore.targets.prepare import PreparedModel, prepare_model
from hp_explore.targets.ranks import assign_devices
from hp_explore.targets.registry import lineage, lower, target_registry
from hp_explore.targets.result import Run

# Up to this many bytes of intermediate values stay with a run. Past it, `fetch` runs again.
_MOST_BYTES_KEPT = 64 << 20


def run(
    rank_program: RankProgram,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "local",
    backward: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    memory_limit: float | None = None,
    allow_imports: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Run:
    """Run every rank's shards and compare them with the unsharded answer. See `Sharded.run`."""
    target_registry.get(target)
    if type(seed) is not int or not 0 <= seed < 1 << 62:
        raise RunError(f"seed is a whole number of at least 0, not {seed!r:.80}.")
    limits.check_ranks(rank_program.mesh)
    _check_imports(rank_program.plan, allow_imports)
    devices = assign_devices(rank_program.mesh, device)
    on_workers = "distributed" in lineage(target) or bool(rank_program.plan.source_rules)
    try:
        needed = limits.memory_needed(rank_program, backward)
        devices, limit = limits.room_for(needed, memory_limit, devices, on_workers)
        with isolated(rank_program.program, devices):
            model = prepare_model(rank_program, args, kwargs, backward, limit, needed, seed)
            runnable = lower(target, model.rank_program, devices[0].type, options)
            return _run(model, _set_up(model, devices, backward, seed, progress), runnable, target)
    except torch.OutOfMemoryError as error:
        reason = str(error).partition(". GPU")[0]
    except RuntimeError as error:
        if not is_device_error(error):
            raise
        raise device_failure(error, device_names(devices)) from error
    # Outside the handler, the traceback no longer holds the run's tensors.
    gc.collect()
    torch.cuda.empty_cache()
    raise RunError(
        f"The run ran out of memory ({reason}), and has freed what it took. Use a smaller batch, "
        "device='cpu', or a lower memory_limit, past which a scaled-down model is run."
    )


def _check_imports(plan: Plan, allowed: bool) -> None:
    paths = dict.fromkeys(path for rule in plan.source_rules for path in rule.targets.values())
    if paths and allowed is not True:
        raise RunError(
            f"Running this plan imports and calls {', '.join(paths)}. If you trust that code, pass "
            "allow_imports=True."
        )


def _notes_on_the_step(plan: Plan, target: str) -> Iterator[str]:
    """What the run did otherwise than the plan says."""
    is_local = target == "local" and not plan.source_rules
    if plan.microbatches > 1 and not is_local:
        yield "This target ran the entire batch at once. The microbatches ran in this process."
    if (precision := plan.precision) is None:
        return
    if precision.fp8:
        yield f"fp8 is for estimates only: the products ran in {precision.compute}."
    if precision.reduce != precision.compute and (
        plan.source_rules or "distributed" in lineage(target)
    ):
        yield f"Workers reduce gradients in {precision.compute}, not in {precision.reduce}."


def _set_up(
    model: PreparedModel,
    devices: Sequence[torch.device],
    backward: bool,
    seed: int,
    progress: Progress | None,
) -> RunSetup:
    """Shard the model's tensors, and a random gradient for each output if `backward`."""
    program = model.rank_program.program
    # Under the user's own seed, an output's gradient would be the very numbers of an input.
    generator = torch.Generator().manual_seed(seed + (1 << 31))
    cotangents = [
        torch.randn(kind.shape, dtype=kind.dtype, generator=generator)
        if kind.requires_grad and backward
        else None
        for kind in (value.type for value in program.outputs.values())
    ]
    given = cotangents if backward else None
    reference = Reference(program, model.tensors, given, model.device, model.fits_in_float64)
    if program.root.has_autocast and program.device_type != model.device.type:
        reference = reference.recorded()
        model.notes.append(
            f"Autocast was traced for {program.device_type}, where this model is not, so the "
            "shards were compared with the recorded calls."
        )
    return RunSetup.of(model.rank_program, reference, devices, seed, progress)


def _run(model: PreparedModel, setup: RunSetup, runnable: Runnable, target: str) -> Run:
    rank_program, job = setup.rank_program, setup.job
    values = ValueStore(rank_program, job)
    if limits.intermediate_bytes(rank_program) <= _MOST_BYTES_KEPT:
        job = dataclasses.replace(job, observe=values.keep)
    outcome: Outcome | None = None
    started = time.perf_counter()
    try:
        device_faults.check_indices_on_the_cpu(setup)
        started = time.perf_counter()
        outcome = runnable(job)
    except Fault as fault:
        verdict = Verdict(math.inf, fault.mismatch, differs=True)
    seconds = time.perf_counter() - started
    setup.report("comparing with the unsharded answer")
    is_local = target == "local" and not rank_program.plan.source_rules
    if outcome is None:
        # Inputs that the function itself rejects, or that break a guard, are no fault of the plan.
        setup.reference.answer(())
        setup.reference.intermediates(job.draws, backward=False)
    else:
        values.kept.update(zip(rank_program.outputs, outcome.outputs, strict=True))
        values.is_remote = bool(outcome.device)
        verdict = judge(setup, outcome, job.draws, is_local)
    setup, verdict = device_faults.rule_out_the_device(setup, outcome, verdict)
    if outcome is None:
        values.job = dataclasses.replace(values.job, devices=setup.job.devices)
    if verdict.mismatch:
        blame(verdict, setup, outcome is not None, is_local)
    else:
        if job.cotangents is not None and outcome and not outcome.gradients:
            verdict.notes.append("No input or parameter requires a gradient, so none was compared.")
        verdict.notes += notes_on_untried_rules(rank_program)
        if rank_program.plan.microbatches > 1 and not verdict.differs:
            check_microbatches(setup, verdict)
        verdict.notes += _notes_on_the_step(rank_program.plan, target)
    return Run(
        rank_program,
        outcome,
        values.look_up,
        target=target,
        device=(outcome and outcome.device) or device_names(job.devices),
        backward=job.cotangents is not None,
        verdict=verdict,
        notes=[*model.notes, *(outcome.notes if outcome else ()), *verdict.notes],
        seconds=seconds,
        is_twin=model.is_twin,
    )
