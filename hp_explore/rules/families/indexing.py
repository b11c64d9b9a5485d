"""Subscripts and slices."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hp_explore.graph.program import Operand
from hp_explore.layout.split import Blocks, Split, is_even, longest
from hp_explore.rules import kernels
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast, is_tensor, letters, positions, swapped
from hp_explore.rules.per_rank import Extent, LocalCall, Positions, extent
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Implementation, Rule, Section, Sections, Splits, product

_BECAUSE = "it takes the same elements from every slice along that dimension"
_PICKED = "the subscript may pick any element along it"
_COUNTED = "how many elements the mask picks on each rank depends on the data"
_COUNT = -1  # Stands for the number of elements that a mask picks.


@dataclass
class _Subscript:
    """What `tensor[index]` does with each dimension."""

    entries: list[Any]
    dims: list[Dim] = field(default_factory=list)
    indices: dict[Operand, list[Dim]] = field(default_factory=dict)
    result: list[Dim] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    whole: list[Dim] = field(default_factory=list)
    masked: list[Dim] = field(default_factory=list)  # The dimensions under a mask.
    windows: dict[int, int] = field(default_factory=dict)  # Dimension -> its slice in `entries`.
    empty: dict[Dim, int] = field(default_factory=dict)  # Of which nothing is taken, likewise.
    strided: dict[Dim, Dim] = field(default_factory=dict)  # Under `1::2`: as groups of two.


def _is_position(entry: Any) -> bool:
    return type(entry) is int or (
        is_tensor(entry) and not entry.ndim and entry.dtype == torch.int64
    )


def _is_basic(entry: Any) -> bool:
    return isinstance(entry, slice) or _is_position(entry)


def _is_mask(entry: Any) -> bool:
    return is_tensor(entry) and entry.dtype == torch.bool and entry.ndim > 0


def _array_shape(entry: Any) -> tuple[int, ...]:
    if is_tensor(entry) and entry.dtype in (torch.int64, torch.int32) and entry.ndim:
        return entry.shape
    if isinstance(entry, list | tuple) and all(type(item) is int for item in entry):
        return (len(entry),)
    raise NoRule("a nested list or a truth value")


def _subscript(tensor: Operand, index: Any) -> _Subscript:
    found = _Subscript(list(index) if isinstance(index, tuple) else [index])
    given = [entry for entry in found.entries if entry is not None and entry is not Ellipsis]
    consuming = sum(entry.ndim if _is_mask(entry) else 1 for entry in given)
    if any(map(_is_mask, given)) and sum(not _is_basic(entry) for entry in given) > 1:
        raise NoRule("a mask beside another index tensor")
    names = iter(zip(letters(tensor.ndim), tensor.shape, strict=True))
    arrays, places = [], []

    def keep(dim: Dim, size: int, as_dim: Dim = None) -> None:
        found.dims.append(as_dim or dim)
        found.result.append(dim)
        found.shape.append(size)

    for number, entry in enumerate([*found.entries, Ellipsis]):
        if entry is None:
            found.result.append(None)
            found.shape.append(1)
        elif entry is Ellipsis:
            for dim, size in itertools.islice(names, tensor.ndim - consuming):
                keep(dim, size)
        elif isinstance(entry, slice):
            if any(map(is_tensor, (entry.start, entry.stop, entry.step))):
                raise NoRule("a slice by a tensor")
            dim, size = next(names)
            taken = range(size)[entry]
            if len(taken) == size:
                keep(dim, size)
            elif not taken:
                found.empty[dim] = number
                keep(dim, 0)
            elif taken.step == 1:
                found.windows[len(found.dims)] = number
                window = Sections(str(dim), ((taken.start, taken.stop),), nested=True)
                keep(Section.at(dim, taken.start), len(taken), window)
            else:
                keep(dim, len(taken))
                found.whole.append(dim)
                from_each_group = entry.stop is None and 0 <= (entry.start or 0) < taken.step
                if from_each_group and len(taken) * taken.step == size and len(taken) > 1:
                    found.strided[dim] = product((str(dim), len(taken)), (f"{dim}_in", taken.step))
        elif _is_mask(entry):
            found.masked = [dim for dim, _ in itertools.islice(names, entry.ndim)]
            found.dims += found.masked
            found.indices[entry] = found.masked
            found.result.append(None)
            found.shape.append(_COUNT)
        else:
            if not _is_position(entry):
                arrays.append((entry, _array_shape(entry)))
                places.append(len(found.result))
            found.dims.append(next(names)[0])
            found.whole.append(found.dims[-1])
    if arrays:
        shape = tuple(torch.broadcast_shapes(*(shape for _, shape in arrays)))
        # Every rank has all of a Python list, so the dimension that it spans is not split.
        dims: list[Dim] = [f"n{position}" for position in range(len(shape))]
        found.whole += dims[-1:] if not all(is_tensor(entry) for entry, _ in arrays) else []
        found.indices = {
            each: broadcast(own, shape, dims) for each, own in arrays if is_tensor(each)
        }
        at = places[0] if len(set(places)) == 1 else 0
        found.result[at:at], found.shape[at:at] = dims, shape
    return found


def _local_window(
    window: Sections, size: int, splits: Splits, position: int
) -> tuple[list[Any], Any]:
    """The local lengths of the blocks before the window, and the window's own."""
    split = splits.operands[0].dims[position]
    lengths = split[0].lengths(size) if isinstance(split[0], Blocks) else (size,)
    starts = list(itertools.accumulate(lengths, initial=0))
    before = lengths[: starts.index(window.spans[0][0])]
    return [extent(n, splits.of[window.factor]) for n in before], splits.result_shape()[position]


