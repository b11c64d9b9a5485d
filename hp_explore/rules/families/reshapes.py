"""Operators that regroup or repeat elements without reordering them."""

import itertools
import math
from collections.abc import Sequence

import torch

from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast, letters, positions, swapped
from hp_explore.rules.per_rank import Extent, LocalCall
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, Splits, product

_BECAUSE = "each rank's elements stay together"
Sized = list[list[tuple[str, int]]]


def regrouped(before: Sequence[int], after: Sequence[int]) -> tuple[Sized, Sized]:
    """Each dimension of two shapes of one size as sized factors, shared wherever they line up."""
    names = iter(map(str, letters(4 * (len(before) + len(after)) + 1)))
    left = [list(before), list(after)]
    factors: tuple[Sized, Sized] = ([[] for _ in before], [[] for _ in after])
    done = [1, 1]  # The product of the factors so far, on each side.
    while any(size > 1 for sizes in left for size in sizes):
        at = [next((i for i, size in enumerate(sizes) if size > 1), 0) for sizes in left]
        shared = math.gcd(left[0][at[0]], left[1][at[1]]) if done[0] == done[1] else 1
        behind = int(done[1] < done[0])
        size = shared
        if shared == 1:
            # The shapes have drifted apart: the side that is behind catches up with a lone factor.
            gap, room = done[1 - behind] // done[behind], left[behind][at[behind]]
            closes = gap > 1 and gap * done[behind] == done[1 - behind] and room % gap == 0
            size = gap if closes else room
        name = next(names)
        for side in (0, 1) if shared > 1 else (behind,):
            factors[side][at[side]].append((name, size))
            left[side][at[side]] //= size
            done[side] *= size
    return factors


def _sizes(written: Sequence[object], local: Sequence[int | Extent]) -> tuple[object, ...]:
    """The local sizes, with the user's -1 kept where no shard can be empty."""
    if len(written) != len(local) or any(isinstance(size, Extent) for size in local):
        return tuple(local)
    return tuple(-1 if given == -1 else size for given, size in zip(written, local, strict=True))


@rule(
    """view reshape view_copy _unsafe_view view_as reshape_as flatten unflatten ravel squeeze
    squeeze_copy unsqueeze unsqueeze_copy atleast_1d atleast_2d atleast_3d"""
)
def reshape(call: Bound) -> Rule:
    """A split follows its elements, as long as the notation can express where they end up."""
    name, tensor = call.op.name, call.first
    if any(isinstance(arg, torch.dtype) for arg in (*call.op.args, *call.op.kwargs.values())):
        return _reinterpreted(call)
    if not tensor.numel or len(call.op.results) > 1:
        raise NoRule("a view of nothing")
    before, after = regrouped(tensor.shape, call.result.shape)
    others = call.op.operands[1:]

    def adapt(splits: Splits) -> LocalCall | None:
        local = splits.result_shape()
        if name == "unflatten":
            start = positions(call.dim, tensor)[0]
            return call.replace(sizes=_sizes(call.sizes, local[start : start + len(call.sizes)]))
        for argument in ("size", "shape"):
            if call.has(argument):
                return call.replace(**{argument: _sizes(call.get(argument), local)})
        # `squeeze` would also drop a dimension of which this rank holds one element.
        dropped = positions(call.get("dim"), tensor) if name.startswith("squeeze") else []
        if others or any(splits.operands[0].dims[dim] for dim in dropped):
            return LocalCall(torch.reshape, (tensor, local))
        return None

    dims = [product(*factors) for factors in before]
    made = call.rule({tensor: dims}, [product(*factors) for factors in after], because=_BECAUSE)
    return made.selects(tensor).reading_only_shape_of(*others).adapted(adapt).with_empty_shards()


def _reinterpreted(call: Bound) -> Rule:
    """`view(dtype)`, which joins or parts the elements of the last dimension."""
    dims = letters(call.first.ndim)
    made = call.rule({call.first: dims}, dims, because=_BECAUSE)
    regroups = call.first.shape != call.result.shape
    return made.whole(dims[-1:] if regroups else (), "its bytes are grouped anew")


