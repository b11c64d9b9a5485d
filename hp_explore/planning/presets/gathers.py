"""Pins around the calls that would gather sharded samples or tokens, and keep them gathered."""

import contextlib
from collections.abc import Collection

from hp_explore.graph.program import Call, Value
from hp_explore.graph.walk import preorder
from hp_explore.inference.steps import Compute, RankProgram, Reshard, steps_of_kind
from hp_explore.layout import Axis, Layout
from hp_explore.layout.split import ZIGZAG, tidy
from hp_explore.planning.presets.dataflow import Dataflow, Projection, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan, without_axis
from hp_explore.planning.presets.propagate_back import NeedsReshard, Subgraph, sharded_for
from hp_explore.rules import rule_for
from hp_explore.rules.rule import Implementation

_SLICES = ("getitem", "narrow", "select", "slice", "split", "index_select")


def shard_again(draft: DraftPlan, axis: Axis) -> None:
    """Where a call has to gather its operand, give its result the operand's layout again."""
    ranks = draft.infer()
    gathered = {step.target: step.source.layout for step in _gathers(ranks, axis)}
    for step in steps_of_kind(Compute, ranks.steps):
        for local in step.operands if not step.part_of else ():
            for result in step.results if local in gathered else ():
                is_alike = result.value.type.shape == local.value.type.shape
                if is_alike and axis not in result.layout.axes and result.value.type.requires_grad:
                    draft.values.setdefault(result.value, gathered[local].with_partials())


def gather_shared(draft: DraftPlan, axis: Axis, blocks: Collection[Value]) -> None:
    """Gather a fused block that all heads share alone, and before it is repeated for each."""
    for step in steps_of_kind(Compute, draft.infer().steps) if blocks else ():
        if len(step.operands) == 1 and (block := step.operands[0]).value in blocks:
            draft.values.setdefault(block.value, block.layout)
            for local in step.results:
                pinned = draft.values.get(local.value, local.layout)
                draft.values[local.value] = without_axis(pinned, axis)


def reduce_instead_of_gathering(draft: DraftPlan, ranks: RankProgram, axis: Axis) -> list[Call]:
    """Make row-parallel each narrow projection that gathers its features, and return those."""
    flow, rows = dataflow_of(draft.facts), []
    for step in _gathers(ranks, axis):
        if (call := step.cause.call) not in flow.projections:
            continue
        each, dims = flow.projections[call], rule_for(call.op).operands
        weight, read = call.operands[each.weight], dims[each.activation]
        # An all-reduce sends twice what an all-gather does.
        is_less = 2 * call.results[0].type.numel < step.source.value.type.numel
        is_plain = weight.kind == "param" and each.inner in read and each.inner in dims[each.weight]
        if not (is_less and is_plain and step.source.value is call.operands[each.activation]):
            continue
        if axis in (split := step.source.layout.dims[read.index(each.inner)]):
            for value in filter(draft.params.__contains__, call.operands):
                draft.params[value] = without_axis(draft.params[value], axis)
            dim = dims[each.weight].index(each.inner)
            draft.params[weight] = draft.stored(weight).with_dim(dim, split)
            rows.append(call)
    return rows


def avoid_token_gathers(draft: DraftPlan, axis: Axis, attention: Collection[Call]) -> None:
    """Reshard earlier, and less, for the layers other than `attention` that need all tokens."""
    ranks, flow = draft.infer(), dataflow_of(draft.facts)
    steps = {step.call: step for step in steps_of_kind(Compute, ranks.steps)}
    done: set[Value] = set()
    shared: list[Value] = []
    for step in steps_of_kind(Reshard, ranks.steps):
        call = step.cause.call
        if call is None or call in flow.attention or step.source.value in done:
            continue
        if not _moves_activations(step, axis) or _reshard_before_head(draft, call, axis, steps):
            continue
        if inside := _by_channels(draft, call, axis, steps, attention):
            done.update(inside.layouts)
            shared += inside.shared
    gather_shared(draft, axis, shared)


def _gathers(ranks: RankProgram, axis: Axis) -> list[Reshard]:
    moves = (step for step in steps_of_kind(Reshard, ranks.steps) if _moves_activations(step, axis))
    return [step for step in moves if axis not in step.target.layout.axes]


def _moves_activations(step: Reshard, axis: Axis) -> bool:
    value = step.source.value
    is_activation = value.type.dtype.is_floating_point and not value.is_stored
    return is_activation and step.communicates and axis in step.source.layout.split_axes


