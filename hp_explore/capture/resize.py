"""Tracing a program again at another batch size or sequence length."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS
from hp_explore.capture.hub.examples import check_sizes
from hp_explore.capture.record import record
from hp_explore.errors import TraceError
from hp_explore.graph.dimension_names import Names, dimension_names
from hp_explore.graph.program import Program, Value
from hp_explore.graph.pytree import map_arguments


def input_sizes(program: Program) -> tuple[int | None, int | None]:
    """The batch size and the sequence length; None for one that the inputs do not show."""
    named = dimension_names(program)
    sizes: dict[str | None, int] = {}
    for value in program.inputs.values():
        for name, size in zip(named.get(value, ()), value.type.shape, strict=False):
            sizes.setdefault(name, size)
    return sizes.get("batch"), sizes.get("sequence")


def input_names(program: Program) -> dict[Value, Names]:
    """Names for the dimensions of every input. Masks and labels often show theirs by size alone."""
    batch, tokens = input_sizes(program)
    found = {}
    for value in program.inputs.values():
        shape = value.type.shape
        names = list(dimension_names(program).get(value, (None,) * len(shape)))
        is_unnamed = not any(names)
        if shape[:1] == (batch,) and not names[0] and "batch" not in names:
            names[0] = "batch" if len(shape) > 1 or batch != tokens else None
        if is_unnamed or "sequence" not in names:
            for dim, size in enumerate(shape):
                is_features = value.type.dtype.is_floating_point and dim == 2 == len(shape) - 1
                if size == tokens and not names[dim] and not is_features:
                    names[dim] = "sequence"
        found[value] = tuple(names)
    return found


def retrace(
    program: Program,
    *,
    batch: int | None = None,
    tokens: int | None = None,
    progress: Callable[[int], Any] | None = None,
) -> Program:
    """The same function or module, on the example inputs cut or repeated to these sizes."""
    check_sizes(batch, tokens)
    changes = {}
    for name, old, new in zip(
        ("batch", "sequence"), input_sizes(program), (batch, tokens), strict=True
    ):
        if new is not None and old is None:
            raise TraceError(
                f"The inputs of {program.name} show no {name} dimension. Trace it again with "
                "inputs of the size that you want."
            )
        changes[name, old] = new
    names = input_names(program)

    def sized(value: Value, tensor: torch.Tensor) -> torch.Tensor:
        dims = zip(names[value], tensor.shape, strict=True)
        return resized(tensor, [changes.get((name or "", size)) or size for name, size in dims])

    again = record(program.root.callee, *with_example(program, sized), progress)
    again.origin = program.origin
    return again


def with_example(
    program: Program, change: Callable[[Value, torch.Tensor], torch.Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The traced arguments, with `change(input, tensor)` for each tensor."""
    args, kwargs = program.example
    values = iter(program.inputs.values())
    return map_arguments([""] * len(args), args, kwargs, lambda _, t: change(next(values), t))


def resized(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """`tensor` cut or repeated to `shape`. Positions go on counting, as they are not repeated."""
    data = tensor.detach()
    if data.is_meta or not data.numel() or math.prod(shape) > MOST_REAL_ELEMENTS:
        return data.new_empty(shape, device="meta").requires_grad_(tensor.requires_grad)
    for dim in sorted(range(data.ndim), key=lambda dim: shape[dim] > data.shape[dim]):
        size, steps = data.shape[dim], torch.arange(shape[dim], device=data.device)
        counts = data.dtype in (torch.int32, torch.int64) and 1 < size < shape[dim]
        if counts and dim == data.ndim - 1 and bool((data.diff() == 1).all()):
            data = data[..., :1] + steps.to(data.dtype)
        else:
            data = data.index_select(dim, steps % size)
    return data.requires_grad_(tensor.requires_grad)
