"""Loads the model, the plan and the hardware that a command's arguments name."""

import argparse
import dataclasses
import importlib
import os
import re
import sys
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hp_explore.capture import trace
from hp_explore.capture.hub.load import is_hub_model
from hp_explore.cli.output import progress
from hp_explore.cli.step import with_step_flags
from hp_explore.cost import Cost, Hardware, estimate, hardware_for
from hp_explore.cost.trainers import trainer_for
from hp_explore.errors import ExploreError, PlanError, TraceError, suggest
from hp_explore.graph import Program
from hp_explore.importers.trainers import TrainerJob, job_in_text, plan_of_job
from hp_explore.inference import RankProgram, partition
from hp_explore.plan import Plan
from hp_explore.plan.files import plan_from_text, read_file

_FUNCTION = re.compile(r"(.*\.py)(?::(.*))?", re.DOTALL)


def function_source(model: str) -> str | None:
    """Return `model` if it has the form file.py:function."""
    return model if _FUNCTION.fullmatch(model) else None


def traced(options: argparse.Namespace, plan: Plan | TrainerJob | None = None) -> Program:
    with progress("Tracing") as say:
        made = _call(options.model) if function_source(options.model) else options.model
        given = made if isinstance(made, tuple) else (made,)
        sizes = {} if given[1:] else _recorded_sizes(plan, options)
        return trace(
            *given,
            batch=options.batch or sizes.get("batch"),
            tokens=options.tokens or sizes.get("tokens"),
            pretrained=options.pretrained,
            trust_remote_code=options.trust_remote_code,
            progress=lambda calls: say(f"{calls:,} calls"),
        )


def planned(options: argparse.Namespace, file: str | None = None) -> RankProgram:
    file = file or options.plan
    source = plan_or_job(file, options)
    program = traced(options, source)
    return applied(program, plan_for(program, source, options), file)


def plan_or_job(file: str, options: argparse.Namespace) -> Plan | TrainerJob:
    """Read a plan file or a trainer's job. A job's trainer is the default for estimates."""
    raw = read_file(file)
    if job := job_in_text(raw, file, Path(file).expanduser().parent):
        options.trainer = options.trainer or job.trainer
        job.all_degrees(options.world_size)  # A mistake shows before the slow part.
        return job
    return _with_flags(plan_from_text(raw, file), file, options)


def plan_for(program: Program, source: Plan | TrainerJob, options: argparse.Namespace) -> Plan:
    if isinstance(source, Plan):
        return source
    plan, notes = plan_of_job(program, source, options.world_size)
    if notes:
        warnings.warn(source.remarks(notes), stacklevel=1)
    return _with_flags(plan, source.name, options)


def _with_flags(plan: Plan, file: str, options: argparse.Namespace) -> Plan:
    try:
        return with_step_flags(plan, options)
    except ExploreError as error:
        raise PlanError(f"{file}: {error}") from None


def applied(program: Program, plan: Plan, file: str) -> RankProgram:
    try:
        return partition(program, plan)
    except ExploreError as error:
        raise PlanError(f"{file}: {error}") from None


def hardware(options: argparse.Namespace) -> Hardware:
    chosen = hardware_for(options.hardware)
    return dataclasses.replace(chosen, memory=options.memory) if options.memory else chosen


def setting(options: argparse.Namespace) -> dict[str, Any]:
    """Check the hardware and the trainer, and give them as arguments of `estimate`."""
    return {"hardware": hardware(options), "trainer": trainer_for(options.trainer or "torch").name}


def estimated(rank_program: RankProgram, options: argparse.Namespace) -> Cost:
    return estimate(rank_program, training=not options.inference, **setting(options))


def cost_data(cost: Cost) -> dict[str, Any]:
    return {
        "hardware": cost.hardware.name,
        "trainer": cost.trainer,
        "seconds": cost.seconds,
        "compute": cost.compute,
        "communication": cost.communication,
        "bubble": cost.bubble,
        "memory": cost.memory,
        "total_memory": cost.total_memory,
        "capacity": round(cost.hardware.memory),
        "fits": cost.fits,
        "bytes_by_axis": cost.bytes_by("axis"),
        "mfu": cost.mfu,
        "tokens_per_second": cost.tokens_per_second,
        "notes": list(cost.notes),
        "accuracy": cost.accuracy,
        "expected_error": cost.expected_error,
    }


def tokens_text(cost: Cost) -> str:
    return f"{cost.tokens_per_second:,.0f}" if cost.tokens_per_second else "-"


def caveats(costs: Mapping[str, Cost]) -> list[str]:
    """List the estimates' notes and accuracy, each with the names of those that it is about."""
    about: dict[str, list[str]] = {}
    for name, cost in costs.items():
        for sentence in (*cost.notes, cost.accuracy):
            about.setdefault(sentence, []).append(name)
    return [
        sentence if len(names) == len(costs) else f"{', '.join(names)}: {sentence}"
        for sentence, names in about.items()
    ]


def protect_model_file(options: argparse.Namespace, output: str) -> None:
    match = _FUNCTION.fullmatch(options.model)
    for own in [match[1]] if match else [options.model, os.path.join(options.model, "config.json")]:
        if Path(own).expanduser().resolve() == Path(output).expanduser().resolve():
            raise PlanError(f"{output} is the model's own file. Choose another name.")


def _recorded_sizes(plan: Plan | TrainerJob | None, options: argparse.Namespace) -> dict[str, Any]:
    """The batch, and the tokens if it has any, that the plan was made for."""
    if isinstance(plan, TrainerJob):
        return {"batch": plan.global_batch(options.world_size), "tokens": plan.tokens}
    if not (plan and plan.model and plan.model.inputs):
        return {}
    name = "input_ids" if "input_ids" in plan.model.inputs else next(iter(plan.model.inputs))
    kinds = ("batch", "tokens") if name.endswith("input_ids") else ("batch",)
    return dict(zip(kinds, plan.model.shape(name), strict=False))


def _call(model: str) -> Any:
    """Call file.py:function. It returns the arguments of `trace`, or a transformers model alone."""
    file, name = _FUNCTION.fullmatch(model).groups()  # type: ignore[union-attr]
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise TraceError(f"There is no file {file}.")
    if not name:
        raise TraceError(f"Name the function that builds the model, as in {file}:build.")
    # Imported by name, so that it finds its neighbours and workers find it.
    sys.path.insert(0, str(path.parent))
    torch.manual_seed(0)  # Under torchrun, every process must make the same weights.
    try:
        module = None if "." in path.stem else importlib.import_module(path.stem)
        if Path(getattr(module, "__file__", None) or "").resolve() != path:
            raise TraceError(f"{file} cannot be imported as {path.stem}. Give it another name.")
        if not callable(getattr(module, name, None)):
            known = [key for key, item in vars(module).items() if callable(item)]
            raise TraceError(f"{file} has no function {name}.{suggest(name, known)}")
        made = getattr(module, name)()
    except ExploreError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if Path(frame.filename) == path]
        raise TraceError(f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None
    if not (isinstance(made, tuple) and 2 <= len(made) <= 3) and not is_hub_model(made):
        raise TraceError(
            f"{model} returned a {type(made).__name__}. Return (model, args) or "
            "(model, args, kwargs), with example inputs; only a transformers model needs none."
        )
    return made
