"""A run from start to end: inputs, shards, the target's pass, and the verdict."""

import dataclasses
import gc
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hp_explore.errors import RunError
from hp_explore.inference.steps import RankProgram
from hp_explore.plan import Plan
from hp_explore.targets.check import device_faults
from hp_explore.targets.check.case import Case
from hp_explore.targets.check.first_mismatch import blame
from hp_explore.targets.check.reference import Reference
from hp_explore.targets.check.untried_rules import notes_on_untried_rules
from hp_explore.targets.check.verdict import Verdict, judge
from hp_explore.targets.common import limits
from hp_explore.targets.common.gpu import device_failure, is_device_error
from hp_explore.targets.common.isolation import isolated
from hp_explore.targets.job import Fault, Outcome, Progress, Runnable
from hp_explore.targets.local.values import Values
from hp_explore.targets.prepare import PreparedModel, subject_of
from hp_explore.targets.ranks import deal_devices
from hp_explore.targets.registry import lineage, lower, target_registry
from hp_explore.targets.result import Run

# Up to this many bytes of intermediate values stay with a run. Past it, `fetch` runs again.
_MOST_BYTES_KEPT = 64 << 20


def run(
    rank_program: RankProgram,
    args: Any = None,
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
    """Run every rank's shards on `target`, and compare them with the unsharded answer."""
    target_registry.get(target)
    if type(seed) is not int or not 0 <= seed < 1 << 62:
        raise RunError(f"seed is a whole number of at least 0, not {seed!r:.80}.")
    limits.check_ranks(rank_program.mesh)
    _check_imports(rank_program.plan, allow_imports)
    devices = deal_devices(rank_program.mesh, device)
    on_workers = "distributed" in lineage(target) or bool(rank_program.plan.source_rules)
    try:
        needed = limits.memory_needed(rank_program, backward)
        devices, limit = limits.room_for(needed, memory_limit, devices, on_workers)
        with isolated(rank_program.program, devices):
            subject = subject_of(rank_program, args, kwargs, backward, limit, needed, seed)
            runnable = lower(target, subject.rank_program, devices[0].type, options)
            return _run(
                subject, _case(subject, devices, backward, seed, progress), runnable, target
            )
    except torch.OutOfMemoryError as error:
        reason = str(error).partition(". GPU")[0]
    except RuntimeError as error:
        if not is_device_error(error):
            raise
        raise device_failure(error, _named(devices)) from error
    # Outside the handler, the traceback no longer holds the run's tensors.
    gc.collect()
    torch.cuda.empty_cache()
    raise RunError(
        f"The run ran out of memory ({reason}), and has freed what it took. Use a smaller batch, "
        "device='cpu', or a lower memory_limit, under which a model runs as a scaled-down twin."
    )


def _named(devices: Sequence[torch.device]) -> str:
    return ", ".join(map(str, dict.fromkeys(devices)))


def _check_imports(plan: Plan, allowed: bool) -> None:
    paths = dict.fromkeys(path for rule in plan.source_rules for path in rule.targets.values())
    if paths and allowed is not True:
        raise RunError(
            f"Running this plan imports and calls {', '.join(paths)}. If you trust that code, pass "
            "allow_imports=True."
        )


def _case(
    subject: PreparedModel,
    devices: Sequence[torch.device],
    backward: bool,
    seed: int,
    progress: Progress | None,
) -> Case:
    """With a random gradient for each output, if `backward`."""
    program = subject.rank_program.program
    # Under the user's own seed, an output's gradient would be the very numbers of an input.
    generator = torch.Generator().manual_seed(seed + (1 << 31))
    cotangents = [
        torch.randn(kind.shape, dtype=kind.dtype, generator=generator)
        if kind.requires_grad and backward
        else None
        for kind in (value.type for value in program.outputs.values())
    ]
    reference = Reference(program, subject.tensors, cotangents if backward else None, subject.home)
    fits = subject.fits_in_float64
    return Case.dealt(subject.rank_program, reference, devices, seed, progress, fits)


def _run(subject: PreparedModel, case: Case, runnable: Runnable, target: str) -> Run:
    rank_program, job = case.rank_program, case.job
    values = Values(rank_program, job)
    if limits.intermediate_bytes(rank_program) <= _MOST_BYTES_KEPT:
        job = dataclasses.replace(job, observe=values.keep)
    outcome: Outcome | None = None
    started = time.perf_counter()
    try:
        device_faults.meet_bad_indices_on_the_cpu(case)
        started = time.perf_counter()
        outcome = runnable(job)
    except Fault as fault:
        verdict = Verdict(math.inf, fault.mismatch, differs=True)
    seconds = time.perf_counter() - started
    case.say("comparing with the unsharded answer")
    is_local = target == "local" and not rank_program.plan.source_rules
    if outcome is None:
        # Inputs that the function itself rejects, or that break a guard, are no fault of the plan.
        case.reference.answer(())
        case.reference.intermediates(job.draws, backward=False)
    else:
        values.kept.update(zip(rank_program.outputs, outcome.outputs, strict=True))
        values.is_remote = bool(outcome.device)
        verdict = judge(case, outcome, job.draws, is_local)
    case, verdict = device_faults.without_the_device(case, outcome, verdict)
    if outcome is None:
        values.job = dataclasses.replace(values.job, devices=case.job.devices)
    if verdict.mismatch:
        blame(verdict, case, outcome is not None, is_local)
    else:
        if job.cotangents is not None and outcome and not outcome.gradients:
            verdict.notes.append("No input or parameter requires a gradient, so none was compared.")
        verdict.notes += notes_on_untried_rules(rank_program)
    return Run(
        rank_program,
        outcome,
        values.look_up,
        target=target,
        device=(outcome and outcome.device) or _named(job.devices),
        backward=job.cotangents is not None,
        verdict=verdict,
        notes=[*subject.notes, *(outcome.notes if outcome else ()), *verdict.notes],
        seconds=seconds,
        is_twin=subject.is_twin,
    )
