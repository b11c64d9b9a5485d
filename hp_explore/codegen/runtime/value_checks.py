"""Checks of one value against the traced one: an argument, or a value that Python reads."""

from collections.abc import Mapping
from typing import Any

import torch

from hp_explore.graph.state_values import state_at, summary


class Like:
    """A pattern for a tensor's dtype and shape. A size that may vary is given by its name."""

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


class Described:
    """A pattern for an object that has no literal: its `summary`, and some attributes'."""

    def __init__(self, kind: Any, /, **attributes: Any) -> None:
        self.kind, self.attributes = kind, attributes

    def __repr__(self) -> str:
        return f"{self.kind} with {self.attributes}" if self.attributes else str(self.kind)

    def fits(self, got: Any) -> bool:
        found = [summary(got), *(summary(state_at(got, path)) for path in self.attributes)]
        return repr(found) == repr([self.kind, *self.attributes.values()])


def require(name: str, got: Any, want: Any, sizes: dict[str, int], why: str = "") -> None:
    """Raises unless `got` matches the traced `want`. `why` says why the shape is fixed."""
    if isinstance(want, Like):
        same = want.fits(got, sizes)
        if same and not want.grad and got.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but did not when it was traced, so the plan does "
                "not reduce its gradient. Detach it, or trace and export again."
            )
    elif isinstance(want, dict):
        held: Any = got if isinstance(got, Mapping) else getattr(got, "__dict__", None)
        same = held is not None and set(held) == set(want)
        for key in want if held and same else ():
            require(f"{name}[{key!r}]", held[key], want[key], sizes, why)
    elif isinstance(want, tuple | list):
        same = isinstance(got, tuple | list) and len(got) == len(want)
        for index in range(len(want) if same else 0):
            require(f"{name}[{index}]", got[index], want[index], sizes, why)
    elif isinstance(want, Described):
        same = want.fits(got)
    else:
        same = not isinstance(got, torch.Tensor) and (got == want or repr(got) == repr(want))
    if not same:
        shown = Like(got.dtype, *got.shape) if isinstance(got, torch.Tensor) else got
        raise ValueError(
            f"{name} is {shown!r:.200} on this rank, but this file was made for {want!r:.200}. "
            f"{why if isinstance(want, Like) else ''}Pass that, or trace and export again."
        )


def same_shape(got: torch.Tensor, want: tuple[int, ...], where: str) -> None:
    """Raises if a data-dependent shape differs from the traced one, which later lines assume."""
    if got.shape != want:
        raise ValueError(
            f"{where}this had shape {list(want)} when it was traced, and these inputs give "
            f"{list(got.shape)}. Trace and export again with them."
        )


def same_as_traced(got: Any, want: Any, where: str) -> None:
    """Raises if a value that Python read from a tensor differs from the traced one."""
    if got != want and repr(got) != repr(want):
        raise ValueError(
            f"{where}Python read {want!r:.80} here when this was traced, and these inputs give "
            f"{got!r:.80}. Trace and export again with them."
        )
