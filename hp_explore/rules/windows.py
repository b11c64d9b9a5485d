"""The part of a rule for sliding windows along split positions, with a halo where they overlap."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hp_explore.layout.split import Split, axes_of, is_even, ways
from hp_explore.layout.wording import axes_words
from hp_explore.rules.algorithms.halo import Halo
from hp_explore.rules.binding import Bound
from hp_explore.rules.per_rank import Communication, LocalCall, Shift
from hp_explore.rules.rule import Implementation, Rule, Splits

_OVERLAP = "windows reach across the shards' borders"


class Window(NamedTuple):
    """Along one dimension: the rows that a shard needs from its neighbours."""

    dim: int
    before: int
    after: int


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
    names = [str(name) for name in made.operands[tensor.index][first:]]
    windows = {
        name: Window(dim, pad, max(size - step - pad, 0))
        for dim, (name, size, step, pad) in enumerate(
            zip(names, kernel, stride, padding, strict=True), first
        )
        if tensor.shape[dim] == shape[dim] * step and size > pad
    }
    halos = {name: each for name, each in windows.items() if each.before or each.after}

    def accepts(splits: Mapping[str, Split]) -> bool:
        for name in windows.keys() & splits.keys():
            (dim, before, after), split = windows[name], splits[name]
            if not is_even(shape[dim], split) or (name in halos and split != axes_of(split)):
                return False
            if max(before, after) > tensor.shape[dim] // ways(split):
                return False
        split_halos = halos.keys() & splits.keys()
        all_even = all(is_even(made.sizes[name], split) for name, split in splits.items())
        return not split_halos or (len(split_halos) == 1 and all_even)

    def communication(splits: Splits) -> Communication:
        (name,) = halos.keys() & splits.of.keys()
        (dim, before, after), axes = halos[name], axes_of(splits.of[name])
        local = splits.operands[tensor.index].local_shape(tensor.shape)
        row = math.prod(local) // local[dim] * tensor.dtype.itemsize
        why = (
            f"Halo exchange: the windows of {call.op.name} reach into the next shard, so each rank "
            f"along {axes_words(axes)} lends its border rows to a neighbour."
        )
        back = "The gradient of the borrowed rows goes back to the rank that lent them."
        options = {"dim": dim, "before": before, "after": after} | ({"fill": fill} if fill else {})
        unpadded = tuple(
            0 if each == name else pad for each, pad in zip(names, padding, strict=True)
        )
        return Communication(
            axes,
            LocalCall(Halo, (tensor,), options),
            tuple(Shift(tensor.index, rows * row, why) for rows in (before, after) if rows),
            tuple(Shift(tensor.index, rows * row, back, True) for rows in (before, after) if rows),
            f"The result stays sharded over {axes_words(axes)}, once each rank has borrowed the "
            "rows that its windows reach into.",
            then=call.replace(padding=unpadded, **changes(splits)),
        )

    def adapt(splits: Splits) -> LocalCall | None:
        return call.replace(**found) if (found := changes(splits)) else None

    made = made.whole([name for name in names if name not in windows], _OVERLAP)
    with_halo = made.only_if(accepts).adapted(adapt)
    alone = with_halo.whole(halos, _OVERLAP)
    if not halos or fill is None:
        return alone
    with_halo = replace(with_halo, linear_in=()) if fill else with_halo
    offer = Implementation("halo", with_halo, frozenset(halos), communication, by_default=True)
    return alone.offering(offer)
