"""Small helpers with which rules name and line up dimensions."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

from hp_explore.graph.program import Operand, TensorType
from hp_explore.rules.rule import Dim

_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def letters(count: int) -> list[Dim]:
    """Names for `count` factors. A rule's own names are longer, so that they cannot clash."""
    return [_LETTERS[index] if index < len(_LETTERS) else f"d{index}" for index in range(count)]


def broadcast(shape: Sequence[int], full_shape: Sequence[int], dims: Sequence[Dim]) -> list[Dim]:
    """The dimensions of a tensor that is lined up from the right with `dims` of `full_shape`."""
    extra = len(shape) - len(full_shape)
    return [
        dims[index - extra] if index >= extra and size == full_shape[index - extra] else None
        for index, size in enumerate(shape)
    ]


def positions(dims: Any, tensor: TensorType) -> list[int]:
    """A `dim` argument as a list of non-negative dimensions; None or nothing means all."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(tensor.ndim))
    return [dim % tensor.ndim for dim in listed] if tensor.ndim else []


def pick(dims: Sequence[Dim], chosen: Iterable[int]) -> list[Dim]:
    return [dims[index] for index in chosen]


def swapped(dims: Sequence[Dim], position: int, *new: Dim) -> list[Dim]:
    """`dims` with the one at `position` replaced by none, one or several."""
    return [*dims[:position], *new, *dims[position + 1 :]]


def is_inexact(tensor: TensorType) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_tensor(value: Any) -> TypeGuard[Operand]:
    return isinstance(value, Operand)
