"""Partial reductions on real tensors: reducing them, and making random partials of a tensor."""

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
    """The reduction's neutral element."""
    if reduction not in ("max", "min"):
        return 1 if reduction == "prod" else 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def random_partials(
    target: torch.Tensor, reduction: str, count: int, generator: torch.Generator
) -> list[torch.Tensor]:
    """`count` unequal tensors that `reduction` turns into `target`. None alone reveals it."""
    if count == 1:
        return [target]
    if target.is_complex() and reduction in ("max", "min"):
        raise LayoutError(f"Complex numbers have no order, so they have no partial {reduction}.")
    if target.is_complex() and reduction != "prod":
        pairs = random_partials(
            torch.view_as_real(target.resolve_conj()), reduction, count, generator
        )
        return [torch.view_as_complex(pair.contiguous()) for pair in pairs]

    # Each element has its own order of the ranks, so no rank always has the special operand.
    order = torch.arange(count).reshape(-1, *[1] * target.ndim)
    order = (order + torch.randint(count, target.shape, generator=generator)) % count
    noise = torch.rand(order.shape, generator=generator, dtype=torch.float64)
    order, noise = order.to(target.device), noise.to(target.device)
    if reduction == "avg" and not (target.dtype.is_signed and target.dtype != torch.bool):
        return [target] * count
    if target.dtype == torch.bool or not target.dtype.is_signed or target.dtype.itemsize == 1:
        # Too little room to stray from the value without wrapping around.
        other = target if reduction == "avg" else neutral(reduction, target.dtype)
        parts = torch.where(order == 0, target, other).to(target.dtype)
    elif reduction in ("max", "min"):
        parts = _losers(target, noise, reduction).where(order != 0, target)
    elif reduction == "prod":
        parts = _factors(target, order, noise)
    elif target.is_floating_point():
        parts = _terms(target, order, noise)
        if reduction == "avg":
            parts = (parts * count).where((parts * count).isfinite().all(0), target)
    else:
        offsets = (noise * 9).to(target.dtype) * _has_room(target)
        own = target if reduction == "avg" else target * (order == 0)
        parts = own + offsets - offsets.roll(1, 0)
    return list(parts.unbind())


def _terms(target: torch.Tensor, order: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Terms of mixed sign whose sum is exact in any order, so that ties and integers survive.

    All but one have the element's sign, are multiples of twice its ULP, and overshoot it by less
    than itself. The last takes the excess back. Every running sum then fits the dtype.
    """
    weights = (0.25 + noise) * (order != 0)
    overshoot = 1.25 + 0.4 * (noise * (order == 0)).sum(0)
    exponent = torch.frexp(target.double()).exponent
    unit = torch.exp2(exponent.double()) * torch.finfo(target.dtype).eps
    portions = target.double() * (weights / weights.sum(0) * overshoot)
    # Rounding the running total keeps the overshoot in bounds however many ranks there are.
    running = (portions.cumsum(0) / unit).round() * unit
    coarse = running.diff(dim=0, prepend=torch.zeros_like(running[:1]))
    parts = coarse.where(order != 0, target.double() - running[-1]).to(target.dtype)
    limits = torch.finfo(target.dtype)
    ordinary = (target.abs() >= limits.tiny / limits.eps) & (target.abs() < limits.max / 4)
    if target.dtype == torch.float16:  # Its small numbers are common, and still lie on the grid.
        ordinary |= (target.abs() >= limits.tiny) & (target.abs() < 1)
    return parts.where(ordinary, target.where(order == 0, -0.0))


def _losers(target: torch.Tensor, noise: torch.Tensor, reduction: str) -> torch.Tensor:
    """Values that lose to `target` under max or min."""
    if target.is_floating_point():
        gaps = ((0.25 + 2 * noise) * (target.abs().nan_to_num(0, 0) + 1)).to(target.dtype)
    else:
        gaps = (1 + noise * 9).to(target.dtype) * _has_room(target)
    parts = target - gaps if reduction == "max" else target + gaps
    return parts.where(parts.isfinite(), target)


def _factors(target: torch.Tensor, order: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Signs and powers of two that cancel, and the element itself."""
    signs = torch.where(noise < 0.5, -1.0, 1.0)
    factors = signs * signs.roll(1, 0)
    if is_inexact(target.dtype):
        limits = torch.finfo(target.dtype)
        ordinary = (target.abs() > 8 * limits.tiny) & (target.abs() < limits.max / 8)
        powers = (noise * 64 % 2).floor() * ordinary
        factors = factors * torch.exp2(powers - powers.roll(1, 0))
    factors = factors.to(target.dtype)
    return factors.where(order != 0, factors * target)


def _has_room(target: torch.Tensor) -> torch.Tensor:
    limits = torch.iinfo(target.dtype)
    return (target > limits.min // 2) & (target < limits.max // 2)
