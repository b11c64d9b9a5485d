"""Scaled dot-product attention, and the layer that torch builds around it."""

import math

from hp_explore.graph.program import Operand
from hp_explore.rules import expansions, kernels
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast
from hp_explore.rules.per_rank import LocalCall, Positions
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, Splits, factors_in, product

_OWN = "each query of each head attends on its own"


@rule("scaled_dot_product_attention")
def attention(call: Bound) -> Rule:
    """Batch, heads (grouped too) and queries are free; keys and features are never split."""
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    *batch_shape, queries, _ = call.result.shape
    if not call.result.numel or not key.numel:
        raise NoRule("an empty tensor")
    if call.is_causal and mask is not None:
        raise NoRule("a mask beside is_causal")
    batch: list[Dim] = [f"b{index}" for index in range(len(batch_shape) - 1)]
    batch += ["head"] if batch_shape else []
    shared, shared_shape = list(batch), list(batch_shape)
    if call.enable_gqa and not key.shape[-3] == value.shape[-3] == batch_shape[-1]:
        groups = key.shape[-3] if key.shape[-3] == value.shape[-3] else 0
        shared[-1], shared_shape[-1] = product(("kv_head", groups or 1)), groups
        sharing = batch_shape[-1] // groups if groups else 1
        batch[-1] = product(("kv_head", groups or 1), ("head", sharing))

    operands = {
        query: [*broadcast(query.shape[:-2], batch_shape, batch), "query", "feature"],
        key: [*broadcast(key.shape[:-2], shared_shape, shared), "key", "feature"],
        value: [*broadcast(value.shape[:-2], shared_shape, shared), "key", "value"],
    }
    if mask is not None:
        scores = [*batch_shape, queries, key.shape[-2]]
        operands[mask] = broadcast(mask.shape, scores, [*batch, "query", "key"])

    def adapt(splits: Splits) -> LocalCall | None:
        if not call.is_causal or "query" not in splits.of:
            return None
        options = {name: call.get(name) for name in ("dropout_p", "scale", "enable_gqa")}
        rows = Positions(queries, splits.of["query"])
        given = {name: option for name, option in options.items() if option is not None}
        return LocalCall(kernels.causal_attention, (query, key, value, rows), given)

    made = call.rule(operands, [*batch, "query", "value"], because=_OWN)
    made = made.whole(["key"], "each query's softmax runs over all keys")
    made = made.whole(["feature", "value"], "attention works on entire heads")
    pairs = math.prod(batch_shape) * queries * key.shape[-2]
    return made.linear(value).adapted(adapt).costing(2 * pairs * (key.shape[-1] + value.shape[-1]))


@rule("multi_head_attention_forward")
def attention_layer(call: Bound) -> Rule:
    """The batch is free. Split otherwise, it runs as projections and attention, head by head."""
    inputs, heads = [call.query, call.key, call.value], call.num_heads
    if call.query.ndim != 3 or not all(each.numel for each in inputs):
        raise NoRule("no batch")
    batch, by_pair, by_key = call.query.shape[1], call.attn_mask, call.key_padding_mask
    each_head = product(("batch", batch), ("head", heads))
    sample = product(("batch", batch))
    operands: dict[Operand, list[Dim]] = {
        each: [f"o{each.index}_{dim}" for dim in range(each.ndim)] for each in call.op.operands
    }
    for each in inputs:
        operands[each][1] = sample
    if by_key is not None:
        operands[by_key][0] = sample
    for each in (by_pair, call.static_k, call.static_v):
        if each is not None and each.ndim == 3:
            operands[each][0] = each_head
    shares = [[sample, *[None] * (each.ndim - 1)] for each in call.op.results[1:]]
    made = call.rule(operands, [None, sample, None], *shares, because=_OWN)
    others = [name for dims in operands.values() for name in factors_in(dims) if name != "batch"]
    made = made.whole(others, "only the batch can be split with these options")
    sizes = [each.shape[0] * batch * each.shape[2] for each in inputs]
    width = call.result.shape[2]
    made = made.costing(2 * width * (sum(sizes) + sizes[0]) + 4 * sizes[0] * call.key.shape[0])
    if call.add_zero_attn or call.get("bias_k", "static_k", "static_v") is not None:
        return made
    causal = call.is_causal and by_key is None and not call.need_weights
    separate = [call.q_proj_weight, call.k_proj_weight, call.v_proj_weight]
    arguments = (
        inputs,
        separate if call.use_separate_proj_weight else [call.in_proj_weight],
        call.in_proj_bias,
        (call.out_proj_weight, call.out_proj_bias),
        (None if causal else by_pair, by_key),
    )
    returned = "mean" if call.average_attn_weights else "each"
    options = {
        "heads": heads,
        "dropout": call.dropout_p if call.training else 0.0,
        "causal": causal,
        "returned_weights": returned if call.need_weights else None,
    }
    calls = LocalCall(expansions.multi_head_attention, arguments, options)
    because = "The layer runs as its projections and attention, each on the rank's own part."
    return made.expanded(others, calls, because)