@rule("expand expand_copy broadcast_to expand_as")
def expand(call: Bound) -> Rule:
    """Splits stay; a new dimension is unsharded, or split like the tensor that gives the shape."""
    tensor, dims = call.first, letters(call.result.ndim)
    operands = {each: broadcast(each.shape, call.result.shape, dims) for each in call.op.operands}
    made = call.rule(operands, dims, because="each rank repeats its own elements")
    made = made.selects(tensor).with_empty_shards()
    if call.op.name == "expand_as":
        return made.reading_only_shape_of(call.other)
    written = call.size
    return made.generating(dims).adapted(
        lambda splits: call.replace(size=_sizes(written, splits.result_shape()))
    )


@rule("repeat tile")
def repeat(call: Bound) -> Rule:
    """A split dimension that is repeated becomes blocks, each split in the same way."""
    tensor, shape = call.first, call.result.shape
    if not tensor.numel or not call.result.numel:
        raise NoRule("an empty tensor")
    dims, extra = letters(tensor.ndim), len(shape) - tensor.ndim
    sized = list(zip(map(str, dims), tensor.shape, shape[extra:], strict=True))
    result = [product((f"{dim}_copies", total // size), (dim, size)) for dim, size, total in sized]
    given = [product((dim, size)) for dim, size, _ in sized]
    because = "each rank repeats its own elements"
    made = call.rule({tensor: given}, [*[None] * extra, *result], because=because)
    return made.selects(tensor).with_empty_shards()


@rule("repeat_interleave")
def repeat_interleave(call: Bound) -> Rule:
    """With one count for all elements an even split stays; else that dimension is gathered."""
    if not call.has("input") or not call.result.numel:
        raise NoRule("counts alone")
    tensor, count = call.first, call.repeats
    sized = [(str(dim), size) for dim, size in zip(letters(tensor.ndim), tensor.shape, strict=True)]
    dims = [product(part) for part in sized]
    result: list[Dim]
    if call.dim is None or not tensor.ndim:
        position = 0
        result = [product(*sized, ("copies", count)) if isinstance(count, int) else None]
    else:
        (position,) = positions(call.dim, tensor)
        repeated = product(sized[position], ("copies", count)) if isinstance(count, int) else None
        result = swapped(dims, position, repeated)
    made = call.rule({tensor: dims}, result, because="each rank repeats its own elements")
    made = made.selects(tensor)
    if call.get("output_size") is None:
        return made
    return made.adapted(lambda splits: call.replace(output_size=splits.result_shape()[position]))


@rule("view_as_real view_as_complex view_as_real_copy view_as_complex_copy")
def complex_pairs(call: Bound) -> Rule:
    """Any dimension but that of the real and imaginary part may be split."""
    dims = letters(min(call.first.ndim, call.result.ndim))
    given, result = ([*dims, None][: tensor.ndim] for tensor in (call.first, call.result))
    return call.rule({call.first: given}, result, because=_BECAUSE).linear(call.first)


@rule("meshgrid cartesian_prod")
def grid(call: Bound) -> Rule:
    """Each operand's split becomes that of its dimension of the grid."""
    operands = call.op.operands
    dims = letters(len(operands))
    given = {each: [dim][: each.ndim] for each, dim in zip(operands, dims, strict=True)}
    if call.op.name == "cartesian_prod":
        if not call.result.numel:
            raise NoRule("an empty tensor")
        sized = [(str(dim), each.numel) for each, dim in zip(operands, dims, strict=True)]
        result = [product(*sized), None][: call.result.ndim]
        given = {each: [product(part)] for each, part in zip(operands, sized, strict=True)}
    else:
        swaps = call.op.kwargs.get("indexing") == "xy" and len(dims) > 1
        result = list(itertools.chain(dims[1::-1], dims[2:])) if swaps else dims
    return call.rule(given, result, because="each rank pairs its own elements")
