"""A program's example inputs, changed to other sizes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS
from hp_explore.graph.program import Program, Value
from hp_explore.graph.pytree import tensors_in, with_tensors


def with_example(
    program: Program, change: Callable[[Value, torch.Tensor], torch.Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The traced arguments, with `change(input, tensor)` for each tensor."""
    changed = map(change, program.inputs.values(), tensors_in(program.example))
    return with_tensors(program.example, changed)


def resized(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """`tensor` truncated or repeated to `shape`. Position ids go on counting instead."""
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
