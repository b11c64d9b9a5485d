"""What a live run may take, checked before anything is allocated."""

import math
from collections.abc import Sequence

import psutil
import torch

from hp_explore.errors import RunError
from hp_explore.inference.steps import Compute, Local, Move, RankProgram, all_steps
from hp_explore.layout import Mesh
from hp_explore.layout.split import ways

MAX_RANKS = 1024
_SHARE_OF_FREE_MEMORY = 0.8
# Without a backward pass, about this many of the largest values are alive at once.
_ALIVE_AT_ONCE = 4


def check_ranks(mesh: Mesh) -> None:
    if mesh.size > MAX_RANKS:
        raise RunError(
            f"Cannot run {mesh.size:,} ranks; the limit is {MAX_RANKS:,}. Layouts, code and cost "
            "need no run. To check the plan, run it on a mesh with the same axes and smaller sizes."
        )


def free_memory(devices: Sequence[torch.device]) -> int:
    """The default limit: most of what is free on the devices."""
    gpus = {device for device in devices if device.type == "cuda"}
    free = [torch.cuda.mem_get_info(gpu)[0] for gpu in gpus] or [psutil.virtual_memory().available]
    return int(min(free) * len(free) * _SHARE_OF_FREE_MEMORY)


def memory_needed(rank_program: RankProgram, backward: bool) -> int:
    """An estimate of the bytes that all ranks and the unsharded call take together."""
    stages = rank_program.pipeline.size if rank_program.pipeline else 1
    ranks = rank_program.mesh.size // stages
    total = 0
    for source in rank_program.sources.values():
        total += _bytes(source.local) * ways(source.local.layout.axes)
        if backward and source.local.value.type.requires_grad:
            total += 2 * ranks * _bytes(source.local) + _whole_bytes(source.local)
    made = [ranks * _bytes(local) + _whole_bytes(local) for local in intermediates(rank_program)]
    return total + (sum(made) if backward else _ALIVE_AT_ONCE * max(made, default=0))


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
