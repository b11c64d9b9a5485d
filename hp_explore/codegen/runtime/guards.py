"""Refusals of calls that the generated code is not known to be right for."""

import functools
import inspect
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch


class Like:
    """Stands for a tensor of this dtype and shape. A size may be the name of one that can vary."""

    def __init__(self, dtype: torch.dtype, *shape: int | str, grad: bool = True) -> None:
        self.dtype, self.shape, self.grad = dtype, shape, grad

    def __repr__(self) -> str:
        return f"a tensor of shape [{', '.join(map(str, self.shape))}] and {self.dtype}"

    def fits(self, got: Any, sizes: dict[str, int]) -> bool:
        if not isinstance(got, torch.Tensor) or got.dim() != len(self.shape):
            return False
        return got.dtype == self.dtype and all(
            size == (sizes.setdefault(want, size) if isinstance(want, str) else want)
            for size, want in zip(got.shape, self.shape, strict=True)
        )


def require(name: str, got: Any, want: Any, sizes: dict[str, int]) -> None:
    """Raise unless `got` is what was traced. `...` stands for an object that is not compared."""
    if isinstance(want, Like):
        same = want.fits(got, sizes)
        if same and not want.grad and got.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but did not when it was traced, so the plan does "
                "not complete its gradient. Detach it, or trace and export again."
            )
    elif isinstance(want, dict):
        held: Any = got if isinstance(got, Mapping) else getattr(got, "__dict__", None)
        same = held is not None and set(held) == set(want)
        for key in want if held and same else ():
            require(f"{name}[{key!r}]", held[key], want[key], sizes)
    elif isinstance(want, tuple | list):
        same = isinstance(got, tuple | list) and len(got) == len(want)
        for index in range(len(want) if same else 0):
            require(f"{name}[{index}]", got[index], want[index], sizes)
    elif want is ...:
        same = got is not None
    else:
        same = not isinstance(got, torch.Tensor) and (got == want or repr(got) == repr(want))
    if not same:
        shown = Like(got.dtype, *got.shape) if isinstance(got, torch.Tensor) else got
        raise ValueError(
            f"{name} is {shown!r:.200} on this rank, but this file was made for {want!r:.200}. "
            "Pass that, or trace and export again."
        )


def same_shape(got: torch.Tensor, want: tuple[int, ...], where: str) -> None:
    """For a result whose size depends on the data, as the lines after it do on that size."""
    if got.shape != want:
        raise ValueError(
            f"{where}this had shape {list(want)} when it was traced, and these inputs give "
            f"{list(got.shape)}. Trace and export again with them."
        )


def same_as_traced(got: Any, want: Any, where: str) -> None:
    """Python read a tensor's value while it was traced, and went on by what it read."""
    if got != want and repr(got) != repr(want):
        raise ValueError(
            f"{where}Python read {want!r:.80} here when this was traced, and these inputs give "
            f"{got!r:.80}. Trace and export again with them."
        )


def guarded(
    forward: Callable[..., Any],
    traced: dict[str, Any],
    sizes: Mapping[str, range] | None = None,
    frozen: Mapping[str, torch.Tensor] | None = None,
    modes: Mapping[str, tuple[torch.nn.Module, bool]] | None = None,
) -> Callable[..., Any]:
    """`forward`, for arguments like `traced` and the others at their defaults.

    Named sizes must be in `sizes`, the `frozen` parameters must stay so, and so must the
    `training` flags in `modes`.
    """
    signature = inspect.signature(forward)

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind_partial(*args, **kwargs).arguments
        seen: dict[str, int] = {}
        for name in traced | given:
            parameter = signature.parameters[name]
            nothing: dict[Any, Any] = {parameter.VAR_POSITIONAL: (), parameter.VAR_KEYWORD: {}}
            unset = None if parameter.default is parameter.empty else parameter.default
            default = nothing.get(parameter.kind, unset)
            require(name, given.get(name, default), traced.get(name, default), seen)
        for name, allowed in (sizes or {}).items():
            if seen[name] not in allowed:
                raise ValueError(
                    f"The {name} size is {seen[name]} on this rank, but this file is known to be "
                    f"right only from {allowed[0]} to {allowed[-1]}, in steps of {allowed.step}. "
                    "Trace and export again at this size."
                )
        for name, param in (frozen or {}).items():
            if param.requires_grad:
                raise ValueError(
                    f"{name} was frozen when the model was traced, so the plan does not complete "
                    "its gradient. Freeze it, or trace and export again."
                )
        for name, (module, training) in (modes or {}).items():
            if module.training != training:
                raise ValueError(
                    f"This file was made with {name or 'the model'} in "
                    f"{'train' if training else 'eval'}() mode, and is not known to be right in "
                    "the other. Switch back, or trace and export again."
                )
        return forward(*args, **kwargs)

    return call


def modes_of(
    model: torch.nn.Module, training: bool, unlike: Container[str] = ()
) -> dict[str, tuple[torch.nn.Module, bool]]:
    """Each module with the mode that it must be in: `training`, unless it is among `unlike`."""
    return {name: (each, training != (name in unlike)) for name, each in model.named_modules()}
