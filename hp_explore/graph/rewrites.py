"""Functions that are recorded in place of an idiom, because they say more than its calls do.

Exported code copies these by their source, so each uses only torch.
"""

from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary


def index_each_row(tensor: torch.Tensor, ndim: int, *indices: Any) -> torch.Tensor:
    """`tensor[arange(len(tensor))[:, None, ...], *indices]`, with a range of `ndim` dimensions."""
    if has_torch_function_unary(tensor):
        return handle_torch_function(index_each_row, (tensor,), tensor, ndim, *indices)
    rows = torch.arange(tensor.size(0), device=tensor.device)
    return tensor[(rows.view(-1, *[1] * (ndim - 1)), *indices)]


def count_each(ids: torch.Tensor, bins: int) -> torch.Tensor:
    """`bincount(ids, minlength=bins)`, of ids that are known to be below `bins`."""
    if has_torch_function_unary(ids):
        return handle_torch_function(count_each, (ids,), ids, bins)
    counts = torch.zeros(bins, dtype=torch.int64, device=ids.device)
    return counts.index_add(0, ids, torch.ones_like(ids, dtype=torch.int64))


def routed_rows(mask: torch.Tensor, expected: int) -> tuple[torch.Tensor, ...]:
    """`torch.where(mask)`, for a mask that a router makes. On meta, `expected` entries are true."""
    if has_torch_function_unary(mask):
        return handle_torch_function(routed_rows, (mask,), mask, expected)
    if mask.is_meta:
        return tuple(mask.new_empty(expected, dtype=torch.int64) for _ in range(mask.ndim))
    return torch.where(mask)


def expert_of_each_row(counts: torch.Tensor, rows: int) -> torch.Tensor:
    """For `rows` rows that are sorted by expert, from how many each expert has."""
    if has_torch_function_unary(counts):
        return handle_torch_function(expert_of_each_row, (counts,), counts, rows)
    places = torch.arange(rows, device=counts.device)
    return torch.searchsorted(counts.long().cumsum(0), places, right=True)


def block_sparse_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, block_mask: Any, **options: Any
) -> torch.Tensor:
    """`flex_attention` under a mask that is the same for every sample and head."""
    if has_torch_function_unary(query):
        given = query, key, value, block_mask
        return handle_torch_function(block_sparse_attention, (query,), *given, **options)
    if query.is_cuda:
        from torch.nn.attention.flex_attention import flex_attention

        return flex_attention(query, key, value, block_mask=block_mask, **options)  # type: ignore[return-value]
    mask = None
    if not query.is_meta:  # On the CPU, flex_attention has no backward.
        zero, rows, columns = (
            torch.arange(n, device="cpu") for n in (1, query.size(2), key.size(2))
        )
        mask = block_mask.mask_mod(zero, zero, rows[:, None], columns).expand(
            len(rows), len(columns)
        )
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)
