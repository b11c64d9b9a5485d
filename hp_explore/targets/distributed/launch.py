"""The `distributed` and `compiled` targets: the generated file on real processes."""

import dataclasses
import functools
import os
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from hp_explore.codegen import generate
from hp_explore.errors import RunError
from hp_explore.graph.program import Value
from hp_explore.graph.pytree import with_tensors
from hp_explore.graph.torch_private import DYNAMO, INDUCTOR
from hp_explore.inference.steps import RankProgram
from hp_explore.layout import Mesh
from hp_explore.targets.common.gpu import device_names, gpus_among
from hp_explore.targets.common.rng_replay import is_random
from hp_explore.targets.distributed import serialize, torchrun
from hp_explore.targets.distributed.collect import key_of, outcome_of, record_draws
from hp_explore.targets.distributed.messages import (
    RankInputs,
    RankReport,
    SharedInputs,
    WorkRequest,
)
from hp_explore.targets.distributed.pool import POOL, BadFork, WorkerRaised
from hp_explore.targets.job import Job, Outcome
from hp_explore.targets.local.interpreter import run_locally
from hp_explore.targets.ranks import local_shapes, places_in

MAX_WORKERS = 64


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    timeout: float = 300.0  # Seconds that the workers get for a run, once they have started.
    bucket_bytes: int | None = None  # None leaves it to the generated file.
    compile_backend: str | None = None
    torch_file: Callable[[RankProgram], str] | None = None  # Writes what to run on DTensors.


def run_distributed(rank_program: RankProgram, options: WorkerOptions, job: Job) -> Outcome:
    mesh, program = rank_program.mesh, rank_program.program
    paths = _imported_rules(rank_program)
    write = options.torch_file
    text = write(rank_program) if write else generate(rank_program).text_as_traced
    modules = serialize.Modules(program, text, paths)
    shared = _shared_inputs(rank_program, job, options, text, modules)
    own = _rank_inputs(rank_program, job)
    if torchrun.is_in_job():
        device = job.devices[0]
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", mesh.size))
        has_own_gpu = device.type == "cuda" and torch.cuda.device_count() >= on_this_node
        backend = torchrun.join(mesh, "nccl" if has_own_gpu else "gloo", device, options.timeout)
        torchrun.check_same_everywhere({value.name: t for value, t in job.tensors.items()})
        shared.grid = list(mesh.ranks)
        reports = torchrun.run_in_job(shared, own, modules.by_value, device)
        where = f"{device.type} ({backend}, in the running job)"
    else:
        # NCCL refuses two ranks on one GPU.
        backend = "nccl" if len(gpus_among(job.devices)) == mesh.size else "gloo"
        work = functools.partial(_on_workers, mesh, job, options, backend, shared, own, modules)
        try:
            try:
                reports = work()
            except BadFork:  # The pool's next workers do their own imports.
                reports = work()
        except WorkerRaised:
            # If the same calls fail in this process, that is a wrong plan and no broken worker.
            run_locally(rank_program, job)
            raise
        where = f"{device_names(job.devices)} ({backend})"
    if shared.is_random:
        record_draws(rank_program, job, reports)
    return dataclasses.replace(outcome_of(rank_program, job, reports), device=where)


def _imported_rules(rank_program: RankProgram) -> list[str]:
    """The dotted paths that the plan's source rules call. The user has allowed importing them."""
    model_class = type(rank_program.program.root.callee)
    paths: list[str] = []
    for rule in rank_program.plan.source_rules:
        used = rule.replacement(model_class), rule.local_compute_fn, rule.inner_wrapper
        paths += filter(None, used)
    for path in paths:
        try:
            found = pkgutil.resolve_name(path)
        except Exception as error:
            raise RunError(
                f"A source rule names {path}, which cannot be imported. "
                f"{type(error).__name__}: {error}"
            ) from error
        if not callable(found):
            raise RunError(f"A source rule names {path}, which is {found!r:.80} and no function.")
    return paths


def _on_workers(
    mesh: Mesh,
    job: Job,
    options: WorkerOptions,
    backend: str,
    shared: SharedInputs,
    own: Sequence[RankInputs],
    modules: serialize.Modules,
) -> list[RankReport]:
    size = mesh.size
    if size > MAX_WORKERS:
        raise RunError(
            f"Cannot start {size} workers; the limit is {MAX_WORKERS}. Use target='local', or run "
            "under torchrun."
        )

    def waiting(text: str) -> None:
        if job.progress:
            job.progress(0.0 if "start" in text else 0.5, text)

    libraries = set(modules.libraries)
    if (
        shared.compile_backend or shared.steps_optimizer or options.torch_file
    ):  # Import once, not in each worker.
        libraries.add(INDUCTOR if shared.compile_backend else DYNAMO)
    threads = max(1, torch.get_num_threads() // size)
    with POOL.reserved(size, libraries, modules.versions, waiting) as folder:
        serialize.save(shared, folder / "shared", modules.by_value)
        for place, inputs in enumerate(own):
            torch.save(inputs, folder / f"inputs{place}")
        common = folder, size, backend, options.timeout, threads
        requests = [WorkRequest(at, device, *common) for at, device in enumerate(job.devices)]
        POOL.run(requests, mesh.ranks, options.timeout, waiting)
        return [torch.load(folder / f"report{place}", weights_only=False) for place in range(size)]


def _shared_inputs(
    rank_program: RankProgram,
    job: Job,
    options: WorkerOptions,
    text: str,
    modules: serialize.Modules,
) -> SharedInputs:
    program, mesh = rank_program.program, rank_program.mesh
    stored = {v: v.data for v in program.sources if v.kind != "input" and v.data is not None}
    buckets = {} if options.bucket_bytes is None else {"bucket_bytes": options.bucket_bytes}
    return SharedInputs(
        text=text,
        callee=program.root.callee,
        example=with_tensors(program.example, [torch.empty(0)] * len(program.inputs)),
        sources={key_of(value): data for value, data in stored.items()},
        meta_values={
            key_of(v): job.tensors[v]
            for v, d in stored.items()
            if d.is_meta or d.dtype != v.type.dtype
        },
        written=[key_of(value) for value in rank_program.updates],
        names=modules.names,
        mesh=dict(mesh.shape),
        grid=list(range(mesh.size)),
        seed=job.seed,
        is_random=is_random(program),
        steps_optimizer=job.cotangents is not None
        and not options.torch_file
        and isinstance(program.root.callee, nn.Module)
        and any(source.to_optimizer or source.uncut for source in rank_program.sources.values()),
        parallelize_options=buckets,
        compile_backend=options.compile_backend,
    )


def _rank_inputs(rank_program: RankProgram, job: Job) -> list[RankInputs]:
    mesh, pipeline = rank_program.mesh, rank_program.pipeline
    last = places_in(mesh, pipeline, rank_program.last_stages)

    def shard_of(value: Value, place: int) -> torch.Tensor:
        shard = job.sources[value][place]
        if shard is None:  # Every stage is called alike, and this one does not read it.
            layout = rank_program.sources[value].local.layout
            size = local_shapes(layout, value.type.shape)[place]
            shard = torch.zeros(size, dtype=value.type.dtype)
        return shard.detach().requires_grad_(value.type.requires_grad)

    return [
        RankInputs(
            inputs={v.name: shard_of(v, place) for v in rank_program.program.inputs.values()},
            cotangents=None
            if job.cotangents is None
            else [shards[place] if shards else None for shards in job.cotangents],
            holds_outputs=place in last,
        )
        for place in range(mesh.size)
    ]
