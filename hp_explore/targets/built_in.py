"""The targets that come with the package."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

from hp_explore.errors import RunError, suggest
from hp_explore.inference.steps import RankProgram
from hp_explore.schedule.orders import schedule_of
from hp_explore.targets.job import Job, Outcome, Runnable
from hp_explore.targets.local.interpreter import run_locally
from hp_explore.targets.registry import Target


def _compile_local(rank_program: RankProgram) -> Runnable:
    if not rank_program.plan.source_rules:
        return functools.partial(run_locally, rank_program)
    on_workers = _compile_for_workers(rank_program, {})

    def run(job: Job) -> Outcome:
        outcome = on_workers(job)
        outcome.notes.append("Source rules are part of the generated code, so it ran on workers.")
        return outcome

    return run


def _compile_for_workers(
    rank_program: RankProgram,
    options: dict[str, Any],
    torch_file: Callable[[RankProgram], str] | None = None,
    **defaults: Any,
) -> Runnable:
    from hp_explore.targets.distributed.launch import WorkerOptions, run_distributed

    if schedule_of(rank_program.plan).virtual_stages > 1:
        raise RunError(
            "Workers run one pass, with one pipeline stage on a rank. Check virtual "
            "stages with target='local', on a plan without source rules."
        )
    known = ("timeout", *["bucket_bytes"] * (not torch_file), *defaults)
    for name, given in options.items():
        if name not in known:
            raise RunError(
                f"This target has no option {name!r}; it has {', '.join(known)}."
                + suggest(name, known)
            )
        if name != "compile_backend" and not (isinstance(given, Real) and 0 <= float(given) < 1e12):
            raise RunError(f"{name} is a number of at least 0, not {given!r:.80}.")
    chosen = WorkerOptions(torch_file=torch_file, **defaults | options)
    return functools.partial(run_distributed, rank_program, chosen)


def _compile_for_torch(rank_program: RankProgram, options: dict[str, Any]) -> Runnable:
    from hp_explore.exporters.formats.torch_script import torch_script

    write = functools.partial(torch_script, as_traced=True)
    return _compile_for_workers(rank_program, options, write)


BUILT_IN = {
    "local": Target(
        compile=_compile_local, base=None, description="Every rank's shards, in this process"
    ),
    "distributed": Target(
        compile=_compile_for_workers, description="The generated code, on a process per rank"
    ),
    "torch": Target(
        compile=_compile_for_torch,
        base="distributed",
        description="The torch export, on DTensors and a process per rank",
    ),
    "compiled": Target(
        compile=functools.partial(_compile_for_workers, compile_backend="inductor"),
        base="distributed",
        description="The generated code under torch.compile",
    ),
}
