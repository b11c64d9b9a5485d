"""What a live run may take, checked before anything is allocated."""

import contextlib
import math
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from hp_explore.errors import RunError
from hp_explore.inference.steps import Compute, Local, Move, RankProgram, all_steps
from hp_explore.layout import Mesh
from hp_explore.layout.split import ways
from hp_explore.targets.gpu import gpus_among

MAX_RANKS = 1024
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_BYTES_TO_DRAW_AN_OPERAND = 64  # An element of a pending input is worked out in several float64s.
_SHARE_OF_FREE_MEMORY = 0.8
# Beside what backward keeps, about this many of the largest values are alive at once.
_ALIVE_AT_ONCE = 4
_UNSHARDED_GRADIENTS = 4  # The answer, and what it takes to learn how far rounding moves it.


def check_ranks(mesh: Mesh) -> None:
    if mesh.size > MAX_RANKS:
        raise RunError(
            f"Cannot run {mesh.size:,} ranks; the limit is {MAX_RANKS:,}. Layouts, code and cost "
            "need no run. To check the plan, run it on a mesh with the same axes and smaller sizes."
        )


class MemoryLimit(NamedTuple):
    bytes: float
    is_chosen: bool  # By the user, and not from what is free.


def memory_limit(given: object, devices: Sequence[torch.device]) -> MemoryLimit:
    """By default, most of what is free. Shards are dealt on the host, so it must hold them too."""
    if given is not None:
        if not isinstance(given, Real) or isinstance(given, bool) or not float(given) > 0:
            raise RunError(f"memory_limit is a number of bytes, such as 8e9, not {given!r:.80}.")
        return MemoryLimit(float(given), True)
    free = _free_on_host()
    if gpus := gpus_among(devices):
        free = min(free, len(gpus) * min(map(_free_on_gpu, gpus)))
    return MemoryLimit(free * _SHARE_OF_FREE_MEMORY, False)


def _free_on_gpu(gpu: torch.device) -> int:
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + cached


def _free_on_host() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # No container, or one whose limit is "max".
        free = min(free, int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)


def memory_needed(rank_program: RankProgram, backward: bool) -> int:
    """An estimate of the bytes that all ranks and the unsharded call take together."""
    stages = rank_program.pipeline.size if rank_program.pipeline else 1
    ranks = rank_program.mesh.size // stages
    total = largest = 0
    for value, source in rank_program.sources.items():
        layout, whole = source.local.layout, _whole_bytes(source.local)
        total += _bytes(source.local) * ways(layout.axes)
        if value.kind not in ("param", "constant") or value.data is None or value.data.is_meta:
            total += whole
        if backward and value.type.requires_grad:
            total += 2 * ranks * _bytes(source.local) + _UNSHARDED_GRADIENTS * whole
        if layout.pending:
            operands = ways([axis for axis, _ in layout.pending]) * value.type.numel
            largest = max(largest, _BYTES_TO_DRAW_AN_OPERAND * operands)
    made = [ranks * _bytes(local) + _whole_bytes(local) for local in intermediates(rank_program)]
    largest = max(largest, _ALIVE_AT_ONCE * max(made, default=0))
    return total + largest + (sum(made) if backward else 0)


def intermediates(rank_program: RankProgram) -> list[Local]:
    """The locals that take memory of their own."""
    made: list[Local] = []
    for step in all_steps(rank_program.steps):
        if isinstance(step, Compute) and step.call.op.aliases is None:
            made += step.results
        elif isinstance(step, Move) and step.forward:
            made.append(step.target)
    return made


def intermediate_bytes(rank_program: RankProgram) -> int:
    return rank_program.mesh.size * sum(map(_bytes, intermediates(rank_program)))


def _bytes(local: Local) -> int:
    kind = local.value.type
    return math.prod(local.layout.local_shape(kind.shape)) * kind.dtype.itemsize


def _whole_bytes(local: Local) -> int:
    return local.value.type.numel * local.value.type.dtype.itemsize
