"""Masks, positions and the like: values that a model makes from sizes and integer inputs alone.

The per-rank program makes these unsharded and slices them, where unmodified code makes its own
from local sizes. Their calls then differ, so they are compared by value.
"""

from collections.abc import Collection

import torch

from hp_explore.graph.program import Program, Value
from hp_explore.graph.replay import run_call
from hp_explore.graph.walk import ancestors


def mask_values(program: Program, opaque: Collection[str] = ()) -> set[Value]:
    """The masks and the like: values that need no weights. Operators in `opaque` give none."""
    masks = {value for value in program.sources if _is_mask_source(value)}
    for call in program.calls:
        plain = not (call.op.random or call.bodies or call.op.name in opaque)
        if plain and masks.issuperset(call.operands):
            masks.update(call.results)
    return masks


def _is_mask_source(source: Value) -> bool:
    if source.kind == "param" or source.data is None or source.data.is_meta:
        return False
    inexact = source.type.dtype.is_floating_point or source.type.dtype.is_complex
    return not source.type.requires_grad and not (source.kind == "input" and inexact)


def evaluate(
    values: Collection[Value], given: dict[Value, torch.Tensor]
) -> dict[Value, torch.Tensor]:
    """Computes masks on the CPU, from `given` and the traced data of the other sources."""
    calls = ancestors(values)
    needed = (*values, *(operand for call in calls for operand in call.operands))
    known = {value: value.data.cpu() for value in needed if value.data is not None} | given
    with torch.no_grad():
        for call in calls:
            run_call(call, known, "cpu")
    return known
