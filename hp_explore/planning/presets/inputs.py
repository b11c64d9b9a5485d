"""Sharding the inputs by batch or by sequence."""

import functools
import math

from hp_explore.errors import PlanError
from hp_explore.graph.program import Value
from hp_explore.inference.analysis.input_dims import input_names
from hp_explore.inference.steps import Reshard, steps_of_kind
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import Term, is_even, ways
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.sizes import divisors, does_not_divide

InputDims = dict[Value, int]


def batch_dims(draft: DraftPlan) -> InputDims:
    """Find each input's batch dimension: the named one, unless another needs fewer reshards."""
    inputs = [value for value in draft.program.inputs.values() if value.type.ndim]
    if not inputs:
        raise PlanError(f"{draft.program.name} has no input with a dimension to shard.")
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
        other = _like(first, dim, inputs)
        if resharded and size > 1 and dim != named and not _resharded(draft, other):
            return other
    return dims


def divides(draft: DraftPlan, dims: InputDims, axis: Axis) -> bool:
    first, dim = next(iter(dims.items()))
    return is_even(first.type.shape[dim], (*draft.stored(first).dims[dim], axis))


def split_batch(draft: DraftPlan, dims: InputDims, axis: Axis) -> None:
    first, dim = next(iter(dims.items()))
    batch, shards = first.type.shape[dim], ways(draft.stored(first).dims[dim])
    count = shards * axis.size
    # Uneven shards are fine unless the model merges the batch with another dimension.
    sent = functools.partial(_resharded, draft, dims)
    if batch < count or (batch % count and sent(count) > sent()):
        what = f"the batch of {batch} in {first.name}"
        larger = f"trace with a batch of {math.ceil(batch / count) * count}"
        raise does_not_divide(None, what, axis, divisors(batch // shards), larger)
    split_inputs(draft, dims, axis)


def sequence_dims(draft: DraftPlan, batch: InputDims, lengths: set[int]) -> InputDims:
    """Find the input dimensions of one of attention's `lengths`, or else those after the batch."""
    dims: InputDims = {}
    inputs = list(draft.program.inputs.values())
    for length in sorted(lengths):
        dims = _with_size(inputs, length, batch) | dims
    if not lengths:
        dims = {value: int(dim == 0) for value, dim in batch.items() if value.type.ndim > 1}
    return dims


def split_inputs(draft: DraftPlan, dims: InputDims, *terms: Term) -> None:
    for value, dim in dims.items():
        layout = draft.stored(value)
        draft.inputs[value] = layout.with_dim(dim, (*layout.dims[dim], *terms))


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
    """Count the elements that are sent when only these dimensions are sharded."""
    first = next(iter(dims))
    size = first.type.shape[dims[first]]
    probe = DraftPlan(draft.program, Mesh(probe=count or next(iter(divisors(size)), size)))
    split_inputs(probe, dims, probe.mesh.axis("probe"))
    return sum(
        hop.elements(step.source.value.type.shape, exact=False)
        for step in steps_of_kind(Reshard, probe.infer().steps)
        for hop in step.forward
        if hop.kind != "all_reduce" or _is_large(step.source.value, step.source.layout)
    )


def _is_large(value: Value, layout: Layout) -> bool:
    """Whether it is more than a statistic, whose all-reduce is no sign of a wrong dimension."""
    return sum(size > 1 for size in layout.local_shape(value.type.shape)) > 1
