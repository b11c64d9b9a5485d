"""What is known of a tensor's elements without its data, from the calls that made it."""

import torch

from hp_explore.graph.op_names import RESHAPES
from hp_explore.graph.program import Call, Value

_INDEX_DTYPES = (torch.int32, torch.int64)
_KEEP_MATCHES = RESHAPES | {"any", "sum", "bool", "to", "permute", "transpose", "t", "T", "gt"}
# The operators whose last result holds positions, and where each takes its dimension.
_CHOOSING = {"topk": 2, "sort": 1, "argsort": 1, "argmax": 1, "argmin": 1, "max": 1, "min": 1}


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
    if op.name in ("getitem", "index_select", "gather", "transpose", "permute", "t", "T"):
        return choices_of(call.operands[0])
    if op.name not in _CHOOSING or value is not call.results[-1] or len(call.operands) != 1:
        return None
    position, shape = _CHOOSING[op.name], call.operands[0].type.shape
    default = -1 if op.name in ("topk", "sort", "argsort") else None
    dim = op.args[position] if position < len(op.args) else op.kwargs.get("dim", default)
    return shape[dim] if type(dim) is int and shape else None


def expected_matches(mask: Value) -> int | None:
    """If it marks one of a router's choices, how many entries are true under even routing."""
    value, picked = mask, 1
    while (call := value.producer) is not None and call.operands:
        name, earlier = call.op.name, call.operands[0]
        if name == "eq" and len(call.operands) == 1 and (choices := choices_of(earlier)):
            return max(2, -(-earlier.type.numel // choices))
        if name == "one_hot" and choices_of(earlier) and picked == value.type.shape[-1]:
            return max(2, -(-earlier.type.numel // picked))
        if name in ("getitem", "select", "unbind") and len(call.operands) == 1 and value.type.numel:
            picked *= earlier.type.numel // value.type.numel
        elif name not in _KEEP_MATCHES:
            return None
        value = earlier
    return None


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
