"""Collectives between tensors in one process. Data moves only within a hop's groups."""

import functools
import math
from typing import NamedTuple

import torch

from hp_explore.layout import Hop
from hp_explore.targets.common.reductions import combine, neutral
from hp_explore.targets.ranks import Box, Shards, boxes, groups, local_shapes, put, take


class BrokenHop(Exception):
    """A collective cannot give a rank the part that its target layout names."""


class ShardPart(NamedTuple):
    """A part of the sender's shard and its place in the receiver's, both in local indices."""

    sender: int
    read: Box
    write: Box

    @property
    def elements(self) -> int:
        return math.prod(sum(map(len, ranges)) for ranges in self.read)


def perform(hop: Hop, shards: Shards, shape: tuple[int, ...]) -> Shards:
    """The shards in `hop.target`. Ranks that hold nothing take no part."""
    received: Shards = [None] * len(shards)
    wanted, sizes = boxes(hop.target, shape), local_shapes(hop.target, shape)
    incoming = transfers(hop, shape)
    is_replicated = hop.kind in ("all_reduce", "all_gather")
    for group in groups(hop.source.mesh, hop.axes):
        held = {place: shard for place in group if (shard := shards[place]) is not None}
        made: dict[tuple[Box, torch.device], torch.Tensor] = {}
        for place, own in held.items():
            key = (wanted[place], own.device)
            if not is_replicated or key not in made:
                made[key] = _receive(hop, incoming[place], held, own, sizes[place])
            received[place] = made[key].detach()
    return received


def _receive(
    hop: Hop,
    incoming: tuple[ShardPart, ...],
    held: dict[int, torch.Tensor],
    own: torch.Tensor,
    size: tuple[int, ...],
) -> torch.Tensor:
    parts = [take(held[transfer.sender], transfer.read) for transfer in incoming]
    if hop.kind == "pend":
        result = own.new_full(size, neutral(hop.reduction, own.dtype))
    elif hop.reduction and parts:
        return combine([part.to(own.device) for part in parts], hop.reduction).contiguous()
    else:
        result = own.new_empty(size)
    for transfer, part in zip(incoming, parts, strict=True):
        put(result, transfer.write, part)
    return result


@functools.lru_cache(maxsize=512)
def transfers(hop: Hop, shape: tuple[int, ...]) -> dict[int, tuple[ShardPart, ...]]:
    """The parts that each rank receives, by place. Some may come from the rank itself."""
    mesh = hop.source.mesh
    holds, wants = boxes(hop.source, shape), boxes(hop.target, shape)
    sizes = local_shapes(hop.target, shape)
    between = functools.cache(_common)
    result = {}
    for group in groups(mesh, hop.axes):
        for place in group:
            senders = _senders(hop, place, group, holds)
            found = [ShardPart(sender, *between(holds[sender], wants[place])) for sender in senders]
            result[place] = tuple(transfer for transfer in found if transfer.elements)
            expected = math.prod(sizes[place]) * (len(group) if hop.reduction else 1)
            if hop.kind != "pend" and sum(transfer.elements for transfer in found) != expected:
                raise BrokenHop(
                    f"the {hop.kind} from {hop.source} to {hop.target} does not give rank "
                    f"{mesh.ranks[place]} exactly its part of {list(shape)}"
                )
    return result


def _senders(
    hop: Hop, place: int, group: tuple[int, ...], holds: tuple[Box, ...]
) -> tuple[int, ...]:
    if hop.kind == "permute":
        ranks = hop.source.mesh.ranks
        return (ranks.index(hop.sender(ranks[place])),)
    if hop.kind == "pend" and hop.reduction in ("sum", "prod"):
        # Replicas would count several times, so the first one alone contributes.
        first = next(member for member in group if holds[member] == holds[place])
        return (place,) if first == place else ()
    return group if hop.communicates else (place,)


def _common(source: Box, target: Box) -> tuple[Box, Box]:
    """The elements that both boxes have, as local indices of each."""
    pairs = [_common_ranges(*dim) for dim in zip(source, target, strict=True)]
    return tuple(read for read, _ in pairs), tuple(write for _, write in pairs)


def _common_ranges(
    source: tuple[range, ...], target: tuple[range, ...]
) -> tuple[tuple[range, ...], tuple[range, ...]]:
    read, write = [], []
    one = other = source_offset = target_offset = 0
    while one < len(source) and other < len(target):
        held, wanted = source[one], target[other]
        start, stop = max(held.start, wanted.start), min(held.stop, wanted.stop)
        if start < stop:
            shift = source_offset - held.start
            read.append(range(start + shift, stop + shift))
            shift = target_offset - wanted.start
            write.append(range(start + shift, stop + shift))
        if held.stop <= wanted.stop:
            one, source_offset = one + 1, source_offset + len(held)
        else:
            other, target_offset = other + 1, target_offset + len(wanted)
    return tuple(read), tuple(write)
