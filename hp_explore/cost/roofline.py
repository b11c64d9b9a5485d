"""The time and the bytes of one local call, on the rank with the largest shards."""

import functools
import math
from typing import NamedTuple

import torch

from hp_explore.cost.attended import SDPA, VARLEN
from hp_explore.cost.kernels import ATTENTION_BACKWARD, Device
from hp_explore.cost.saved_tensors import SavedTensors, is_fused_attention
from hp_explore.graph.program import Op, TensorType
from hp_explore.layout import Layout
from hp_explore.layout.split import ZIGZAG, Split, in_equal_pieces, ways
from hp_explore.rules import Rule
from hp_explore.rules.binding import Bound

# These read no more of a tensor than they give.
_LOOKUPS = frozenset({"embedding", "gather", "getitem", "index", "index_select", "take"})
_LARGEST_FLASH_HEAD = 128  # As in `ring.flash_kernels`.
_SOFTMAX_PASSES = 10  # Over a block's scores, to scale, mask, shift, exponentiate and sum.


class Work(NamedTuple):
    """The cost of a call on one microbatch. Tensors are numbered as its operands and results."""

    saved: SavedTensors
    sizes: tuple[float, ...]  # Bytes.
    forward: float = 0  # Seconds.
    input_gradient: float = 0
    weight_gradient: float = 0
    launches: bool = False  # Whether the host starts a kernel for it.
    kept: tuple[int, ...] = ()  # The tensors that are saved for backward,
    internal: float = 0  # and the bytes that are saved beside them.
    gradients: float = 0  # Bytes of the gradients that backward holds here, but for weights'.

    @property
    def backward(self) -> float:
        return self.input_gradient + self.weight_gradient


class Fused(NamedTuple):
    """A call's part in a fused kernel."""

    in_memory: tuple[int, ...]  # The tensors that it reads or writes for the kernel.
    saves_inputs: bool
    is_last: bool


@functools.lru_cache(maxsize=4096)
def shard_elements(shape: tuple[int, ...], layout: Layout) -> int:
    return math.prod(layout.local_shape(shape))


def shard_bytes(tensor: TensorType, layout: Layout) -> int:
    return shard_elements(tensor.shape, layout) * tensor.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def work_of(
    rule: Rule,
    saved: SavedTensors,
    layouts: tuple[Layout, ...],
    shards: int,
    device: Device,
    microbatches: int = 1,
    unbatched: tuple[int, ...] = (),
    fused: Fused | None = None,
    attended: float = 1,
) -> Work:
    """Price a call whose work is split into `shards`, given its tensors' `layouts`.

    The tensors in `unbatched`, such as weights, are as large for a microbatch as for the batch.
    Attention computes the share `attended` of its pairs of tokens.
    """
    op, count = saved.op, len(saved.op.operands)
    tensors = op.operands + op.results
    sizes = tuple(
        shard_bytes(tensor, layout) / (1 if index in unbatched else microbatches)
        for index, (tensor, layout) in enumerate(zip(tensors, layouts, strict=True))
    )
    shares = [
        size / (tensor.numel * tensor.dtype.itemsize) if size else 0
        for size, tensor in zip(sizes, tensors, strict=True)
    ]
    # Uneven shards leave the first rank more than its part.
    excess = (
        shard_elements(t.shape, at) * ways(at.split_axes) / (t.numel or 1)
        for t, at in zip(tensors, layouts, strict=True)
        if not (rule.flops and t.ndim == 1 < op.results[0].ndim)  # A bias, or experts' offsets.
    )
    share = max(excess) / shards / (1 if count in unbatched else microbatches)
    internal = sum(size * (share if at is None else shares[at]) for size, at in saved.internal)
    if None not in saved.views and not saved.indices and not internal:
        return Work(saved, sizes)

    moved = [0 if index in rule.shape_only else size for index, size in enumerate(sizes)]
    if op.name in _LOOKUPS:
        moved[:count] = [min(size, sum(sizes[count:])) for size in moved[:count]]
    kept = saved.indices
    if fused:
        moved = [size if index in fused.in_memory else 0 for index, size in enumerate(moved)]
        inputs = [index for index in fused.in_memory if index < count]
        kept = tuple(inputs if fused.saves_inputs else [at for at in kept if at < count])
        internal *= op.random  # A dropout mask cannot be computed again.
    flowing = [i for i, each in enumerate(tensors) if each.requires_grad and moved[i]]
    gradients = sum(sizes[index] for index in flowing if index not in unbatched)
    work = Work(saved, sizes, launches=not fused or fused.is_last, kept=kept, internal=internal)
    if op.name == SDPA and ways(layouts[1].dims[-2]) > 1:
        # Only a ring has its keys sharded.
        return _ring(work._replace(gradients=gradients), rule, layouts, share, attended, device)
    if is_fused_attention(op):
        return _attention(
            work._replace(gradients=gradients), rule, layouts, share, attended, device
        )
    # Backward goes through what was saved beside the tensors, such as a log-softmax, too.
    work = work._replace(gradients=gradients + (0 if op.random else internal))
    if rule.flops:
        return _product(work, rule, rule.flops * share, unbatched, device)
    backward = internal + sum(sizes[index] for index in flowing) + sum(moved[at] for at in kept)
    return work._replace(
        forward=device.pointwise(sum(moved) + internal, work.launches),
        input_gradient=device.pointwise(backward, work.launches),
    )


