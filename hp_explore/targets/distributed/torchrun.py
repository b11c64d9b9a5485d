"""Running inside an existing job, where each process is one rank of the mesh."""

import atexit
import datetime
import functools
import io
import tempfile
import types
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.errors import RunError
from hp_explore.layout import Mesh
from hp_explore.targets.common.compare import magnitudes
from hp_explore.targets.distributed import serialize
from hp_explore.targets.distributed.messages import RankInputs, RankReport, SharedInputs
from hp_explore.targets.distributed.worker import ProcessGroups, run_rank


def is_in_job() -> bool:
    return dist.is_initialized() or dist.is_torchelastic_launched()


def join(mesh: Mesh, backend: str, device: torch.device, timeout: float) -> str:
    """Join the job, and return its backend: the script's own, if it has already chosen one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
        atexit.register(_leave)
    if sorted(mesh.ranks) != list(range(dist.get_world_size())):
        raise RunError(
            f"This job has {dist.get_world_size()} processes, and {mesh} needs one for each of its "
            f"{mesh.size} ranks, numbered from 0. Start that many, or use target='local'."
        )
    if device.type == "cpu" and "cpu" not in dist.get_backend_config():
        raise RunError(
            f"This job's backend, {dist.get_backend()}, takes no tensors on the CPU. Initialise it "
            "with backend='cpu:gloo,cuda:nccl', or use target='local' with device='cpu'."
        )
    return str(dist.get_backend())


def _leave() -> None:
    _groups_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def check_same_everywhere(tensors: dict[str, torch.Tensor]) -> None:
    sums = {
        name: float(magnitudes(tensor.cpu()).double().sum()) for name, tensor in tensors.items()
    }
    first, *others = _from_everyone(sums)
    for rank, other in enumerate(others, 1):
        for name, total in first.items():
            if abs(other.get(name, -1.0) - total) > 1e-9 * total:
                raise RunError(
                    f"Ranks 0 and {rank} have different values for {name}. Every process must "
                    "trace the same model and inputs: call torch.manual_seed before making them."
                )


def run_in_job(
    shared: SharedInputs,
    inputs: Sequence[RankInputs],
    by_value: Iterable[types.ModuleType],
    device: torch.device,
) -> list[RankReport]:
    """Run this process's rank, and return the reports of all ranks."""
    copy = io.BytesIO()  # The generated code changes the model that it is given.
    serialize.save(shared, copy, by_value)
    copy.seek(0)
    own = inputs[shared.grid.index(dist.get_rank())]
    with tempfile.TemporaryDirectory() as folder:
        file, groups = Path(folder) / "parallel.py", _groups_of(dist.group.WORLD)
        report = run_rank(serialize.load(copy), own, device, file, groups)
    reports = _from_everyone(report)
    return [reports[rank] for rank in shared.grid]


@functools.lru_cache(maxsize=1)
def _groups_of(world: object) -> ProcessGroups:
    """The process groups that a job's runs own, since each of NCCL's keeps its GPU memory."""
    return ProcessGroups()


def _from_everyone(item: Any) -> list[Any]:
    items = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items
