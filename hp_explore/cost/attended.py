"""The share of its pairs of tokens that an attention call attends to: causal, or in a window."""

import functools

import torch

from hp_explore.capture.calls.materialize import compute
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.arguments import call_op
from hp_explore.graph.program import Call, Op, Value
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound
from hp_explore.rules.families.elementwise import elementwise
from hp_explore.rules.registry import built_in

FLEX, VARLEN, SDPA = (
    "block_sparse_attention",
    "torch_attn::_varlen_attn",
    "scaled_dot_product_attention",
)
_SAMPLED_ROWS = 32
_POINTWISE = ("where", "masked_fill", "add", "sub", "mul", "to", "bool", "contiguous")


@cached_analysis
def attended_shares(facts: ProgramFacts) -> dict[Call, float]:
    """The shares of the attention calls. A mask counts only as far as sizes alone decide it."""
    of_mask = functools.cache(functools.partial(_share_of_mask, facts))
    shares = {}
    for call in facts.calls:
        if call.op.name in (FLEX, VARLEN, SDPA) and rule_for(call.op).flops:
            mask = Bound(call.op).attn_mask if call.op.name == SDPA else None
            shares[call] = of_mask(call.operands[mask.index]) if mask else _share_of(call.op)
    return shares


@functools.lru_cache(maxsize=256)
def _share_of(op: Op) -> float:
    bound = Bound(op)
    if op.name == FLEX:  # The kernel computes every block that is not entirely masked.
        blocks = bound.block_mask
        counts = [
            each for each in (blocks.kv_num_blocks, blocks.full_kv_num_blocks) if each is not None
        ]
        return sum(int(each.sum()) for each in counts) / blocks.kv_indices.numel()
    if op.name == SDPA:
        return 1 / 2 if bound.is_causal else 1
    left, right = bound.window_size or (-1, -1)
    reaches = [
        1 if n < 0 else min(n / bound.max_k, 1) for n in (left, 0 if bound.is_causal else right)
    ]
    return max(sum(reach - reach**2 / 2 for reach in reaches), 1 / bound.max_k)


def _share_of_mask(facts: ProgramFacts, mask: Value) -> float:
    if mask.type.ndim < 2 or mask.type.requires_grad or 1 in mask.type.shape[-2:]:
        return 1
    queries = mask.type.shape[-2]
    count = min(queries, _SAMPLED_ROWS)
    rows = ((torch.arange(count, device="cpu") + 0.5) * queries / count).long()
    try:
        sample = _rows_of(facts, mask, rows)
    except Refusal:
        return 1
    if sample is None:
        return 1
    seen = sample if sample.dtype == torch.bool else sample > torch.finfo(sample.dtype).min / 2
    return max(seen.float().mean().item(), 1 / mask.type.shape[-1])


def _rows_of(facts: ProgramFacts, value: Value, rows: torch.Tensor) -> torch.Tensor | None:
    """These rows of a mask that is too large to make; None where the inputs may unmask any."""
    call, shape = value.producer, value.type.shape
    has_rows = len(shape) > 1 and shape[-2] > 1
    is_pointwise = call and (
        call.op.name in _POINTWISE or built_in().get(call.op.name) is elementwise
    )
    if call is None or not has_rows or not (is_pointwise or call.op.name == "expand"):
        if value in facts.from_inputs:
            return None
        whole = compute(value, "")
        return whole.index_select(-2, rows) if has_rows else whole
    operands = [_rows_of(facts, each, rows) for each in call.operands]
    known = [each for each in operands if each is not None]
    if call.op.name == "expand" or (call.op.name == "bitwise_and" and len(known) < 2):
        return next(iter(known), None)  # Padding only masks more.
    return call_op(call.op, known, "cpu")[0] if len(known) == len(operands) else None
