"""The roofline model: the time and bytes of one local call, on the rank with the largest shards."""

import functools
import math
from typing import NamedTuple

from hp_explore.cost.hardware import Hardware
from hp_explore.cost.saved_tensors import SavedTensors, is_fused_attention
from hp_explore.graph.program import Op, TensorType
from hp_explore.layout import Layout
from hp_explore.layout.split import ways
from hp_explore.rules import Rule
from hp_explore.rules.binding import Bound

# These read no more of a tensor than they return.
_LOOKUPS = frozenset({"embedding", "gather", "getitem", "index", "index_select", "take"})


class Work(NamedTuple):
    saved: SavedTensors
    forward: float  # Seconds, for all microbatches together.
    backward: float
    sizes: tuple[int, ...]  # Bytes of each operand and result.
    internal: int  # Bytes of the other tensors that autograd saves.
    gradients: int  # Bytes of the activation gradients that backward holds at this call.


@functools.lru_cache(maxsize=4096)
def _elements(shape: tuple[int, ...], layout: Layout) -> int:
    return math.prod(layout.local_shape(shape))


def shard_bytes(tensor: TensorType, layout: Layout) -> int:
    return _elements(tensor.shape, layout) * tensor.dtype.itemsize


@functools.lru_cache(maxsize=1024)  # An edit to a plan leaves most calls as they were.
def work_of(
    rule: Rule,
    saved: SavedTensors,
    layouts: tuple[Layout, ...],
    shards: int,
    hardware: Hardware,
    microbatches: int,
    weights: tuple[int, ...],
) -> Work:
    """Estimate one call, given its operands' and results' `layouts` and its number of `shards`.

    The operands numbered in `weights` are read again for each microbatch.
    """
    op = saved.op
    tensors, count = op.operands + op.results, len(op.operands)
    sizes = tuple(map(shard_bytes, tensors, layouts))
    shares = [
        size / (tensor.numel * tensor.dtype.itemsize) if size else 0
        for size, tensor in zip(sizes, tensors, strict=True)
    ]
    # Uneven shards leave the first rank more than its part.
    excess = [share * ways(at.split_axes) for share, at in zip(shares, layouts, strict=True)]
    share = max(excess) / shards
    internal = sum(size * (share if at is None else shares[at]) for size, at in saved.internal)
    if None not in saved.views and not saved.indices and not internal:
        return Work(saved, 0, 0, sizes, 0, 0)

    flops = rule.flops * share
    if is_fused_attention(op) and Bound(op).get("is_causal"):
        if ways(layouts[0].dims[2]) == 1:
            flops /= 2
        else:
            # Sharded queries need an explicit mask, so the kernel skips nothing.
            rows = layouts[0].local_shape(op.operands[0].shape)[2]
            internal += rows * op.operands[1].shape[2] * op.operands[0].dtype.itemsize
    made = sum(sizes[count:])
    read = [0 if index in rule.shape_only else size for index, size in enumerate(sizes[:count])]
    if op.name in _LOOKUPS:
        read = [min(size, made) for size in read]
    else:
        read = [size * (microbatches if i in weights else 1) for i, size in enumerate(read)]
    arithmetic = flops / _rate(op, hardware)
    launches = hardware.launch_seconds * microbatches
    forward = launches + max(arithmetic, (sum(read) + made) / hardware.memory_bandwidth)

    differentiable = [each.index for each in op.operands if each.requires_grad]
    traffic = made + internal + sum(max(sizes[index], read[index]) for index in differentiable)
    traffic += sum(read[index] if index < count else sizes[index] for index in saved.indices)
    # Each factor's gradient is one more matmul of the same size; a bias needs none.
    products = min(2, sum(index not in rule.addends for index in differentiable))
    backward = launches + max(products * arithmetic, traffic / hardware.memory_bandwidth)
    gradients = sum(
        sizes[i] for i, each in enumerate(tensors) if each.requires_grad and i not in weights
    )
    return Work(saved, forward, backward, sizes, math.ceil(internal), gradients)


def _rate(op: Op, hardware: Hardware) -> float:
    """FLOP/s for this operator. Tensor cores do half as much on values twice as wide."""
    width = max((each.dtype.itemsize for each in op.operands[:2]), default=2)
    return hardware.flops * hardware.efficiency * 2 / width
