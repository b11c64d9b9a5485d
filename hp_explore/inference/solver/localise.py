"""From a choice of layouts to the call that each rank makes."""

import functools
from collections.abc import Sequence

import torch

from hp_explore.capture import trace
from hp_explore.graph.program import Call, Operand, Program, Region
from hp_explore.graph.pytree import substitute
from hp_explore.inference.later import Later
from hp_explore.inference.solver.reasons import call_reason
from hp_explore.inference.solver.strategy import Strategy, factor_splits
from hp_explore.inference.steps import Compute, ShardedValue
from hp_explore.layout import Axis, Layout
from hp_explore.layout.layout import Partials
from hp_explore.layout.split import ways
from hp_explore.rules.per_rank import Extent, LocalCall
from hp_explore.rules.rule import Rule, Splits


def compute_step(
    call: Call,
    choice: Strategy,
    operands: tuple[ShardedValue, ...],
    results: tuple[ShardedValue, ...],
    region: Region,
    stage: int | None,
    part_of: Call | None = None,
) -> Compute:
    local, why, split, passed, idle = _facts(choice)
    known = choice.rule.known
    return Compute(
        call, local, operands, results, region, why, split, passed, idle, known, part_of, stage
    )


def local_call(choice: Strategy) -> LocalCall:
    return _facts(choice)[0]


@functools.lru_cache(maxsize=16384)
def _facts(
    choice: Strategy,
) -> tuple[LocalCall, Later[str], tuple[Axis, ...], Partials, tuple[Extent, ...]]:
    rule, op = choice.rule, choice.rule.op
    local = None
    if rule.adapt is not None and any(
        ways(layout.split_axes) > 1 for layout in choice.operands + choice.results
    ):
        local = rule.adapt(Splits(choice.splits, choice.operands, choice.results, op))
    local = local or LocalCall(op.fn, op.args, op.kwargs)
    return local, Later(call_reason, choice), choice.split_axes, choice.passed, choice.idle


def needs_expansion(rule: Rule, layouts: Sequence[Layout]) -> bool:
    if rule.expansion is None:
        return False
    return any(
        factor in rule.expansion.factors and ways(split) > 1
        for dims, operand, layout in zip(rule.operands, rule.op.operands, layouts, strict=True)
        for factor, split in factor_splits(dims, operand, layout).items()
    )


def expansion_of(rule: Rule) -> Program:
    """The simpler calls of a rule, recorded afresh: its inputs stand for the call's operands."""
    assert rule.expansion is not None
    calls = rule.expansion.calls

    def expanded(*tensors: torch.Tensor) -> object:
        args, kwargs = substitute(
            (calls.args, dict(calls.kwargs)),
            lambda leaf: tensors[leaf.index] if isinstance(leaf, Operand) else leaf,
        )
        with torch.set_grad_enabled(rule.op.grad_enabled):
            return calls.fn(*args, **kwargs)

    stand_ins = [
        torch.empty(each.shape, dtype=each.dtype, device="meta", requires_grad=each.requires_grad)
        for each in rule.op.operands
    ]
    return trace(expanded, tuple(stand_ins))
