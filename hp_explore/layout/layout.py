"""Which part of a tensor each rank of a mesh holds."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from hp_explore.display import Drawn
from hp_explore.errors import LayoutError
from hp_explore.layout.mesh import Mesh
from hp_explore.layout.split import (
    Axis,
    Split,
    as_group,
    axes_of,
    longest,
    piece_lengths,
    segments,
    split_text,
)

REDUCTIONS = ("sum", "avg", "max", "min", "prod")
Partials = tuple[tuple[Axis, str], ...]


def reduction_runs(pending: Partials) -> list[tuple[str, tuple[Axis, ...]]]:
    """Pending reductions in the order in which they apply, like neighbours together."""
    runs = itertools.groupby(pending, key=lambda entry: entry[1])
    return [(reduction, tuple(axis for axis, _ in run)) for reduction, run in runs]


class Layout(Drawn):
    """A tensor's layout on a mesh. Make one with `mesh.layout("[dp, _] sum(tp)")`.

    Treat it as immutable. `dims` has a `Split` per dimension; `pending` lists the reductions
    that turn the ranks' tensors into the true one, the first to apply first.
    """

    __slots__ = ("_hash", "_key", "_plain", "_relatives", "_text", "dims", "mesh", "partials")

    def __init__(self, mesh: Mesh, dims: tuple[Split, ...], pending: Partials = ()) -> None:
        self.mesh, self.dims, self.partials = mesh, dims, pending
        self._key: tuple[Any, ...] = dims
        if len(pending) > 1:
            self._key = (dims, *[(op, as_group(axes)) for op, axes in reduction_runs(pending)])
        elif pending:
            self._key = (dims, (pending[0][1], (pending[0][0],)))
        self._hash = hash(self._key)
        self._relatives: dict[Partials, Layout] = {}
        self._text = ""
        self._plain: bool | None = None

    @classmethod
    def replicated(cls, mesh: Mesh, ndim: int) -> Layout:
        return cls(mesh, ((),) * ndim)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def partial(self) -> dict[str, str]:
        """Axis name to the reduction that is pending on it."""
        return {str(axis): reduction for axis, reduction in self.partials}

    @property
    def split_axes(self) -> tuple[Axis, ...]:
        terms: Any = sum(self.dims, ())
        return terms if self._plain else axes_of(terms)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Every axis on which ranks hold different things."""
        split = self.split_axes
        return (*split, *[axis for axis, _ in self.partials]) if self.partials else split

    @property
    def tensor_map(self) -> tuple[int | tuple[int, ...], ...]:
        """HyperParallel's form. Pending reductions are no part of it; see `partial`."""
        from hp_explore.layout.peers import to_tensor_map

        return to_tensor_map(self)

    @property
    def placements(self) -> tuple[Any, ...]:
        """DTensor's form: one `Shard`, `Replicate` or `Partials` per mesh axis."""
        from hp_explore.layout.peers import to_placements

        return to_placements(self)

    def with_dim(self, dim: int, split: Split) -> Layout:
        return Layout(self.mesh, (*self.dims[:dim], split, *self.dims[dim + 1 :]), self.partials)

    def with_partials(self, pending: Iterable[tuple[Axis, str]] = ()) -> Layout:
        pending = tuple(pending)
        if pending == self.partials:
            return self
        if (relative := self._relatives.get(pending)) is None:
            relative = self._relatives[pending] = Layout(self.mesh, self.dims, pending)
        return relative

    def check(self, shape: Sequence[int]) -> None:
        """Raise `LayoutError` unless a tensor of this shape can have this layout."""
        if len(shape) != self.ndim:
            raise LayoutError(
                f"{self} has {self.ndim} {'entry' if self.ndim == 1 else 'entries'}, but a tensor "
                f"of shape {list(shape)} needs {len(shape)}: one per dimension, _ for a whole one."
            )
        if is_plain(self):
            return
        for dim, (size, split) in enumerate(zip(shape, self.dims, strict=True)):
            if split and piece_lengths(size, split) is None:
                raise LayoutError(
                    f"The blocks of {split_text(split)} do not fit dimension {dim}, of size "
                    f"{size}: a number of blocks must divide what it cuts, and listed sizes must "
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
            for op, axes in reduction_runs(self.partials) if self.partials else ():
                text += f" {op}({', '.join(map(str, axes))})"
            self._text = text
        return self._text


def is_plain(layout: Layout) -> bool:
    """Whether it has nothing pending, no blocks, and only entire axes of several ranks."""
    if (plain := layout._plain) is None:
        plain = not layout.partials
        for term in sum(layout.dims, ()):
            if type(term) is not Axis or not 1 < term.size == term.full_size:
                plain = False
        layout._plain = plain
    return plain


def shard_further(layout: Layout, shape: Sequence[int], axis: Axis) -> Layout:
    """Along the first dimension, as `fully_shard` does, unless that would leave ranks empty."""
    local = layout.local_shape(shape)
    dim = 0 if local[0] >= axis.size else local.index(max(local))
    return layout.with_dim(dim, (*layout.dims[dim], axis))
