"""The ranks of a mesh: their devices, their groups, and their parts of a tensor.

A rank's `place` is its index in `mesh.ranks`, and so in a list of shards.
"""

import functools
import itertools
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from hp_explore.errors import RunError
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import segments

# One entry per place in `mesh.ranks`; None where a rank holds nothing of the value.
Shards = list[torch.Tensor | None]
# Per dimension, the ranges of global indices that a rank holds.
Box = tuple[tuple[range, ...], ...]

# As torchrun, Open MPI, MPICH and Slurm number the processes of a node.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def device_choices() -> dict[str, str]:
    """The devices that a run can take, the default first, each with a line for a menu."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    every = {"cuda": f"All {count} GPUs, with the ranks spread over them"} if count > 1 else {}
    each = {f"cuda:{index}": "All ranks on this GPU" for index in range(count)}
    return every | each | {"cpu": "No GPU is used for the ranks"}


def assign_devices(mesh: Mesh, device: str | torch.device | None) -> list[torch.device]:
    """A device for each rank. Plain "cuda", the default where there is one, means every GPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise RunError(
            f"A run's device is 'cpu', 'cuda' or one GPU such as 'cuda:0', not {device!r}."
        )
    if chosen.type == "cpu":
        return [torch.device("cpu")] * mesh.size
    gpus = torch.cuda.device_count()
    if (chosen.index or 0) >= gpus:
        raise RunError(f"Cannot run on {chosen}: torch sees {gpus} GPUs. Use device='cpu'.")
    if chosen.index is None and (dist.is_initialized() or "LOCAL_RANK" in os.environ):
        chosen = torch.device("cuda", _own_gpu() % gpus)
    if chosen.index is not None:
        return [chosen] * mesh.size
    return [torch.device("cuda", place % gpus) for place in range(mesh.size)]


def _own_gpu() -> int:
    """This process's GPU in a job: the one that the script chose, or else its local rank."""
    chosen = torch.cuda.current_device() if dist.is_initialized() else 0
    # GPU 0 is also the default, so it does not count as chosen.
    return chosen or next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), 0)


@functools.lru_cache(maxsize=32)
def coordinates(mesh: Mesh) -> tuple[dict[str, int], ...]:
    places = itertools.product(*map(range, mesh.shape.values()))
    return tuple(dict(zip(mesh.shape, at, strict=True)) for at in places)


@functools.lru_cache(maxsize=256)
def groups(mesh: Mesh, axes: tuple[Axis, ...]) -> tuple[tuple[int, ...], ...]:
    """The places of each group of ranks that communicate along `axes`."""
    place_of = {rank: place for place, rank in enumerate(mesh.ranks)}
    return tuple(
        tuple(place_of[member] for member in mesh.group(rank, axes))
        for rank, at in zip(mesh.ranks, coordinates(mesh), strict=True)
        if not any(axis.position(at) for axis in axes)
    )


@functools.lru_cache(maxsize=256)
def places_in(mesh: Mesh, pipeline: Axis | None, stages: tuple[int, ...]) -> tuple[int, ...]:
    """The places of the ranks in any of `stages`; of all ranks if there are none."""
    if pipeline is None or not stages:
        return tuple(range(mesh.size))
    positions = {stage % pipeline.size for stage in stages}
    return tuple(
        place for place, at in enumerate(coordinates(mesh)) if pipeline.position(at) in positions
    )


@functools.lru_cache(maxsize=1024)
def boxes(layout: Layout, shape: tuple[int, ...]) -> tuple[Box, ...]:
    layout.check(shape)
    dims = list(zip(shape, layout.dims, strict=True))
    return tuple(
        tuple(tuple(segments(size, split, at)) for size, split in dims)
        for at in coordinates(layout.mesh)
    )


@functools.lru_cache(maxsize=1024)
def local_shapes(layout: Layout, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(sum(map(len, ranges)) for ranges in box) for box in boxes(layout, shape))


def take(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    """The part of `tensor` in `box`. It is a view if each dimension has one range."""
    for dim, ranges in enumerate(box):
        if len(ranges) > 1:
            tensor = tensor.index_select(dim, _indices(ranges, tensor.device))
        elif not ranges:
            tensor = tensor.narrow(dim, 0, 0)
        elif len(ranges[0]) != tensor.shape[dim]:
            tensor = tensor.narrow(dim, ranges[0].start, len(ranges[0]))
    return tensor


def put(tensor: torch.Tensor, box: Box, part: torch.Tensor) -> None:
    """Write `part` to where `take(tensor, box)` reads."""
    if all(len(ranges) <= 1 for ranges in box):
        take(tensor, box).copy_(part)
    else:
        indices = [_indices(ranges, tensor.device) for ranges in box]
        tensor[torch.meshgrid(*indices, indexing="ij")] = part.to(tensor.device)


def _indices(ranges: Sequence[range], device: torch.device) -> torch.Tensor:
    return torch.tensor(list(itertools.chain(*ranges)), dtype=torch.long, device=device)
