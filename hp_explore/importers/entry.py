"""`import_plan`: tell what a source is, and hand it to its reader."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.importers.dtensor import from_dtensors
from hp_explore.importers.hyperparallel import from_plan_overrides, from_recipe
from hp_explore.importers.trainers import job_in_data, job_in_text, plan_of_job
from hp_explore.importers.transformers_plan import SIZES, from_distributed_config, from_tp_plan
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.plan.document import Document
from hp_explore.plan.fields import saying_where, short
from hp_explore.plan.files import read_file


def import_plan(
    program: Program, source: Any = None, *, mesh: Mesh | int | None = None, tensor: str = "tp"
) -> Plan:
    """Convert another tool's description of a sharding into a plan for `program`.

    `source` is one of:
    - a job of Megatron-LM, torchtitan, accelerate or DeepSpeed: its launch script or config;
    - nothing: the stock `tp_plan` of the traced transformers model;
    - a `tp_plan`, which is merged over the stock one, or a `DistributedConfig` as a dict;
    - HyperParallel's `plan_overrides`, as a list or under that key;
    - a file that holds one of these, or its text if that has several lines;
    - the same model, already sharded with DTensor.

    A job is known by its content, and never run. A warning names each of its settings that the
    plan leaves out. Where it does not say how many devices it has, `mesh` is their number.

    A `tp_plan` shards over the axis `tensor` of `mesh`, and the other axes shard the batch. A
    DTensor model and a `DistributedConfig` bring their own mesh.
    """
    is_count = type(mesh) is int and mesh > 0
    if not isinstance(program, Program) or not (is_count or isinstance(mesh, Mesh | None)):
        raise TypeError(
            "import_plan takes a Program from hp.trace, and mesh= an hp.Mesh or a device count."
        )
    raw, name, folder = None, "The text", Path()
    if isinstance(source, str) and "\n" in source:
        raw = source.encode(errors="replace")
    elif isinstance(source, str | os.PathLike):
        raw, name, folder = read_file(source), os.fspath(source), Path(source).expanduser().parent
    if job := job_in_data(source) if raw is None else job_in_text(raw, name, folder):
        plan, notes = plan_of_job(program, job, mesh)
        if notes:
            warnings.warn(job.remarks(notes), stacklevel=2)
        return plan
    if isinstance(mesh, int):
        raise PlanError("Only a trainer's job takes a number of devices. Give an hp.Mesh.")
    if isinstance(source, nn.Module):
        return from_dtensors(program, source, mesh)
    if raw is not None:
        document = Document(raw, name)
        with document.naming_mistakes(), saying_where():
            return _from_data(program, document.data, mesh, tensor)
    with saying_where():
        return _from_data(program, source, mesh, tensor)


def _from_data(program: Program, data: Any, mesh: Mesh | None, tensor: str) -> Plan:
    if not isinstance(data, Mapping | list | tuple | None):
        raise PlanError(
            f"Expected a tp_plan, plan_overrides or a sharded model; got {short(data)}."
        )
    keyed = data if isinstance(data, Mapping) else {}
    if "mesh" in keyed and "plan_overrides" not in keyed:
        raise PlanError("This is hp-explore's own plan file. Read it with Plan.load.")
    if "plan_overrides" in keyed or isinstance(keyed.get("accelerator"), Mapping):
        return from_recipe(program, keyed, mesh)
    if keyed.keys() & {*SIZES, "tp_plan"}:
        return from_distributed_config(program, keyed, mesh, tensor)
    if mesh is None:
        raise PlanError("This source does not say how many devices there are. Give a mesh.")
    if isinstance(data, list | tuple):
        return from_plan_overrides(program, data, mesh)
    return from_tp_plan(program, data, mesh, tensor)
