"""Whether shards are a given tensor, to within what rounding explains."""

import math
from typing import NamedTuple

import torch

from hp_explore.layout import Layout
from hp_explore.targets.common.reductions import is_inexact
from hp_explore.targets.common.shards import finished
from hp_explore.targets.ranks import Shards, boxes, local_shapes, take

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5}
_SAMPLED_ELEMENTS = 1024


class Difference(NamedTuple):
    """`error` is the largest absolute difference; `why` is empty if the shards agree."""

    error: float
    why: str = ""
    rank: int | None = None


def tolerance_of(dtype: torch.dtype) -> float:
    """The share of an element's size, plus that of a typical one, by which it may differ."""
    if not is_inexact(dtype):
        return 0.0
    return _TOLERANCES.get(dtype.to_real(), 4 * torch.finfo(dtype).eps)


def magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    """Absolute values in a dtype wide enough to work with; 0 for infinities and NaN."""
    return widened(tensor).abs().nan_to_num_(0, 0, 0)


def typical(sizes: torch.Tensor) -> float:
    """The median of the sizes that are not 0. One huge value, or a mask, must not hide errors."""
    flat = sizes.flatten()
    sample = flat[:: flat.numel() // _SAMPLED_ELEMENTS | 1]
    sample = sample if sample.any() else flat
    sample = sample[(sample > 0) & (sample < 1e30)]
    return float(sample.median()) if sample.numel() else 0.0


def widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if not is_inexact(tensor.dtype):
        return tensor.double()
    return tensor if tensor.dtype.to_real().itemsize >= 4 else tensor.to(_wider(tensor.dtype))


def _wider(dtype: torch.dtype) -> torch.dtype:
    return torch.complex64 if dtype.is_complex else torch.float32


def malformed(shards: Shards, layout: Layout, want: torch.Tensor) -> Difference | None:
    """The first shard that has the wrong shape or dtype."""
    if all(shard is None for shard in shards):
        return Difference(math.inf, "is on no rank")
    if layout.ndim != want.ndim:
        return Difference(math.inf, f"has {layout.ndim} dimensions, not {want.ndim}")
    sizes = local_shapes(layout, tuple(want.shape))
    for rank, shard, size in zip(layout.mesh.ranks, shards, sizes, strict=True):
        if shard is not None and shard.shape != size:
            why = f"has shape {list(shard.shape)} where {layout} gives {list(size)}"
            return Difference(math.inf, why, rank)
        if shard is not None and shard.dtype != want.dtype:
            return Difference(math.inf, f"is {shard.dtype}, not {want.dtype}", rank)
    return None


def difference(
    shards: Shards,
    layout: Layout,
    want: torch.Tensor,
    tolerance: float,
    slack: float = 0.0,
    ignored: torch.Tensor | None = None,
) -> Difference:
    """Compare every rank, copies too. `slack` is an absolute allowance, and `ignored` a mask."""
    if found := malformed(shards, layout, want):
        return found
    want = want.detach()
    held, largest, wrong = boxes(layout, tuple(want.shape)), 0.0, None
    floor = None
    for place, got in finished(shards, layout):
        expected = take(want, held[place])
        got = got.to(want.device)
        if want.dtype == torch.complex32:  # It has no `equal`.
            got, expected = widened(got), widened(expected)
        if ignored is not None:
            got = expected.where(take(ignored, held[place]), got)
        if torch.equal(got, expected):
            continue
        errors = (widened(got) - widened(expected)).abs()
        error = float(errors.max())
        if math.isnan(error):
            agree = (got == expected) | (got.isnan() & expected.isnan())
            errors = errors.nan_to_num(math.inf, math.inf).masked_fill(agree, 0)
            error = float(errors.max())
        largest = max(largest, error)
        if wrong is not None:
            continue
        if not is_inexact(want.dtype):
            wrong = (place, got, expected, got != expected)
            continue
        if floor is None:
            floor = tolerance * typical_of(want) + _smallest_step(want.dtype) + slack
        if error > floor:
            beyond = errors > magnitudes(expected) * tolerance + floor
            wrong = (place, got, expected, beyond) if beyond.any() else None
    if wrong is None:
        return Difference(largest)
    return Difference(largest, _example(*wrong[1:]), layout.mesh.ranks[wrong[0]])


def typical_of(tensor: torch.Tensor) -> float:
    flat = tensor.flatten()
    sample = flat[:: flat.numel() // _SAMPLED_ELEMENTS | 1]
    return typical(magnitudes(sample)) or typical(magnitudes(flat))


def _smallest_step(dtype: torch.dtype) -> float:
    """Below the normal numbers, rounding is absolute."""
    limits = torch.finfo(dtype)
    return 4 * limits.tiny * limits.eps


def _example(got: torch.Tensor, want: torch.Tensor, beyond: torch.Tensor) -> str:
    first = tuple(beyond.nonzero()[0].tolist())
    numbers = [tensor[first].item() for tensor in (got, want)]
    mine, true = (f"{n:.8g}" if is_inexact(want.dtype) else str(n) for n in numbers)
    if not first:
        return f"is {mine} where the unsharded value is {true}"
    return (
        f"differs in {int(beyond.sum())} of {beyond.numel()} elements: at {list(first)} of its "
        f"shard it is {mine} where the unsharded value is {true}"
    )
