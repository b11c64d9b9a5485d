"""Context parallelism: tokens are sharded everywhere but in attention, which shards heads."""

from hp_explore.errors import PlanError
from hp_explore.graph.program import Call, Value
from hp_explore.inference.solver.strategy import producing
from hp_explore.inference.steps import Compute, steps_of_kind
from hp_explore.layout import Axis, Layout
from hp_explore.layout.split import is_even, longest
from hp_explore.planning.presets.dataflow import Dataflow, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.inputs import InputDims, sequence_dims, split_inputs
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.rules import rule_for

_HEADS, _TOKENS = -3, -2


def split_context(draft: DraftPlan, batch: InputDims, axis: Axis) -> None:
    flow = dataflow_of(draft.facts)
    products = [call for call in flow.attention if call.results[0].type.ndim >= 3]
    dims = sequence_dims(draft, batch, {call.results[0].type.shape[_TOKENS] for call in products})
    if not dims and not products:
        raise PlanError(
            f"{draft.program.name} has no attention and no input with a sequence dimension, so "
            "there is nothing for context= to shard."
        )
    for value, dim in dims.items():
        tokens = value.type.shape[dim]
        if tokens % axis.size:
            longer = f"pad it to {tokens + -tokens % axis.size} tokens"
            what = f"the {tokens} tokens of {value.name}"
            raise does_not_divide(None, what, axis, divisors(tokens), longer)

    steps = {step.call: step for step in steps_of_kind(Compute, draft.infer().steps)}
    scores = {call: _scores_for(flow, call) for call in products}
    firsts = {found[0] for found in scores.values() if found}
    for call in filter(steps.__contains__, products):
        result, found = steps[call].results[0].layout.with_partials(), scores[call]
        for value, layout in _by_heads(call, result, axis).items():
            is_weights = found is not None and value is found[1]
            if value.producer is not None and value in flow.activations and not is_weights:
                draft.values[value] = layout
        if call not in firsts:
            tokens = result.ndim + _TOKENS
            draft.values[call.results[0]] = result.with_dim(tokens, (*result.dims[tokens], axis))
    split_inputs(draft, dims, axis)


def _by_heads(call: Call, result: Layout, axis: Axis) -> dict[Value, Layout]:
    """Find the layouts of queries, keys and values when `axis` shards the heads further."""
    dim = result.ndim + _HEADS
    heads, split = call.results[0].type.shape[dim], (*result.dims[dim], axis)
    wanted = result.with_dim(dim, split)
    replicated = [Layout.replicated(result.mesh, value.type.ndim) for value in call.operands]
    strategy = producing(rule_for(call.op), 0, wanted, replicated)
    if not is_even(heads, split) or strategy is None or strategy.results[0] != wanted:
        local = longest(heads, result.dims[dim])
        what = f"{heads} heads" if local == heads else f"the {local} heads on each rank"
        raise does_not_divide(call, what, axis, [n for n in divisors(local) if n != axis.size])
    pairs = zip(call.operands, strategy.operands, strict=True)
    return {value: at for value, at in pairs if value.type.ndim == result.ndim and at.dims[dim]}


def _scores_for(flow: Dataflow, call: Call) -> tuple[Call, Value] | None:
    """For attention written as two matmuls, find the first and the attention weights from it."""
    for operand in call.operands:
        stack, seen = [operand], {operand}
        while stack:
            producer = stack.pop().producer
            if producer is None or producer in flow.projections:
                continue
            if rule_for(producer.op).flops:
                return producer, operand
            earlier = [v for v in producer.operands if v.type.numel == operand.type.numel]
            stack += [value for value in earlier if value not in seen]
            seen.update(earlier)
    return None
