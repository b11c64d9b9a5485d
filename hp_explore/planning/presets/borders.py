"""Pins at the borders of tensor-parallel blocks, with or without sequence parallelism."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable

from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.passes.hoist import common_region
from hp_explore.inference.steps import (
    Compute,
    RankProgram,
    Reshard,
    ShardedValue,
    all_steps,
    steps_of_kind,
)
from hp_explore.layout import Axis, Layout
from hp_explore.planning.presets.dataflow import Dataflow, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan, without_axis
from hp_explore.planning.presets.experts import expert_stacks, experts_replicated
from hp_explore.planning.presets.gathers import gather_shared, reduce_instead_of_gathering
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.rules import rule_for
from hp_explore.rules.rule import ANY_REDUCTION


def pin_block_borders(draft: DraftPlan, axis: Axis, columns: list[Call], sequence: bool) -> None:
    """Reduce each block's partial sum where it is made: all-reduce, or reduce-scatter by token."""
    has_experts = any(axis in draft.stored(stack).dims[0] for stack in expert_stacks(draft.program))
    with experts_replicated(draft) if has_experts else contextlib.nullcontext():
        gather_shared(draft, axis, draft.shared)
        rows = set(reduce_instead_of_gathering(draft, ranks := draft.infer(), axis))
        ranks = draft.infer() if rows else ranks
        columns = [call for call in columns if call not in rows]
        layouts = _pin_sums(draft, ranks, axis, columns, sequence)
    if sequence or has_experts:  # Experts on this axis leave the tokens sharded too.
        _gather_tokens(draft, axis, columns, layouts)
    if sequence:
        _gather_before_repeating(draft, ranks, axis)


def _pin_sums(
    draft: DraftPlan, ranks: RankProgram, axis: Axis, columns: list[Call], sequence: bool
) -> dict[Value, Layout]:
    """Returns each value's layout from before these pins."""
    layouts: dict[Value, Layout] = dict(draft.inputs)
    draft.store_as_sliced(ranks, axis)
    reduced = list(ranks.outputs)
    for step in all_steps(ranks.steps):
        if isinstance(step, Compute):
            layouts.update({local.value: local.layout.with_partials() for local in step.results})
        elif isinstance(step, Reshard) and (axis, "sum") not in step.target.layout.partials:
            reduced.append(step.source)
    sums = {at.value: at.layout.with_partials() for at in reduced if _ends_block(draft, at, axis)}
    between = _between_blocks(draft, sums, columns) if sequence else []
    pinned = sums | {value: _by_tokens(value, sums[value], axis) for value in between}
    if between and pinned == sums:
        value = between[0]
        tokens = sums[value].local_shape(value.type.shape)[-2]
        what = f"{tokens} token{'s' * (tokens > 1)}"
        raise does_not_divide(value.producer, what, axis, divisors(tokens), "trace more tokens")
    for value, layout in pinned.items():
        draft.pin_result(value, layout)
    return layouts


def _between_blocks(draft: DraftPlan, sums: Iterable[Value], columns: list[Call]) -> list[Value]:
    """The sums that are as wide as a block's input, or come last. A router's logits are neither."""
    flow = dataflow_of(draft.facts)
    widths = {x.operands[flow.projections[x].activation].type.shape[-1] for x in columns}
    last = max((flow.order[call] for call in columns), default=0)
    return [
        value
        for value in sums
        if value.type.shape[-1] in widths or (value.producer and flow.order[value.producer] > last)
    ]


def _gather_before_repeating(draft: DraftPlan, ranks: RankProgram, axis: Axis) -> None:
    """Gather the tokens of what all heads share, as a rotary key, before it is copied for each."""
    reshards = steps_of_kind(Reshard, ranks.steps)
    sharded = {step.source.value for step in reshards if axis in step.target.layout.split_axes}
    for step in steps_of_kind(Compute, ranks.steps):
        if len(step.operands) != 1 or len(step.results) != 1 or step.part_of:
            continue
        (shared,), (copies,) = step.operands, step.results
        value, is_repeated = shared.value, shared.value.type.numel < copies.value.type.numel
        is_activation = value.producer and value in draft.facts.from_inputs
        is_whole = axis not in shared.layout.axes and value.type.requires_grad
        is_sharded = axis in copies.layout.split_axes or copies.value in sharded
        if is_repeated and is_activation and is_whole and is_sharded:
            draft.values.setdefault(value, shared.layout)


def _gather_tokens(
    draft: DraftPlan, axis: Axis, columns: list[Call], layouts: dict[Value, Layout]
) -> None:
    """All-gather the tokens once for all column-parallel layers that read the same value."""
    flow = dataflow_of(draft.facts)
    readers: dict[Value, list[tuple[Call, list[Value]]]] = defaultdict(list)
    for call in columns:
        chain = _rearranged_from(flow, call.operands[flow.projections[call].activation])
        readers[chain[0]].append((call, chain))
    for group in readers.values():
        calls = [call for call, _ in group] + _routers(flow, group[0][1])
        around = functools.reduce(common_region, [call.region for call in calls])
        shared = _entry(draft, around, group[0][1])
        for call, chain in group:
            region, value = shared or _entry(draft, call.region, chain) or (None, chain[0])
            layout = without_axis(layouts.get(value) or draft.replicated(value), axis)
            if region is not None:
                draft.pin_input(region, value, layout)
            elif value.producer is not None and value not in draft.values:
                draft.values[value] = layout


def _routers(flow: Dataflow, chain: list[Value]) -> list[Call]:
    """If an expert picks its rows along `chain`, the other readers: its router needs all tokens."""
    makers = [value.producer for value in chain[1:]]
    if not any(call and call.operands[1:] for call in makers):
        return []
    return [call for value in chain for call in flow.users[value] if call not in makers]


def _ends_block(draft: DraftPlan, local: ShardedValue, axis: Axis) -> bool:
    value, is_sum = local.value, (axis, "sum") in local.layout.partials
    is_statistic = value.type.ndim < 2 or value.type.shape[-1] == 1
    return (
        is_sum
        and not is_statistic
        and value.ragged is None
        and draft.facts.values.get(value.name) is value
    )


def _by_tokens(value: Value, layout: Layout, axis: Axis) -> Layout:
    """Shard the dimension before the features, or else the longest other one."""
    lengths = layout.local_shape(value.type.shape)[:-1]
    if max(lengths) < axis.size:
        return layout
    dim = len(lengths) - 1 if lengths[-1] >= axis.size else lengths.index(max(lengths))
    return layout.with_dim(dim, (*layout.dims[dim], axis))


def _rearranged_from(flow: Dataflow, value: Value) -> list[Value]:
    """List the values of which `value` only picks or rearranges elements, the earliest first."""
    chain = [value]
    while (call := chain[0].producer) is not None:
        groups = [g for g in rule_for(call.op).linear_in if g.reductions == ANY_REDUCTION]
        picked = [call.operands[index] for group in groups for index in group.operands]
        if len(picked) != 1 or picked[0] not in flow.activations:
            break
        chain.insert(0, picked[0])
    return chain


def _entry(draft: DraftPlan, inner: Region, chain: list[Value]) -> tuple[Region, Value] | None:
    """Find the earliest of these values that a module around `inner` takes, and that module."""
    for value in chain:
        region = inner
        while region.parent is not None:
            if value in region.inputs.values() and draft.can_pin(region):
                return region, value
            region = region.parent
    return None
