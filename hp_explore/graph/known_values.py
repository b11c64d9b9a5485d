"""What is known of a tensor's elements without its data, from the calls that made it."""

from typing import NamedTuple

import torch

from hp_explore.graph.op_names import RESHAPES
from hp_explore.graph.program import Call, Value

_INDEX_DTYPES = (torch.int32, torch.int64)
_KEEP_MATCHES = RESHAPES | {"any", "sum", "count_nonzero", "permute", "transpose", "t", "T", "mT"}
_KEEP_MATCHES |= {"bool", "int", "long", "float", "to", "cpu", "detach", "contiguous"}
_KEEP_CHOICES = {"getitem", "select", "index_select", "gather", "transpose", "permute", "t", "T"}
# The operators whose last result holds positions, and where each takes its dimension.
_CHOOSING = {"topk": 2, "sort": 1, "argsort": 1, "argmax": 1, "argmin": 1, "max": 1, "min": 1}
_ABOVE_ZERO = dict.fromkeys([("gt", 0), ("greater", 0), ("ne", 0), ("ge", 1)], True)
_ABOVE_ZERO |= dict.fromkeys([("eq", 0), ("le", 0), ("lt", 1)], False)


def is_range(value: Value, length: int) -> bool:
    """Whether its elements are 0 to `length - 1`, in order."""
    if value.type.numel != length or value.type.dtype not in _INDEX_DTYPES:
        return False
    call = before_reshapes(value).producer
    if call is None or call.op.name != "arange" or "step" in call.op.kwargs:
        return False
    return call.op.args in ((length,), (0, length))


def choices_of(value: Value) -> int | None:
    """If its elements are positions that `topk` or the like chose, among how many."""
    value = before_reshapes(value)
    if (call := value.producer) is None or value.type.dtype not in _INDEX_DTYPES:
        return None
    op = call.op
    if op.name in ("sort", "int", "long", "to") and value is call.results[0]:
        return choices_of(call.operands[0])
    if op.name in _KEEP_CHOICES:
        return choices_of(call.operands[0])
    if op.name == "expert_of_each_row":
        return call.operands[0].type.shape[0]
    if op.name not in _CHOOSING or value is not call.results[-1] or len(call.operands) != 1:
        return None
    position, shape = _CHOOSING[op.name], call.operands[0].type.shape
    default = -1 if op.name in ("topk", "sort", "argsort") else None
    dim = op.args[position] if position < len(op.args) else op.kwargs.get("dim", default)
    return shape[dim] if type(dim) is int and shape else None


class Matches(NamedTuple):
    """A tensor whose nonzero entries mark where a router has chosen an expert."""

    expert: int | None  # None if it still has a dimension of all the experts.
    experts: int
    expected: int  # How many rows one expert gets under even routing.
    among: Value  # The choices that it covers in full.


def matches_in(mask: Value) -> Matches | None:
    value, shrunk = mask, 1.0
    picks: list[tuple[int, int]] = []  # The size of a dimension, and the entry that is taken.
    while (call := value.producer) is not None and call.operands:
        op, earlier = call.op, call.operands[0]
        if op.name == "eq" and len(call.operands) == 1 and choices_of(earlier):
            number = op.args[1] if op.args[1:] else None
            return _matches(number, earlier, mask, shrunk == 1) if type(number) is int else None
        if (ids := _marked_by(call)) and choices_of(ids):
            classes = value.type.shape[-1]
            expert = next((entry % size for size, entry in picks if size == classes), None)
            if expert is None and (shrunk != 1 or classes not in mask.type.shape):
                return None
            return _matches(expert, ids, mask, expert is None or shrunk == classes)
        if op.name in ("getitem", "select", "unbind") and len(call.operands) == 1:
            picks += _picks(call, value)
            shrunk *= earlier.type.numel / (value.type.numel or 1)
        elif op.name not in _KEEP_MATCHES and compared_with_zero(call) is not True:
            return None
        value = earlier
    return None


def _matches(expert: int | None, ids: Value, mask: Value, covers_ids: bool) -> Matches:
    experts, among = choices_of(ids) or 1, before_reshapes(ids)
    if (call := among.producer) and call.op.name == "expert_of_each_row":
        among = counted.among if (counted := matches_in(call.operands[0])) else among
    expected = max(2, -(-ids.type.numel // experts))
    return Matches(expert, experts, expected, among if covers_ids else mask)


def _marked_by(call: Call) -> Value | None:
    """The ids, if the result's last dimension has an entry for each id's value."""
    name, (first, *others) = call.op.name, call.operands
    if name in ("one_hot", "count_each"):
        return first
    if name == "scatter" and first.producer and "zeros" in first.producer.op.name:
        return others[0] if call.op.args[1:2] in ((-1,), (first.type.ndim - 1,)) else None
    return None


def _picks(call: Call, result: Value) -> list[tuple[int, int]]:
    op, shape = call.op, call.operands[0].type.shape
    if op.name != "getitem":
        dim = op.args[1] if op.args[1:] else op.kwargs.get("dim", 0)
        entry = call.results.index(result) if op.name == "unbind" else op.args[-1]
        return [(shape[dim], entry)] if type(entry) is int else []
    entries = [
        x for x in (op.args[1] if type(op.args[1]) is tuple else op.args[1:2]) if x is not None
    ]
    if Ellipsis in entries:
        at = entries.index(Ellipsis)
        entries[at : at + 1] = [slice(None)] * (len(shape) - len(entries) + 1)
    entries = [x[0] if type(x) is list and len(x) == 1 else x for x in entries]
    return [
        (size, entry) for size, entry in zip(shape, entries, strict=False) if type(entry) is int
    ]


def compared_with_zero(call: Call) -> bool | None:
    """True if it asks whether a count is above zero, and False if it asks whether it is zero."""
    op = call.op
    if op.name in ("logical_not", "bitwise_not", "invert"):
        return False if op.operands[0].dtype == torch.bool else None
    if len(op.operands) != 1 or len(op.args) != 2 or type(op.args[1]) is not int:
        return None
    return _ABOVE_ZERO.get((op.name, op.args[1]))


def before_reshapes(value: Value) -> Value:
    """The earliest value that has the same elements in the same order."""
    while (call := value.producer) is not None and _keeps_elements(call):
        value = call.operands[0]
    return value


def before_expanding(value: Value) -> Value:
    """The value that this one only repeats, with the same number of dimensions."""
    while (call := value.producer) is not None and call.op.name in ("expand", "expand_as", "to"):
        earlier = call.operands[0].type
        if earlier.ndim != value.type.ndim or earlier.dtype != value.type.dtype:
            break
        value = call.operands[0]
    return value


def _keeps_elements(call: Call) -> bool:
    op = call.op
    if len(op.operands) != 1 or op.operands[0].dtype != op.results[0].dtype:
        return False
    if op.name == "getitem":
        entries = op.args[1] if type(op.args[1]) is tuple else (op.args[1],)
        return all(each is None or each is ... or each == slice(None) for each in entries)
    return op.name in RESHAPES or op.name in ("to", "contiguous", "clone", "detach")
