"""`hp-explore selftest`: does this installation work on the attached devices?"""

import argparse
import collections
import dataclasses
import os
import platform
import textwrap
import time
import traceback
import warnings
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import psutil
import torch
import torch.distributed as dist

from hp_explore.cli.output import NO, NO_ANSWER, columns, progress, show
from hp_explore.cli.selftest_checks import Check, all_checks
from hp_explore.display import bytes_text
from hp_explore.errors import BugWarning, RunError
from hp_explore.layout import Mesh
from hp_explore.targets.common.gpu import UnsupportedCall
from hp_explore.targets.ranks import assign_devices

_SECONDS = 270  # Which leaves room for starting, and for the check under way to stop.
_SECONDS_FOR_WORKERS = 120  # So that one that hangs leaves time for other checks.
_MOST_DETAILS = 10
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "NVIDIA_TF32_OVERRIDE")
# How an operator's example may end without a fault of ours.
_NO_FAULTS = {
    "not checked": "Not checked, for want of values to compare or because of ties",
    "unsupported": "Unsupported by torch on this device",
}


@dataclass
class Result:
    name: str
    device: str
    status: str  # "passed", "failed", "not run", or one of `_NO_FAULTS`.
    seconds: float = 0.0
    detail: str = ""


class _OutOfTime(BaseException):
    """Raised from a run's `progress`. No `except Exception` on the way may swallow it."""


def selftest(options: argparse.Namespace) -> int:
    started = time.monotonic()
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if options.device:
        assign_devices(Mesh(dp=1), options.device)  # Refuses one that is not there.
        devices = [options.device]
    if not (chosen := [check for check in all_checks() if options.only in check.name]):
        raise RunError(
            f"No check has {options.only!r} in its name. Try model, distributed, compiled, "
            "operator, or an operator's name."
        )
    # Beside a GPU, the model on the CPU is enough to tell the device's faults from ours.
    control = [check for check in chosen if check.name.startswith("model")]
    work = [(check, each) for each in devices[1:] for check in control]
    work += [(check, devices[0]) for check in chosen]
    results: list[Result] = []
    with progress("Testing") as say:
        for check, device in work:
            say(f"{len(results)} of {len(work)}, {check.name} on {device}")
            results.append(_result(check, device, started + _SECONDS))
    counts = collections.Counter(result.status for result in results)
    status = NO if counts["failed"] else NO_ANSWER if counts["not run"] else 0
    machine, seconds = _machine(), time.monotonic() - started
    data = {"ok": not status, "machine": machine, "seconds": seconds}
    data["checks"] = list(map(dataclasses.asdict, results))
    totals = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    verdict = ("OK", "FAILED", "OUT OF TIME")[status]
    parts = [columns(list(machine.items())), _table(results), *_details(results)]
    show(options, data, "\n\n".join([*parts, f"{verdict}: {totals}, in {seconds:.0f} s."]))
    return status


def _result(check: Check, device: str, deadline: float) -> Result:
    def stop_in_time(*_: object) -> None:
        if time.monotonic() > deadline:
            raise _OutOfTime

    started = time.monotonic()
    options: dict[str, Any] = {"target": check.target, "device": device, "progress": stop_in_time}
    if check.target == "distributed":
        options["timeout"] = _SECONDS_FOR_WORKERS
    try:
        stop_in_time()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of operators that are deprecated or in beta.
            warnings.simplefilter("error", BugWarning)
            run = check.run(**options)
        status = "passed" if run.outcome == check.expected else "failed"
        if check.is_operator and run.outcome == "not checked":
            status = "not checked"
        detail, device = "\n".join([run.summary, *run.notes]), run.device
    except _OutOfTime:
        status, detail = "not run", ""
    except Exception as error:
        status, detail = "failed", traceback.format_exc().strip()
        if isinstance(error, UnsupportedCall) and check.is_operator:
            status, detail = "unsupported", str(error)
    return Result(check.name, device, status, time.monotonic() - started, detail)


def _table(results: list[Result]) -> str:
    """A row for each check, and one for all operators that ended alike."""
    groups: dict[object, list[Result]] = collections.defaultdict(list)
    for index, result in enumerate(results):
        groups[result.status if result.name.startswith("operator") else index].append(result)
    rows = [("Check", "Device", "Result", "Seconds")]
    for first, *others in groups.values():
        name = f"{1 + len(others):,} operators" if others else first.name
        seconds = sum(result.seconds for result in (first, *others))
        rows.append((name, first.device, first.status, f"{seconds:.1f}"))
    return columns(rows)


def _details(results: list[Result]) -> list[str]:
    """Describe the failures. Those that end alike, as all do on a broken GPU, appear once."""
    alike: dict[str, list[Result]] = collections.defaultdict(list)
    for result in results:
        if result.status == "failed":
            is_traceback = result.detail.startswith("Traceback")
            alike[result.detail.splitlines()[-1 if is_traceback else 0]].append(result)
    details = []
    for first, *others in list(alike.values())[:_MOST_DETAILS]:
        more = f", and {len(others):,} more like it" if others else ""
        title = f"Failed: {first.name} on {first.device}{more}"
        details.append(f"{title}\n{textwrap.indent(first.detail, '  ')}")
    if len(alike) > _MOST_DETAILS:
        details.append(f"With --json, the other {len(alike) - _MOST_DETAILS:,} kinds of failure.")
    for status, meaning in _NO_FAULTS.items():
        if names := [result.name.split()[-1] for result in results if result.status == status]:
            details.append(textwrap.fill(f"{meaning}: {', '.join(names)}.", 100))
    return details


def _machine() -> dict[str, str]:
    memory = bytes_text(psutil.virtual_memory().total)
    backends = {"gloo": dist.is_gloo_available, "nccl": dist.is_nccl_available}
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda
    facts = {
        "hp-explore": metadata.version("hp-explore"),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "System": f"{platform.platform()}, {os.cpu_count()} cores, {memory}",
        "Backends": ", ".join(name for name, is_there in backends.items() if is_there()),
        "CUDA": toolkit or "not in this build of torch",
    }
    try:
        facts |= _gpus()
    except Exception as error:  # A broken driver is just what the report is for.
        facts["GPUs"] = f"{type(error).__name__}: {error}"
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _gpus() -> dict[str, str]:
    if not torch.cuda.is_available():
        return {"GPUs": "none that torch can use"}
    facts = {"Kernels for": " ".join(torch.cuda.get_arch_list())}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = bytes_text(gpu.total_memory)
        facts[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}"
    facts["cuDNN"] = str(torch.backends.cudnn.version())
    if dist.is_nccl_available():
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts
