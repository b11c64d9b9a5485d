"""Sets of devices, named by their positions on axes, at a cost that does not grow with the mesh.

A device's *place* is its index in row-major order; its rank is `mesh.ranks[place]`.
"""

import functools
import math
from collections.abc import Sequence

from hp_explore.layout import Axis, Mesh

Positions = tuple[tuple[Axis, int], ...]


@functools.lru_cache(maxsize=1024)
def place_stride(mesh: Mesh, axis: Axis) -> int:
    """How many places apart two neighbours on `axis` are."""
    names = list(mesh.shape)
    return axis.stride * math.prod(mesh.shape[name] for name in names[names.index(axis.name) + 1 :])


def first_place(mesh: Mesh, positions: Positions) -> int:
    return sum(position * place_stride(mesh, axis) for axis, position in positions)


def digits(index: int, sizes: Sequence[int]) -> list[int]:
    """`index` in mixed radix, the last digit fastest."""
    found = []
    for size in reversed(sizes):
        index, digit = divmod(index, size)
        found.append(digit)
    return found[::-1]


def nth_positions(axes: Sequence[Axis], index: int) -> Positions:
    return tuple(zip(axes, digits(index, [axis.size for axis in axes]), strict=True))


def selector(mesh: Mesh, positions: Positions) -> str:
    """A set of devices for the browser: `stride:size:at` means place // stride % size == at."""
    return " ".join(f"{place_stride(mesh, axis)}:{axis.size}:{at}" for axis, at in positions)


def sample(count: int, most: int, head: int = 3) -> list[int | None]:
    """All of `range(count)`, or past `most` its first few, None for the gap, and its last."""
    return list(range(count)) if count <= most else [*range(head), None, count - 1]
