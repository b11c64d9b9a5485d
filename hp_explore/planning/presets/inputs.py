"""Sharding the inputs by batch or by sequence."""

import math

from hp_explore.errors import PlanError
from hp_explore.graph.program import Value
from hp_explore.inference.analysis.input_dims import input_names
from hp_explore.inference.steps import RankProgram, Reshard, all_steps
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import is_even, ways
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.sizes import divisors, does_not_divide

InputDims = dict[Value, int]


def batch_dims(draft: DraftPlan) -> InputDims:
    """The batch dimension as the graph names it, unless inference shows another to shard better."""
    inputs = [value for value in draft.program.inputs.values() if value.type.ndim]
    if not inputs:
        raise PlanError(f"{draft.program.name} has no input with a dimension to split.")
    first = max(inputs, key=lambda value: value.type.ndim > 1)
    names = input_names(draft.program)[first]
    named = names.index("batch") if "batch" in names else 0
    dims = _like(first, named, inputs)
    if first.type.shape[named] == 1 or not (resharded := _resharded(draft, dims)):
        return dims
    # Another input may have had the batch's size by chance.
    for value in [value for value in dims if value is not first]:
        rest = {each: dim for each, dim in dims.items() if each is not value}
        size = value.type.shape[dims[value]]
        for other in (rest, rest | _with_size([value], size, {value: dims[value]})):
            if (less := _resharded(draft, other)) < resharded:
                dims, resharded = other, less
    for dim, size in enumerate(first.type.shape[:-1]):
        if (
            resharded
            and size > 1
            and dim != named
            and not _resharded(draft, _like(first, dim, inputs))
        ):
            return _like(first, dim, inputs)
    return dims


def divides(draft: DraftPlan, dims: InputDims, axis: Axis) -> bool:
    first, dim = next(iter(dims.items()))
    split = draft.inputs.get(first, draft.replicated(first)).dims[dim]
    return is_even(first.type.shape[dim], (*split, axis))


def split_batch(draft: DraftPlan, dims: InputDims, axis: Axis) -> None:
    first = next(iter(dims))
    batch = first.type.shape[dims[first]]
    shards = ways(draft.inputs.get(first, draft.replicated(first)).dims[dims[first]])
    count = shards * axis.size
    # Uneven shards are fine unless the model merges the batch with another dimension.
    if batch < count or (
        batch % count and _resharded(draft, dims, count) > _resharded(draft, dims)
    ):
        raise does_not_divide(
            None,
            f"the batch of {batch} in {first.name}",
            axis,
            divisors(batch // shards),
            f"trace with a batch of {math.ceil(batch / count) * count}",
        )
    split_inputs(draft, dims, axis)


def sequence_dims(draft: DraftPlan, batch: InputDims, lengths: set[int]) -> InputDims:
    """Where the inputs have one of the attention's `lengths`; without any, the next dimension."""
    dims: InputDims = {}
    inputs = list(draft.program.inputs.values())
    for length in sorted(lengths):
        dims = _with_size(inputs, length, batch) | dims
    if not lengths:
        dims = {value: int(dim == 0) for value, dim in batch.items() if value.type.ndim > 1}
    return dims


def split_inputs(draft: DraftPlan, dims: InputDims, axis: Axis) -> None:
    for value, dim in dims.items():
        layout = draft.inputs.get(value, draft.replicated(value))
        draft.inputs[value] = layout.with_dim(dim, (*layout.dims[dim], axis))


def _like(first: Value, dim: int, inputs: list[Value]) -> InputDims:
    others = [value for value in inputs if value is not first]
    return {first: dim} | _with_size(others, first.type.shape[dim], {})


def _with_size(inputs: list[Value], size: int, taken: InputDims) -> InputDims:
    found: InputDims = {}
    for value in inputs:
        for dim, length in enumerate(value.type.shape):
            if length == size and taken.get(value) != dim:
                found.setdefault(value, dim)
    return found


def _resharded(draft: DraftPlan, dims: InputDims, count: int | None = None) -> float:
    """Elements that move, reductions aside, when only these dimensions are split."""
    first = next(iter(dims))
    size = first.type.shape[dims[first]]
    probe = DraftPlan(draft.program, Mesh(probe=count or next(iter(divisors(size)), size)))
    split_inputs(probe, dims, probe.mesh.axis("probe"))
    return _exchanged(probe.infer())


def _exchanged(ranks: RankProgram) -> float:
    return sum(
        hop.elements(step.source.value.type.shape, exact=False)
        for step in all_steps(ranks.steps)
        if isinstance(step, Reshard)
        for hop in step.forward
        if hop.kind != "all_reduce" or _is_large(step.source.value, step.source.layout)
    )


def _is_large(value: Value, layout: Layout) -> bool:
    """A statistic over the batch is no sign of a wrong dimension; a sum of activations is."""
    return sum(size > 1 for size in layout.local_shape(value.type.shape)) > 1
