"""Ring attention (Liu et al. 2023): queries stay, and keys and values go round the ranks."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from hp_explore.rules.algorithms.protocol import RingPlace, Shifting


def ring_pieces(position: int, ranks: int, zigzag: bool) -> list[int]:
    return [position, 2 * ranks - 1 - position] if zigzag else [position]


def ring_blocks(
    place: RingPlace, sender: int, length: int, causal: bool, zigzag: bool
) -> Iterator[tuple[slice, slice, bool]]:
    """The own queries and the sender's keys that see each other, and whether causally."""
    every = slice(None)
    if not causal or sender == place.position:
        yield every, every, causal
    elif sender < place.position:
        yield every, slice(length // 2) if zigzag else every, False
    elif zigzag:
        yield slice(length // 2, None), every, False


def ring_mask(mask: torch.Tensor, place: RingPlace, sender: int, zigzag: bool) -> list[Any]:
    """Views of the mask's columns for the keys of `sender`."""
    if mask.size(-1) == 1:
        return [mask]
    pieces = mask.chunk(place.ranks * (1 + zigzag), -1)
    return [pieces[index] for index in ring_pieces(sender, place.ranks, zigzag)]


def flash_kernels(query: torch.Tensor, value: torch.Tensor, mask: Any) -> tuple[Any, Any] | None:
    """torch's fused forward and backward, where they apply. Only these give the log-sum-exp."""
    aten, size = torch.ops.aten, query.size(-1)
    if mask is not None or value.size(-1) != size:
        return None
    if query.is_cpu:
        name = "_scaled_dot_product_flash_attention_for_cpu"
    elif query.is_cuda and query.itemsize == 2 and size % 8 == 0 and size <= 128:
        name = "_scaled_dot_product_flash_attention"
        if torch.cuda.get_device_capability(query.device) < (8, 0):
            return None
    else:
        return None
    return getattr(aten, name), getattr(aten, f"{name}_backward")


def for_each_head(x: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    sharing = query.size(1) // x.size(1)
    return x.repeat_interleave(sharing, 1) if sharing > 1 else x.contiguous()


def block_scores(
    query: torch.Tensor, key: torch.Tensor, mask: Any, causal: bool, scale: float
) -> torch.Tensor:
    scores = query @ key.mT * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def block_forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    causal: bool,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """Attention to one block of keys, before the division: values, largest score, denominator."""
    if kernels := flash_kernels(query, value, mask):
        out, log_sum, *_ = kernels[0](query.contiguous(), key, value, 0.0, causal, scale=scale)
        return out, log_sum.unsqueeze(-1), 1
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = block_scores(query.to(wide), key.to(wide), mask, causal, scale)
    top = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(wide).min)
    shares = (scores - top).exp()
    return shares @ value.to(wide), top, shares.sum(-1, keepdim=True)


def block_backward(
    rows: list[torch.Tensor],
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    causal: bool,
    scale: float,
) -> tuple[Any, ...]:
    """One block's terms of the gradients of the queries, keys, values and, if formed, scores."""
    grad, query, out, top, total = (each.contiguous() for each in rows)
    if kernels := flash_kernels(query, value, mask):
        given = grad, query, key, value, out, (top + total.log()).squeeze(-1)
        if query.is_cpu:
            return *kernels[1](*given, 0.0, causal, scale=scale), None
        lengths, seed = (query.size(2), key.size(2)), query.new_empty(2, dtype=torch.uint64)
        return *kernels[1](*given, None, None, *lengths, 0.0, causal, seed, seed, scale=scale), None
    grad, query, out, key, value = (x.to(top.dtype) for x in (grad, query, out, key, value))
    shares = (block_scores(query, key, mask, causal, scale) - top).exp() / total
    scores = shares * (grad @ value.mT - (grad * out).sum(-1, keepdim=True))
    return scores @ key * scale, scores.mT @ query * scale, shares.mT @ grad, scores


class RingAttention:
    """Tensors are (batch, heads, tokens, features). A mask has the columns of all ranks' keys."""

    @staticmethod
    def forward(
        place: RingPlace,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        *,
        causal: bool = False,
        zigzag: bool = False,
        scale: float | None = None,
    ) -> Shifting:
        if zigzag and key.size(2) % 2:
            raise ValueError(f"A zigzag gives a rank two equal pieces, not {key.size(2)} tokens.")
        scale = query.size(-1) ** -0.5 if scale is None else scale
        wide = torch.promote_types(query.dtype, torch.float32)
        out = query.new_zeros((*query.shape[:3], value.size(3)), dtype=wide)
        # The maximum and the sum stay apart: beside a mask's huge number, a logarithm is lost.
        top = torch.full_like(out[..., :1], torch.finfo(wide).min)
        total, held = torch.zeros_like(top), [key, value]
        for hop in range(place.ranks):
            arriving = (yield held, 1) if hop + 1 < place.ranks else None
            sender = (place.position - hop) % place.ranks
            seen = mask if mask is None else torch.cat(ring_mask(mask, place, sender, zigzag), -1)
            for rows, columns, is_causal in ring_blocks(place, sender, key.size(2), causal, zigzag):
                keys, values = (for_each_head(each[:, :, columns], query) for each in held)
                block = block_forward(query[:, :, rows], keys, values, seen, is_causal, scale)
                largest = torch.maximum(top[:, :, rows], block[1])
                old, new = (top[:, :, rows] - largest).exp(), (block[1] - largest).exp()
                out[:, :, rows] = out[:, :, rows] * old + block[0] * new
                total[:, :, rows] = total[:, :, rows] * old + block[2] * new
                top[:, :, rows] = largest
            held = arriving() if arriving else held
        total = total.masked_fill(total == 0, 1)  # A query that sees no key gives zeros.
        out = (out / total).to(query.dtype)
        return out, (query, key, value, mask, out, top, total)

    @staticmethod
    def backward(
        place: RingPlace,
        grad: torch.Tensor,
        *saved: Any,
        causal: bool = False,
        zigzag: bool = False,
        scale: float | None = None,
    ) -> Shifting:
        query, key, value, mask, out, top, total = saved
        scale = query.size(-1) ** -0.5 if scale is None else scale
        of_query = torch.zeros_like(query, dtype=top.dtype)
        of_mask = torch.zeros_like(mask) if mask is not None and mask.requires_grad else None
        held, earlier = [key, value], None
        for hop in range(place.ranks):
            arriving = (yield held, 1) if hop + 1 < place.ranks else None
            sender = (place.position - hop) % place.ranks
            seen = mask if mask is None else torch.cat(ring_mask(mask, place, sender, zigzag), -1)
            sums = [torch.zeros_like(each, dtype=top.dtype) for each in held]
            for rows, columns, is_causal in ring_blocks(place, sender, key.size(2), causal, zigzag):
                keys, values = (for_each_head(each[:, :, columns], query) for each in held)
                own = [each[:, :, rows] for each in (grad, query, out, top, total)]
                first, *terms, scores = block_backward(own, keys, values, seen, is_causal, scale)
                of_query[:, :, rows] += first
                for each, term in zip(sums, terms, strict=True):
                    each[:, :, columns] += term.unflatten(1, (key.size(1), -1)).sum(
                        2, dtype=top.dtype
                    )
                if of_mask is not None:
                    views = ring_mask(of_mask, place, sender, zigzag)
                    for view, term in zip(views, scores.chunk(len(views), -1), strict=True):
                        view += term.sum_to_size(view.shape)
            # The gradients follow their keys and values, one hop behind, and end up at home.
            sums = [a + b for a, b in zip(sums, earlier(), strict=True)] if earlier else sums
            earlier = yield sums, 1
            held = arriving() if arriving else held
        assert earlier is not None
        return [*(each.to(query.dtype) for each in (of_query, *earlier())), of_mask]
