"""Tells a trainer's job by its content, and hands it to its reader."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.importers.trainers import accelerate, deepspeed, megatron, torchtitan
from hp_explore.importers.trainers.job import TrainerJob
from hp_explore.importers.trainers.launch import LAUNCHER, Files, decoded, launch_in
from hp_explore.importers.trainers.settings import Settings
from hp_explore.plan.document import Document

_SCRIPT_ENDINGS = (".sh", ".bash", ".slurm", ".sbatch")
# A line that is neither a comment nor a key of YAML, JSON or TOML, and that starts a job.
_SCRIPT = re.compile(
    r"\A\s*#!|^#SBATCH|^[ \t]*--[a-z]"
    r"|^(?![ \t]*+(?:[#{\[]|- |[\"']?[\w.*-]++[\"']?[ \t]*+(?::|= )))[^\n#]{0,500}?"
    rf"(?:\b(?:{LAUNCHER}|python3?) |run_train\.sh|\.py --)",
    re.MULTILINE,
)
_TOML = re.compile(rf"^[ \t]*\[[ \t]*({'|'.join(torchtitan.SECTIONS)})[ \t]*\]", re.MULTILINE)
_RECIPE = re.compile(r"^(from|import) torchtitan\b", re.MULTILINE)
# An accelerate config has no batch, so our export gives it in the command that starts the job.
_OWN_COMMAND = re.compile(
    r"\A# Written by hp-explore.*?^#   (accelerate launch [^\n]*)", re.M | re.S
)


def job_in_text(raw: bytes, name: str, folder: Path = Path()) -> TrainerJob | None:
    """Read the job, or give None for other content. Files that it names are sought in `folder`."""
    glimpse, ending = raw.decode("utf-8-sig", "replace"), Path(name).suffix.lower()
    if _RECIPE.search(glimpse):
        raise PlanError(f"{name}: {torchtitan.RECIPES}")
    is_script = ending in _SCRIPT_ENDINGS or _SCRIPT.search(glimpse)
    if ending == ".toml" or (_TOML.search(glimpse) and not is_script):
        data = torchtitan.toml_data(decoded(raw, name), name)
        if not data.keys() & torchtitan.SECTIONS:
            raise PlanError(f"{name}: It has none of torchtitan's tables, such as [parallelism].")
        return torchtitan.torchtitan_job_of_data(name, data)
    if is_script:
        return _job_in_script(decoded(raw, name), name, folder)
    if not _is_job(Document(raw, name).data):
        return None
    settings = accelerate.document_settings(raw, name)
    if command := _OWN_COMMAND.search(glimpse):
        launch = launch_in(command[1].strip(), name, folder)
        return accelerate.accelerate_job_of_launch(name, launch, settings)
    return _job_in_settings(settings, name, folder)


def job_in_data(data: Any) -> TrainerJob | None:
    """Read the job in a dict, or give None for other content."""
    name, settings = "The config", Settings()
    if isinstance(data, Mapping) and isinstance(data.get("parallelism"), Mapping):
        return torchtitan.torchtitan_job_of_data(name, data)
    if not _is_job(data):
        return None
    settings.add_data(data, lambda keys: name)
    return _job_in_settings(settings, name, Path())


def _is_job(data: Any) -> bool:
    keys = data.keys() if isinstance(data, Mapping) else set()
    is_other = keys & {"mesh", "plan_overrides"}
    return bool(keys & {*accelerate.SIGNS, *deepspeed.SIGNS}) and not is_other


def _job_in_settings(settings: Settings, name: str, folder: Path) -> TrainerJob:
    if any(key in settings for key in accelerate.SIGNS):
        return accelerate.accelerate_job(name, settings, Files(folder, {}))
    job = TrainerJob(name, "accelerate")
    deepspeed.read_deepspeed(job, settings)
    return job


def _job_in_script(text: str, name: str, folder: Path) -> TrainerJob:
    launch = launch_in(text, name, folder)
    flags = launch.settings
    if re.search(r"torchtitan|run_train\.sh", launch.program) or "job.config_file" in flags:
        job = torchtitan.torchtitan_job_of_launch(name, launch)
    elif any(key in flags for key in megatron.SIGNS) or "pretrain_gpt" in launch.program:
        job = megatron.megatron_job(name, flags, launch.devices)
    elif launch.launcher in ("accelerate", "deepspeed") or any(
        key in flags for key in accelerate.TRAINER_SIGNS
    ):
        job = accelerate.accelerate_job_of_launch(name, launch)
    else:
        raise PlanError(
            f"{name}: It gives {launch.program or 'its program'} no flag that is known from "
            "Megatron-LM, torchtitan, accelerate or DeepSpeed."
            + "".join(f" {note}" for note in (*launch.notes, *flags.unread("*")))
        )
    job.notes += launch.notes
    return job
