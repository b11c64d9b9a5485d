"""What is known of a tensor's elements without its data, from the calls that made it."""

import torch

from hp_explore.graph.op_names import RESHAPES
from hp_explore.graph.program import Call, Value

_INDEX_DTYPES = (torch.int32, torch.int64)


def is_range(value: Value, length: int) -> bool:
    """Whether its elements are 0 to `length - 1`, in order."""
    if value.type.numel != length or value.type.dtype not in _INDEX_DTYPES:
        return False
    call = before_reshapes(value).producer
    if call is None or call.op.name != "arange" or "step" in call.op.kwargs:
        return False
    return call.op.args in ((length,), (0, length))


def before_reshapes(value: Value) -> Value:
    """The earliest value that has the same elements in the same order."""
    while (call := value.producer) is not None and _keeps_elements(call):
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
