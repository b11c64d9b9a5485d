"""The part of a rule for sliding windows along split positions, with a halo where they overlap."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hp_explore.layout.split import Blocks, Split, axes_of, is_even, ways
from hp_explore.layout.wording import axes_words
from hp_explore.rules.algorithms.halo import Halo
from hp_explore.rules.binding import Bound
from hp_explore.rules.per_rank import Communication, LocalCall, Shift
from hp_explore.rules.rule import Implementation, Rule, Splits, factors_in

_OVERLAP = "windows reach across the shards' borders"


class Window(NamedTuple):
    """Along one dimension: the rows that a shard needs from its neighbours."""

    dim: int
    before: int
    after: int
    step: int = 1  # A shard has a multiple of this many rows.


def per_dimension(given: Any, count: int) -> list[int]:
    listed = [given] if isinstance(given, int) else list(given)
    return listed * count if len(listed) == 1 else listed


def sliding(
    call: Bound,
    made: Rule,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    changes: Callable[[Splits], dict[str, Any]] = lambda splits: {},
    fill: float | None = 0,
) -> Rule:
    """Frees the last dimensions, which `made` names alike in its first operand and its result.

    `kernel` includes the dilation. `changes` are those of the local call under any split. `fill` is
    the value of the padding, or None if no value would do.
    """
    tensor, shape = call.first, call.result.shape
    first = tensor.ndim - len(kernel)
    along = dict(enumerate(zip(kernel, stride, padding, strict=True), first))
    windows = [
        Window(dim, pad, max(size - step - pad, 0), step)
        for dim, (size, step, pad) in along.items()
        if tensor.shape[dim] == shape[dim] * step and size > pad
    ]

    def then(window: Window, splits: Splits) -> LocalCall:
        unpadded = tuple(0 if dim == window.dim else pad for dim, (*_, pad) in along.items())
        return call.replace(padding=unpadded, **changes(splits))

    bare = {dim: (size, step) for dim, (size, step, pad) in along.items() if not pad}
    made = made.adapted(lambda splits: call.replace(**x) if (x := changes(splits)) else None)
    return with_halos(call, replace(made, bare_windows=bare), first, windows, then, fill)


def spreading(
    call: Bound,
    made: Rule,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    changes: Callable[[Splits], dict[str, Any]],
) -> Rule:
    """As `sliding`, for a transposed convolution. Its padding crops what the halo adds."""
    tensor = call.first
    first = tensor.ndim - len(kernel)
    along = dict(enumerate(zip(kernel, stride, padding, strict=True), first))
    windows = [
        Window(dim, *[max(size - 1 - pad, pad + step - 1) // step] * 2)
        for dim, (size, step, pad) in along.items()
        if tensor.shape[dim] * step == call.result.shape[dim]
    ]

    def then(window: Window, splits: Splits) -> LocalCall:
        rows = {window.dim: window.before}
        cropped = tuple(pad + rows.get(dim, 0) * step for dim, (_, step, pad) in along.items())
        return call.replace(padding=cropped, **changes(splits))

    made = made.adapted(lambda splits: call.replace(**x) if (x := changes(splits)) else None)
    return with_halos(call, made, first, windows, then)


def with_halos(
    call: Bound,
    made: Rule,
    first: int,
    windows: Sequence[Window],
    then: Callable[[Window, Splits], LocalCall],
    ends: float | str | None = 0,
) -> Rule:
    """Of the dimensions from `first` on, frees those of `windows`; one of them may have a halo.

    `then` is the call on a shard with its halo, and `ends` is as for `Halo`.
    """
    tensor, dims = call.first, made.operands[call.first.index]
    named = {str(dims[window.dim]): window for window in windows}
    halos = {name: each for name, each in named.items() if each.before or each.after}

    def accepts(splits: Mapping[str, Split]) -> bool:
        for name in named.keys() & splits.keys():
            (dim, before, after, step), split = named[name], splits[name]
            size = tensor.shape[dim]
            # Unequal blocks are sized in rows of one tensor, and do not fit the other.
            is_sized = any(isinstance(term, Blocks) and term.sizes for term in split)
            if not is_even(size // step, split) or (is_sized and size != call.result.shape[dim]):
                return False
            if name in halos and split != axes_of(split):
                return False
            if max(before, after) + (ends == "reflect") > size // ways(split):
                return False
        split_halos = halos.keys() & splits.keys()
        all_even = all(is_even(made.sizes[name], split) for name, split in splits.items())
        return not split_halos or (len(split_halos) == 1 and all_even)

    def communication(splits: Splits) -> Communication:
        (name,) = halos.keys() & splits.of.keys()
        (dim, before, after, _), axes = halos[name], axes_of(splits.of[name])
        local = splits.operands[tensor.index].local_shape(tensor.shape)
        row = math.prod(local) // local[dim] * tensor.dtype.itemsize
        why = (
            "Halo exchange: the windows reach into the next shard, so each rank along "
            f"{axes_words(axes)} lends its border rows to a neighbour."
        )
        back = "The gradient of the borrowed rows goes back to the rank that lent them."
        options = {"dim": dim, "before": before, "after": after} | ({"ends": ends} if ends else {})
        return Communication(
            axes,
            LocalCall(Halo, (tensor,), options),
            tuple(Shift(tensor.index, rows * row, why) for rows in (before, after) if rows),
            tuple(Shift(tensor.index, rows * row, back, True) for rows in (before, after) if rows),
            f"The result stays sharded over {axes_words(axes)}, once each rank has borrowed the "
            "rows that its windows reach into.",
            then=then(halos[name], splits),
        )

    with_halo = made.whole([x for x in dims[first:] if x not in named], _OVERLAP).only_if(accepts)
    alone = with_halo.whole(halos, _OVERLAP)
    if not halos or ends is None:
        return alone
    with_halo = replace(with_halo, linear_in=()) if ends else with_halo
    offer = Implementation("halo", with_halo, frozenset(halos), communication, by_default=True)
    return alone.offering(offer)


@functools.lru_cache(maxsize=256)
def halo_as_padding(pad: Rule, window: Rule) -> tuple[Implementation, dict[int, Window]] | None:
    """For a `pad` whose result only unpadded windows read: each shard's padding is its halo."""
    call = Bound(pad.op)
    tensor, widths, mode = call.first, list(call.pad), call.get("mode", default="constant")
    last = tensor.ndim - 1
    windows = {}
    for dim, (size, step) in window.bare_windows.items():
        before, after = [*widths, *[0] * 2 * tensor.ndim][2 * (last - dim) :][:2]
        fits = tensor.shape[dim] == window.op.results[0].shape[dim] * step
        if fits and min(before, after) >= 0 and size > max(before, step):
            windows[dim] = Window(dim, before, max(size - step - before, 0), step)
    if not windows or min(widths) < 0:
        return None

    def then(each: Window, splits: Splits) -> LocalCall:
        return call.replace(pad=[n * (last - at // 2 != each.dim) for at, n in enumerate(widths)])

    dims = pad.operands[0]
    whole = pad.whole_because.keys() - {dims[dim] for dim in windows}
    free = replace(pad, whole_because={name: pad.whole_because[name] for name in whole})
    ends = call.get("value", default=0) if mode == "constant" else mode
    made = with_halos(call, free, tensor.ndim, [*windows.values()], then, ends)
    return made.implementations[-1], windows


@functools.lru_cache(maxsize=256)
def on_halos(window: Rule, dim: int) -> Rule:
    """The rule of a call whose operand has its halos along `dim` already."""
    name = window.operands[0][dim]
    others = dict.fromkeys(factors_in(window.results[0][min(window.bare_windows) :]), _OVERLAP)
    whole = {x: why for x, why in {**window.whole_because, **others}.items() if x != name}
    kept = window.accepts or bool

    def accepts(splits: Mapping[str, Split]) -> bool:
        return name in splits and (
            len(splits) == 1 or kept({x: splits[x] for x in splits.keys() - {name}})
        )

    return replace(window, whole_because=whole, accepts=accepts, implementations=())