def _read(call: Bound, index: Any, respelt: bool) -> Rule:
    tensor, found = call.first, _subscript(call.first, index)
    sizes = itertools.zip_longest(found.shape, call.result.shape)
    if any(expected not in (size, _COUNT) for expected, size in sizes):
        raise NoRule("an unforeseen kind of subscript")
    # One window of an otherwise full subscript may follow fused blocks, as in `qkv[..., :d]`.
    simple = len(found.windows) == 1 and not found.whole + found.masked
    simple = simple and None not in found.entries and not found.indices
    whole = found.whole + ([] if simple else [found.dims[dim] for dim in found.windows])

    def adapt(splits: Splits) -> LocalCall | None:
        if any(dim in splits.of for dim in found.empty):
            return LocalCall(kernels.nothing_of, (tensor, splits.result_shape()))
        for position, number in found.windows.items():
            window = found.dims[position]
            if isinstance(window, Sections) and splits.of.get(window.factor):
                before, length = _local_window(window, tensor.shape[position], splits, position)
                if respelt or any(isinstance(size, Extent) for size in (*before, length)):
                    return LocalCall(kernels.block_of, (tensor, position, tuple(before), length))
                start, stop, written = sum(before), sum(before) + length, found.entries[number]
                local = slice(written.start and start, written.stop and stop, written.step)
                entries = (*found.entries[:number], local, *found.entries[number + 1 :])
                return LocalCall(
                    call.op.fn, (tensor, entries if isinstance(index, tuple) else local)
                )
        return None

    dims = [found.strided.get(dim, dim) for dim in found.dims]
    made = call.rule({tensor: dims, **found.indices}, found.result, because=_BECAUSE)
    whole = [dim for dim in whole if dim not in found.strided]
    made = made.whole(whole, _PICKED).whole(found.masked, _COUNTED)
    made = made.selects(tensor).adapted(adapt).with_empty_shards()
    prefix = simple and not found.empty and _prefix(made, tensor, *found.windows)
    return made.offering(prefix) if prefix else made


def _prefix(blocks: Rule, tensor: Operand, position: int) -> Implementation | None:
    """`logits[:, :-1]`: if all that is dropped lies on the last rank, its shard is just shorter."""
    window, size = blocks.operands[tensor.index][position], tensor.shape[position]
    assert isinstance(window, Sections)
    factor, ((start, kept),) = window.factor, window.spans
    if start or 2 * kept <= size:
        return None

    def accepts(splits: Mapping[str, Split]) -> bool:
        split = splits.get(factor, ())
        is_plain = len(split) == 1 and is_even(size, split)
        return not split or (is_plain and longest(kept, split) == longest(size, split))

    def adapt(splits: Splits) -> LocalCall:
        return LocalCall(kernels.block_of, (tensor, position, (), splits.result_shape()[position]))

    given, made = (
        tuple(swapped(x[0], position, factor)) for x in (blocks.operands, blocks.results)
    )
    if len(blocks.operands) > 1:
        return None
    shorter = replace(blocks, operands=(given,), results=(made,)).only_if(accepts).adapted(adapt)
    return Implementation("shorter_last_shard", shorter, frozenset({factor}), by_default=True)


