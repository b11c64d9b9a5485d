"""The ways in which a mixture of experts counts how many rows each expert has."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from hp_explore.graph.known_values import before_reshapes, is_range
from hp_explore.graph.op_names import CASTS
from hp_explore.graph.program import Call, Value
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import positions

_HOLD_IDS = frozenset({torch.int32, torch.int64, torch.float32, torch.float64})


class Count(NamedTuple):
    ids: Value  # It counts these integers from 0 up, each in its own bin.
    carrying: frozenset[int]  # The operands that have an entry for each of them.
    is_cumulative: bool = False
    dim: int = 0  # The dimension of those operands along which the tokens lie.


def is_exact_cast(call: Call) -> bool:
    if call.op.name not in CASTS or len(call.operands) != 1 or len(call.results) != 1:
        return False
    return call.results[0].type.dtype in _HOLD_IDS


def original(value: Value) -> Value:
    """The earliest value with the same numbers in the same order."""
    while (call := (value := before_reshapes(value)).producer) and is_exact_cast(call):
        if call.operands[0].type.dtype not in _HOLD_IDS:
            break
        value = call.operands[0]
    return value


def reshaped_from(value: Value) -> Iterator[Value]:
    """`value`, and then each earlier one back to its original."""
    yield value
    first = original(value)
    while value is not first and value.producer:
        yield (value := value.producer.operands[0])


def count_in(call: Call) -> Count | None:
    if len(call.results) != 1 or call.results[0].type.ndim != 1 or call.bodies:
        return None
    try:
        return _count(call, Bound(call.op), call.results[0].type.shape[0])
    except NoRule:
        return None


def _count(call: Call, bound: Bound, bins: int) -> Count | None:
    name, first = call.op.name, frozenset({0})
    ranges = (0, bins - 1), (0, bins), (-0.5, bins - 0.5)
    if name == "histc" and (bound.min, bound.max) in ranges and bins > 1:
        return Count(call.operands[0], first)
    if name == "count_each":
        return Count(call.operands[0], first)
    if (
        name in ("scatter_add", "index_add")
        and len(call.operands) == 3
        and bound.get("alpha", default=1) == 1
    ):
        base, ids, terms = call.operands
        if _is_all(base, "zeros") and _is_all(terms, "ones") and terms.type.shape == ids.type.shape:
            return Count(ids, frozenset({1, 2}))
    if name == "sum":
        flags = call.operands[0]
        kept = {*range(flags.type.ndim)} - {*positions(bound.get("dim"), flags.type)}
        if flags.type.ndim > 1 and kept in ({0}, {flags.type.ndim - 1}):
            found = _one_hot_of(flags, *kept)
            return Count(found, first, dim=int(0 in kept)) if found else None
    if name == "searchsorted" and [value.type.ndim for value in call.operands] == [1, 1]:
        finds_ends = (bound.right or bound.side == "right") and is_range(call.operands[1], bins)
        return Count(call.operands[0], first, is_cumulative=True) if finds_ends else None
    return None


def _is_all(value: Value, what: str) -> bool:
    call = original(value).producer
    return call is not None and call.op.name in (what, f"{what}_like", f"new_{what}")


def _one_hot_of(flags: Value, dim: int) -> Value | None:
    """The ids, if `flags` has a 1 for each of them, at its value along `dim`."""
    shape, call = flags.type.shape, original(flags).producer
    while call is not None and is_exact_cast(call):
        call = call.operands[0].producer
    if call is None or (made := call.results[0].type.shape) == ():
        return None
    at, bins = -1 if dim else 0, shape[dim]
    if made[at] != bins:
        return None
    if call.op.name == "one_hot" and dim:
        return call.operands[0]
    if call.op.name == "scatter" and dim and len(made) == 2 and len(call.operands) == 2:
        (base, ids), bound = call.operands, Bound(call.op)
        is_distinct = (chosen := original(ids)).producer and chosen.producer.op.name == "topk"
        by_row = bound.dim in (1, -1) and ids.type.shape == (made[0], chosen.type.shape[-1])
        is_one = bound.get("src", "value") == 1 and bound.get("reduce") is None
        return ids if is_distinct and by_row and is_one and _is_all(base, "zeros") else None
    if call.op.name == "eq" and len(call.operands) == 2:
        for ids, numbers in (call.operands, call.operands[::-1]):
            of_ids, of_numbers = (
                (1,) * (len(made) - x.type.ndim) + x.type.shape for x in (ids, numbers)
            )
            if of_ids[at] == 1 and of_numbers[at] == bins and is_range(numbers, bins):
                return ids
    return None
