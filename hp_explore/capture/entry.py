"""`trace`, which checks what the user passed and hands it to the tracer."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hp_explore.capture.hub.examples import check_sizes, example_inputs
from hp_explore.capture.hub.load import is_hub_model, load_model, names_a_model
from hp_explore.capture.record import record
from hp_explore.errors import TraceError
from hp_explore.graph.autocast_state import autocast_dtype
from hp_explore.graph.op_names import function_class
from hp_explore.graph.program import Program


def trace(
    fn_or_module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    batch: int | None = None,
    tokens: int | None = None,
    pretrained: bool = False,
    trust_remote_code: bool = False,
    progress: Callable[[int], Any] | None = None,
) -> Program:
    """Record what `fn_or_module(*args, **kwargs)` does. Nothing that you pass is changed.

    A Hugging Face model may be given by its id, its folder, its `config.json` or a config. It is
    built without weights unless `pretrained=True`, and code that comes with it runs only under
    `trust_remote_code=True`. Without arguments, such a model gets `batch` sequences (8) of
    `tokens` tokens (128).

    `progress` is called now and then with the number of calls so far. What it raises ends the
    trace and reaches the caller as it is.
    """
    args, kwargs = checked_arguments(args, kwargs)
    check_sizes(batch, tokens)
    callee, origin = fn_or_module, None
    if names_a_model(callee):
        origin = os.fspath(callee) if isinstance(callee, str | os.PathLike) else None
        callee = load_model(callee, pretrained=pretrained, trust_remote_code=trust_remote_code)
    elif pretrained or trust_remote_code:
        raise TraceError(
            "pretrained= and trust_remote_code= are for a model's id or folder, and this "
            f"{type(callee).__name__} is built already. Leave them out."
        )
    if is_hub_model(callee) and not args and not any(map(torch.is_tensor, kwargs.values())):
        kwargs = example_inputs(callee, batch, tokens) | kwargs
    elif batch or tokens:
        raise TraceError(
            "batch= and tokens= size the inputs that are made up for a Hugging Face model that is "
            "given none. Leave them out, and pass tensors of the size that you want."
        )
    autocast = {kind: autocast_dtype(kind) for kind in ("cpu", "cuda", "mps", "xpu")}
    program = record(_callable(callee), args, kwargs, progress, autocast=autocast)
    program.origin, program.from_config = origin, callee is not fn_or_module
    return program


def checked_arguments(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call as a tuple and a dict. A lone tensor is one argument."""
    if args is None or isinstance(args, torch.Tensor):
        args = () if args is None else (args,)
    if not isinstance(args, tuple | list):
        raise TraceError(
            f"args must be a tuple of positional arguments, not a {type(args).__name__}. "
            "Keyword arguments come after it, as in (), {'input_ids': ids}."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TraceError(
            f"kwargs must be a dict, not a {type(kwargs).__name__}. "
            "Positional arguments go in one tuple, as in (a, b)."
        )
    return tuple(args), dict(kwargs or {})


def _callable(callee: Any) -> Any:
    if function := function_class(callee):
        return function.apply
    if isinstance(callee, type) and issubclass(callee, torch.nn.Module):
        raise TraceError(f"{callee.__name__} is a class. Make a module of it, and trace that.")
    if not callable(callee):
        raise TraceError(f"cannot trace a {type(callee).__name__}: it is not callable.")
    return callee
