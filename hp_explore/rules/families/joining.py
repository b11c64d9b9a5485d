"""Operators that join tensors along a dimension, or take them apart."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from hp_explore.graph.program import Operand
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import letters, positions, swapped
from hp_explore.rules.per_rank import Extent, LocalCall
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, Section, Sections, Splits

_BECAUSE = "each rank has its own part of every piece"


def _side_by_side(factor: Dim, sizes: Iterable[int]) -> Sections:
    edges = itertools.accumulate(sizes, initial=0)
    return Sections(str(factor), tuple(itertools.pairwise(edges)), nested=True)


def _sections(dims: Sequence[Dim], position: int, fused: Sections) -> list[list[Dim]]:
    return [swapped(dims, position, Section.at(fused.factor, start)) for start, _ in fused.spans]


def _joined(call: Bound, pieces: Sequence[Operand], position: int) -> Rule:
    dims = letters(call.result.ndim)
    # torch.cat lets an empty vector stand among tensors of any rank.
    real = [piece for piece in pieces if piece.shape != (0,) or len(dims) == 1]
    if not dims or any(piece.ndim != len(dims) for piece in real):
        raise NoRule("pieces of lower rank")
    fused = _side_by_side(dims[position], (piece.shape[position] for piece in real))
    result = swapped(dims, position, fused)
    operands = dict(zip(real, _sections(dims, position, fused), strict=True))
    made = call.rule(operands, result, because=_BECAUSE)
    return made.selects(*real).with_empty_shards()


@rule("cat concat concatenate hstack vstack row_stack dstack column_stack")
def concatenation(call: Bound) -> Rule:
    """Any dimension may be split; the joined one becomes blocks, each split on its own."""
    name, pieces, ndim = call.op.name, call.op.operands, call.result.ndim
    fixed = {
        "hstack": min(1, ndim - 1),
        "vstack": 0,
        "row_stack": 0,
        "dstack": 2,
        "column_stack": 1,
    }
    position = fixed[name] if name in fixed else call.dim % ndim
    if name in fixed and all(piece.ndim == ndim - 1 > 0 for piece in pieces):
        return _stacked(call, position)
    return _joined(call, pieces, position)


def _stacked(call: Bound, position: int) -> Rule:
    pieces, dims = call.op.operands, letters(call.result.ndim - 1)
    if len({piece.shape for piece in pieces}) > 1:
        raise NoRule("pieces of several shapes")
    result = [*dims[:position], None, *dims[position:]]
    made = call.rule(dict.fromkeys(pieces, dims), result, because=_BECAUSE)
    return made.selects(*pieces).with_empty_shards()


@rule("stack")
def stack(call: Bound) -> Rule:
    """Any dimension may be split; the new one is unsharded."""
    return _stacked(call, call.dim % call.result.ndim)


@rule(
    """split split_copy split_with_sizes split_with_sizes_copy unsafe_split chunk unsafe_chunk
    unsafe_split_with_sizes tensor_split hsplit vsplit dsplit"""
)
def split(call: Bound) -> Rule:
    """Any dimension may be split; the divided one only if each piece is split on its own."""
    name, tensor, dims = call.op.name, call.first, letters(call.first.ndim)
    fixed = {"hsplit": min(1, tensor.ndim - 1), "vsplit": 0, "dsplit": 2}
    position = fixed[name] if name in fixed else call.dim % tensor.ndim
    sizes = [piece.shape[position] for piece in call.op.results]
    fused = _side_by_side(dims[position], sizes)

    def adapt(splits: Splits) -> LocalCall | None:
        if not splits.of.get(fused.factor):
            return None
        local = [splits.result_shape(index)[position] for index in range(len(sizes))]
        alike = len(set(local)) == 1 and not isinstance(local[0], Extent)
        if alike and "chunk" in name and call.chunks == len(sizes):
            return None
        for argument in ("split_size_or_sections", "split_size", "split_sizes"):
            if call.has(argument) and (alike or not isinstance(call.get(argument), int)):
                one = isinstance(call.get(argument), int)
                return call.replace(**{argument: local[0] if one else local})
        return LocalCall(torch.split, (tensor, local, position))

    given = dims if len(sizes) == 1 else swapped(dims, position, fused)
    pieces = [dims] if len(sizes) == 1 else _sections(dims, position, fused)
    made = call.rule({tensor: given}, *pieces, because=_BECAUSE)
    if sum(sizes) != tensor.shape[position] or len(call.op.operands) > 1:
        made = made.whole([fused], "the pieces overlap, or are given by a tensor")
    return made.selects(tensor).adapted(adapt).with_empty_shards()


@rule("unbind unbind_copy select select_copy select_scatter")
def one_slice(call: Bound) -> Rule:
    """Any dimension but the one that is taken apart may be split."""
    tensor, dims = call.first, letters(call.first.ndim)
    (position,) = positions(call.dim, tensor)
    rest = swapped(dims, position)
    if call.op.name == "select_scatter":
        made = call.rule({tensor: dims, call.src: rest}, dims, because=_BECAUSE)
    else:
        made = call.rule({tensor: dims}, rest, because=_BECAUSE)
    made = made.whole([dims[position]], "each slice of it would lie on only some ranks")
    return made.selects(tensor, call.get("src")).with_empty_shards()
