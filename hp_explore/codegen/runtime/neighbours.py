"""Runs an algorithm in which ranks pass tensors to their neighbours, such as ring attention."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.mesh import MESH, Group, issue
from hp_explore.codegen.runtime.transport import as_bytes
from hp_explore.rules.algorithms.protocol import RingPlace, Shifting


def start_shift(
    tensors: list[torch.Tensor], offset: int, members: Group
) -> Callable[[], list[torch.Tensor]]:
    """Starts sending to the rank `offset` ahead. The result waits for those from behind."""
    sent = torch.cat([as_bytes(tensor) for tensor in tensors])
    got, requests = torch.empty_like(sent), list[Any]()
    ahead, behind = (
        dist.get_global_rank(members.process_group, members.ranks[place % len(members.ranks)])
        for place in (members.position + offset, members.position - offset)
    )

    def send_and_receive(into: torch.Tensor, out: torch.Tensor, group: Any) -> None:
        both = (
            dist.P2POp(dist.isend, out, ahead, group),
            dist.P2POp(dist.irecv, into, behind, group),
        )
        requests.extend(dist.batch_isend_irecv(list(both)))
        while requests and into is not got:  # A copy on the host is read back at once.
            requests.pop().wait()

    def wait() -> list[torch.Tensor]:
        while requests:
            requests.pop().wait()
        pieces = zip(got.split([tensor.nbytes for tensor in tensors]), tensors, strict=True)
        return [piece.view(like.dtype).view(like.shape) for piece, like in pieces]

    issue("permute", members, send_and_receive, got, sent)
    return wait


def run_shifting(rank: Shifting, members: Group) -> Any:
    try:
        request = next(rank)
        while True:
            request = rank.send(start_shift(*request, members))
    except StopIteration as end:
        return end.value


class WithNeighbours(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, algorithm: Any, members: Group, options: Any, *tensors: Any) -> Any:
        place = RingPlace(members.position, len(members.ranks))
        with torch.autocast(MESH.device.type, enabled=False):
            result, saved = run_shifting(algorithm.forward(place, *tensors, **options), members)
        ctx.save_for_backward(*saved)
        ctx.how = algorithm, members, options, place, len(tensors)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("The plan has no second derivatives: drop create_graph=True.")
        algorithm, members, options, place, count = ctx.how
        rank = algorithm.backward(place, grads[0], *ctx.saved_tensors, **options)
        return None, None, None, *run_shifting(rank, members)[:count]


def with_neighbours(algorithm: Any, *tensors: torch.Tensor, group: str, **options: Any) -> Any:
    """Runs `algorithm` together with the other ranks of `group`, and its backward likewise."""
    return WithNeighbours.apply(algorithm, MESH.groups[group], options, *tensors)
