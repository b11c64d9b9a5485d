"""Recording an `autograd.Function` whose `apply` is native, even as `square = Square.apply`.

Such an alias cannot be patched, so the class hands it another `forward`, which records the call.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from hp_explore.errors import TraceError
from hp_explore.graph.torch_private import CONTEXT_CLASS, DisableTorchFunction, tensor_leaves

Record = Callable[[Any, Any, Any], Any]


class _Applying(threading.local):
    function: type | None = None
    grad_enabled = False  # As the caller had it: `forward` runs with it off.


_applying = _Applying()


def attribute_of(function: type, name: str, record: Record | None) -> Any:
    """A class attribute, or a recording `forward`. `record` is None unless this thread traces."""
    if record and name == CONTEXT_CLASS:
        _applying.function, _applying.grad_enabled = function, torch.is_grad_enabled()
    elif record and name == "forward" and _applying.function is function:
        _applying.function = None
        return _recording(function, record, _applying.grad_enabled)
    return type.__getattribute__(function, name)


def _recording(function: type, record: Record, grad_enabled: bool) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        context = args[0] if args and isinstance(args[0], FunctionCtx) else None
        args = args if context is None else args[1:]
        with torch.set_grad_enabled(grad_enabled):
            result = record(function, args, kwargs)
        with DisableTorchFunction():
            made = tensor_leaves(result)
            if any(tensor is given for tensor in made for given in args):
                raise TraceError(
                    f"{function.__name__} returns one of its inputs, which cannot be followed "
                    f"through an alias of its apply. Call it as {function.__name__}.apply(...)."
                )
            if context is not None:
                context.mark_non_differentiable(*(each for each in made if not each.requires_grad))
        return result

    return forward
