"""Tracing a program's model again as it was traced: on other inputs, or in another precision."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from hp_explore.capture.record import record_like
from hp_explore.errors import TraceError
from hp_explore.graph.program import Program
from hp_explore.graph.walk import regions_in


def retrace(
    program: Program, args: Sequence[Any], kwargs: Mapping[str, Any], **options: Any
) -> Program:
    """Trace the same model in the modes that it had. Raise `TraceError` if it has changed since."""
    with contextlib.ExitStack() as undo:
        for region in regions_in(program.root):
            module = region.callee
            if isinstance(module, nn.Module) and module.training != region.training:
                undo.callback(setattr, module, "training", module.training)
                module.training = bool(region.training)
        again = record_like(program, program.root.callee, args, kwargs, **options)
    before, now = _settings(program), _settings(again)
    for name in before.keys() & now.keys() | program.params.keys() ^ again.params.keys():
        if before.get(name) != now.get(name):
            raise TraceError(f"{name} has changed since {program.name} was traced. Trace it again.")
    return again


def _settings(program: Program) -> dict[str, object]:
    """The weights' shapes, and the numbers that the traced code read."""
    found: dict[str, object] = {
        name: (value.type.shape, value.type.requires_grad) for name, value in program.params.items()
    }
    for read in program.state.reads:
        if isinstance(read.value, int | float) and not read.changed:
            found[f"{read.module}.{read.path}".lstrip(".")] = repr(read.value)
    return found
