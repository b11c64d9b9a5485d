"""Helpers that generated forwards call, for containers, sizes and in-place writes."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch


def write_back(tensor: torch.Tensor, last: torch.Tensor) -> None:
    """Copies `last` into `tensor`, which the traced code wrote to in place."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not tensor.is_leaf):
        tensor.copy_(last)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def changed_at(value: Any, path: tuple[Any, ...], change: Callable[..., Any]) -> Any:
    """A copy of `value` with `change` applied to what the indices and keys in `path` lead to."""
    if not path:
        return change(value)
    key, rest = path[0], path[1:]
    if isinstance(value, tuple):
        items = changed_at(list(value), path, change)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    value = copy.copy(value)
    if isinstance(value, list | dict):
        value[key] = changed_at(value[key], rest, change)
    else:
        object.__setattr__(value, key, changed_at(getattr(value, key), rest, change))
    return value


def divided(sizes: Iterable[int], ways: dict[int, int]) -> tuple[int, ...]:
    """Unsharded `sizes` made local. `ways` maps an index to its number of shards."""
    return tuple(size // ways.get(index, 1) for index, size in enumerate(sizes))


def multiplied(sizes: Iterable[int], ways: dict[int, int]) -> tuple[int, ...]:
    """Local `sizes` made unsharded. `ways` maps an index to its number of shards."""
    return tuple(size * ways.get(index, 1) for index, size in enumerate(sizes))


class NotComputed:
    """A placeholder for a result that the generated code does not make, such as a cache."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __repr__(self) -> str:
        return f"<a {self.kind} that was not computed>"

    def __getattr__(self, name: str) -> Any:
        kind = vars(self).get("kind")
        raise AttributeError(f"The generated code does not compute the traced {kind}.")
