"""Separates and combines layouts by group of axes, as libraries with nested meshes see them."""

import math
from collections import Counter
from collections.abc import Collection, Iterable

from hp_explore.graph.program import Value
from hp_explore.layout import Axis, Layout, Mesh, Route
from hp_explore.layout.split import as_group, tidy

# A collective's kind, axes and bytes.
Transfer = tuple[str, str, int]


def live_axes(mesh: Mesh) -> list[str]:
    """List the axes that have more than one rank."""
    return [name for name, size in mesh.shape.items() if size > 1]


def on_axes(layout: Layout, names: Collection[str]) -> Layout:
    """Restrict a layout to the axes in `names`."""
    dims = (
        tidy(term for term in split if not isinstance(term, Axis) or term.name in names)
        for split in layout.dims
    )
    partials = tuple(entry for entry in layout.partials if entry[0].name in names)
    return Layout(layout.mesh, tuple(dims), partials)


def nested(outer: Layout, inner: Layout) -> Layout:
    """Shard each shard of `outer` again by `inner`."""
    dims = tuple(first + then for first, then in zip(outer.dims, inner.dims, strict=True))
    return Layout(outer.mesh, dims, inner.partials + outer.partials)


def transfers(routes: Iterable[tuple[Route, Value]]) -> Counter[Transfer]:
    """Count what these routes send, so that two ways to run a model can be compared."""
    return Counter(
        (
            hop.kind.replace("_", "-"),
            ", ".join(map(str, as_group(hop.axes))),
            math.ceil(sent * value.type.dtype.itemsize),
        )
        for hops, value in routes
        for hop in hops
        if (sent := hop.elements(value.type.shape))
    )
