"""A grid of devices with named axes."""

from __future__ import annotations

import itertools
import keyword
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from hp_explore.display import Drawn
from hp_explore.errors import LayoutError, suggest
from hp_explore.layout.split import Axis, Coordinates

if TYPE_CHECKING:
    from hp_explore.layout.layout import Layout

MAX_AXES = 16
MAX_DEVICES = 1 << 20
_RESERVED = frozenset({"_", "null", "none", "ranks"})


def _is_whole_number(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _check_axis(name: object, size: Any) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise LayoutError(f"A mesh axis needs a name such as dp or tp_2; {name!r} is not one.")
    if name.lower() in _RESERVED or keyword.iskeyword(name):
        raise LayoutError(f"{name!r} is a reserved word; give the mesh axis another name.")
    if not _is_whole_number(size) or size < 1:
        raise LayoutError(
            f"Mesh axis {name} has size {size!r}; a size is a whole number of at least 1."
        )


def _checked_ranks(ranks: Iterable[int], devices: int) -> Sequence[int]:
    listed = tuple(itertools.islice(ranks, devices + 1)) if isinstance(ranks, Iterable) else ()
    if len(listed) != devices:
        raise LayoutError(f"The mesh has {devices} devices, so ranks must list {devices} numbers.")
    if not all(_is_whole_number(rank) and rank >= 0 for rank in listed):
        raise LayoutError("Every entry of ranks must be a whole number of at least 0.")
    if len(set(listed)) != devices:
        raise LayoutError("A rank is listed twice in ranks; each device has its own.")
    return range(devices) if listed == tuple(range(devices)) else tuple(map(int, listed))


class Mesh(Drawn):
    """Devices in a grid: `Mesh(dp=2, tp=4)`. Ranks are row-major, the last axis fastest.

    `ranks` lists other rank numbers for the devices, in that order.
    """

    __slots__ = ("_hash", "_ranks", "_shape")

    def __init__(self, /, *, ranks: Iterable[int] | None = None, **axes: int) -> None:
        if not axes:
            raise LayoutError("A mesh needs at least one axis, as in Mesh(dp=2, tp=4).")
        if len(axes) > MAX_AXES:
            raise LayoutError(f"The mesh has {len(axes)} axes; the limit is {MAX_AXES}.")
        for name, size in axes.items():
            _check_axis(name, size)
        self._shape = {name: int(size) for name, size in axes.items()}
        devices = math.prod(self._shape.values())
        if devices > MAX_DEVICES:
            raise LayoutError(f"The mesh has more devices than the limit of {MAX_DEVICES:,}.")
        self._ranks = range(devices) if ranks is None else _checked_ranks(ranks, devices)
        self._hash = hash((tuple(self._shape.items()), self._ranks))

    @property
    def shape(self) -> Mapping[str, int]:
        """Axis name to size, in order."""
        return MappingProxyType(self._shape)

    @property
    def size(self) -> int:
        return len(self._ranks)

    @property
    def ranks(self) -> Sequence[int]:
        return self._ranks

    def axis(self, name: str) -> Axis:
        if name not in self._shape:
            raise LayoutError(
                f"The mesh has no axis {name!r:.80}; its axes are {', '.join(self._shape)}."
                + suggest(str(name), self._shape)
            )
        return Axis(name, self._shape[name], 1, self._shape[name])

    def coordinates(self, rank: int) -> dict[str, int]:
        """Where `rank` stands on each axis."""
        if not _is_whole_number(rank) or rank not in self._ranks:
            raise LayoutError(f"Rank {rank!r} is not one of the {self.size} ranks of {self}.")
        place, at = self._ranks.index(rank), {}
        for name, size in reversed(self._shape.items()):
            place, at[name] = divmod(place, size)
        return dict(reversed(at.items()))

    def rank_at(self, at: Coordinates) -> int:
        place = 0
        for name, size in self._shape.items():
            place = place * size + at[name]
        return self._ranks[place]

    def group(self, rank: int, axes: Sequence[Axis]) -> list[int]:
        """The ranks that differ from `rank` on `axes` alone, the last of those fastest."""
        first = self.coordinates(rank)
        for axis in axes:
            first[axis.name] -= axis.position(first) * axis.stride
        members = []
        for positions in itertools.product(*(range(axis.size) for axis in axes)):
            at = dict(first)
            for axis, position in zip(axes, positions, strict=True):
                at[axis.name] += position * axis.stride
            members.append(self.rank_at(at))
        return members

    def layout(self, spec: str | Sequence[Any] | Layout) -> Layout:
        """Read `"[dp, _] sum(tp)"`, or a list such as `["dp", None]`."""
        from hp_explore.layout.notation import read_layout

        return read_layout(self, spec)

    def from_tensor_map(
        self, tensor_map: Sequence[int | Sequence[int]], partial: Mapping[str, str] | None = None
    ) -> Layout:
        """Read HyperParallel's form: per dimension, mesh axes counted from the right."""
        from hp_explore.layout.peers import from_tensor_map

        return from_tensor_map(self, tensor_map, partial or {})

    def from_placements(self, placements: Sequence[Any], ndim: int) -> Layout:
        """Read DTensor's form, one placement per mesh axis, for a tensor of `ndim` dimensions."""
        from hp_explore.layout.peers import from_placements

        return from_placements(self, placements, ndim)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Mesh)
            and list(self._shape.items()) == list(other._shape.items())
            and self._ranks == other._ranks
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # String hashes differ between processes, so the cached one must not travel.
        return _rebuild, (self._shape, None if isinstance(self._ranks, range) else self._ranks)

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in self._shape.items())
        listed = "" if isinstance(self._ranks, range) else f", ranks={list(self._ranks)}"
        return f"Mesh({axes}{listed})"


def _rebuild(shape: dict[str, int], ranks: Sequence[int] | None) -> Mesh:
    return Mesh(ranks=ranks, **shape)
