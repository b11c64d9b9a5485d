"""Reshards in which one dimension is split into equal shards. They take any sizes."""

import math

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.autograd import differentiable, redistribute
from hp_explore.codegen.runtime.mesh import MESH, issue
from hp_explore.codegen.runtime.transport import exchange, gather_rows, reduce_rows, reduce_with


def pieces_of(x: torch.Tensor, dim: int, group: str) -> torch.Tensor:
    """Splits `x` along `dim` into one piece for each rank of the group, stacked."""
    count = len(MESH.groups[group].ranks)
    if x.shape[dim] % count:
        raise ValueError(
            f"Dimension {dim} has size {x.shape[dim]}, which {group}={count} does not divide. "
            "Pad it, or trace and export again at this size."
        )
    return x.unflatten(dim, (count, x.shape[dim] // count)).movedim(dim, 0)


@differentiable
def all_reduce(
    x: torch.Tensor, group: str, op: str = "sum", in_place: bool = False
) -> torch.Tensor:
    members = MESH.groups[group]
    if op == "prod" and x.is_complex():  # No backend multiplies complex numbers.
        count = len(members.ranks)
        got = exchange("all_reduce", [x] * count, [x.numel()] * count, members)
        return torch.stack(got).prod(0).reshape(x.shape)

    def run(x: torch.Tensor, how: dist.ReduceOp.RedOpType) -> torch.Tensor:
        total = x if in_place else x.clone(memory_format=torch.contiguous_format)
        issue("all_reduce", members, dist.all_reduce, total, op=how)
        return total

    return reduce_with(run, x, op, members)


def sum_gradient(x: torch.Tensor, group: str) -> torch.Tensor:
    """Returns `x`, and all-reduces its gradient, of which each rank computes a partial sum."""
    return redistribute(x, backward=[lambda grad: all_reduce(grad, group=group)])


@differentiable
def all_gather(x: torch.Tensor, dim: int, group: str) -> torch.Tensor:
    return gather_rows(x, MESH.groups[group]).movedim(0, dim).flatten(dim, dim + 1)


@differentiable
def reduce_scatter(x: torch.Tensor, dim: int, group: str, op: str = "sum") -> torch.Tensor:
    return reduce_rows(pieces_of(x, dim, group), op, MESH.groups[group])


@differentiable
def own_part(x: torch.Tensor, dim: int, group: str) -> torch.Tensor:
    """This rank's shard of `x`. Nothing is sent."""
    mine = pieces_of(x, dim, group)[MESH.groups[group].position]
    return mine.clone(memory_format=torch.contiguous_format)


@differentiable
def all_to_all(x: torch.Tensor, gather: int, split: int, group: str) -> torch.Tensor:
    """Gathers dimension `gather`, and shards dimension `split` in its place."""
    pieces = list(pieces_of(x, split, group))
    got = exchange("all_to_all", pieces, [piece.numel() for piece in pieces], MESH.groups[group])
    return torch.cat([piece.view(pieces[0].shape) for piece in got], gather)


def reverse_all_to_all(x: torch.Tensor, gather: int, split: int, group: str) -> torch.Tensor:
    return all_to_all(x, gather=split, split=gather, group=group)


@differentiable
def permute(x: torch.Tensor, group: str, senders: tuple[int, ...]) -> torch.Tensor:
    """Gives member `i` of the group the shard of member `senders[i]`."""
    members = MESH.groups[group]
    pieces = [x if sender == members.position else x.new_empty(0) for sender in senders]
    sender = senders[members.position]
    counts = [x.numel() if member == sender else 0 for member in range(len(senders))]
    return exchange("permute", pieces, counts, members)[sender].view(x.shape)


def neutral(op: str, dtype: torch.dtype) -> float:
    """The value that leaves a reduction unchanged."""
    if op not in ("max", "min"):
        return int(op == "prod")
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return -math.inf if op == "max" else math.inf
    return torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max


@differentiable
def on_first_rank(x: torch.Tensor, group: str, op: str = "sum") -> torch.Tensor:
    """`x` on the group's first rank and neutral on the others, so a reduction counts it once."""
    return torch.full_like(x, neutral(op, x.dtype)) if MESH.groups[group].position else x.clone()
