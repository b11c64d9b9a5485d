"""Pins from a tool that describes only the model-parallel axes. The others shard the batch."""

from collections.abc import Collection

from hp_explore.graph.program import Program, Region, Value
from hp_explore.importers.placements import live_axes, nested
from hp_explore.inference.steps import Enter, Leave
from hp_explore.layout import Layout, Mesh
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.inputs import batch_dims, split_batch


class ModelAxisPins(DraftPlan):
    """A draft plan whose layouts are given on `axes` alone. Every other axis shards the batch."""

    def __init__(self, program: Program, mesh: Mesh, axes: Collection[str]) -> None:
        super().__init__(program, mesh)
        self.data_axes = [mesh.axis(name) for name in live_axes(mesh) if name not in axes]
        batch = batch_dims(self) if self.data_axes else {}
        for axis in self.data_axes:
            split_batch(self, batch, axis)
        self._batched = {
            (type(step), step.region, name): layout.with_partials()
            for step in self.infer().steps
            if isinstance(step, Enter | Leave)
            for name, layout in step.layouts.items()
        }

    def enters(self, region: Region, name: str, layout: Layout) -> None:
        replicated = self.replicated(region.inputs[name])
        pinned = nested(self._batched.get((Enter, region, name), replicated), layout)
        if region.parent is None:
            self.inputs[region.inputs[name]] = pinned
        else:
            self.module_inputs[region.name][name] = pinned

    def leaves(self, region: Region, name: str, made: Layout, given: Layout) -> list[Layout]:
        """Pin an output that the module computes as `made` and returns as `given`."""
        value = region.outputs[name]
        batched = self._batched.get((Leave, region, name), self.replicated(value))
        made, given = nested(batched, made), nested(batched, given)
        if region.parent is None:
            self.outputs[name] = given
        else:
            self.module_outputs[region.name][name] = given
        # Without this, inference might gather a small weight where the tool reshards the result.
        if made != given and value.producer is not None:
            self.values[value] = made
        return [made, given]


def parameters_by_name(program: Program) -> dict[str, Value]:
    """Map names to parameters. A tied weight stands under each of its names."""
    values = program.params.values()
    return {name: value for value in values for name in (value.name, *value.other_names)}
