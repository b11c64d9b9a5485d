"""This rank's coordinates on the mesh, and the process groups of the plan's axes."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


class Group(NamedTuple):
    """The ranks that differ from this one on `axes` alone, the last of those fastest."""

    axes: str
    places: list[dict[str, int]]  # Each member's coordinates on the mesh.
    position: int  # This rank's, among the members.
    ranks: list[int]  # Each member's number in `process_group`.
    process_group: Any


class RankMesh:
    """This rank's view of the mesh. `parallelize` connects it."""

    shape: dict[str, int]
    here: dict[str, int]
    device: torch.device
    grid: torch.Tensor  # Each position's rank in the job.
    groups: dict[str, Group]

    def connect(self, device_mesh: DeviceMesh, shape: dict[str, int], groups: list[str]) -> None:
        names = device_mesh.mesh_dim_names or ()
        given = dict(zip(names, device_mesh.shape, strict=False))
        if given != shape:
            raise ValueError(f"This file is for a mesh of {shape}, but device_mesh is {given}.")
        self.shape = shape
        self.here = dict(zip(names, device_mesh.get_coordinate() or (), strict=True))
        self.device = torch.empty(0, device=device_mesh.device_type).device
        self.grid = device_mesh.mesh
        self.groups = {
            axes: self.join(axes, device_mesh.get_group(axes) if axes in shape else None)
            for axes in dict.fromkeys([*shape, *groups])
        }

    def axis(self, text: str) -> tuple[str, int, int]:
        """The name, stride and size of `tp`, or of a part of it such as `tp/2%4`."""
        name, *rest = re.split("([/%])", text)
        part = dict(zip(rest[::2], map(int, rest[1::2]), strict=True))
        stride = part.get("/", 1)
        return name, stride, part.get("%", self.shape[name] // stride)

    def position(self, axes: str, at: dict[str, int]) -> int:
        position = 0
        for name, stride, size in map(self.axis, axes.split("*")):
            position = position * size + at[name] // stride % size
        return position

    def places(self, axes: str, around: dict[str, int]) -> list[dict[str, int]]:
        """The coordinates of the ranks that differ from `around` on `axes` alone."""
        parts = [self.axis(text) for text in axes.split("*")]
        places = []
        for positions in itertools.product(*(range(size) for _, _, size in parts)):
            at = dict(around)
            for (name, stride, size), position in zip(parts, positions, strict=True):
                at[name] += (position - at[name] // stride % size) * stride
            places.append(at)
        return places

    def join(self, axes: str, joined: Any = None, only: Sequence[int] = ()) -> Group:
        """This rank's group along `axes`, or that of the positions in `only`. All ranks call it."""

        def members(around: dict[str, int]) -> dict[int, dict[str, int]]:
            places = self.places(axes, around)
            places = [places[position] for position in only] or places
            return {int(self.grid[tuple(at.values())]): at for at in places}

        own, rank = members(self.here), dist.get_rank()
        own = own if rank in own else {rank: self.here}
        if joined is None and self.grid.numel() < dist.get_world_size():
            # torch names such a group by how many this rank has, so each rank makes one.
            joined = dist.new_group(sorted(own), use_local_synchronization=True)
        elif joined is None:
            # NCCL may split it from the job's group, and then every rank has to take part.
            for position in itertools.product(*(range(self.shape[name]) for name in self.here)):
                if not self.position(axes, at := dict(zip(self.here, position, strict=True))):
                    made = dist.new_group(sorted(others := members(at)))
                    joined = made if rank in others else joined
        ranks = [dist.get_group_rank(joined, member) for member in own] if joined else [0]
        return Group(axes, list(own.values()), list(own).index(rank), ranks, joined)


MESH = RankMesh()


def issue(kind: str, group: Group, function: Callable[..., Any], *tensors: Any, **how: Any) -> None:
    """Calls a collective, whose result is the first tensor. Replace this to log or time them."""
    if tensors[0].device.type == "cpu" or dist.get_backend(group.process_group) != "gloo":
        function(*tensors, group=group.process_group, **how)
    else:  # gloo has only some collectives for tensors on a GPU.
        on_host = [tensor.cpu() for tensor in tensors]
        function(*on_host, group=group.process_group, **how)
        if kind != "send":  # Autograd may have saved what is sent, and would refuse it if written.
            tensors[0].copy_(on_host[0])


def by_rank(group: Group, items: Iterable[Any]) -> list[Any]:
    """One item per member, put in the order of the process group."""
    return [item for _, item in sorted(zip(group.ranks, items, strict=True), key=lambda p: p[0])]


def held(size: int, split: str, at: dict[str, int]) -> list[range]:
    """The ranges of a dimension that the rank at `at` holds, under a split such as `3*tp`."""
    runs = [range(size)]
    if "zigzag(" in split:  # Its axes deal out the second half of each run from the end.
        outer, inner = split[:-1].split("zigzag(")
        opposite = {name: MESH.shape[name] - 1 - position for name, position in at.items()}
        return [
            half[piece.start : piece.stop]
            for run in held(size, outer[:-1] or "_", at)
            for half, place in ((run[: len(run) // 2], at), (run[len(run) // 2 :], opposite))
            for piece in held(len(half), inner, place)
        ]
    for term in split.split("*") if split != "_" else ():
        pieces = []
        for run in runs:
            if term.isdigit():
                step = len(run) // int(term)
                pieces += [run[step * block : step * (block + 1)] for block in range(int(term))]
            elif term.startswith("("):
                edges = itertools.accumulate(map(int, term[1:-1].split("+")), initial=0)
                pieces += [run[start:stop] for start, stop in itertools.pairwise(edges)]
            else:
                step, position = -(-len(run) // MESH.axis(term)[2]), MESH.position(term, at)
                pieces.append(run[step * position : step * (position + 1)])
        runs = pieces
    return [run for run in runs if run]


def own_extent(size: int, split: str) -> int:
    """How much this rank holds of a dimension of `size`."""
    return sum(map(len, held(size, split, MESH.here)))


def indices(runs: list[range], device: torch.device | str) -> torch.Tensor:
    pieces = [torch.arange(run.start, run.stop, device=device) for run in runs or [range(0)]]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def own_positions(size: int, split: str) -> torch.Tensor:
    """The global indices that this rank holds of a dimension of `size`."""
    return indices(held(size, split, MESH.here), MESH.device)
