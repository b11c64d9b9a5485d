"""Records a Python loop over experts, whose rows and turns a router decides.

Python is told that every expert has rows. `second_trace.py` checks that the code only skips those
that have none, so that one program holds for every routing.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from hp_explore.capture.calls.functionalize import TensorCell
from hp_explore.capture.calls.proxies import Proxies
from hp_explore.capture.calls.ragged import UNKNOWN_COUNT, RoutedCount, expert_of, routing_call
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import DependsOn, Traced
from hp_explore.capture.calls.trial_call import on_meta
from hp_explore.graph.known_values import (
    Matches,
    before_reshapes,
    choices_of,
    compared_with_zero,
    matches_in,
)
from hp_explore.graph.program import Placeholder, Value
from hp_explore.graph.rewrites import expert_of_each_row, routed_rows

_ON_DEVICE = {"device": Placeholder.DEVICE}


def _routed(proxies: Proxies, tensor: Any) -> Value | None:
    if not isinstance(tensor, torch.Tensor) or proxies.recorder.scope.in_body:
        return None
    traced = proxies.traced(tensor)
    return traced.value if traced.depends_on is DependsOn.WEIGHTS else None


def _for_each_expert(value: Value) -> Matches | None:
    """If it is a vector that is nonzero for just the experts that have rows."""
    matches = matches_in(value) if value.type.ndim == 1 else None
    return matches if matches and matches.expert is None else None


def rows_of(proxies: Proxies, mask: Any) -> tuple[torch.Tensor, ...] | None:
    """`torch.where(mask)`, if the mask marks one expert's rows, or the experts that have any."""
    if (value := _routed(proxies, mask)) is None or not value.type.ndim:
        return None
    if each := _for_each_expert(value):
        return (_experts_with_rows(proxies, each.among, each.experts),)
    if (key := _spelling(value)) not in proxies.routed:
        if (found := matches_in(value)) is None or found.expert is None:
            return None
        unknown = Traced(value, on_meta(proxies.traced(mask).data), DependsOn.WEIGHTS)
        _, _, results = proxies.recorder.call(routed_rows, (unknown, found.expected), {})
        proxies.routed[key] = tuple(proxies.new(TensorCell(each)) for each in results)
    return proxies.routed[key]


def _spelling(mask: Value) -> Hashable:
    """The same for both masks of `y[ids == n] = expert(x[ids == n])`."""
    call = mask.producer
    return (call.op, *call.operands) if call and call.op.name == "eq" else mask


def chosen_experts(proxies: Proxies, ids: Any) -> torch.Tensor | None:
    """`ids.unique()`, if those are a router's choices."""
    if (value := _routed(proxies, ids)) is None or not (experts := choices_of(value)):
        return None
    return _experts_with_rows(proxies, before_reshapes(value), experts)


def _experts_with_rows(proxies: Proxies, choices: Value, experts: int) -> torch.Tensor:
    busy = [expert for expert in range(experts) if not proxies.assumed.is_empty(choices, expert)]
    numbers = proxies.call(torch.tensor, (busy,), {"dtype": torch.int64, **_ON_DEVICE})
    proxies.expert_lists.add(proxies.traced(numbers).value)
    return numbers


def as_expert_number(proxies: Proxies, entry: Any) -> Any:
    """An element of such a list as an integer, so that the calls say which expert they are for."""
    if not proxies.expert_lists or not isinstance(entry, torch.Tensor):
        return entry
    value = (traced := proxies.traced(entry)).value
    if traced.depends_on or value.type.numel != 1 or value.type.ndim > 1:
        return entry
    while value not in proxies.expert_lists:
        if value.producer is None or not value.producer.operands:
            return entry
        value = value.producer.operands[0]
    return proxies.recorder.read(torch.Tensor.tolist, traced)


def read_load(proxies: Proxies, name: str, tensor: Any) -> Any:
    """What Python gets when it reads how many rows experts have; None if it reads other things."""
    if (value := _routed(proxies, tensor)) is None:
        return None
    assumed = proxies.assumed
    if name == "tolist" and (each := _for_each_expert(value)):
        size = value.type.shape[0]
        counts = [RoutedCount(assumed, each.among, n, tensor) for n in range(each.experts)]
        return [*counts, *[0] * (size - each.experts)] if size >= each.experts else None
    if name not in ("__bool__", "item") or value.type.numel != 1 or value.producer is None:
        return None
    asks_for_none = compared_with_zero(value.producer) is False
    found = matches_in(value.producer.operands[0] if asks_for_none else value)
    if found is None or found.expert is None:
        return None
    if name == "item" and value.type.dtype != torch.bool:
        return RoutedCount(assumed, found.among, found.expert)
    return assumed.is_empty(found.among, found.expert) == asks_for_none


def ragged_size(proxies: Proxies, value: Value, name: str, dim: int | None = None) -> Any:
    sizes: list[Any] = list(value.type.shape)
    count = RoutedCount(proxies.assumed, *expert_of(routing_call(value)))
    sizes[value.ragged or 0] = count
    if name in ("size", "shape"):
        return tuple(sizes) if dim is None else sizes[dim]
    if name in ("numel", "nelement"):
        return count
    if name == "len" and value.ragged:
        return sizes[0]
    raise Refusal(UNKNOWN_COUNT)


def split_by_expert(
    proxies: Proxies, rows: torch.Tensor, sizes: Any, dim: Any
) -> tuple[torch.Tensor, ...] | None:
    """`rows.split(counts.tolist())`, as a choice of each expert's rows."""
    if not isinstance(sizes, list | tuple) or RoutedCount not in map(type, sizes):
        return None
    counts = getattr(sizes[0], "counts", None)
    in_order = all(
        isinstance(size, RoutedCount) and size.counts is counts and size.expert == expert
        for expert, size in enumerate(sizes)
    )
    if counts is None or not in_order or dim != 0 or len(sizes) != len(proxies.traced(counts).data):
        raise Refusal(UNKNOWN_COUNT)
    experts = proxies.call(expert_of_each_row, (counts, len(proxies.traced(rows).data)), {})
    masks = [proxies.call(torch.eq, (experts, expert), {}) for expert in range(len(sizes))]
    pick = torch.Tensor.__getitem__
    return tuple(proxies.call(pick, (rows, rows_of(proxies, mask)), {}) for mask in masks)


def join_by_expert(proxies: Proxies, pieces: Sequence[Any], dim: Any) -> torch.Tensor | None:
    """`cat` of what was made from all the pieces of such a split, in their order."""
    values = [proxies.traced(piece).value for piece in pieces]
    if dim != 0 or not values or any(value.ragged != 0 for value in values):
        return None
    masks = [routing_call(value).operands[0] for value in values]
    experts, *others = {mask.producer.operands[0] for mask in masks if mask.producer}
    if others or experts.producer is None or experts.producer.op.name != "expert_of_each_row":
        return None
    choices, given = zip(*(expert_of(routing_call(value)) for value in values), strict=True)
    is_empty, every = proxies.assumed.is_empty, range(choices_of(experts) or 0)
    if [*given] != [each for each in every if each in given or not is_empty(choices[0], each)]:
        return None
    shape, dtype = (*experts.type.shape, *values[0].type.shape[1:]), values[0].type.dtype
    joined = proxies.call(torch.zeros, (shape,), {"dtype": dtype, **_ON_DEVICE})
    for piece, mask in zip(pieces, masks, strict=True):
        joined = proxies.call(
            torch.index_add, (joined, 0, *proxies.routed[_spelling(mask)], piece), {}
        )
    return joined
