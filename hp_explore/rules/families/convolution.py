"""Convolution, pooling and resampling: batch and channels may be split, and often positions."""

import math
import re
from typing import Any

from hp_explore.graph.program import Operand
from hp_explore.layout.split import Blocks, Split, is_even
from hp_explore.rules import kernels
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import is_inexact, letters
from hp_explore.rules.per_rank import LocalCall, extent
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, Splits, product
from hp_explore.rules.windows import Window, per_dimension, sliding, spreading, with_halos

_WINDOWS = "windows reach across the shards' borders"


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def convolution(call: Bound) -> Rule:
    """Batch, groups and output channels are free; split input channels leave a partial sum.

    Where the stride divides the size, split positions borrow their neighbours' border rows.
    """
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

    def changes(splits: Splits) -> dict[str, Any]:
        split = splits.of.get("group")
        return {"groups": extent(groups, split)} if split else {}

    because = "each sample and each output channel is computed on its own"
    made = call.rule(operands, [*batch, outputs, *places], because=because)
    made = made.reduces(["inner"]).multilinear(tensor, weight, plus=call.bias)
    made = made.costing(
        2 * (tensor if transposed else call.result).numel * math.prod(weight.shape[1:])
    )
    stride, dilation = (per_dimension(call.get(x), len(places)) for x in ("stride", "dilation"))
    kernel_size = [(n - 1) * gap + 1 for n, gap in zip(weight.shape[2:], dilation, strict=True)]
    padding = call.padding
    if padding == "same" and all(size % 2 for size in kernel_size):
        padding = [size // 2 for size in kernel_size]
    if padding == "same":
        made = made.whole(places, _WINDOWS)
        return made.adapted(lambda splits: call.replace(**x) if (x := changes(splits)) else None)
    padding = per_dimension(0 if padding == "valid" else padding, len(places))
    return (spreading if transposed else sliding)(call, made, kernel_size, stride, padding, changes)


def _with_places(call: Bound) -> Rule:
    dims = letters(call.first.ndim)
    return call.rule({call.first: dims}, dims, because="each window is treated on its own")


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
    """The batch and the channels may be split; with a fixed window, the positions too."""
    name, count = call.op.name, _spatial(call)
    has_one_result = len(call.op.results) == 1
    is_fixed = name.startswith(("avg", "max")) and has_one_result and not call.ceil_mode
    made = _with_places(call) if is_fixed else _planes(call, call.first.ndim - count)
    if "max" in name and has_one_result:
        made = made.linear(call.first, reductions=frozenset({"max"}))
    elif "max" not in name and "lp" not in name:
        made = _averaging(call, made)
    if not is_fixed:
        return made
    sizes, padding = (per_dimension(each, count) for each in (call.kernel_size, call.padding))
    gaps = per_dimension(call.get("dilation", default=1), count)
    kernel = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True)]
    fill = -math.inf if "max" in name else 0 if call.count_include_pad else None
    stride = per_dimension(call.stride or sizes, count)
    return sliding(
        call, made, kernel, stride, padding, fill=fill if is_inexact(call.first) else None
    )


def _averaging(call: Bound, made: Rule) -> Rule:
    """An average of integers is rounded, so it is not linear."""
    return made.linear(call.first) if is_inexact(call.first) else made


@rule("max_unpool1d max_unpool2d max_unpool3d")
def unpooling(call: Bound) -> Rule:
    """The batch and the channels may be split."""
    return _planes(call, call.first.ndim - _spatial(call), call.indices).linear(call.first)


@rule("interpolate")
def interpolation(call: Bound) -> Rule:
    """The batch and the channels may be split; the positions too, if scaled by a power of two."""
    before, after = call.first.shape[2:], call.result.shape[2:]
    factors = [new // max(old, 1) for old, new in zip(before, after, strict=True)]
    scale = call.scale_factor
    given = (
        factors
        if scale is None
        else [scale] * len(before)
        if isinstance(scale, int | float)
        else list(scale)
    )
    # torch finds a row's source in floating point, which is exact for powers of two.
    repeats = all(
        n in (1, 2, 4, 8, 16) and old * n == new
        for n, old, new in zip(factors, before, after, strict=True)
    )
    is_shifted = call.align_corners or call.antialias or call.mode in ("area", "lanczos")
    if is_shifted or not repeats or given != factors:
        return _averaging(call, _planes(call, 2))
    made = _averaging(call, _with_places(call))
    if not call.mode.startswith("nearest"):
        reach = 2 if call.mode == "bicubic" else 1
        windows = [Window(dim, reach, reach) for dim in range(2, call.first.ndim)]

        def then(window: Window, splits: Splits) -> LocalCall:
            arguments = (call.first, window.dim, reach, factors, call.mode)
            return LocalCall(kernels.interpolate_with_halo, arguments)

        return with_halos(call, made, 2, windows, then, "replicate")
    sizes = {str(dim): size for dim, size in zip(made.results[0][2:], before, strict=True)}
    made = made.only_if(
        lambda splits: all(_is_plain(n, splits.get(x, ())) for x, n in sizes.items())
    )
    if scale is not None:
        return made
    return made.adapted(lambda splits: call.replace(size=splits.result_shape()[2:]))


def _is_plain(size: int, split: Split) -> bool:
    return is_even(size, split) and not any(isinstance(x, Blocks) and x.sizes for x in split)


@rule("pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle fold col2im")
def shuffle(call: Bound) -> Rule:
    """The batch may be split, and the positions of a pixel shuffle."""
    name, ndim = call.op.name, call.first.ndim
    if "pixel" in name and call.first.numel:
        dims = letters(ndim)
        few, many = sorted((call.first.shape[-2:], call.result.shape[-2:]))
        coarse: list[Dim] = [
            *dims[:-3],
            None,
            *map(product, zip(map(str, dims[-2:]), few, strict=True)),
        ]
        fine = coarse[:-2] + [
            product((str(dim), n), (f"{dim}_in", m // n))
            for dim, n, m in zip(dims[-2:], few, many, strict=True)
        ]
        given, made = (fine, coarse) if "unshuffle" in name else (coarse, fine)
        because = "each pixel and the square that it stands for lie on one rank"
        return call.rule({call.first: given}, made, because=because).linear(call.first)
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
