"""Pins at the borders of tensor-parallel blocks, with or without sequence parallelism."""

import contextlib
import functools
from collections import defaultdict

from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.passes.hoist import common_region
from hp_explore.inference.steps import Compute, RankProgram, Reshard, ShardedValue, all_steps
from hp_explore.layout import Axis, Layout
from hp_explore.planning.presets.dataflow import Dataflow, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan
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
        layouts = _pin_sums(draft, draft.infer() if rows else ranks, axis, sequence)
    if sequence or has_experts:  # Experts on this axis leave the tokens sharded too.
        _gather_tokens(draft, [call for call in columns if call not in rows], layouts)


def _pin_sums(
    draft: DraftPlan, ranks: RankProgram, axis: Axis, sequence: bool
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
    pinned = {value: _by_tokens(value, at, axis) if sequence else at for value, at in sums.items()}
    if sequence and sums and pinned == sums:
        value = next(iter(sums))
        tokens = sums[value].local_shape(value.type.shape)[-2]
        what = f"{tokens} token{'s' * (tokens > 1)}"
        raise does_not_divide(value.producer, what, axis, divisors(tokens), "trace more tokens")
    for value, layout in pinned.items():
        draft.pin_result(value, layout)
    return layouts


def _gather_tokens(draft: DraftPlan, columns: list[Call], layouts: dict[Value, Layout]) -> None:
    """All-gather the tokens once for all column-parallel layers that read the same value."""
    flow = dataflow_of(draft.facts)
    readers: dict[Value, list[tuple[Call, list[Value]]]] = defaultdict(list)
    for call in columns:
        chain = _rearranged_from(flow, call.operands[flow.projections[call].activation])
        readers[chain[0]].append((call, chain))
    for group in readers.values():
        around = functools.reduce(common_region, [call.region for call, _ in group])
        shared = _entry(draft, around, group[0][1])
        for call, chain in group:
            region, value = shared or _entry(draft, call.region, chain) or (None, chain[0])
            layout = layouts.get(value) or draft.replicated(value)
            if region is not None:
                draft.pin_input(region, value, layout)
            elif value.producer is not None and value not in draft.values:
                draft.values[value] = layout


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
