"""Collectives on flat data, for every dtype and reduction on both gloo and NCCL."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.mesh import Group, by_rank, issue


def as_bytes(x: torch.Tensor) -> torch.Tensor:
    """`x` as flat bytes, which every backend can send, whatever dtypes it supports."""
    flat = x.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def gather_rows(x: torch.Tensor, group: Group) -> torch.Tensor:
    """The members' tensors, stacked in their order."""
    rows = x.new_empty((len(group.ranks), *x.shape))
    # torch 2.13 renamed it.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    issue("all_gather", group, gather, as_bytes(rows), as_bytes(x))
    return rows if group.ranks == sorted(group.ranks) else rows[group.ranks]


def exchange(
    kind: str, pieces: list[torch.Tensor], counts: list[int], group: Group
) -> list[torch.Tensor]:
    """Sends each member its piece, and receives `counts` elements from each."""
    sent = torch.cat([piece.reshape(-1) for piece in by_rank(group, pieces)])
    got = sent.new_empty(sum(counts))
    issue(
        kind,
        group,
        dist.all_to_all_single,
        as_bytes(got),
        as_bytes(sent),
        output_split_sizes=[count * sent.itemsize for count in by_rank(group, counts)],
        input_split_sizes=[piece.numel() * sent.itemsize for piece in by_rank(group, pieces)],
    )
    received = got.split(by_rank(group, counts))
    return [received[rank] for rank in group.ranks]


def reduce_with(
    run: Callable[[torch.Tensor, dist.ReduceOp.RedOpType], torch.Tensor],
    x: torch.Tensor,
    op: str,
    group: Group,
) -> torch.Tensor:
    """Reduces `x` by `run`, in a form that every backend computes as torch itself would."""
    if x.dtype == torch.bool:
        as_numbers = "min" if op in ("min", "prod") else "max"
        return reduce_with(run, x.to(torch.uint8), as_numbers, group).bool()
    if x.dtype == torch.int16:
        return reduce_with(run, x.int(), op, group).short()
    if op == "sum" and x.is_complex():
        parts = torch.view_as_real(x.resolve_conj())
        return torch.view_as_complex(run(parts, dist.ReduceOp.SUM))
    if op == "avg":
        return (reduce_with(run, x, "sum", group) / len(group.ranks)).to(x.dtype)
    if op == "min" and x.is_floating_point():
        return -reduce_with(run, -x, "max", group)
    if op == "max" and x.is_floating_point():
        # Backends may drop a NaN. Integers in the floats' order, with NaN on top, keep it.
        wide, integer = (x.double(), torch.int64) if x.itemsize == 8 else (x.float(), torch.int32)
        top, bits = torch.iinfo(integer).max, wide.view(integer)
        keys = torch.where(bits < 0, bits ^ top, bits).masked_fill(wide.isnan(), top)
        keys = run(keys, dist.ReduceOp.MAX)
        return torch.where(keys < 0, keys ^ top, keys).view(wide.dtype).to(x.dtype)
    return run(x, getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper()))


def reduce_rows(rows: torch.Tensor, op: str, group: Group) -> torch.Tensor:
    """Reduce-scatters `rows`, which has one row for each member of the group."""
    if op == "prod" and rows.is_complex():  # No backend multiplies complex numbers.
        got = exchange("reduce_scatter", list(rows), [rows[0].numel()] * len(rows), group)
        return torch.stack(got).prod(0).reshape(rows.shape[1:])

    def run(rows: torch.Tensor, how: dist.ReduceOp.RedOpType) -> torch.Tensor:
        mine = rows.new_empty(rows.shape[1:])
        # torch 2.13 renamed it.
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        issue("reduce_scatter", group, scatter, mine.view(-1), rows.contiguous().view(-1), op=how)
        return mine

    if group.ranks != sorted(group.ranks):
        rows = rows[by_rank(group, range(len(rows)))]
    return reduce_with(run, rows, op, group)
