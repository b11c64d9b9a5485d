"""Local calls that stand in for an operator on a shard.

Exported code copies these by their source, so each uses torch and nothing else of this file.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def mean_part(
    mean: Callable[..., torch.Tensor], ranks: int, /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """This rank's summand of a mean over `ranks` equal shards."""
    return mean(*args, **kwargs) / ranks


def uneven_mean_part(
    mean: Callable[..., torch.Tensor],
    held: Sequence[int],
    sizes: Sequence[int],
    /,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """This rank's summand of a mean: its own mean, weighted by its share of the elements."""
    return mean(*args, **kwargs) * (torch.Size(held).numel() / torch.Size(sizes).numel())


def masked_embedding(
    ids: torch.Tensor, weight: torch.Tensor, rows: torch.Tensor, size: int, padding_idx: int | None
) -> torch.Tensor:
    """Look up the ids among this rank's `rows` of a table of `size`; the others give zeros."""
    slots = rows.new_full((size,), -1).index_copy(
        0, rows, torch.arange(len(rows), device=rows.device)
    )
    slot = slots[ids]
    found = torch.nn.functional.embedding(slot.clamp(min=0), weight)
    if padding_idx is not None:
        found = torch.where((ids == padding_idx).unsqueeze(-1), found.detach(), found)
    return found.masked_fill((slot < 0).unsqueeze(-1), 0)


def masked_gather(
    source: torch.Tensor, dim: int, index: torch.Tensor, held: torch.Tensor, size: int
) -> torch.Tensor:
    """Gather the entries among those `held` of the `size` along `dim`; the others give zeros."""
    slots = held.new_full((size,), -1).index_copy(
        0, held, torch.arange(len(held), device=held.device)
    )
    slot = slots[index]
    return source.gather(dim, slot.clamp(min=0)).masked_fill(slot < 0, 0)


def causal_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Causal attention for the queries whose places in the whole sequence are `rows`."""
    visible = rows.unsqueeze(1) >= torch.arange(key.size(-2), device=rows.device)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, **options)


def triangle(
    matrix: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, diagonal: int, lower: bool
) -> torch.Tensor:
    """`tril` or `triu` of the given rows and columns of a larger matrix."""
    offset = columns - rows.unsqueeze(1)
    return matrix.masked_fill(offset > diagonal if lower else offset < diagonal, 0)


def block_of(tensor: torch.Tensor, dim: int, before: Sequence[int], length: int) -> torch.Tensor:
    """This rank's part of one fused block, which follows its parts of the blocks `before`."""
    return tensor.narrow(dim, sum(before), length)
