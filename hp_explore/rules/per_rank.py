"""Arguments of a local call that differ from rank to rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hp_explore.layout.split import Coordinates, Split, is_even, longest, segments


@dataclass(frozen=True, slots=True)
class Extent:
    """An int: how much of a dimension of `size`, sharded unevenly by `split`, this rank holds."""

    size: int
    split: Split

    def at(self, at: Coordinates) -> int:
        return sum(map(len, segments(self.size, self.split, at)))


@dataclass(frozen=True, slots=True)
class Positions:
    """An int64 tensor on the rank's device: the global indices that it holds, in local order."""

    size: int
    split: Split

    def at(self, at: Coordinates) -> list[int]:
        return [index for run in segments(self.size, self.split, at) for index in run]


def extent(size: int, split: Split) -> int | Extent:
    """The local size: a plain number wherever all ranks agree on it."""
    return longest(size, split) if is_even(size, split) else Extent(size, split)


@dataclass(frozen=True, eq=False, slots=True)
class LocalCall:
    """What each rank calls: the operator itself, or a function of `rules.kernels`.

    Inside lists, tuples and slices, the arguments may hold `Operand`, `Extent`, `Positions`,
    `Placeholder.DEVICE` and, for a kernel, the operator's own function.
    """

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
