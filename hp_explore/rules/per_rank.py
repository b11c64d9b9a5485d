"""Arguments of a local call that differ from rank to rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hp_explore.layout.split import (
    Axis,
    Coordinates,
    Split,
    is_even,
    longest,
    piece_count,
    segments,
)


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


@dataclass(frozen=True, slots=True)
class Pieces:
    """A list of ints: which of the equal pieces of `split` this rank holds, at any size."""

    split: Split

    def at(self, at: Coordinates) -> list[int]:
        return Positions(piece_count(self.split), self.split).at(at)


def extent(size: int, split: Split) -> int | Extent:
    """The local size: a plain number wherever all ranks agree on it."""
    return longest(size, split) if is_even(size, split) else Extent(size, split)


@dataclass(frozen=True, eq=False, slots=True)
class LocalCall:
    """What each rank calls: the operator itself, or a function of `rules.kernels`.

    Inside lists, tuples and slices, the arguments may hold `Operand`, `Extent`, `Positions`,
    `Pieces`, `Placeholder.DEVICE` and, for a kernel, the operator's own function.
    """

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)


class Shift(NamedTuple):
    """One collective of an implementation: each rank sends `bytes` to a neighbour."""

    operand: int  # Of which it carries a part, or that part's gradient.
    bytes: int
    why: str
    of_gradient: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Communication:
    """What the ranks along `axes` do together for one call.

    `call.fn` is an algorithm of `rules.algorithms`. Its result is the call's; or, if there is a
    `then`, it takes the place of its first operand in that call.
    """

    axes: tuple[Axis, ...]
    call: LocalCall
    forward: tuple[Shift, ...]
    backward: tuple[Shift, ...]
    why: str
    then: LocalCall | None = None

    @property
    def overlaps(self) -> bool:
        """Whether the arithmetic runs while the shifts are under way."""
        return self.then is None
