"""Convolution, pooling and resampling: batch and channels may be split, positions may not."""

import math
import re

from hp_explore.graph.program import Operand
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import is_inexact, letters
from hp_explore.rules.per_rank import LocalCall, extent
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, Splits, product

_WINDOWS = "windows reach across the shards' borders"


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def convolution(call: Bound) -> Rule:
    """Batch, groups and output channels are free; split input channels leave a partial sum."""
    tensor, weight, groups = call.first, call.weight, call.groups
    if not weight.numel:
        raise NoRule("an empty tensor")
    transposed = "transpose" in call.op.name or call.get("transposed")
    places = letters(weight.ndim - 2)
    batch: list[Dim] = ["batch"] if tensor.ndim == weight.ndim else []
    own = (weight.shape[0] // groups, weight.shape[1])
    inner, outer = zip(("inner", "outer"), own if transposed else own[::-1], strict=True)
    inputs, outputs = product(("group", groups), inner), product(("group", groups), outer)
    kernel = [inputs, product(outer)] if transposed else [outputs, product(inner)]
    operands = {
        tensor: [*batch, inputs, *places],
        weight: [*kernel, *[None] * len(places)],
        call.bias: [outputs],
    }

    def adapt(splits: Splits) -> LocalCall | None:
        split = splits.of.get("group")
        return call.replace(groups=extent(groups, split)) if split else None

    because = "each sample and each output channel is computed on its own"
    made = call.rule(operands, [*batch, outputs, *places], because=because)
    made = (
        made.whole(places, _WINDOWS).reduces(["inner"]).multilinear(tensor, weight, plus=call.bias)
    )
    steps = (tensor if transposed else call.result).numel
    return made.adapted(adapt).costing(2 * steps * math.prod(weight.shape[1:]))


def _planes(call: Bound, leading: int, *alike: object) -> Rule:
    """The first `leading` dimensions number planes that are treated one by one."""
    dims = letters(call.first.ndim)
    result = [*dims[:leading], *[None] * (call.result.ndim - leading)]
    because = "each plane is treated on its own"
    made = call.rule(dict.fromkeys((call.first, *alike), dims), result, because=because)
    return made.whole(dims[leading:], _WINDOWS)


def _spatial(call: Bound) -> int:
    found = re.search(r"(\d)d", call.op.name)
    return int(found[1]) if found else 2


@rule(
    *(
        f"{kind}_pool{n}d{suffix}"
        for kind, suffixes in [
            ("avg", [""]),
            ("adaptive_avg", [""]),
            ("_adaptive_avg", [""]),
            ("lp", [""]),
            ("max", ["", "_with_indices"]),
            ("adaptive_max", ["", "_with_indices"]),
        ]
        for suffix in suffixes
        for n in (1, 2, 3)
        if (kind, n) != ("_adaptive_avg", 1)
    ),
    """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d""",
)
def pooling(call: Bound) -> Rule:
    """The batch and the channels may be split."""
    made = _planes(call, call.first.ndim - _spatial(call))
    if "max" in call.op.name and len(call.op.results) == 1:
        return made.linear(call.first, reductions=frozenset({"max"}))
    return made if "max" in call.op.name or "lp" in call.op.name else _averaging(call, made)


def _averaging(call: Bound, made: Rule) -> Rule:
    """An average of integers is rounded, so it is not linear."""
    return made.linear(call.first) if is_inexact(call.first) else made


@rule("max_unpool1d max_unpool2d max_unpool3d")
def unpooling(call: Bound) -> Rule:
    """The batch and the channels may be split."""
    return _planes(call, call.first.ndim - _spatial(call), call.indices).linear(call.first)


@rule("interpolate")
def interpolation(call: Bound) -> Rule:
    """The batch and the channels may be split."""
    return _averaging(call, _planes(call, 2))


@rule("pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle fold col2im")
def shuffle(call: Bound) -> Rule:
    """The batch may be split."""
    name, ndim = call.op.name, call.first.ndim
    leading = 1 if "channel" in name else ndim - 3 if "pixel" in name else ndim - 2
    return _planes(call, leading).linear(call.first)


@rule("grid_sample grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(call: Bound) -> Rule:
    """The batch, the channels and the grid's points may be split."""
    points = letters(call.grid.ndim - 2)
    operands: dict[Operand, list[Dim]] = {
        call.first: ["batch", "channel", *[None] * len(points)],
        call.grid: ["batch", *points, None],
    }
    because = "each point is sampled on its own"
    return call.rule(operands, ["batch", "channel", *points], because=because).linear(call.first)


@rule("affine_grid affine_grid_generator")
def affine_grid(call: Bound) -> Rule:
    """The batch may be split."""
    made = _planes(call, 1).linear(call.op.operands[0])
    return made.adapted(
        lambda splits: call.replace(size=[splits.result_shape()[0], *call.size[1:]])
    )
