"""Context parallelism: the tokens are sharded, and attention gets the other ranks' in some way."""

from hp_explore.errors import PlanError, suggest
from hp_explore.graph.program import Call, Value
from hp_explore.graph.spans import place
from hp_explore.graph.walk import preorder
from hp_explore.inference.solver.strategy import producing
from hp_explore.inference.steps import Compute, steps_of_kind
from hp_explore.layout import Axis, Layout, Split
from hp_explore.layout.split import ZIGZAG, blocks_of, is_even, longest, piece_count, tidy
from hp_explore.planning.presets.dataflow import Dataflow, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.gathers import avoid_token_gathers
from hp_explore.planning.presets.inputs import InputDims, sequence_dims, split_inputs
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.planning.presets.tokens import JoinedSequences
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound

ATTENTIONS = ("ulysses", "ring", "all_gather")
_HEADS, _TOKENS = -3, -2
_ALL_GATHER = "Use attention='all_gather'."


def check_attention(attention: object, context: str | None) -> str:
    if attention is None:
        return ATTENTIONS[0]
    if not isinstance(attention, str) or attention not in ATTENTIONS:
        raise PlanError(
            f"attention is one of {', '.join(map(repr, ATTENTIONS))}; got {attention!r}."
            + suggest(str(attention), ATTENTIONS)
        )
    if context is None and attention != ATTENTIONS[0]:
        raise PlanError(f"attention={attention!r} is for sharded tokens, so give context= too.")
    return attention


def split_context(draft: DraftPlan, batch: InputDims, axis: Axis, attention: str) -> None:
    flow = dataflow_of(draft.facts)
    products = _softmax_attention(flow)
    joined = JoinedSequences(flow)
    lengths = {c: joined.lengths(c.results[0], c.results[0].type.ndim + _TOKENS) for c in products}
    dims = sequence_dims(draft, batch, {n for each in lengths.values() for n in each})
    if not dims and not products:
        raise PlanError(
            f"{draft.program.name} has no attention and no input with a sequence dimension, so "
            "there is nothing for context= to shard."
        )
    # Under a causal mask, later tokens have more to do; a zigzag gives each rank as much.
    is_causal = any(map(_is_causal, products))
    split: Split = (ZIGZAG, axis) if is_causal and attention != "ulysses" else (axis,)
    most = max((value.type.shape[dim] for value, dim in dims.items()), default=0)
    for value, dim in dims.items():
        # A shorter sequence, such as a prompt beside an image, may have uneven shards.
        is_exempt = attention != "ring" and ZIGZAG not in split and value.type.shape[dim] < most
        if not is_exempt:
            _check_tokens(value.type.shape[dim], value.name, split)
    steps = {step.call: step for step in steps_of_kind(Compute, draft.infer().steps)}
    scores = {call: _scores_for(flow, call) for call in products}
    firsts = {found[0] for found in scores.values() if found}
    for call in filter(steps.__contains__, products):
        result, found = steps[call].results[0].layout.with_partials(), scores[call]
        dim = result.ndim + _TOKENS
        tokens = tidy((*result.dims[dim], blocks_of(lengths[call]), *split))
        if ZIGZAG in tokens and not is_even(call.results[0].type.shape[dim], tokens):
            tokens = (*result.dims[dim], axis)
        by_tokens = result.with_dim(dim, tokens)
        if attention == "ulysses":
            operands = _by_heads(call, result, axis)
        else:
            operands = _by_tokens(draft, call, by_tokens, attention)
        for value, layout in operands.items():
            is_weights = found is not None and value is found[1]
            if value.producer is not None and value in flow.activations and not is_weights:
                draft.values[value] = layout
        if call not in firsts:
            draft.values[call.results[0]] = by_tokens
    split_inputs(draft, dims, *split)
    avoid_token_gathers(draft, axis, products)


def _softmax_attention(flow: Dataflow) -> list[Call]:
    """The fused calls and the pairs of products; not those inside a scan, such as a delta rule."""
    found: dict[Call, None] = {}
    for call in flow.attention:
        if call.results[0].type.ndim < 3:
            continue
        if "key" in rule_for(call.op).whole_because:
            found[call] = None
        elif (scores := _scores_for(flow, call)) and _has_softmax(scores[1]):
            found |= {scores[0]: None, call: None}
    return list(found)


def _has_softmax(weights: Value) -> bool:
    def earlier(call: Call) -> list[Call]:
        alike = (v.producer for v in call.operands if v.type.numel >= weights.type.numel)
        return [] if rule_for(call.op).flops else list(filter(None, alike))

    between = preorder(filter(None, [weights.producer]), earlier)
    return any("softmax" in call.op.name for call in between)


def _is_causal(call: Call) -> bool:
    """A mask is mostly causal too, and a zigzag does no harm where it is not."""
    if call.op.name != "scaled_dot_product_attention":
        return False
    bound = Bound(call.op)
    return bound.is_causal or (bound.attn_mask is not None and bound.attn_mask.shape[-2:-1] > (1,))


def _check_tokens(tokens: int, name: str, split: Split) -> None:
    axis, count = split[-1], piece_count(split)
    assert isinstance(axis, Axis)
    if tokens % count:
        longer = f"pad it to {tokens + -tokens % count} tokens"
        what = f"the {tokens} tokens of {name}" + ", two pieces to a rank," * (ZIGZAG in split)
        each = count // axis.size
        sizes = divisors(tokens // each) if tokens % each == 0 else []
        raise does_not_divide(None, what, axis, sizes, longer)


def _by_tokens(draft: DraftPlan, call: Call, result: Layout, attention: str) -> dict[Value, Layout]:
    """Find the layouts of the operands under which the queries stay where they are."""
    rule, where = rule_for(call.op), place(call.region.name, call.spans)
    if attention == "ring":
        if not (rings := [each for each in rule.implementations if each.name == attention]):
            raise PlanError(
                f"{where}ring attention needs scaled_dot_product_attention on four dimensions and "
                f"without dropout, and this {call.op.name} is not that. {_ALL_GATHER}"
            )
        rule, draft.implementations[call.op.name] = rings[0].rule, attention
    replicated = [Layout.replicated(result.mesh, value.type.ndim) for value in call.operands]
    strategy = producing(rule, 0, result, replicated)
    if strategy is None and attention == "ring":
        raise PlanError(
            f"{where}a ring needs equal shards of the queries and keys, and under a mask one "
            f"sequence, not several that are joined; {result} does not give that. {_ALL_GATHER}"
        )
    # Keys that are needed whole are not pinned, so they are gathered as late as can be.
    axis, layouts = result.dims[_TOKENS][-1], strategy.operands if strategy else ()
    pairs = zip(call.operands[:3], layouts, strict=False)
    return {value: layout for value, layout in pairs if axis in layout.axes}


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
        sizes = [n for n in divisors(local) if n != axis.size]
        raise does_not_divide(call, what, axis, sizes, "use attention='ring' or 'all_gather'")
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
