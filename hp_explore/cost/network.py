"""The network model: how long a collective takes, given which of its members share a node."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy

from hp_explore.cost.hardware import Hardware
from hp_explore.cost.hardware.measurements import bus_factor
from hp_explore.layout import Axis, Mesh
from hp_explore.layout.split import ways

# Consecutive ranks fall on nodes in a repeating pattern, so the first few nodes suffice.
_DEVICES_LOOKED_AT = 64
# These are fitted to NVIDIA's measurements on four cards; see docs/estimates.md.
_PAIR = 0.84  # Two devices reach this share of the rate of more.
_POINT_TO_POINT = 0.84  # And so do sends, of which an all-to-all is made.
_HALF_RAMP_BYTES = 5.7e6
_HANDSHAKE_HOPS, _HANDSHAKE_BYTES = 7, 59e3  # A larger send waits until its receiver is ready.


def crosses_nodes(mesh: Mesh, axes: Iterable[str], hardware: Hardware) -> bool:
    """Whether some group along `axes` has members in more than one node."""
    group = tuple(map(mesh.axis, axes))
    return _neighbours(mesh, group, hardware.node_size) < ways(group)


@functools.lru_cache(maxsize=1 << 14)
def collective_seconds(
    kind: str, axes: tuple[Axis, ...], mesh: Mesh, hardware: Hardware, sent: float
) -> float:
    """Time a collective in which the busiest device sends `sent` bytes."""
    members, near = ways(axes), _neighbours(mesh, axes, hardware.node_size)
    if members == 1:
        return 0
    seconds = _modelled(kind, members, near, hardware, sent)
    return seconds * _correction(kind, members, near, hardware, sent)


def _modelled(kind: str, members: int, near: int, hardware: Hardware, sent: float) -> float:
    """Time a collective as NCCL runs it, on a group that has `near` members in each node."""
    nodes = math.ceil(members / near)
    link = hardware.link_bandwidth * hardware.link_efficiency
    if hardware.point_to_point:  # Only the links between members carry anything.
        peers = 1 if kind in ("permute", "send") else max(near - 1, 1)
        link *= peers / max(hardware.node_size - 1, 1)
    elif near == 2:
        link *= _PAIR
    network = hardware.network_bandwidth * hardware.network_efficiency
    start = hardware.collective_launch_seconds
    if kind in ("all_to_all", "permute", "send"):
        leaving = (members - near) / (members - 1) if kind == "all_to_all" else float(nodes > 1)
        start += hardware.network_latency if nodes > 1 else 2 * hardware.link_latency
        start += _HANDSHAKE_HOPS * hardware.link_latency * sent / (sent + _HANDSHAKE_BYTES)
        return start + sent * max((1 - leaving) / (link * _POINT_TO_POINT), leaving / network)
    # A ring's latency is linear in its members. Rings leave a node through each member's port.
    latency = (members - nodes) * hardware.link_latency + (nodes - 1) * hardware.network_latency
    if kind == "all_reduce":
        link *= hardware.switch_speedup if near > 4 else 1
        tree = (near - 1) * hardware.link_latency + math.log2(nodes) * hardware.network_latency
        latency = 2 * min(latency, tree)
    rate = link if nodes == 1 else min(link, near * network)
    ramp = hardware.ramp_bytes * sent / (sent + _HALF_RAMP_BYTES) / link
    return start + latency + ramp + sent / rate


def _correction(kind: str, members: int, near: int, hardware: Hardware, sent: float) -> float:
    """Interpolate measured over modelled time, among measurements on as many nodes."""
    ratios = hardware.collectives and _ratios(kind, members > near, hardware)
    if not ratios:
        return 1
    return _between([(count, _between(points, sent)) for count, points in ratios.items()], members)


@functools.lru_cache(maxsize=64)
def _ratios(kind: str, crosses: bool, hardware: Hardware) -> dict[int, list[tuple[float, float]]]:
    """For each number of devices, list the bytes sent with measured over modelled time."""
    size = hardware.node_size
    ratios = defaultdict(list)
    for measured, devices, whole, bus_bandwidth in hardware.collectives:
        if measured == kind and (devices > size) == crosses:
            sent = whole * bus_factor(kind, devices)
            modelled = _modelled(kind, devices, min(devices, size), hardware, sent)
            ratios[devices].append((sent, sent / bus_bandwidth / modelled))
    return ratios


def _between(points: list[tuple[float, float]], at: float) -> float:
    """Interpolate on logarithmic scales. Beyond the ends, the nearest point holds."""
    return math.exp(numpy.interp(math.log(max(at, 1)), *numpy.log(points).T))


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
