"""Reshards of a zigzag, in which rank `r` of `n` has pieces `r` and `2n - 1 - r`. Any size works.

`blocks` is the number of zigzags that lie side by side along the dimension.
"""

import torch

from hp_explore.codegen.runtime.autograd import differentiable
from hp_explore.codegen.runtime.collectives import all_gather, own_part, reduce_scatter
from hp_explore.codegen.runtime.mesh import MESH


def in_rank_order(x: torch.Tensor, dim: int, group: str, blocks: int) -> torch.Tensor:
    """`x` with each rank's pieces side by side."""
    ranks = len(MESH.groups[group].ranks)
    if x.shape[dim] % (count := blocks * 2 * ranks):
        raise ValueError(
            f"Dimension {dim} has size {x.shape[dim]}, and a zigzag over {group} cuts it into "
            f"{count} equal pieces. Pad it to a multiple of {count}."
        )
    first, second = x.unflatten(dim, (blocks, 2, ranks, -1)).unbind(dim + 1)
    pieces = torch.stack([first, second.flip(dim + 1)], dim + 1)
    return pieces.movedim(dim + 2, dim).flatten(dim, dim + 3)


@differentiable
def zigzag_part(x: torch.Tensor, dim: int, group: str, blocks: int = 1) -> torch.Tensor:
    """This rank's pieces of `x`. Nothing is sent."""
    return own_part(in_rank_order(x, dim, group, blocks), dim=dim, group=group)


@differentiable
def zigzag_reduce_scatter(
    x: torch.Tensor, dim: int, group: str, blocks: int = 1, op: str = "sum"
) -> torch.Tensor:
    return reduce_scatter(in_rank_order(x, dim, group, blocks), dim=dim, group=group, op=op)


@differentiable
def zigzag_all_gather(x: torch.Tensor, dim: int, group: str, blocks: int = 1) -> torch.Tensor:
    ranks = len(MESH.groups[group].ranks)
    pieces = all_gather(x, dim=dim, group=group).unflatten(dim, (ranks, blocks, 2, -1))
    first, second = pieces.movedim(dim, dim + 2).unbind(dim + 1)
    return torch.stack([first, second.flip(dim + 1)], dim + 1).flatten(dim, dim + 3)