def _reshard_before_head(
    draft: DraftPlan, call: Call, axis: Axis, steps: dict[Call, Compute]
) -> bool:
    """For a slice of the logits' tokens, reshard the hidden state, which is far smaller.

    `logits[:, :-1]` needs only a zigzag undone. For other slices, the head shards its vocabulary.
    """
    if call.op.name not in _SLICES:
        return False
    flow, maker = dataflow_of(draft.facts), call.operands[0].producer
    while maker and maker not in flow.projections and len(maker.operands) == 1:
        maker = maker.operands[0].producer
    if maker not in flow.projections or maker not in steps:
        return False
    step = steps[maker]
    hidden, (logits,) = step.operands[flow.projections[maker].activation], step.results
    if hidden.value.producer is None or axis not in hidden.layout.axes:
        return False
    if logits.value.type.numel <= hidden.value.type.numel:
        return False
    dims = tuple(tidy(term for term in split if term != ZIGZAG) for split in hidden.layout.dims)
    if any(_keeps_tokens(offer, axis) for offer in rule_for(call.op).implementations):
        draft.values[hidden.value] = Layout(draft.mesh, dims)
        return True
    head = flow.projections[maker]
    weight, named = maker.operands[head.weight], rule_for(maker.op).operands[head.weight]
    if weight.kind != "param" or head.outer not in named:
        return False
    draft.values[hidden.value] = without_axis(hidden.layout, axis)
    stored, dim = draft.stored(weight), named.index(head.outer)
    draft.params[weight] = stored.with_dim(dim, (*stored.dims[dim], axis))
    for tied in (steps[user] for user in flow.users[weight] if user is not maker and user in steps):
        draft.values |= {each.value: each.layout.with_partials() for each in tied.results}
    return True


def _keeps_tokens(offer: Implementation, axis: Axis) -> bool:
    return offer.rule.accepts is not None and offer.rule.accepts(
        dict.fromkeys(offer.factors, (axis,))
    )


def _by_channels(
    draft: DraftPlan,
    mixer: Call,
    axis: Axis,
    steps: dict[Call, Compute],
    attention: Collection[Call],
) -> Subgraph | None:
    """As Ulysses, for a scan or a convolution: between two projections, shard heads, not tokens."""
    flow = dataflow_of(draft.facts)
    for last in _next_projections(flow, mixer):
        if last.call not in steps or last.call in draft.facts.routings:
            continue
        local, rule = steps[last.call].operands[last.activation], rule_for(last.call.op)
        if last.inner not in (dims := rule.operands[last.activation]):
            continue
        features = (*local.layout.dims[dims.index(last.inner)], axis)
        with contextlib.suppress(NeedsReshard):
            inside = sharded_for(flow, draft.mesh, last.call, {last.inner: features}, slices=True)
            if any(call.results[0] in inside.layouts for call in attention):
                continue
            columns = [steps[call].results[0] for call in inside.columns if call in steps]
            by_tokens = [x.layout for x in columns if axis in x.layout.split_axes]
            if not by_tokens or columns[0].value.type.shape[:-1] != local.value.type.shape[:-1]:
                continue
            for each in columns:
                # Pinned by heads, a projection might gather its input instead.
                draft.values[each.value] = each.layout
                for call in filter(steps.__contains__, flow.users[each.value]):
                    for result in steps[call].results:
                        if wanted := inside.layouts.get(result.value):
                            draft.values[result.value] = _beside(wanted, result.layout, axis)
            back = (*by_tokens[0].dims[:-1], features[:-1])
            draft.values[local.value] = Layout(draft.mesh, back)
            return inside
    return None


def _beside(wanted: Layout, layout: Layout, axis: Axis) -> Layout:
    """`wanted`, with the other axes where `layout` has them."""
    pairs = zip(wanted.dims, without_axis(layout, axis).dims, strict=True)
    return Layout(layout.mesh, tuple(new or old for new, old in pairs))


def _next_projections(flow: Dataflow, call: Call) -> list[Projection]:
    """The projections that the call's results reach first, but for convolutions by channel."""
    after = preorder(
        [call],
        lambda each: () if each in flow.projections and each is not call else flow.consumers(each),
    )
    found = [
        flow.projections[each] for each in after if each in flow.projections and each is not call
    ]
    return sorted(found, key=lambda each: -flow.order[each.call])
