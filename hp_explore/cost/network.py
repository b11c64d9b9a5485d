"""The network model: how long a collective takes, given which of its members share a node."""

import functools
import math
from collections import Counter
from collections.abc import Iterable

from hp_explore.cost.hardware import Hardware
from hp_explore.layout import Axis, Mesh
from hp_explore.layout.split import ways

# Consecutive ranks fall on nodes in a repeating pattern, so the first few nodes suffice.
_DEVICES_LOOKED_AT = 64


def crosses_nodes(mesh: Mesh, axes: Iterable[str], hardware: Hardware) -> bool:
    """Whether some group along `axes` has members in more than one node."""
    group = tuple(map(mesh.axis, axes))
    return _neighbours(mesh, group, hardware.node_size) < ways(group)


@functools.lru_cache(maxsize=4096)
def alpha_beta(
    kind: str, axes: tuple[Axis, ...], mesh: Mesh, hardware: Hardware
) -> tuple[float, float]:
    """Seconds to start a collective, and seconds for each byte that its busiest device sends."""
    members = ways(axes)
    near = _neighbours(mesh, axes, hardware.node_size)
    nodes = math.ceil(members / near)
    if kind in ("permute", "send"):
        if nodes == 1:
            return hardware.launch_seconds + hardware.link_latency, 1 / hardware.link_bandwidth
        return hardware.launch_seconds + hardware.network_latency, 1 / hardware.network_bandwidth
    if nodes == 1:
        leaving = 0.0
    elif kind == "all_to_all":
        leaving = (members - near) / (members - 1)
    else:
        # What a node needs enters it once, and its members share that among their own ports.
        leaving = min(1, (nodes - 1) / nodes / near * members / (members - 1))
    per_byte = max((1 - leaving) / hardware.link_bandwidth, leaving / hardware.network_bandwidth)
    latency = math.log2(near) * hardware.link_latency + math.log2(nodes) * hardware.network_latency
    return hardware.launch_seconds + latency * (2 if kind == "all_reduce" else 1), per_byte


@functools.lru_cache(maxsize=1024)
def _neighbours(mesh: Mesh, axes: tuple[Axis, ...], node_size: int) -> int:
    """The fewest members that a group along `axes` has in one of its nodes."""
    strides, stride = {}, 1
    for name, size in reversed(list(mesh.shape.items())):
        strides[name], stride = stride, stride * size
    steps = [(strides[axis.name] * axis.stride, axis.size) for axis in axes]
    ranks = mesh.ranks
    if isinstance(ranks, range):
        span = max((step * size for step, size in steps), default=1)
        if mesh.size <= node_size or node_size % span == 0:
            return ways(axes)
        ranks = ranks[: node_size * max(2, _DEVICES_LOOKED_AT // node_size)]
    together = Counter(
        (rank // node_size, place - sum(place // step % size * step for step, size in steps))
        for place, rank in enumerate(ranks)
    )
    return min(together.values())
