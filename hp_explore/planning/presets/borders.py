"""The borders of tensor-parallel blocks. Under sequence parallelism, tokens are split between."""

import functools
from collections import defaultdict

from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.passes.hoist import common_region
from hp_explore.inference.steps import Compute, Reshard, ShardedValue, all_steps
from hp_explore.layout import Axis, Layout
from hp_explore.planning.presets.dataflow import Dataflow, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.rules import rule_for
from hp_explore.rules.rule import ANY_REDUCTION


def pin_block_borders(draft: DraftPlan, axis: Axis, columns: list[Call], sequence: bool) -> None:
    """Finish each block's sum where it is made: by an all-reduce, or scattered over the tokens."""
    layouts: dict[Value, Layout] = dict(draft.inputs)
    ranks = draft.infer()
    reduced = list(ranks.outputs)
    for step in all_steps(ranks.steps):
        if isinstance(step, Compute):
            layouts.update({local.value: local.layout.with_partials() for local in step.results})
        elif isinstance(step, Reshard) and (axis, "sum") not in step.target.layout.partials:
            reduced.append(step.source)
    sums = {at.value: at.layout.with_partials() for at in reduced if _ends_block(draft, at, axis)}
    pinned = {value: _by_tokens(value, at, axis) if sequence else at for value, at in sums.items()}
    if sequence and sums and pinned == sums:
        value = next(iter(sums))
        tokens = sums[value].local_shape(value.type.shape)[-2]
        what = f"{tokens} token{'s' * (tokens > 1)}"
        raise does_not_divide(value.producer, what, axis, divisors(tokens), "trace more tokens")
    for value, layout in pinned.items():
        draft.pin_result(value, layout)
    if sequence:
        _gather_tokens(draft, columns, layouts)


def _gather_tokens(draft: DraftPlan, columns: list[Call], layouts: dict[Value, Layout]) -> None:
    """Once for all the projections that read the same value."""
    flow = dataflow_of(draft.program)
    readers: dict[Value, list[tuple[Call, list[Value]]]] = defaultdict(list)
    for call in columns:
        chain = _rearranged_from(flow, call.operands[flow.projections[call].activation])
        readers[chain[0]].append((call, chain))
    for group in readers.values():
        around = functools.reduce(common_region, [call.region for call, _ in group])
        if entry := _entry(draft, around, group[0][1]):
            entries = [entry]
        else:
            entries = [
                _entry(draft, call.region, chain) or (None, chain[0]) for call, chain in group
            ]
        for region, value in entries:
            layout = layouts.get(value) or draft.replicated(value)
            if region is not None:
                draft.pin_input(region, value, layout)
            elif value.producer is not None and value not in draft.values:
                draft.values[value] = layout


def _ends_block(draft: DraftPlan, local: ShardedValue, axis: Axis) -> bool:
    value, is_sum = local.value, (axis, "sum") in local.layout.partials
    is_statistic = value.type.ndim < 2 or value.type.shape[-1] == 1
    return is_sum and not is_statistic and draft.facts.values.get(value.name) is value


def _by_tokens(value: Value, layout: Layout, axis: Axis) -> Layout:
    """Split the dimension before the features, or else the longest other one."""
    lengths = layout.local_shape(value.type.shape)[:-1]
    long_enough = [dim for dim, length in enumerate(lengths) if length >= axis.size]
    if not long_enough:
        return layout
    dim = (
        long_enough[-1]
        if long_enough[-1] == len(lengths) - 1
        else max(long_enough, key=lengths.__getitem__)
    )
    return layout.with_dim(dim, (*layout.dims[dim], axis))


def _rearranged_from(flow: Dataflow, value: Value) -> list[Value]:
    """The values of which `value` only picks or rearranges elements, the earliest first."""
    chain = [value]
    while (call := chain[0].producer) is not None:
        groups = [g for g in rule_for(call.op).linear_in if g.reductions == ANY_REDUCTION]
        picked = [call.operands[index] for group in groups for index in group.operands]
        if len(picked) != 1 or picked[0] not in flow.activations:
            break
        chain.insert(0, picked[0])
    return chain


def _entry(
    draft: DraftPlan, inner: Region, chain: list[Value]
) -> tuple[Region | None, Value] | None:
    """The earliest of these values that a module around `inner` takes in, and that module."""
    for value in chain:
        region = inner
        while region.parent is not None:
            if value in region.inputs.values() and draft.can_pin(region):
                return region, value
            region = region.parent
    return None
