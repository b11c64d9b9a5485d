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
from hp_explore.targets import limits
from hp_explore.targets.divergence import blame
from hp_explore.targets.isolation import isolated
from hp_explore.targets.job import Fault, Job, Outcome, Progress, Runnable
from hp_explore.targets.ranks import Shards, deal_devices, places_in
from hp_explore.targets.reference import Reference
from hp_explore.targets.registry import lower, target_registry
from hp_explore.targets.result import Run
from hp_explore.targets.shards import deal
from hp_explore.targets.subject import Subject, subject_of
from hp_explore.targets.values import Values
from hp_explore.targets.verdict import Verdict, judge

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
    limit = limits.memory_limit(memory_limit, devices)
    try:
        with isolated(devices):
            subject = subject_of(rank_program, args, kwargs, backward, limit, seed)
            runnable = lower(target, subject.rank_program, devices[0].type, options)
            return _run(subject, runnable, target, devices, backward, seed, progress)
    except torch.OutOfMemoryError as error:
        reason = str(error).partition(". GPU")[0]
    # Outside the handler, the traceback no longer holds the run's tensors.
    gc.collect()
    torch.cuda.empty_cache()
    raise RunError(
        f"The run ran out of memory ({reason}), and has freed what it took. Use a smaller batch, "
        "device='cpu', or a lower memory_limit, under which a model runs as a scaled-down twin."
    )


def _check_imports(plan: Plan, allowed: bool) -> None:
    paths = dict.fromkeys(path for rule in plan.source_rules for path in rule.targets.values())
    if paths and allowed is not True:
        raise RunError(
            f"Running this plan imports and calls {', '.join(paths)}. If you trust that code, pass "
            "allow_imports=True."
        )


def _run(
    subject: Subject,
    runnable: Runnable,
    target: str,
    devices: Sequence[torch.device],
    backward: bool,
    seed: int,
    progress: Progress | None,
) -> Run:
    rank_program = subject.rank_program
    job, reference = _prepare(subject, devices, backward, seed, progress)
    values = Values(rank_program, job)
    if limits.intermediate_bytes(rank_program) <= _MOST_BYTES_KEPT:
        job = dataclasses.replace(job, observe=values.keep)
    started = time.perf_counter()
    outcome: Outcome | None = None
    try:
        outcome = runnable(job)
    except Fault as fault:
        verdict = Verdict(math.inf, fault.mismatch)
    seconds = time.perf_counter() - started
    if progress:
        progress(1.0, "comparing with the unsharded answer")
    if outcome is None:
        # Inputs that the function itself rejects, or that break a guard, are no fault of the plan.
        reference.answer(())
        reference.intermediates(job.draws, backward=False)
    else:
        values.kept.update(zip(rank_program.outputs, outcome.outputs, strict=True))
        values.is_remote = bool(outcome.device)
        verdict = judge(rank_program, outcome, reference, job.draws)
    if verdict.mismatch:
        blame(verdict, rank_program, job, reference, has_finished=outcome is not None)
    elif backward and outcome and not outcome.gradients:
        verdict.notes.append("No input or parameter requires a gradient, so none was compared.")
    return Run(
        rank_program,
        outcome,
        values.look_up,
        target=target,
        device=(outcome and outcome.device) or ", ".join(map(str, dict.fromkeys(devices))),
        backward=backward,
        max_error=verdict.max_error,
        mismatch=verdict.mismatch,
        notes=[*subject.notes, *(outcome.notes if outcome else ()), *verdict.notes],
        seconds=seconds,
        is_twin=subject.is_twin,
    )


def _prepare(
    subject: Subject,
    devices: Sequence[torch.device],
    backward: bool,
    seed: int,
    progress: Progress | None,
) -> tuple[Job, Reference]:
    """Deal the sources out, and a random gradient for each output."""
    rank_program, generator = subject.rank_program, torch.Generator().manual_seed(seed)
    program, mesh, pipeline = rank_program.program, rank_program.mesh, rank_program.pipeline
    sources = {}
    for value, source in rank_program.sources.items():
        places = places_in(mesh, pipeline, source.stages)
        sources[value] = deal(subject.tensors[value], source.local.layout, places, generator)
    cotangents: list[torch.Tensor | None] = []
    dealt: list[Shards | None] = []
    for local in rank_program.outputs if backward else ():
        kind, whole, shards = local.value.type, None, None
        if kind.requires_grad:
            whole = torch.randn(kind.shape, dtype=kind.dtype, generator=generator)
        if whole is not None and local.grad is not None:
            shards = deal(whole, local.grad, range(mesh.size), generator)
        cotangents.append(whole)
        dealt.append(shards)
    home = next((t.device for t in subject.tensors.values() if t.is_cuda), torch.device("cpu"))
    return (
        Job(subject.tensors, sources, dealt if backward else None, devices, seed, progress),
        Reference(program, subject.tensors, cotangents if backward else None, home),
    )
