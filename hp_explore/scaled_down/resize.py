"""Tracing a program again at another batch size or sequence length."""

from collections.abc import Callable
from typing import Any

import torch

from hp_explore.capture.example_inputs import resized, with_example
from hp_explore.capture.hub.examples import check_sizes
from hp_explore.capture.record import record_like
from hp_explore.errors import TraceError
from hp_explore.graph.program import Program, Value
from hp_explore.inference.analysis.input_dims import input_names, input_sizes


def trace_at_size(
    program: Program,
    *,
    batch: int | None = None,
    tokens: int | None = None,
    progress: Callable[[int], Any] | None = None,
) -> Program:
    """The same function or module, on the example inputs truncated or repeated to these sizes."""
    check_sizes(batch, tokens)
    changes = {}
    wanted = {"batch": batch, "sequence": tokens}
    for (name, new), old in zip(wanted.items(), input_sizes(program), strict=True):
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

    return record_like(program, program.root.callee, *with_example(program, sized), progress)
