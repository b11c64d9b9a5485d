"""Scaled dot-product attention, and the layer that torch builds around it."""

import dataclasses
import math
from collections.abc import Mapping

from hp_explore.graph.program import Operand
from hp_explore.layout.split import ZIGZAG, Split, axes_of, in_equal_pieces, is_even, ways
from hp_explore.layout.wording import axes_words
from hp_explore.rules import expansions, kernels
from hp_explore.rules.algorithms.ring import RingAttention
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast, swapped
from hp_explore.rules.per_rank import Communication, LocalCall, Pieces, Positions, Shift
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Implementation, Rule, Splits, factors_in, product

_OWN = "each query of each head attends on its own"


@rule("scaled_dot_product_attention")
def attention(call: Bound) -> Rule:
    """Batch, heads (grouped too) and queries are free; keys are split only in a ring."""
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
        split = splits.of["query"]
        given = {name: option for name, option in options.items() if option is not None}
        if queries == key.shape[-2] and in_equal_pieces(queries, split) and not call.op.random:
            arguments = (query, key, value, Pieces(split))
            return LocalCall(kernels.causal_attention_in_pieces, arguments, given)
        rows = Positions(queries, split)
        return LocalCall(kernels.causal_attention, (query, key, value, rows), given)

    made = call.rule(operands, [*batch, "query", "value"], because=_OWN)
    made = made.whole(["key"], "each query's softmax runs over all keys")
    made = made.whole(["feature", "value"], "attention works on entire heads")
    pairs = math.prod(batch_shape) * queries * key.shape[-2]
    made = made.costing(2 * pairs * (key.shape[-1] + value.shape[-1]))
    ring = _ring(call, made)
    made = made.linear(value).adapted(adapt)
    return made.offering(ring) if ring else made


def _ring(call: Bound, whole_keys: Rule) -> Implementation | None:
    """Ring attention: queries, keys and values are split alike, and a mask keeps its columns."""
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    if not query.ndim == key.ndim == value.ndim == 4 or call.dropout_p:
        return None
    alike = query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2]
    if not alike or query.shape[1] % key.shape[1]:
        return None
    if call.is_causal and query.shape[2] != key.shape[2]:
        return None
    is_positional = call.is_causal or mask is not None

    def accepts(splits: Mapping[str, Split]) -> bool:
        split = splits.get("query", ())
        fits = in_equal_pieces if is_positional else is_even
        others = (is_even(whole_keys.sizes[f], s) for f, s in splits.items() if f != "query")
        return not split or (
            fits(query.shape[2], split) and fits(key.shape[2], split) and all(others)
        )

    def communication(splits: Splits) -> Communication:
        split = splits.of["query"]
        ranks, over = ways(split), axes_words(axes_of(split))
        held = sum(math.prod(splits.operands[x.index].local_shape(x.shape)) for x in (key, value))
        sent = Shift(
            key.index,
            held * key.dtype.itemsize,
            f"Ring attention: each rank along {over} passes the keys and values that it has to "
            "the next, while its queries attend to them.",
        )
        why = "Ring attention: the gradients of the keys and values follow them round the ring."
        summed = Shift(key.index, held * max(key.dtype.itemsize, 4), why, of_gradient=True)
        options = {"causal": call.is_causal, "zigzag": is_positional and ZIGZAG in split}
        options = {name: True for name, option in options.items() if option}
        options |= {} if call.scale is None else {"scale": call.scale}
        tensors = (query, key, value) if mask is None else (query, key, value, mask)
        return Communication(
            axes_of(split),
            LocalCall(RingAttention, tensors, options),
            (sent,) * (ranks - 1),
            (*(sent, summed) * (ranks - 1), summed),
            f"The tokens stay sharded over {over}: keys and values go round the ring, and each "
            "rank merges its queries' softmax block by block.",
        )

    operands = list(whole_keys.operands)
    for each in (key, value):
        operands[each.index] = tuple(swapped(operands[each.index], 2, "query"))
    made = dataclasses.replace(whole_keys, operands=tuple(operands)).only_if(accepts)
    return Implementation("ring", made, frozenset({"query"}), communication)


@rule("block_sparse_attention")
def block_sparse(call: Bound) -> Rule:
    """`flex_attention` under a mask of positions: the batch and heads (grouped too) are free."""
    query, key, value = call.op.operands
    if not query.shape[0] == key.shape[0] == value.shape[0] or key.shape[1] != value.shape[1]:
        raise NoRule("keys that are broadcast")
    groups = product(("kv_head", key.shape[1]))
    heads = product(("kv_head", key.shape[1]), ("head", query.shape[1] // key.shape[1]))
    operands: dict[Operand, list[Dim]] = {
        query: ["batch", heads, "query", "feature"],
        key: ["batch", groups, "key", "feature"],
        value: ["batch", groups, "key", "value"],
    }
    made = call.rule(operands, ["batch", heads, "query", "value"], because=_OWN)
    made = made.whole(["query", "key"], "the mask's blocks are global positions")
    made = made.whole(["feature", "value"], "attention works on entire heads")
    pairs = math.prod(query.shape[:3]) * key.shape[2]
    return made.costing(2 * pairs * (key.shape[3] + value.shape[3]))


@rule("torch_attn::_varlen_attn")
def packed_attention(call: Bound) -> Rule:
    """Attention over packed sequences of any lengths: heads (grouped too) are free."""
    query, key, value = call.query, call.key, call.value
    if key.ndim != 3 or len(call.op.results) != 3:
        raise NoRule("a paged cache")
    groups = product(("kv_head", key.shape[1]))
    heads = product(("kv_head", key.shape[1]), ("head", query.shape[1] // key.shape[1]))
    operands: dict[Operand, list[Dim]] = {
        query: ["query", heads, "feature"],
        key: ["key", groups, "feature"],
        value: ["key", groups, "value"],
    }
    log_sum, state = call.op.results[1:]
    if log_sum.shape != (query.shape[1], query.shape[0]):
        raise NoRule("another layout of the log-sum-exp")
    results = ["query", heads, "value"], [heads, "query"], [None] * state.ndim
    made = dataclasses.replace(call.rule(operands, *results, because=_OWN), scratch=frozenset({2}))
    made = made.whole(["query", "key"], "the borders of the sequences are global positions")
    made = made.whole(["feature", "value"], "attention works on entire heads")
    pairs = query.shape[0] * query.shape[1] * min(call.max_k, key.shape[0])
    return made.costing(2 * pairs * (key.shape[2] + value.shape[2]))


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
