"""Comparing shards with an unsharded tensor, within a tolerance for rounding."""

import math
from typing import NamedTuple

import torch

from hp_explore.layout import Layout
from hp_explore.layout.wording import parts_note
from hp_explore.targets.common.reductions import is_inexact
from hp_explore.targets.common.shards import reduced_parts
from hp_explore.targets.ranks import Shards, boxes, local_shapes, take

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5}
_SAMPLED_ELEMENTS = 1024


class Difference(NamedTuple):
    """The largest absolute error. `why` describes a wrong element, or is empty if none is."""

    error: float
    why: str = ""
    rank: int | None = None


def tolerance_of(dtype: torch.dtype) -> float:
    """The relative tolerance, which applies to an element's size plus the median size."""
    if not is_inexact(dtype):
        return 0.0
    return _TOLERANCES.get(dtype.to_real(), 4 * torch.finfo(dtype).eps)


def magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    """Absolute values in a dtype wide enough to work with; 0 for infinities and NaN."""
    return widened(tensor).abs().nan_to_num_(0, 0, 0)


def typical(tensor: torch.Tensor) -> float:
    """The median magnitude of the nonzero elements. A huge value or a mask does not raise it."""
    flat = tensor.flatten()
    sizes = magnitudes(flat[:: flat.numel() // _SAMPLED_ELEMENTS | 1])
    sizes = sizes if sizes.any() else magnitudes(flat)
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    return float(sizes.median()) if sizes.numel() else 0.0


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, detached, as floats of at least 32 bits."""
    tensor = tensor.detach()
    if not is_inexact(tensor.dtype):
        return tensor.double()
    wider = torch.complex64 if tensor.is_complex() else torch.float32
    return tensor if tensor.dtype.to_real().itemsize >= 4 else tensor.to(wider)


def shape_words(shard: torch.Tensor, layout: Layout, size: tuple[int, ...]) -> str:
    text = f"has shape {list(shard.shape)} where the layout {layout} gives {list(size)}."
    return (text + parts_note(layout)).removesuffix(".")


def wrong_shape(shards: Shards, layout: Layout, shape: tuple[int, ...]) -> Difference | None:
    sizes = local_shapes(layout, shape)
    for rank, shard, size in zip(layout.mesh.ranks, shards, sizes, strict=True):
        if shard is not None and shard.shape != size:
            return Difference(math.inf, shape_words(shard, layout, size), rank)
    return None


def malformed(shards: Shards, layout: Layout, want: torch.Tensor) -> Difference | None:
    """The first shard that has the wrong shape or dtype."""
    if all(shard is None for shard in shards):
        return Difference(math.inf, "is on no rank")
    if layout.ndim != want.ndim:
        return Difference(math.inf, f"has {layout.ndim} dimensions, not {want.ndim}")
    if found := wrong_shape(shards, layout, tuple(want.shape)):
        return found
    for rank, shard in zip(layout.mesh.ranks, shards, strict=True):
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
    """Compare every rank, replicas too. `slack` is an absolute tolerance, and `ignored` a mask."""
    if found := malformed(shards, layout, want):
        return found
    want = want.detach()
    held, largest, wrong = boxes(layout, tuple(want.shape)), 0.0, None
    floor = None
    for place, got in reduced_parts(shards, layout):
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
            floor = tolerance * typical(want) + _smallest_step(want.dtype) + slack
        if error > floor:
            beyond = errors > magnitudes(expected) * tolerance + floor
            wrong = (place, got, expected, beyond) if beyond.any() else None
    if wrong is None:
        return Difference(largest)
    return Difference(largest, _example(*wrong[1:]), layout.mesh.ranks[wrong[0]])


def _smallest_step(dtype: torch.dtype) -> float:
    """The absolute tolerance that subnormal numbers need."""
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
