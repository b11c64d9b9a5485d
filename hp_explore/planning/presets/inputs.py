"""Sharding the inputs by batch or by sequence."""

import functools
import math

from hp_explore.capture.calls.materialize import compute
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.errors import PlanError, TraceError
from hp_explore.graph.known_values import before_expanding
from hp_explore.graph.program import Call, Value
from hp_explore.graph.walk import ancestors
from hp_explore.inference.analysis.input_dims import input_names
from hp_explore.inference.steps import Reshard, steps_of_kind
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import Term, is_even, ways
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.rules import rule_for

InputDims = dict[Value, int]
_OWN_ROWS = "own_rows"
_GATHERS_OF_FEATURES = 3


def batch_dims(draft: DraftPlan) -> InputDims:
    """Find each input's batch dimension: the named one, unless another needs fewer reshards."""
    inputs = [value for value in draft.program.inputs.values() if value.type.ndim]
    if not inputs:
        raise PlanError(f"{draft.program.name} has no input with a dimension to shard.")
    first = max(inputs, key=lambda value: value.type.ndim > 1)
    names = input_names(draft.program)[first]
    named = names.index("batch") if "batch" in names else 0
    dims = _like(first, named, inputs)
    images, features = _scattered_inputs(draft, first.type.shape[named])
    if first.type.shape[named] == 1 or not (resharded := _resharded(draft, dims | images)):
        return dims | images
    draft.mixes_samples = True
    if images := {value: dim for value, dim in images.items() if value is not first}:
        dims = {value: dim for value, dim in dims.items() if value not in images}
        # An encoder on each rank's own images is worth gathers of its results, but no more.
        if resharded <= (without := _resharded(draft, dims)) + _GATHERS_OF_FEATURES * features:
            dims |= images
        else:
            resharded = without
    # Another input may have had the batch's size by chance.
    for value in [value for value in dims if value is not first and value not in images]:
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


def _scattered_inputs(draft: DraftPlan, batch: int) -> tuple[InputDims, int]:
    """Find the images, or the like, whose features go among the tokens, and those features' size.

    If all rows of the example have as many places, a rank's images fill just its own rows.
    """
    calls = [call for call in draft.facts.calls if _offers_own_rows(call)]
    sources = [call.operands[2] for call in calls]
    read = {value for each in ancestors(sources) for value in each.operands}.union(sources)
    inputs = [value for value in draft.program.inputs.values() if value in read and value.type.ndim]
    if all(_has_equal_rows(call, batch) for call in calls):
        draft.implementations |= {call.op.name: _OWN_ROWS for call in calls}
    found = {value: 0 for value in inputs if value.type.shape[0] % batch == 0}
    return found, sum(source.type.numel for source in sources)


def _offers_own_rows(call: Call) -> bool:
    return any(each.name == _OWN_ROWS for each in rule_for(call.op).implementations)


def _has_equal_rows(scatter: Call, batch: int) -> bool:
    tensor, mask, source = scatter.operands
    try:
        places = compute(before_expanding(mask), "")
    except (Refusal, TraceError):
        return False
    if len(places) != batch or not places.numel():
        return False
    elements = places.reshape(batch, -1).sum(1) * (tensor.type.numel // places.numel())
    return bool((elements * batch == source.type.numel).all())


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
    probe.implementations = draft.implementations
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
