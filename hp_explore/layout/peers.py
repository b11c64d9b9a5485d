"""Converts layouts to and from HyperParallel's and DTensor's forms."""

from collections.abc import Mapping, Sequence
from typing import Any

from hp_explore.errors import LayoutError
from hp_explore.layout.layout import Layout
from hp_explore.layout.mesh import Mesh
from hp_explore.layout.split import Axis, Blocks, Term

_TORCH_REDUCTIONS = {"prod": "product"}


def _axis_name(term: Term, layout: Layout, form: str) -> str:
    if isinstance(term, Blocks):
        lacking = "zigzag" if term.zigzag else f"fused blocks such as {term}"
        raise LayoutError(f"{form} cannot express {layout}: it has no {lacking}.")
    if term.is_part:
        raise LayoutError(
            f"{form} cannot express {layout}: {term} is a part of an axis. Give the part an "
            "axis of its own in the mesh."
        )
    return term.name


def axis_names(layout: Layout, form: str) -> list[tuple[str, ...]]:
    """Per dimension, the mesh axes that split it. `form` is the tool that takes nothing else."""
    return [tuple(_axis_name(term, layout, form) for term in split) for split in layout.dims]


def to_tensor_map(layout: Layout) -> tuple[int | tuple[int, ...], ...]:
    from_right = list(layout.mesh.shape)[::-1]
    numbered = [tuple(map(from_right.index, names)) for names in axis_names(layout, "A tensor map")]
    return tuple(axes if len(axes) > 1 else axes[0] if axes else -1 for axes in numbered)


def from_tensor_map(
    mesh: Mesh, tensor_map: Sequence[int | Sequence[int]], partial: Mapping[str, str]
) -> Layout:
    from_right = list(mesh.shape)[::-1]
    entries = []
    for entry in tensor_map:
        numbers: Sequence[Any] = entry if isinstance(entry, list | tuple) else [entry]
        for number in numbers:
            if type(number) is not int or not -1 <= number < len(from_right):
                raise LayoutError(
                    f"Tensor map entry {number!r} is no axis of {mesh}: use -1 for an "
                    f"unsharded dimension, or 0 to {len(from_right) - 1}, counted from the right."
                )
        entries.append([from_right[number] for number in numbers if number != -1])
    partials = "".join(f" {reduction}({name})" for name, reduction in partial.items())
    return mesh.layout(f"{mesh.layout(entries)}{partials}")


def placement_specs(layout: Layout) -> list[tuple[str, tuple[int | str, ...]]]:
    """Per mesh axis, the name of DTensor's placement class and its arguments. Needs no torch."""
    order = list(layout.mesh.shape)
    specs: dict[str, tuple[str, tuple[int | str, ...]]] = dict.fromkeys(order, ("Replicate", ()))
    for dim, split in enumerate(layout.dims):
        names = [_axis_name(term, layout, "DTensor") for term in split]
        if names != sorted(names, key=order.index):
            raise LayoutError(
                f"DTensor cannot express {layout}: its public placements split a dimension in mesh "
                f"order, {'*'.join(sorted(names, key=order.index))}. Reorder the mesh's axes."
            )
        specs.update(dict.fromkeys(names, ("Shard", (dim,))))
    _require_commuting(layout)
    for axis, reduction in layout.partials:
        name = _axis_name(axis, layout, "DTensor")
        specs[name] = ("Partial", (_TORCH_REDUCTIONS.get(reduction, reduction),))
    return list(specs.values())


def placements_text(layout: Layout) -> str:
    calls = (f"{kind}({', '.join(map(repr, args))})" for kind, args in placement_specs(layout))
    return f"[{', '.join(calls)}]"


def to_placements(layout: Layout) -> tuple[Any, ...]:
    from torch.distributed import tensor

    return tuple(getattr(tensor, kind)(*args) for kind, args in placement_specs(layout))


def from_placements(mesh: Mesh, placements: Sequence[Any], ndim: int) -> Layout:
    if len(placements) != len(mesh.shape):
        raise LayoutError(
            f"{mesh} needs one placement per axis, {len(mesh.shape)}; got {len(placements)}."
        )
    ours = {theirs: name for name, theirs in _TORCH_REDUCTIONS.items()}
    dims: list[list[Axis]] = [[] for _ in range(ndim)]
    partials = ""
    for name, placement in zip(mesh.shape, placements, strict=True):
        # By exact class: the subclasses (strided, masked, norm) mean something else.
        kind = type(placement).__name__
        if kind == "Shard":
            if not -ndim <= placement.dim < ndim:
                raise LayoutError(f"{placement!r} is out of range for {ndim} dimensions.")
            dims[placement.dim].append(mesh.axis(name))
        elif kind == "Partial":
            partials += f" {ours.get(placement.reduce_op, placement.reduce_op)}({name})"
        elif kind != "Replicate":
            raise LayoutError(f"Only Shard, Replicate and Partial can be read, not {placement!r}.")
    layout = mesh.layout(f"{Layout(mesh, tuple(map(tuple, dims)))}{partials}")
    _require_commuting(layout)
    return layout


def _require_commuting(layout: Layout) -> None:
    reductions = {reduction for _, reduction in layout.partials}
    if len(reductions) > 1 and reductions != {"sum", "avg"}:
        raise LayoutError(
            f"DTensor cannot express {layout}: placements do not fix the order of unlike "
            "reductions."
        )
