"""Mixed precision and recomputation."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from hp_explore.codegen.runtime.current_call import CALL, in_call, use_weights
from hp_explore.codegen.runtime.forward_helpers import tensors_in
from hp_explore.codegen.runtime.training.batches import each_tensor


def store_as(model: torch.nn.Module, dtype: torch.dtype, params: list[torch.Tensor]) -> None:
    """Casts these parameters in place."""
    for param in (param for param in params if param.dtype != dtype):
        if hasattr(param, "to_local"):
            wide = torch.nn.Parameter(param.detach().to(dtype), param.requires_grad)
            torch.utils.swap_tensors(param, wide)
        else:
            param.data = param.data.to(dtype)
    if hasattr(model, "reshard"):
        model.to(non_blocking=False)  # So that `fully_shard` looks at its parameters again.


def compute_in(model: torch.nn.Module, dtype: torch.dtype, params: list[torch.Tensor]) -> None:
    use_weights(model, dict.fromkeys(params, operator.methodcaller("to", dtype)))
    vars(model)["runs_in_dtype"] = dtype


def mixed_precision(model: torch.nn.Module, compute: torch.dtype, stored: torch.dtype) -> None:
    """Keeps master weights in `stored`. The model runs on casts of them and of its inputs."""
    params: list[Any] = [param for param in model.parameters() if param.is_floating_point()]
    store_as(model, stored, [param for param in params if param.requires_grad])
    compute_in(model, compute, params)

    def cast(_: str, x: torch.Tensor) -> torch.Tensor:
        return x.to(compute) if x.is_floating_point() else x

    def with_casts(self: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(self, *each_tensor(args, cast), **each_tensor(kwargs, cast))

    forward = model.forward.__func__  # type: ignore[attr-defined]
    model.forward = functools.wraps(forward)(with_casts).__get__(model)


def checkpointed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = dict(vars(CALL))

    def again(*_: torch.Tensor) -> Any:
        with in_call(**call):
            return function(*args, **kwargs)

    if not torch.is_grad_enabled():
        return again()
    tensors = tensors_in([args, kwargs])
    return torch.utils.checkpoint.checkpoint(again, *tensors, use_reentrant=False)


def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, which saves only its inputs and runs again in the backward pass."""

    @functools.wraps(forward)
    def call(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        runs = itertools.count()

        def run(*args: Any, **kwargs: Any) -> Any:
            # The second run works on copies, so that running statistics count a batch once.
            modules = self.modules() if next(runs) else ()
            kept = [(x, *each) for x in modules for each in x.named_buffers(recurse=False)]
            try:
                for module, key, buffer in kept:
                    setattr(module, key, buffer.clone())
                return forward(self, *args, **kwargs)
            finally:
                for module, key, buffer in kept:
                    setattr(module, key, buffer)

        return checkpointed(run, *args, **kwargs)

    return call


class RecomputedAttention(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return checkpointed(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def with_attention_recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with RecomputedAttention():
            return forward(*args, **kwargs)

    return call
