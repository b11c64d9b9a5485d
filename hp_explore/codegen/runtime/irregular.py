"""Reshards with fused blocks, uneven shards, or several dimensions at once.

`changes` gives each dimension that changes: `{1: (131, "tp", "_")}` takes dimension 1, of global
size 131, from sharded over tp to replicated.
"""

import functools
import math
from typing import Any

import torch

from hp_explore.codegen.runtime.autograd import differentiable
from hp_explore.codegen.runtime.collectives import neutral
from hp_explore.codegen.runtime.mesh import MESH, held, indices, own_extent
from hp_explore.codegen.runtime.transport import exchange, gather_rows, reduce_rows

Changes = dict[int, tuple[int, str, str]]


@functools.lru_cache(maxsize=4096)
def overlap(had: tuple[range, ...], wanted: tuple[range, ...]) -> tuple[int, Any, Any]:
    """How many indices two shards share, and where those lie in each."""
    first, second = indices(list(had), "cpu"), indices(list(wanted), "cpu")
    places: list[Any] = []
    for inside in (torch.isin(first, second), torch.isin(second, first)):
        found = inside.nonzero().flatten().tolist()
        start = found[0] if found else 0
        run = range(start, start + len(found))
        places.append(slice(run.start, run.stop) if found == list(run) else found)
    return len(found), places[0], places[1]


class Overlap:
    """The part of the `sender`'s shard that lies in the `receiver`'s new shard."""

    def __init__(
        self, x: torch.Tensor, changes: Changes, sender: dict[str, int], receiver: dict[str, int]
    ) -> None:
        self.shape = list(x.shape)
        self.source: dict[int, Any] = {}
        self.target: dict[int, Any] = {}
        for dim, (size, old, new) in changes.items():
            runs = tuple(held(size, old, sender)), tuple(held(size, new, receiver))
            self.shape[dim], self.source[dim], self.target[dim] = overlap(*runs)
        self.count = math.prod(self.shape)

    def take(self, x: torch.Tensor) -> torch.Tensor:
        for dim, places in self.source.items():
            x = x[(slice(None),) * dim + (places,)]
        return x

    def put(self, out: torch.Tensor, data: torch.Tensor) -> None:
        listed = {dim: at for dim, at in self.target.items() if isinstance(at, list)}
        for dim, places in self.target.items():
            if dim not in listed:
                out = out[(slice(None),) * dim + (places,)]
        data = data.reshape(-1)[: self.count].view(self.shape)
        if not listed:
            out.copy_(data)
            return
        lists = [torch.tensor(places, device=out.device) for places in listed.values()]
        dims, front = tuple(listed), tuple(range(len(listed)))
        out.movedim(dims, front)[torch.meshgrid(*lists, indexing="ij")] = data.movedim(dims, front)


def shape_after(x: torch.Tensor, changes: Changes) -> list[int]:
    shape = list(x.shape)
    for dim, (size, old, new) in changes.items():
        if shape[dim] != own_extent(size, old):
            raise ValueError(
                f"Dimension {dim} has size {shape[dim]} on this rank, but this file was made for "
                f"{own_extent(size, old)}. Trace and export again at this size."
            )
        shape[dim] = own_extent(size, new)
    return shape


def padded(x: torch.Tensor, count: int) -> torch.Tensor:
    """Flattens `x` and pads it to `count` elements: backends want equal sizes on all ranks."""
    flat = x.reshape(-1)
    return flat if len(flat) == count else torch.cat([flat, flat.new_zeros(count - len(flat))])


@differentiable
def irregular_part(x: torch.Tensor, changes: Changes) -> torch.Tensor:
    """This rank's shard of `x`. Nothing is sent."""
    shape_after(x, changes)
    mine = Overlap(x, changes, MESH.here, MESH.here).take(x)
    return mine.clone(memory_format=torch.contiguous_format)


@differentiable
def fill_out(x: torch.Tensor, changes: Changes, op: str = "sum") -> torch.Tensor:
    """Places `x` in a larger shard that is neutral elsewhere. Nothing is sent."""
    out = x.new_full(shape_after(x, changes), neutral(op, x.dtype))
    piece = Overlap(x, changes, MESH.here, MESH.here)
    piece.put(out, piece.take(x))
    return out


@differentiable
def irregular_all_gather(x: torch.Tensor, group: str, changes: Changes) -> torch.Tensor:
    members, out = MESH.groups[group], x.new_empty(shape_after(x, changes))
    pieces = [Overlap(x, changes, place, MESH.here) for place in members.places]
    rows = gather_rows(padded(x, max(piece.count for piece in pieces)), members)
    for piece, row in zip(pieces, rows, strict=True):
        piece.put(out, row)
    return out


@differentiable
def irregular_reduce_scatter(
    x: torch.Tensor, group: str, changes: Changes, op: str = "sum"
) -> torch.Tensor:
    members, shape = MESH.groups[group], shape_after(x, changes)
    pieces = [Overlap(x, changes, MESH.here, place) for place in members.places]
    longest = max(piece.count for piece in pieces)
    rows = torch.stack([padded(piece.take(x), longest) for piece in pieces])
    return reduce_rows(rows, op, members)[: math.prod(shape)].view(shape)


@differentiable
def irregular_all_to_all(x: torch.Tensor, group: str, changes: Changes) -> torch.Tensor:
    members, out = MESH.groups[group], x.new_empty(shape_after(x, changes))
    sent = [Overlap(x, changes, MESH.here, place).take(x) for place in members.places]
    pieces = [Overlap(x, changes, place, MESH.here) for place in members.places]
    got = exchange("all_to_all", sent, [piece.count for piece in pieces], members)
    for piece, data in zip(pieces, got, strict=True):
        piece.put(out, data)
    return out
