"""Measures collectives among the processes of a job, within nodes and across them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.benchmark.timer import Timer
from hp_explore.cost.hardware import Measurement
from hp_explore.cost.hardware.measurements import KINDS, bus_factor

_GPU_BYTES = (1 << 12, 1 << 16, 1 << 19, 1 << 22, 1 << 24, 1 << 26, 1 << 28, 1 << 30)
_CPU_BYTES = (1 << 12, 1 << 17, 1 << 21)
_SLOW_SECONDS = 0.1  # After a call this long, larger ones are left out.
_ALIGNED = 16  # NCCL is slower on shards that are no multiple of this many bytes.


def group_sizes(world: int, node_size: int) -> list[int]:
    """Choose groups of consecutive ranks: parts of a node, a node, two nodes, and all of them."""
    within = [size for size in (2, 4, 8) if node_size % size == 0]
    sizes = {*within, node_size, 2 * node_size, 8 * node_size, world}
    return sorted(size for size in sizes if size > 1 and world % size == 0)


def measure_collectives(
    timer: Timer, node_size: int, say: Callable[[str], None]
) -> list[Measurement]:
    """Every rank calls this. All groups of one size run at once, as they do in training."""

    def largest(own: float) -> float:
        figure = torch.tensor([own], dtype=torch.float64, device=timer.device)
        dist.all_reduce(figure, dist.ReduceOp.MAX)
        return figure.item()

    # Ranks must make the same calls, so each choice rests on a figure that they share.
    room = -largest(-timer.room(_GPU_BYTES[-1]))
    sizes = [size for size in (_GPU_BYTES if timer.on_gpu else _CPU_BYTES) if size <= room]
    rows, world = [], dist.get_world_size()
    for devices in group_sizes(world, node_size):
        group = dist.group.WORLD if devices == world else dist.new_subgroups(devices)[0]
        for kind in KINDS:
            say(f"{kind} on {devices} devices")
            for size in sizes:
                shard = max(size // devices // _ALIGNED, 1) * _ALIGNED
                seconds = timer.seconds(_collective(kind, shard, group, timer.device), largest)
                sent = shard * devices * bus_factor(kind, devices)
                rows.append(Measurement(kind, devices, shard * devices, sent / seconds))
                if seconds > _SLOW_SECONDS:
                    break
        if devices < world:  # Each of NCCL's groups keeps memory on the GPU.
            dist.destroy_process_group(group)
    return rows


def _collective(kind: str, shard: int, group: Any, device: torch.device) -> Callable[[], object]:
    """Prepare a collective on `shard` bytes for each member. The stream waits for its end."""
    members = dist.get_process_group_ranks(group)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    count = shard // dtype.itemsize
    whole = torch.zeros(count * len(members), dtype=dtype, device=device)
    if kind == "all_reduce":
        return functools.partial(dist.all_reduce, whole, group=group)
    if kind == "all_gather":
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return functools.partial(gather, whole, whole.new_zeros(count), group=group)
    if kind == "reduce_scatter":
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return functools.partial(scatter, whole.new_zeros(count), whole, group=group)
    received = torch.empty_like(whole)
    if kind == "all_to_all":
        return functools.partial(dist.all_to_all_single, received, whole, group=group)
    # Half the group away, so that in a group of several nodes every send leaves its node.
    place, half = members.index(dist.get_rank()), len(members) // 2
    pair = [
        dist.P2POp(dist.isend, whole, members[(place + half) % len(members)], group),
        dist.P2POp(dist.irecv, received, members[place - half], group),
    ]
    return lambda: [work.wait() for work in dist.batch_isend_irecv(pair)]
