"""A run's limits on ranks and memory, checked before anything is allocated."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from hp_explore.errors import RunError
from hp_explore.graph.program import Program, Value
from hp_explore.inference.steps import Compute, RankProgram, Reshard, ShardedValue, all_steps
from hp_explore.layout import Mesh
from hp_explore.layout.split import ways
from hp_explore.targets.common.gpu import gpus_among

MAX_RANKS = 1024
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_BYTES_OF_A_CUDA_CONTEXT = 500e6  # Each worker has its own.
_BYTES_PER_PARTIAL_TERM = 64  # Each term of a partial input takes several float64s to make.
_USABLE_FRACTION = 0.8
# Beside what backward keeps, about this many of the largest values are alive at once.
_ALIVE_AT_ONCE = 4
_UNSHARDED_GRADIENTS = 4  # The answer, and the copies that measure its rounding error.


def check_ranks(mesh: Mesh) -> None:
    if mesh.size > MAX_RANKS:
        raise RunError(
            f"Cannot run {mesh.size:,} ranks; the limit is {MAX_RANKS:,}. Layouts, code and cost "
            "need no run. To check the plan, run it on a mesh with the same axes and smaller sizes."
        )


class MemoryLimit(NamedTuple):
    bytes: float
    is_chosen: bool  # By the user, and not from what is free.


def room_for(
    needed: int, given: object, devices: list[torch.device], on_workers: bool
) -> tuple[list[torch.device], MemoryLimit]:
    """The ranks' devices and the limit, which is by default most of what is free.

    Shards are made on the host, so it must hold them too. Busy GPUs are left out where the run
    has more room without them, and needs it.
    """
    if given is not None:
        if not isinstance(given, Real) or isinstance(given, bool) or not float(given) > 0:
            raise RunError(f"memory_limit is a number of bytes, such as 8e9, not {given!r:.80}.")
        return devices, MemoryLimit(float(given), True)
    room = float(_free_on_host())
    if free := _free_on_gpus(gpus_among(devices), on_workers):

        def room_on(assigned: list[torch.device]) -> float:
            each_rank = min(free[gpu] / ranks for gpu, ranks in Counter(assigned).items())
            return max(each_rank - _BYTES_OF_A_CUDA_CONTEXT * on_workers, 0) * len(assigned)

        if needed > room_on(devices) * _USABLE_FRACTION:
            freest = sorted(free, key=free.__getitem__, reverse=True)
            counts = range(len(freest), 0, -1)
            choices = [[freest[place % n] for place in range(len(devices))] for n in counts]
            devices = max([devices, *choices], key=room_on)
        room = min(room, room_on(devices))
    return devices, MemoryLimit(room * _USABLE_FRACTION, False)


def _free_on_gpus(gpus: Sequence[torch.device], on_workers: bool) -> dict[torch.device, int]:
    """Free bytes per GPU. One that refuses us has none; if all do, the last error is raised."""
    free = dict.fromkeys(gpus, 0)
    for gpu in gpus:
        try:
            free[gpu] = _free_on_gpu(gpu, on_workers)
        except RuntimeError:
            if gpu == gpus[-1] and not any(free.values()):
                raise
    return free


def _free_on_gpu(gpu: torch.device, on_workers: bool) -> int:
    reserved = torch.cuda.memory_reserved(gpu)
    if on_workers and not reserved:
        # Asking what is free makes a context, and in exclusive mode the GPU then refuses a worker.
        return torch.cuda.get_device_properties(gpu).total_memory
    cached = 0 if on_workers else reserved - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + cached


def _free_on_host() -> int:
    held = psutil.Process().memory_info().rss
    return max(min([psutil.virtual_memory().available, *(n - held for n in _cgroup_limits())]), 0)


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and its ancestors, as Docker or Slurm sets."""
    with contextlib.suppress(OSError):  # Only Linux has them.
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            group = Path(path.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # Versions 1 and 2.
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # Not in sight, or "max".
                    yield int((CGROUPS / controllers / folder / name).read_text())


def fits_in_float64(program: Program, needed: int, limit: MemoryLimit) -> bool:
    """Whether there is room for a run that takes `needed`, and for its repeat in float64."""
    kinds = [value.type for value in program.sources if value.type.dtype.is_floating_point]
    size = sum(kind.numel * kind.dtype.itemsize for kind in kinds)
    growth = 8 * sum(kind.numel for kind in kinds) / size if size else 2
    return needed * (1 + growth) <= limit.bytes


def memory_needed(rank_program: RankProgram, backward: bool) -> int:
    """An estimate of the bytes that all ranks and the unsharded call take together."""
    stages = rank_program.pipeline.size if rank_program.pipeline else 1
    ranks = rank_program.mesh.size // stages
    total = largest = 0
    for value, source in rank_program.sources.items():
        layout, unsharded = source.local.layout, _unsharded_bytes(value)
        total += _bytes(source.local) * ways(layout.axes)
        data = value.data
        is_shared = data is not None and not data.is_meta and data.dtype == value.type.dtype
        if value.kind not in ("param", "constant") or not is_shared:
            total += unsharded
        if backward and value.type.requires_grad:
            total += 2 * ranks * _bytes(source.local) + _UNSHARDED_GRADIENTS * unsharded
        if layout.partials:
            operands = ways([axis for axis, _ in layout.partials]) * value.type.numel
            largest = max(largest, _BYTES_PER_PARTIAL_TERM * operands)
    made = [ranks * _bytes(x) + _unsharded_bytes(x.value) for x in intermediates(rank_program)]
    largest = max(largest, _ALIVE_AT_ONCE * max(made, default=0))
    return total + largest + (sum(made) if backward else 0)


def intermediates(rank_program: RankProgram) -> list[ShardedValue]:
    """The sharded values that take memory of their own."""
    made: list[ShardedValue] = []
    for step in all_steps(rank_program.steps):
        if isinstance(step, Compute) and step.call.op.aliases is None:
            made += step.results
        elif isinstance(step, Reshard) and step.forward:
            made.append(step.target)
    return made


def intermediate_bytes(rank_program: RankProgram) -> int:
    return rank_program.mesh.size * sum(map(_bytes, intermediates(rank_program)))


def _bytes(local: ShardedValue) -> int:
    kind = local.value.type
    return math.prod(local.layout.local_shape(kind.shape)) * kind.dtype.itemsize


def _unsharded_bytes(value: Value) -> int:
    return value.type.numel * value.type.dtype.itemsize
