"""Scaled dot-product attention."""

import math

from hp_explore.rules import kernels
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast
from hp_explore.rules.per_rank import LocalCall, Positions
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, Splits, product


@rule("scaled_dot_product_attention")
def attention(call: Bound) -> Rule:
    """Batch, heads (grouped too) and queries are free; keys and the head's features are whole."""
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    *batch_shape, queries, _ = call.result.shape
    if not call.result.numel or not key.numel or (call.is_causal and mask is not None):
        raise NoRule("empty")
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

    because = "each query of each head attends on its own"
    made = call.rule(operands, [*batch, "query", "value"], because=because)
    made = made.whole(["key"], "each query's softmax runs over all keys")
    made = made.whole(["feature", "value"], "attention works on whole heads")
    pairs = math.prod(batch_shape) * queries * key.shape[-2]
    return made.linear(value).adapted(adapt).costing(2 * pairs * (key.shape[-1] + value.shape[-1]))
