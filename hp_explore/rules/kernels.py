"""Local calls that stand in for an operator on a shard.

Exported code copies these by their source, so each uses torch and nothing else of this file.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def mean_part(
    mean: Callable[..., torch.Tensor], ranks: int, /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """This rank's term of a mean over `ranks` equal shards."""
    return mean(*args, **kwargs) / ranks


def uneven_mean_part(
    mean: Callable[..., torch.Tensor],
    held: Sequence[int],
    sizes: Sequence[int],
    /,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """This rank's term of a mean: its own mean, weighted by its share of the elements."""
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


def masked_columns(
    matrix: torch.Tensor, columns: torch.Tensor, held: torch.Tensor, size: int
) -> torch.Tensor:
    """One entry of each row, if its column is among those `held` of the `size`; else zero."""
    slots = held.new_full((size,), -1).index_copy(
        0, held, torch.arange(len(held), device=held.device)
    )
    slot = slots[columns]
    return matrix.gather(1, slot.clamp(min=0)[:, None])[:, 0].masked_fill(slot < 0, 0)


def causal_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Causal attention for the queries whose places in the full sequence are `rows`."""
    visible = rows.unsqueeze(1) >= torch.arange(key.size(-2), device=rows.device)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, **options)


def causal_attention_in_pieces(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pieces: Sequence[int],
    **options: Any,
) -> torch.Tensor:
    """Causal attention for the queries that are these equal `pieces` of the full sequence."""
    results = []
    for piece, rows in zip(pieces, query.chunk(len(pieces), -2), strict=True):
        length = rows.size(-2)
        seen = (piece + 1) * length
        if rows.is_cuda:  # Fused kernels take this without a mask in memory.
            from torch.nn.attention.bias import causal_lower_right

            mask: torch.Tensor = causal_lower_right(length, seen)
        else:
            mask = rows.new_ones(length, seen, dtype=torch.bool).tril(seen - length)
        given = rows, key[..., :seen, :], value[..., :seen, :], mask
        results.append(torch.nn.functional.scaled_dot_product_attention(*given, **options))
    return torch.cat(results, -2)


def triangle(
    matrix: torch.Tensor,
    rows: torch.Tensor,
    columns: torch.Tensor,
    diagonal: int,
    *,
    lower: bool,
    in_place: bool,
) -> torch.Tensor:
    """`tril` or `triu` of the given rows and columns of a larger matrix."""
    offset = columns - rows.unsqueeze(1)
    outside = offset > diagonal if lower else offset < diagonal
    return matrix.masked_fill_(outside, 0) if in_place else matrix.masked_fill(outside, 0)


def block_of(tensor: torch.Tensor, dim: int, before: Sequence[int], length: int) -> torch.Tensor:
    """This rank's part of one fused block, which follows its parts of the blocks `before`."""
    return tensor.narrow(dim, sum(before), length)


def interpolate_with_halo(
    tensor: torch.Tensor, dim: int, halo: int, factors: Sequence[int], mode: str
) -> torch.Tensor:
    """Upsample a shard that has `halo` more rows at both ends of `dim`, and drop those."""
    larger = torch.nn.functional.interpolate(tensor, scale_factor=list(factors), mode=mode)
    extra = halo * factors[dim - 2]
    return larger.narrow(dim, extra, larger.size(dim) - 2 * extra).contiguous()


def invert_order(inverse: torch.Tensor, order: torch.Tensor) -> None:
    """`inverse[order] = arange(...)` for this rank's own order."""
    inverse.copy_(order.argsort())


def expert_traffic(
    offsets: torch.Tensor, ranks: int, position: int
) -> tuple[list[int], list[int], torch.Tensor]:
    """How many rows this rank sends to each rank and gets from each, and their order by expert.

    `offsets` says, for one rank after another, where each expert's rows end among its own.
    """
    ends = offsets.long().view(ranks, -1)
    counts = ends.diff(dim=1, prepend=ends.new_zeros(ranks, 1)).view(ranks, ranks, -1)
    arriving = counts[:, position]
    experts = torch.arange(arriving.size(1), device=offsets.device).repeat(ranks)
    order = experts.repeat_interleave(arriving.flatten()).argsort(stable=True)
    return counts[position].sum(1).tolist(), arriving.sum(1).tolist(), order


def own_experts(
    grouped_mm: Callable[..., torch.Tensor],
    rows: torch.Tensor,
    weights: torch.Tensor,
    offsets: torch.Tensor,
    own: torch.Tensor,
    experts: int,
) -> torch.Tensor:
    """Multiply the rows that all ranks sent to this rank's `own` experts by their `weights`."""
    ends = offsets.view(-1, experts).sum(0)
    counts = ends.diff(prepend=ends.new_zeros(1))[own]
    return grouped_mm(rows, weights, offs=counts.cumsum(0, dtype=torch.int32))


def nothing_of(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """An empty result that stays in the autograd graph of `tensor`."""
    return tensor[(None, *[slice(0)] * tensor.ndim)].reshape(shape)


def masked_embedding_bag(
    ids: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor | None,
    shares: torch.Tensor | None,
    rows: torch.Tensor,
    size: int,
    *,
    mean: bool,
    include_last_offset: bool,
) -> torch.Tensor:
    """Pool the ids among this rank's `rows` of a table of `size`; the others count as zeros."""
    slots = rows.new_full((size,), -1).index_copy(
        0, rows, torch.arange(len(rows), device=rows.device)
    )
    slot = slots[ids].to(ids.dtype)
    own = (slot >= 0).to(weight.dtype)
    options: dict[str, Any] = {"mode": "sum", "include_last_offset": include_last_offset}
    pool = torch.nn.functional.embedding_bag
    shares = own if shares is None else own * shares
    total = pool(slot.clamp(min=0), weight, offsets, per_sample_weights=shares, **options)
    if not mean:
        return total
    counts = pool(torch.zeros_like(ids), weight.new_ones(1, 1).float(), offsets, **options)
    return (total / counts.clamp(min=1)).to(total.dtype)


def scatter_own_rows(
    tensor: torch.Tensor, mask: torch.Tensor, source: torch.Tensor
) -> torch.Tensor:
    """`masked_scatter`, where this rank's part of `source` must just fill its own places."""
    if (places := int(mask.expand_as(tensor).sum())) != source.numel():
        raise ValueError(
            f"This rank's rows have places for {places} elements, and it was given "
            f"{source.numel()}. Give each rank the images, or the like, of its own rows."
        )
    return tensor.masked_scatter(mask, source)


def empty_result(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return like.new_empty(shape, dtype=dtype)