def _write(call: Bound, index: Any, values: Any, accumulates: bool = False) -> Rule:
    tensor, found = call.first, _subscript(call.first, index)
    dims = letters(tensor.ndim)
    whole = [*found.whole, *found.empty, *(dims[position] for position in found.windows)]
    operands = {tensor: dims} | (found.indices if found.masked else {})
    one_for_each = False  # Whether each element that a mask picks has a value of its own.
    if is_tensor(values):
        pairs = zip(reversed(values.shape), reversed(found.shape), strict=False)
        one_for_each = any(size != 1 and picked == _COUNT for size, picked in pairs)
        kept: list[Dim] = [str(dim) if dim in dims else None for dim in found.result]
        operands[values] = broadcast(values.shape, found.shape, kept)
    elif not isinstance(values, int | float | complex):
        raise NoRule("values in a list")
    made = call.rule(operands, dims, because=_BECAUSE).whole(whole, _PICKED)
    made = made.whole(found.masked if one_for_each else (), _COUNTED)
    if accumulates:
        return made.linear(tensor, values)
    return made.selects(tensor, values, fill=None if is_tensor(values) else values)


@rule("getitem index")
def getitem(call: Bound) -> Rule:
    """Dimensions that are taken in full may be split, as may index tensors and fused blocks."""
    if call.op.name == "index":
        return _read(call, tuple(each or slice(None) for each in call.indices), respelt=True)
    return _read(call, call.op.args[1], respelt=False)


@rule("index_each_row")
def each_row(call: Bound) -> Rule:
    """`x[arange(len(x)), columns]`: rows are free; split columns leave a partial sum."""
    tensor, ndim, *others = call.op.args
    rows = Operand((tensor.shape[0], *[1] * (ndim - 1)), torch.int64, index=-1)
    found = _subscript(tensor, (rows, *others))
    operands = {tensor: [found.result[0], *found.dims[1:]], **found.indices}
    made = call.rule(operands, found.result, because="each row is indexed on its own")
    if ndim > 1 or tensor.ndim != 2 or [getattr(x, "shape", None) for x in others] != [rows.shape]:
        return made.whole(found.whole[1:], _PICKED).selects(tensor)
    column, size = str(found.dims[1]), tensor.shape[1]

    def adapt(splits: Splits) -> LocalCall | None:
        if column not in splits.of:
            return None
        held = Positions(size, splits.of[column])
        return LocalCall(kernels.masked_columns, (tensor, *others, held, size))

    return made.reduces([column]).selects(tensor).adapted(adapt)


@rule("setitem index_put")
def setitem(call: Bound) -> Rule:
    """Dimensions that are written in full may be split, and masked ones given one value."""
    if call.op.name == "setitem":
        return _write(call, *call.op.args[1:])
    index = tuple(each or slice(None) for each in call.indices)
    return _write(call, index, call.values, call.accumulate)


@rule("narrow narrow_copy slice slice_copy")
def narrow(call: Bound) -> Rule:
    """Other dimensions may be split; the sliced one only if the slice is one fused block."""
    tensor = call.first
    if len(call.op.operands) > 1:
        raise NoRule("a start in a tensor")
    (position,) = positions(call.dim, tensor)
    if call.has("length"):
        start = call.start + (tensor.shape[position] if call.start < 0 else 0)
        window = slice(start, start + call.length)
    else:
        window = slice(call.start, call.end, call.step)
    made = _read(call, (*[slice(None)] * position, window), respelt=True)
    is_full = call.has("length") and call.length == tensor.shape[position]
    return (
        made.adapted(lambda splits: call.replace(start=0, length=splits.result_shape()[position]))
        if is_full
        else made
    )


@rule("slice_scatter")
def slice_scatter(call: Bound) -> Rule:
    """Any dimension but the sliced one may be split."""
    dims = swapped(letters(call.first.ndim), positions(call.dim, call.first)[0], None)
    made = call.rule({call.first: dims, call.src: dims}, dims, because=_BECAUSE)
    return made.selects(call.first, call.src)