def _product(
    work: Work, rule: Rule, flops: float, unbatched: tuple[int, ...], device: Device
) -> Work:
    """Each factor's gradient is one more product of the same size. A bias's gradient is a sum."""
    op, sizes = work.saved.op, work.sizes
    factors = [each for each in op.operands if each.index not in rule.addends]
    dtype, traffic = factors[0].dtype, sum(sizes) + work.internal
    if len(factors) != 2:  # A recurrent layer, or attention that no fused kernel takes.
        forward = device.product(flops, traffic, dtype)
        return work._replace(forward=forward, input_gradient=2 * forward)
    left, right = (sizes[each.index] / dtype.itemsize for each in factors)
    result = sizes[len(op.operands)] / dtype.itemsize
    casting = 0.0
    if device.fp8 and dtype.itemsize == 2 and any(each.index in unbatched for each in factors):
        # Each tensor is read for its largest value, read again, and written in 8 bits.
        dtype, casting = torch.float8_e4m3fn, device.memory_seconds(5 * (left + right + result)) / 3
    gradients = [0.0, 0.0]  # Of inputs, and of weights.
    for factor, elements in zip(
        factors, [(result, right, left), (left, result, right)], strict=True
    ):
        if factor.requires_grad:
            seconds = casting + device.product(flops, traffic, dtype, elements)
            gradients[factor.index in unbatched] += seconds
    if any(op.operands[index].requires_grad for index in rule.addends):
        gradients[1] += device.pointwise(sizes[len(op.operands)])
    forward = casting + device.product(flops, traffic, dtype, (left, right, result))
    return work._replace(forward=forward, input_gradient=gradients[0], weight_gradient=gradients[1])


def _attention(
    work: Work,
    rule: Rule,
    layouts: tuple[Layout, ...],
    share: float,
    attended: float,
    device: Device,
) -> Work:
    op: Op = work.saved.op
    query, bound = op.operands[0], Bound(op)
    keys = bound.max_k if op.name == VARLEN else op.operands[1].shape[2]
    flops, internal = rule.flops * attended * share, work.internal
    if op.name == SDPA and bound.is_causal and ways(split := layouts[0].dims[2]) > 1:
        if query.shape[2] == keys and in_equal_pieces(keys, split) and not op.random:
            flops = rule.flops * share * _causal_share(split)
        else:  # The queries need a mask that says where they stand, and nothing is skipped.
            flops = rule.flops * share
            internal += layouts[0].local_shape(query.shape)[2] * keys * query.dtype.itemsize
            if Bound(op).get("enable_gqa"):  # With a mask, it takes the kernel that saves scores.
                internal += work.sizes[0] / query.dtype.itemsize / query.shape[3] * keys * 4
    forward = device.attention(
        flops, sum(work.sizes) + internal, query.dtype, query.shape[-1], keys
    )
    return work._replace(
        forward=forward, input_gradient=ATTENTION_BACKWARD * forward, internal=internal
    )


def _causal_share(split: Split) -> float:
    """The share of its pairs of tokens that the busiest rank computes under a causal mask."""
    return 1 / 2 if ZIGZAG in split else 1 - 1 / (2 * ways(split))


def _ring(
    work: Work,
    rule: Rule,
    layouts: tuple[Layout, ...],
    share: float,
    attended: float,
    device: Device,
) -> Work:
    """One kernel for each rank's keys. It saves its operands, its result and two numbers a row."""
    op, split, sizes = work.saved.op, layouts[1].dims[2], work.sizes
    query, key, value = op.operands[:3]
    ranks, keys = ways(split), key.shape[2] // ways(split)
    flops = rule.flops * share * (_causal_share(split) if Bound(op).get("is_causal") else attended)
    rows = sizes[0] / query.dtype.itemsize / query.shape[3]
    block = device.attention(flops / ranks, sum(sizes), query.dtype, query.shape[3], keys)
    same_size = query.shape[3] == value.shape[3] <= _LARGEST_FLASH_HEAD
    if (len(op.operands) > 3 and attended == 1) or query.dtype.itemsize != 2 or not same_size:
        # No fused kernel gives the log-sum-exp here, so the scores go through memory in float32.
        scores = 4 * rows * keys
        block = device.product(flops / ranks, 2 * scores, torch.float32)
        block += device.pointwise(_SOFTMAX_PASSES * scores)
    merging = device.pointwise(3 * 4 * rows * value.shape[3])  # Of the results, in float32.
    return work._replace(
        forward=ranks * (block + merging),
        input_gradient=ranks * (ATTENTION_BACKWARD * block + merging),
        kept=tuple(range(len(sizes))),
        internal=2 * 4 * rows,
    )
