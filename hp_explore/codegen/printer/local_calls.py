"""The source of the call that a rank makes in one step."""

from collections.abc import Callable
from typing import Any

import torch

from hp_explore.codegen.emit.expressions import (
    RawSource,
    Refer,
    call_text,
    is_method,
    keywords,
    quoted,
)
from hp_explore.codegen.emit.reshard_calls import group_text
from hp_explore.codegen.modules.signature import local_sizes
from hp_explore.graph.arguments import READS_MEMORY
from hp_explore.inference.steps import Compute, Exchange

_BUILT_IN = {"__bool__": bool, "__int__": int, "__float__": float}


def stream_of(step: Compute) -> str:
    """The axes whose positions draw their own random numbers; "" if all ranks draw the same."""
    return group_text([axis for axis in step.split if axis.size > 1]) if step.call.op.random else ""


def is_adapted(step: Compute) -> bool:
    op, local = step.call.op, step.local
    same = local.fn is op.fn and local.args == op.args and local.kwargs == op.kwargs
    return step.part_of is not None or step.communicates or not same


def local_call_text(
    step: Compute, operands: list[str], to_text: Callable[..., str], refer: Refer, open_sizes: bool
) -> str:
    """The source of a step's call. With `open_sizes`, a reshape also fits other batches."""
    op, fn, args = step.call.op, step.local.fn, step.local.args
    operands = list(operands)
    if isinstance(step, Exchange):
        together = step.communication.call
        given = [together.fn.__name__, *(to_text(each, operands) for each in together.args)]
        options = {"group": group_text(step.communication.axes), **together.kwargs}
        given += keywords({name: to_text(option) for name, option in options.items()})
        operands[together.args[0].index] = text = f"with_neighbours({', '.join(given)})"
        if step.communication.then is None:
            return text
    # A shard's strides need not be those of the traced tensor.
    if op.name in READS_MEMORY or op.name == "view_as_complex":
        operands[0] += ".clone(memory_format=torch.contiguous_format)"
    elif fn is op.fn and op.name in ("view", "view_as", "_unsafe_view"):
        keeps_dtype = op.operands[0].dtype == op.results[0].dtype
        names_dtype = step.local.kwargs or torch.dtype in map(type, args)
        if is_method(fn) and keeps_dtype and not names_dtype:
            fn = getattr(torch.Tensor, op.name.replace("view", "reshape"))
        else:
            operands[0] += ".contiguous()"
    if fn is torch.Tensor.reshape and open_sizes and not step.local.kwargs:
        args = (args[0], *_open_sizes(step, operands[0]))
    if builtin := _BUILT_IN.get(getattr(fn, "__name__", "")):
        return f"{builtin.__name__}({operands[0]})"
    axes = stream_of(step)
    return call_text(
        fn,
        args,
        {name: value for name, value in step.local.kwargs.items() if name != "_stacklevel"},
        lambda value: to_text(value, operands),
        refer,
        (lambda function: f"own_stream({quoted(axes)}, {function})") if axes else None,
    )


def _open_sizes(step: Compute, operand: str) -> list[Any]:
    """The sizes of a reshape, taking those of the batch and the sequence from its operand."""
    _, *sizes = step.local.args
    sizes = list(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if not sizes or not all(type(size) is int and size for size in sizes):
        return list(step.local.args[1:])
    before, kept = local_sizes(step.operands[0]), 0
    if list(before) == list(local_sizes(step.results[0])):
        return [RawSource(f"{operand}.shape")]
    while kept < min(len(before), len(sizes) - 1) and before[kept] == sizes[kept]:
        kept += 1
    if kept:
        return [RawSource(f"*{operand}.shape[:{kept}]"), *sizes[kept:]]
    return sizes if -1 in sizes else [-1, *sizes[1:]]
