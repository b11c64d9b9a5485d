"""Pending reductions on real tensors: finishing one, and taking a tensor apart into operands."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from hp_explore.errors import LayoutError

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def combine(parts: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    """Reduce `parts` on the device of the first."""
    dtype, device = parts[0].dtype, parts[0].device
    if reduction == "avg":
        # The sum may overflow a narrow dtype where the mean does not.
        wide = torch.promote_types(dtype, torch.float32 if is_inexact(dtype) else torch.int64)
        total = functools.reduce(torch.add, [part.to(device, wide) for part in parts])
        return (total / len(parts) if is_inexact(dtype) else total // len(parts)).to(dtype)
    return functools.reduce(_COMBINE[reduction], [part.to(device) for part in parts])


def neutral(reduction: str | None, dtype: torch.dtype) -> float:
    """The operand that changes nothing."""
    if reduction not in ("max", "min"):
        return 1 if reduction == "prod" else 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def operands_of(
    whole: torch.Tensor, reduction: str, count: int, generator: torch.Generator
) -> list[torch.Tensor]:
    """`count` unequal tensors that `reduction` turns into `whole`, none of which gives it away."""
    if count == 1:
        return [whole]
    if whole.is_complex() and reduction in ("max", "min"):
        raise LayoutError(
            f"Complex numbers have no order, so no {reduction} can be pending on them."
        )
    if whole.is_complex() and reduction != "prod":
        pairs = operands_of(torch.view_as_real(whole.resolve_conj()), reduction, count, generator)
        return [torch.view_as_complex(pair.contiguous()) for pair in pairs]

    # Each element has its own order of the ranks, so no rank always has the special operand.
    order = torch.arange(count).reshape(-1, *[1] * whole.ndim)
    order = (order + torch.randint(count, whole.shape, generator=generator)) % count
    noise = torch.rand(order.shape, generator=generator, dtype=torch.float64)
    order, noise = order.to(whole.device), noise.to(whole.device)
    if reduction == "avg" and not (whole.dtype.is_signed and whole.dtype != torch.bool):
        return [whole] * count
    if whole.dtype == torch.bool or not whole.dtype.is_signed or whole.dtype.itemsize == 1:
        # Too little room to stray from the value without wrapping around.
        other = whole if reduction == "avg" else neutral(reduction, whole.dtype)
        parts = torch.where(order == 0, whole, other).to(whole.dtype)
    elif reduction in ("max", "min"):
        parts = _losers(whole, noise, reduction).where(order != 0, whole)
    elif reduction == "prod":
        parts = _factors(whole, order, noise)
    elif whole.is_floating_point():
        parts = _summands(whole, order, noise)
        if reduction == "avg":
            parts = (parts * count).where((parts * count).isfinite().all(0), whole)
    else:
        offsets = (noise * 9).to(whole.dtype) * _has_room(whole)
        own = whole if reduction == "avg" else whole * (order == 0)
        parts = own + offsets - offsets.roll(1, 0)
    return list(parts.unbind())


def _summands(whole: torch.Tensor, order: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Summands of mixed sign whose sum is exact in any order, so ties and whole numbers survive.

    All but one have the element's sign, are multiples of twice its last place, and overshoot it
    by less than itself. The last takes the excess back. Every partial sum then fits the dtype.
    """
    weights = (0.25 + noise) * (order != 0)
    overshoot = 1.25 + 0.4 * (noise * (order == 0)).sum(0)
    exponent = torch.frexp(whole.double()).exponent
    unit = torch.exp2(exponent.double()) * torch.finfo(whole.dtype).eps
    shares = whole.double() * (weights / weights.sum(0) * overshoot)
    # Rounding the running total keeps the overshoot in bounds however many ranks there are.
    running = (shares.cumsum(0) / unit).round() * unit
    coarse = running.diff(dim=0, prepend=torch.zeros_like(running[:1]))
    parts = coarse.where(order != 0, whole.double() - running[-1]).to(whole.dtype)
    limits = torch.finfo(whole.dtype)
    ordinary = (whole.abs() >= limits.tiny / limits.eps) & (whole.abs() < limits.max / 4)
    if whole.dtype == torch.float16:  # Its small numbers are common, and still lie on the grid.
        ordinary |= (whole.abs() >= limits.tiny) & (whole.abs() < 1)
    return parts.where(ordinary, whole.where(order == 0, -0.0))


def _losers(whole: torch.Tensor, noise: torch.Tensor, reduction: str) -> torch.Tensor:
    if whole.is_floating_point():
        gaps = ((0.25 + 2 * noise) * (whole.abs().nan_to_num(0, 0) + 1)).to(whole.dtype)
    else:
        gaps = (1 + noise * 9).to(whole.dtype) * _has_room(whole)
    parts = whole - gaps if reduction == "max" else whole + gaps
    return parts.where(parts.isfinite(), whole)


def _factors(whole: torch.Tensor, order: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Signs and powers of two that cancel, and the element itself."""
    signs = torch.where(noise < 0.5, -1.0, 1.0)
    factors = signs * signs.roll(1, 0)
    if is_inexact(whole.dtype):
        limits = torch.finfo(whole.dtype)
        ordinary = (whole.abs() > 8 * limits.tiny) & (whole.abs() < limits.max / 8)
        powers = (noise * 64 % 2).floor() * ordinary
        factors = factors * torch.exp2(powers - powers.roll(1, 0))
    factors = factors.to(whole.dtype)
    return factors.where(order != 0, factors * whole)


def _has_room(whole: torch.Tensor) -> torch.Tensor:
    limits = torch.iinfo(whole.dtype)
    return (whole > limits.min // 2) & (whole < limits.max // 2)
