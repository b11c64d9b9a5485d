"""The all-to-all that takes rows to the ranks that have their experts, and back."""

import torch

from hp_explore.layout import Hop
from hp_explore.rules.kernels import expert_traffic
from hp_explore.targets.ranks import Shards, groups


def dispatch(hop: Hop, shards: Shards, offsets: Shards, to_experts: bool) -> Shards:
    received: Shards = [None] * len(shards)
    for group in groups(hop.source.mesh, hop.axes):
        held = [(place, rows) for place in group if (rows := shards[place]) is not None]
        tables = [table for place, _ in held if (table := offsets[place]) is not None]
        traffic = [expert_traffic(table, len(group), at) for at, table in enumerate(tables)]
        pieces = [
            rows.split(sent) if to_experts else rows[order.argsort()].split(got)
            for (_, rows), (sent, got, order) in zip(held, traffic, strict=True)
        ]
        for at, (place, own) in enumerate(held):
            arrived = torch.cat([sender[at].to(own.device) for sender in pieces])
            received[place] = arrived[traffic[at][2]] if to_experts else arrived
    return received
