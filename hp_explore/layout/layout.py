"""Which part of a tensor each rank of a mesh holds."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from hp_explore.display import Drawn
from hp_explore.errors import LayoutError
from hp_explore.layout.mesh import Mesh
from hp_explore.layout.split import (
    ZIGZAG,
    Axis,
    Split,
    as_group,
    axes_of,
    longest,
    piece_count,
    piece_lengths,
    segments,
    split_text,
)

REDUCTIONS = ("sum", "avg", "max", "min", "prod")
Partials = tuple[tuple[Axis, str], ...]


def reduction_runs(partials: Partials) -> list[tuple[str, tuple[Axis, ...]]]:
    """Partial reductions in the order in which they apply, like neighbours together."""
    runs = itertools.groupby(partials, key=lambda entry: entry[1])
    return [(reduction, tuple(axis for axis, _ in run)) for reduction, run in runs]


class Layout(Drawn):
    """A tensor's layout on a mesh. Make one with `mesh.layout("[dp, _] sum(tp)")`.

    Treat it as immutable. `dims` has a `Split` per dimension; `partials` lists the reductions
    that turn the ranks' tensors into the true one, the first to apply first.
    """

    __slots__ = ("_hash", "_key", "_text", "axes", "dims", "mesh", "partials", "split_axes")

    def __init__(self, mesh: Mesh, dims: tuple[Split, ...], partials: Partials = ()) -> None:
        self.mesh, self.dims, self.partials = mesh, dims, partials
        self.split_axes = axes_of(sum(dims, ()))
        self.axes = self.split_axes  # Every axis on which ranks hold different things.
        self._key: tuple[Any, ...] = dims
        if partials:
            self.axes += tuple(axis for axis, _ in partials)
            # The order of the axes in one reduction does not matter.
            self._key = (dims, *[(op, as_group(axes)) for op, axes in reduction_runs(partials)])
        self._hash = hash(self._key)
        self._text = ""

    @classmethod
    def replicated(cls, mesh: Mesh, ndim: int) -> Layout:
        return cls(mesh, ((),) * ndim)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def partial(self) -> dict[str, str]:
        """Axis name to the reduction that is partial on it."""
        return {str(axis): reduction for axis, reduction in self.partials}

    @property
    def tensor_map(self) -> tuple[int | tuple[int, ...], ...]:
        """HyperParallel's form. Partial reductions are no part of it; see `partial`."""
        from hp_explore.layout.peers import to_tensor_map

        return to_tensor_map(self)

    @property
    def placements(self) -> tuple[Any, ...]:
        """DTensor's form: one `Shard`, `Replicate` or `Partials` per mesh axis."""
        from hp_explore.layout.peers import to_placements

        return to_placements(self)

    def with_dim(self, dim: int, split: Split) -> Layout:
        return Layout(self.mesh, (*self.dims[:dim], split, *self.dims[dim + 1 :]), self.partials)

    def with_partials(self, partials: Iterable[tuple[Axis, str]] = ()) -> Layout:
        partials = tuple(partials)
        return self if partials == self.partials else Layout(self.mesh, self.dims, partials)

    def check(self, shape: Sequence[int]) -> None:
        """Raises `LayoutError` unless a tensor of this shape can have this layout."""
        if len(shape) != self.ndim:
            raise LayoutError(
                f"{self} has {self.ndim} {'entry' if self.ndim == 1 else 'entries'}, but a tensor "
                f"of shape {list(shape)} needs {len(shape)}: one per dimension, _ for no split."
            )
        if any(one.overlaps(other) for one, other in itertools.combinations(self.axes, 2)):
            raise LayoutError(f"{self} uses an axis twice.")
        for dim, (size, split) in enumerate(zip(shape, self.dims, strict=True)):
            if split and piece_lengths(size, split) is None:
                if ZIGZAG in split:
                    raise LayoutError(
                        f"{split_text(split)} cuts dimension {dim}, of size {size}, into "
                        f"{piece_count(split)} pieces, and a zigzag needs equal ones."
                    )
                raise LayoutError(
                    f"The blocks of {split_text(split)} do not fit dimension {dim}, of size "
                    f"{size}: a number of blocks must divide what it splits, and listed sizes must "
                    "add up to it."
                )

    def segments(self, shape: Sequence[int], rank: int) -> tuple[list[range], ...]:
        """Per dimension, the runs of global indices on `rank`, in local order."""
        self.check(shape)
        at = self.mesh.coordinates(rank)
        return tuple(segments(n, split, at) for n, split in zip(shape, self.dims, strict=True))

    def indices(self, shape: Sequence[int], rank: int) -> tuple[Sequence[int], ...]:
        """Per dimension, the global indices on `rank`, in local order."""
        return tuple(
            tuple(itertools.chain(*runs)) if len(runs) > 1 else runs[0] if runs else range(0)
            for runs in self.segments(shape, rank)
        )

    def local_shape(self, shape: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        """The shape of the shard on `rank`, or of the largest shard."""
        if rank is not None:
            return tuple(sum(map(len, runs)) for runs in self.segments(shape, rank))
        if len(shape) != len(self.dims):
            self.check(shape)
        return tuple(map(longest, shape, self.dims))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and self._hash == other._hash
            and self._key == other._key
            and (self.mesh is other.mesh or self.mesh == other.mesh)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.mesh, self.dims, self.partials)

    def __repr__(self) -> str:
        if not self._text:
            text = f"[{', '.join(map(split_text, self.dims))}]"
            for op, axes in reduction_runs(self.partials):
                text += f" {op}({', '.join(map(str, axes))})"
            self._text = text
        return self._text


def shard_further(layout: Layout, shape: Sequence[int], axis: Axis) -> Layout:
    """Also shards the first dimension over `axis`, as FSDP does; the longest, if that is short."""
    local = layout.local_shape(shape)
    dim = 0 if local[0] >= axis.size else local.index(max(local))
    return layout.with_dim(dim, (*layout.dims[dim], axis))
