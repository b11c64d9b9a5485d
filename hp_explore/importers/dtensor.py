"""The layouts of a model that is already sharded with DTensor."""

import math
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hp_explore.errors import LayoutError, PlanError, suggest
from hp_explore.graph.program import Program, Value
from hp_explore.importers.model_axis_pins import ModelAxisPins, parameters_by_name
from hp_explore.importers.placements import on_axes
from hp_explore.layout import Blocks, Layout, Mesh, Split
from hp_explore.layout.split import tidy, ways
from hp_explore.plan import Plan


def from_dtensors(program: Program, model: nn.Module, mesh: Mesh | None) -> Plan:
    """Pin the parameters. Hooks do not expose their layouts, so inference chooses the rest."""
    tensors = {name: p for name, p in model.named_parameters() if isinstance(p, DTensor)}
    if not tensors:
        raise PlanError(f"No parameter of this {type(model).__name__} is a DTensor.")
    mesh = mesh or _mesh_of(max((t.device_mesh for t in tensors.values()), key=lambda m: m.ndim))
    named = parameters_by_name(program)
    wrapped = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
    stored: dict[Value, Layout] = {}
    used: dict[Value, Layout] = {}
    for name, tensor in tensors.items():
        value = _counterpart(name, tensor, named, program)
        try:
            axes = _axis_names(tensor.device_mesh, mesh)
            layout = _layout(mesh, axes, tensor)
        except LayoutError as error:
            raise PlanError(f"{name}: {error}") from None
        if stored.setdefault(value, layout) != layout:
            raise PlanError(
                f"{name} is {layout}, but tied to {value.name}, which is {stored[value]}."
            )
        if any(name.startswith(f"{prefix}.") or not prefix for prefix in wrapped):
            # `fully_shard` puts its own axes first: perhaps one of replicas, then its shard axis.
            own = 1 + [placement.is_replicate() for placement in tensor.placements].index(False)
            used[value] = on_axes(layout, axes[own:])
    tensor_axes = {axis.name for layout in (stored | used).values() for axis in layout.axes}
    pins = ModelAxisPins(program, mesh, tensor_axes)
    pins.params = {value: layout for value, layout in stored.items() if layout.axes}
    pins.params_used = {value: layout for value, layout in used.items() if layout != stored[value]}
    pins.pin_outputs()
    return pins.plan()


def _counterpart(name: str, tensor: DTensor, named: dict[str, Value], program: Program) -> Value:
    if name not in named:
        raise PlanError(f"The traced {program.name} has no parameter {name}.{suggest(name, named)}")
    if named[name].type.shape != tensor.shape:
        raise PlanError(
            f"{name} has shape {list(tensor.shape)}, and {list(named[name].type.shape)} in the "
            f"traced {program.name}. Trace an unsharded copy of the same model."
        )
    return named[name]


def _mesh_of(device_mesh: Any) -> Mesh:
    names = device_mesh.mesh_dim_names
    if names is None and device_mesh.ndim > 1:
        raise PlanError("The model's DeviceMesh has no mesh_dim_names. Give its axes names.")
    sizes: dict[str, Any] = dict(zip(names or ["tp"], device_mesh.shape, strict=True))
    live = {name: size for name, size in sizes.items() if size > 1}
    return Mesh(ranks=device_mesh.mesh.flatten().tolist(), **live or sizes)


def _axis_names(device_mesh: Any, mesh: Mesh) -> list[str]:
    names = list(device_mesh.mesh_dim_names or list(mesh.shape)[-device_mesh.ndim :])
    theirs = dict(zip(names, device_mesh.shape, strict=False))
    if len(theirs) < device_mesh.ndim or any(mesh.shape.get(n, 1) != theirs[n] for n in theirs):
        raise LayoutError(f"It lies on the axes {theirs}, which {mesh} lacks. Pass the full mesh.")
    return names


def _layout(mesh: Mesh, names: list[str], tensor: Any) -> Layout:
    layout = Layout.replicated(mesh, tensor.ndim)
    # From the last axis backwards, since a strided shard nests inside the ones that follow it.
    for name, placement in reversed(list(zip(names, tensor.placements, strict=True))):
        if placement.is_replicate() or mesh.shape.get(name, 1) == 1:
            continue
        if placement.is_partial():
            raise LayoutError(f"A parameter cannot be stored as {placement!r}.")
        dim, blocks = placement.dim % tensor.ndim, int(getattr(placement, "split_factor", 1))
        later, axis = layout.dims[dim], mesh.axis(name)
        split: Split = tidy((Blocks(blocks), axis, *later))
        if later and blocks > 1:
            if blocks != ways(later) or any(isinstance(term, Blocks) for term in later):
                raise LayoutError(f"The placements {tensor.placements} cannot be read.")
            split = (*later, axis)
        layout = layout.with_dim(dim, split)
    layout.check(tensor.shape)
    coordinates = zip(names, tensor.device_mesh.get_coordinate() or (), strict=False)
    at = dict.fromkeys(mesh.shape, 0) | dict(coordinates)
    expected = layout.local_shape(tensor.shape, mesh.rank_at(at))
    if math.prod(expected) != tensor.to_local().numel():
        raise LayoutError(f"Its shard here is not the {list(expected)} that {layout} would give.")
    return layout
