"""`trace`, the way in: it checks what the user passed and hands it to the tracer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from hp_explore.errors import TraceError
from hp_explore.graph.capture import record
from hp_explore.graph.names import function_class
from hp_explore.graph.program import Program


def trace(
    fn_or_module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    progress: Callable[[int], Any] | None = None,
) -> Program:
    """Record what `fn_or_module(*args, **kwargs)` does. Nothing that you pass is changed."""
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise TraceError(
            f"args must be a tuple of positional arguments, not a {type(args).__name__}. "
            "Keyword arguments come third: trace(model, (), {'input_ids': ids})."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TraceError(
            f"kwargs must be a dict, not a {type(kwargs).__name__}. "
            "Positional arguments go in one tuple: trace(fn, (a, b))."
        )
    if function := function_class(fn_or_module):
        fn_or_module = function.apply
    if not callable(fn_or_module):
        raise TraceError(f"cannot trace a {type(fn_or_module).__name__}: it is not callable.")
    return record(fn_or_module, tuple(args), dict(kwargs or {}), progress)
