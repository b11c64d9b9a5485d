"""Expert parallelism: all-to-alls of rows, sorted by expert, to their experts and back."""

import math
from collections.abc import Sequence

import torch

from hp_explore.codegen.runtime.autograd import Hop, redistribute
from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.transport import exchange
from hp_explore.rules.kernels import expert_traffic


def expert_routes(offsets: torch.Tensor, group: str) -> list[Hop]:
    """The hops that dispatch rows to their experts, and that bring them back."""
    members = MESH.groups[group]
    sent, got, order = expert_traffic(offsets, len(members.ranks), members.position)

    def send(rows: torch.Tensor, leaving: list[int], coming: list[int]) -> torch.Tensor:
        counts = [count * math.prod(rows.shape[1:]) for count in coming]
        arrived = exchange("all_to_all", list(rows.split(leaving)), counts, members)
        return torch.cat(arrived).view(sum(coming), *rows.shape[1:])

    return [
        lambda rows: send(rows, sent, got)[order],
        lambda rows: send(rows[order.argsort()], got, sent),
    ]


def all_to_all_to_experts(
    rows: torch.Tensor, offsets: torch.Tensor, group: str, backward: Sequence[Hop] = ()
) -> torch.Tensor:
    """Dispatches rows. Their gradient comes back the same way, then goes along `backward`."""
    out, back = expert_routes(offsets, group)
    return redistribute(rows, out, backward=[back, *backward])


def all_to_all_from_experts(
    rows: torch.Tensor, offsets: torch.Tensor, group: str, backward: Sequence[Hop] = ()
) -> torch.Tensor:
    out, back = expert_routes(offsets, group)
    return redistribute(rows, back, backward=[out, *backward])
