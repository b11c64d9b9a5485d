"""From a call's strategy to what each rank calls: the operator, a kernel, or simpler calls."""

import functools
from collections.abc import Container, Sequence

import torch

from hp_explore.capture.record import record
from hp_explore.graph.program import Call, Operand, Program
from hp_explore.graph.pytree import substitute
from hp_explore.inference.solver.reasons import call_reason, expansion_reason
from hp_explore.inference.solver.strategy import Strategy, factor_splits
from hp_explore.inference.steps import Compute, Exchange, ShardedValue
from hp_explore.layout import Layout
from hp_explore.layout.split import ways
from hp_explore.rules.per_rank import Communication, LocalCall
from hp_explore.rules.rule import Implementation, Rule, Splits


def compute_step(
    call: Call,
    strategy: Strategy,
    operands: tuple[ShardedValue, ...],
    results: tuple[ShardedValue, ...],
    stage: int | None = None,
    part_of: Call | None = None,
) -> Compute:
    return Compute(
        call,
        local_call(strategy),
        operands,
        results,
        call.region,
        expansion_reason(part_of) if part_of else call_reason(strategy),
        split=strategy.split_axes,
        passed=strategy.passed,
        idle=strategy.idle,
        has_rule=strategy.rule.known,
        part_of=part_of,
        stage=stage,
    )


def exchange_step(step: Compute, implementation: Implementation, strategy: Strategy) -> Exchange:
    together = _communication(implementation, strategy)
    fields = {name: getattr(step, name) for name in Compute.__match_args__}
    fields |= {"local": together.then or together.call, "why": together.why}
    return Exchange(**fields, implementation=implementation, communication=together)


@functools.lru_cache(maxsize=1024)
def _communication(implementation: Implementation, strategy: Strategy) -> Communication:
    layouts = strategy.operands, strategy.results
    assert implementation.communication is not None
    return implementation.communication(Splits(strategy.splits, *layouts, strategy.rule.op))


@functools.lru_cache(maxsize=16384)
def local_call(strategy: Strategy) -> LocalCall:
    rule, op, local = strategy.rule, strategy.rule.op, None
    layouts = strategy.operands + strategy.results
    if rule.adapt and any(ways(layout.split_axes) > 1 for layout in layouts):
        local = rule.adapt(Splits(strategy.splits, strategy.operands, strategy.results, op))
    return local or LocalCall(op.fn, op.args, op.kwargs)


def needs_expansion(rule: Rule, layouts: Sequence[Layout]) -> bool:
    return rule.expansion is not None and splits_any(rule, rule.expansion.factors, layouts)


def splits_any(rule: Rule, factors: Container[str], layouts: Sequence[Layout]) -> bool:
    """Whether operands in these layouts have one of the rule's `factors` split."""
    return any(
        factor in factors and ways(split) > 1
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
    return record(expanded, tuple(stand_ins), {})
