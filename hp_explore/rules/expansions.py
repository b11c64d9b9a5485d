"""Operators written with simpler ones, for when a dimension that they reduce is split.

These are traced and inferred like a user's code, so they take unsharded tensors.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """At least float32, as torch's own kernels compute."""
    wide = torch.promote_types(dtype, torch.float32)
    return tensor if tensor.dtype == wide else tensor.to(wide)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _root(total: torch.Tensor, order: float) -> torch.Tensor:
    """The root, whose gradient at 0 is 0 as in torch's `norm` and `std`."""
    zero = total == 0
    return total.masked_fill(zero, 1).pow(1 / order).masked_fill(zero, 0)


def extreme(
    tensor: torch.Tensor, dims: list[int], with_values: bool, *, largest: bool, keepdim: bool
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Along one dimension, or among all elements in the order of their flattened positions."""
    plain, size = tensor.detach(), math.prod(tensor.shape[dim] for dim in dims)
    best = plain.amax(dims, keepdim=True) if largest else plain.amin(dims, keepdim=True)
    places = torch.arange(size).reshape([n if d in dims else 1 for d, n in enumerate(plain.shape)])
    # The first NaN wins, as in torch; then the first of the ties.
    candidates = torch.where(plain.isnan(), places - size, torch.where(plain == best, places, size))
    first = candidates.amin(dims, keepdim=True) % size
    found = [tensor.gather(dims[0], first), first] if with_values else [first]
    found = found if keepdim else [each.squeeze(dims) for each in found]
    return (found[0], found[1]) if with_values else found[0]


def spread(
    tensor: torch.Tensor,
    dims: list[int],
    divisor: float,
    root: bool,
    with_mean: bool,
    *,
    keepdim: bool,
    dtype: torch.dtype,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    tensor = _widened(tensor, dtype)
    mean = tensor.mean(dims, keepdim=True)
    variance = (tensor - mean).square().sum(dims, keepdim=keepdim) / divisor
    result = _cast(_root(variance, 2) if root else variance, dtype)
    return (result, _cast(mean.reshape(result.shape), dtype)) if with_mean else result


def logsumexp(
    tensor: torch.Tensor, dims: list[int], *, keepdim: bool, dtype: torch.dtype
) -> torch.Tensor:
    tensor = _widened(tensor, dtype)
    largest = tensor.detach().amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    total = (tensor - largest).exp().sum(dims, keepdim=True).log() + largest
    return _cast(total if keepdim else total.squeeze(dims), dtype)


def log_softmax(tensor: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    tensor = _widened(tensor, dtype)
    shifted = tensor - tensor.detach().amax(dim, keepdim=True)
    return _cast(shifted - shifted.exp().sum(dim, keepdim=True).log(), dtype)


def softmax(tensor: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    tensor = _widened(_cast(tensor, dtype), dtype)
    shares = (tensor - tensor.detach().amax(dim, keepdim=True)).exp()
    return _cast(shares / shares.sum(dim, keepdim=True), dtype)


def _normalised(tensor: torch.Tensor, dims: list[int], eps: float, centred: bool) -> torch.Tensor:
    wide = _widened(tensor, tensor.dtype)
    wide = wide - wide.mean(dims, keepdim=True) if centred else wide
    return wide * (wide.square().mean(dims, keepdim=True) + eps).rsqrt()


def layer_norm(
    tensor: torch.Tensor,
    dims: list[int],
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    *,
    eps: float,
    centred: bool,
) -> torch.Tensor:
    result = _normalised(tensor, dims, eps, centred)
    result = result if weight is None else result * weight
    return _cast(result if bias is None else result + bias, tensor.dtype)


def group_norm(
    tensor: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    grouped = tensor.unflatten(1, (groups, -1))
    result = _normalised(grouped, list(range(2, grouped.ndim)), eps, centred=True).flatten(1, 2)
    by_channel = [-1] + [1] * (tensor.ndim - 2)
    result = result if weight is None else result * weight.reshape(by_channel)
    return _cast(result if bias is None else result + bias.reshape(by_channel), tensor.dtype)


def nanmean(
    tensor: torch.Tensor, dims: list[int], *, keepdim: bool, dtype: torch.dtype
) -> torch.Tensor:
    count = (~tensor.isnan()).sum(dims, keepdim=keepdim)
    return _cast(_widened(tensor, dtype).nansum(dims, keepdim=keepdim) / count, dtype)


def norm(
    tensor: torch.Tensor, dims: list[int], order: float, *, keepdim: bool, dtype: torch.dtype
) -> torch.Tensor:
    if math.isinf(order):
        sizes = _cast(tensor, dtype).abs()
        return sizes.amax(dims, keepdim) if order > 0 else sizes.amin(dims, keepdim)
    total = _widened(tensor, dtype).abs().pow(order).sum(dims, keepdim=keepdim)
    return _cast(_root(total, order), dtype)


def normalize(tensor: torch.Tensor, dims: list[int], order: float, eps: float) -> torch.Tensor:
    return tensor / norm(tensor, dims, order, keepdim=True, dtype=tensor.dtype).clamp_min(eps)


def distance(one: torch.Tensor, other: torch.Tensor, order: float) -> torch.Tensor:
    return torch.linalg.vector_norm(one - other, order)


def classification_loss(
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    *,
    from_logits: bool,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> torch.Tensor:
    """`cross_entropy` or `nll_loss`, such that only one number per sample leaves a rank."""
    dtype, axis = scores.dtype, min(1, scores.ndim - 1)
    classes = scores.shape[axis]
    scores = _widened(scores, dtype)
    if from_logits:
        scores = scores.log_softmax(axis)
    weighted = scores
    if weight is not None:
        weighted = scores * weight.reshape([classes] + [1] * (scores.ndim - axis - 1))
    count: torch.Tensor | int
    if target.is_floating_point():
        smoothed = target * (1 - smoothing) + smoothing / classes if smoothing else target
        losses, count = -(weighted * smoothed).sum(axis), scores.numel() // classes
    else:
        ignored = target == ignore_index
        labels = target.long().masked_fill(ignored, 0)
        losses = -weighted.gather(axis, labels.unsqueeze(axis)).squeeze(axis)
        if smoothing:
            losses = losses * (1 - smoothing) - weighted.sum(axis) * (smoothing / classes)
        losses = losses.masked_fill(ignored, 0)
        if reduction == "mean":
            each = (~ignored).long() if weight is None else weight[labels].masked_fill(ignored, 0)
            count = each.sum()
    if reduction != "none":
        losses = losses.sum() / count if reduction == "mean" else losses.sum()
    return _cast(losses, dtype)


def projected_loss(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    target: torch.Tensor,
    class_weight: torch.Tensor | None,
    **options: Any,
) -> torch.Tensor:
    return F.cross_entropy(F.linear(features, weight, bias), target, class_weight, **options)


def multi_head_attention(
    inputs: list[torch.Tensor],
    weights: list[torch.Tensor],
    bias: torch.Tensor | None,
    output: tuple[torch.Tensor, torch.Tensor | None],
    masks: tuple[torch.Tensor | None, torch.Tensor | None],
    *,
    heads: int,
    dropout: float,
    causal: bool,
    returned_weights: str | None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`inputs` are `(sequence, batch, features)`. The weights' rows are split by heads."""
    projections = weights[0].chunk(3) if len(weights) == 1 else weights
    biases = [None] * 3 if bias is None else bias.chunk(3)
    query, key, value = (
        F.linear(*each).unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)
        for each in zip(inputs, projections, biases, strict=True)
    )
    by_pair, by_key = (
        torch.zeros_like(mask, dtype=query.dtype).masked_fill(mask, -math.inf)
        if mask is not None and mask.dtype == torch.bool
        else mask
        for mask in masks
    )
    mask = by_pair if by_pair is None or by_pair.ndim == 2 else by_pair.unflatten(0, (-1, heads))
    if by_key is not None:
        mask = by_key[:, None, None] if mask is None else mask + by_key[:, None, None]
    if returned_weights is None:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, causal)
    else:
        scores = query * query.shape[-1] ** -0.5 @ key.mT
        shares = (scores if mask is None else scores + mask).softmax(-1)
        shares = F.dropout(shares, dropout) if dropout else shares
        mixed = shares @ value
    result = F.linear(mixed.permute(2, 0, 1, 3).flatten(2), *output)
    if returned_weights is None:
        return result
    return result, shares.mean(1) if returned_weights == "mean" else shares


def batch_norm(
    tensor: torch.Tensor,
    running: list[torch.Tensor],
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    momentum: float,
    eps: float,
) -> list[torch.Tensor]:
    """In training: the result, and the new running mean and variance if they are kept."""
    dims = [0, *range(2, tensor.ndim)]
    count = math.prod(tensor.shape[dim] for dim in dims)
    by_channel = [-1] + [1] * (tensor.ndim - 2)
    wide = _widened(tensor, tensor.dtype)
    mean = wide.mean(dims)
    centred = wide - mean.reshape(by_channel)
    variance = centred.square().mean(dims)
    result = centred * (variance + eps).rsqrt().reshape(by_channel)
    if weight is not None:
        result = result * weight.reshape(by_channel)
    if bias is not None:
        result = result + bias.reshape(by_channel)
    seen = [mean.detach(), variance.detach() * (count / (count - 1))] if running else []
    updated = [
        _cast(old * (1 - momentum) + new * momentum, old.dtype)
        for old, new in zip(running, seen, strict=True)
    ]
    return [_cast(result, tensor.dtype), *updated]
