"""`hp-explore calibrate`: measures the attached devices, and writes a hardware file."""

import argparse
import datetime
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.benchmark.collectives import measure_collectives
from hp_explore.benchmark.devices import chosen_device, described, device_name, recognised
from hp_explore.benchmark.fit import Fit
from hp_explore.benchmark.hardware_file import hardware_text
from hp_explore.benchmark.kernels import measure_kernels
from hp_explore.benchmark.timer import Timer
from hp_explore.cli.output import NO_ANSWER, complain, progress, show
from hp_explore.cost.calibration import MEASURED_CARDS
from hp_explore.cost.hardware import HARDWARE, Hardware, Measurement
from hp_explore.cost.hardware.cards import card_named
from hp_explore.display import listed
from hp_explore.errors import PlanError, RunError, suggest
from hp_explore.targets.common.gpu import is_device_error

_POOR_FIT = 0.3
_TIMEOUT = datetime.timedelta(minutes=5)


def calibrate(options: argparse.Namespace) -> int:
    in_job = dist.is_torchelastic_launched()
    processes = int(os.environ["LOCAL_WORLD_SIZE"]) if in_job else None
    device = chosen_device(options.device, int(os.environ["LOCAL_RANK"]) if in_job else None)
    like = _card(options.like) if options.like else None
    is_writer, path = not in_job or os.environ["RANK"] == "0", Path(options.output).expanduser()
    refusal = _why_not_write(path, options.force) if is_writer else None
    if refusal and not in_job:
        raise PlanError(refusal)
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    if not in_job and gpus > 1 and options.device in (None, "cuda"):
        return _on_every_gpu(options, gpus)
    if is_writer and processes and processes < gpus:
        complain(f"warning: {processes} of {gpus} GPUs take part, and they count as a full node.")
    try:
        if gpus:
            torch.cuda.set_device(device)
        like = like or recognised(device)
        fit, timer = Fit(described(device, like, processes), like is not None), Timer(device)
        rows = _in_job(timer, fit.hardware.node_size, refusal) if in_job else []
        if not is_writer:
            return 0
        with progress("Measuring") as say:
            samples = measure_kernels(timer, say)
    except RuntimeError as error:
        if not (is_device_error(error) or isinstance(error, dist.DistError)):
            raise
        raise RunError(f"Measuring on {device} failed: {str(error).strip():.400}") from None
    if like and like.name in MEASURED_CARDS:
        # The trainers' speeds are fitted beside this card's figure, on whole training runs.
        samples = samples._replace(flash_2=[])
    fit.kernels(samples)
    fit.collectives(rows)
    if poor := [what for what, error in fit.errors.items() if error > _POOR_FIT]:
        complain(f"warning: the estimate fits {listed(poor)} poorly. Was the device idle?")
    devices = f"{os.environ['WORLD_SIZE'] if in_job else 1} × {device_name(device)}"
    text = hardware_text(fit, like, f"{devices} with torch {torch.__version__}")
    with path.open("w" if options.force else "x", encoding="utf-8") as file:
        file.write(text)
    figures = text.partition("\ncollectives:")[0]
    show(options, {}, f"{figures}\nWrote {path}, with {len(rows)} measured collectives.")
    return 0


def _card(name: str) -> Hardware:
    if card := card_named(name):
        return card
    raise PlanError(
        f"--like is one of {', '.join(HARDWARE)}, not {name!r:.60}."
        + suggest(name.lower(), HARDWARE)
    )


def _why_not_write(path: Path, force: bool) -> str | None:
    if path.suffix.lower() not in (".yaml", ".yml") or path.is_dir():
        return f"{path} is no name for a YAML file, such as cluster.yaml."
    if path.exists() and not force:
        return f"{path} exists. Choose another name with -o, or replace it with --force."
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        return f"{path} cannot be written: its folder is missing, or it is read-only."
    return None


def _on_every_gpu(options: argparse.Namespace, gpus: int) -> int:
    """Run the command again under torchrun, with a process for each GPU of this machine."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
    own = ["-m", "--", "hp_explore", "calibrate", f"--output={options.output}"]
    own += [f"--like={options.like}"] * bool(options.like) + ["--force"] * options.force
    return NO_ANSWER if subprocess.call([sys.executable, *torchrun, *own]) else 0


def _in_job(timer: Timer, node_size: int, refusal: str | None) -> list[Measurement]:
    """Measure the collectives. If the file cannot be written, every rank stops at once."""
    device = timer.device if timer.on_gpu else None
    dist.init_process_group("nccl" if device else "gloo", timeout=_TIMEOUT, device_id=device)
    everyone: list[Any] = [None] * dist.get_world_size()
    own = refusal, os.environ["LOCAL_WORLD_SIZE"], device_name(timer.device)
    dist.all_gather_object(everyone, own)
    refusal = everyone[0][0]
    if len(nodes := {f"{count} × {name}" for _, count, name in everyone}) > 1:
        refusal = f"The nodes differ: {' and '.join(sorted(nodes))}. Measure nodes that are alike."
    with progress("Measuring") as say:
        rows = [] if refusal else measure_collectives(timer, node_size, say)
    dist.destroy_process_group()
    if refusal:
        raise PlanError(refusal)
    return rows
