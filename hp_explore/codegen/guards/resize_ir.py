"""Reuses a per-rank program's layouts at other sizes, where inference might choose others."""

from dataclasses import replace
from typing import Any

from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.graph.program import Program
from hp_explore.graph.walk import regions_in
from hp_explore.inference.solver.localise import compute_step, needs_expansion
from hp_explore.inference.solver.strategy import Strategy, factor_splits, may_pass, realise
from hp_explore.inference.steps import (
    Compute,
    Enter,
    Leave,
    RankProgram,
    Reshard,
    ShardedValue,
    Step,
)
from hp_explore.layout import Mesh, Route, Split, route
from hp_explore.rules import rule_for
from hp_explore.rules.from_plans import with_rules
from hp_explore.rules.rule import Rule


def can_be_resized(ranks: RankProgram) -> bool:
    """Not if it has guards, branches, stages or expert dispatch."""
    return not ranks.pipeline and all(
        isinstance(step, Enter | Leave)
        or (isinstance(step, Compute) and step.results)
        or (isinstance(step, Reshard) and not step.offsets)
        for step in ranks.steps
    )


def resize_ir(ranks: RankProgram, program: Program) -> RankProgram:
    """`ranks` for a program that makes the same calls at other sizes, if the rules allow it."""
    return _Resizer(ranks, with_rules(program, ranks.plan.rules)).resized()


class _Resizer:
    def __init__(self, ranks: RankProgram, program: Program) -> None:
        self.ranks, self.program, old = ranks, program, ranks.program
        before, after = (_parts(each) for each in (old, program))
        if [getattr(x, "op", x).name for x in before] != [getattr(x, "op", x).name for x in after]:
            raise Rejected("it makes other calls")
        self.counterparts: dict[Any, Any] = dict(zip(before, after, strict=True))
        for call in old.calls:
            if [x.ndim for x in call.op.results] != [
                x.ndim for x in self.counterparts[call].op.results
            ]:
                raise Rejected("its results have other dimensions")
            if [self.counterparts.get(value) for value in call.operands] != [
                *self.counterparts[call].operands
            ]:
                raise Rejected("its calls take other operands")

    def resized(self) -> RankProgram:
        ranks, program = self.ranks, self.program
        sources = {
            self.counterpart(value): replace(source, local=self.local(source.local))
            for value, source in ranks.sources.items()
        }
        outputs = tuple(map(self.local, ranks.outputs))
        if [local.value for local in outputs] != list(program.outputs.values()):
            raise Rejected("it returns other values")
        updates = {
            self.counterpart(value): self.local(last) for value, last in ranks.updates.items()
        }
        steps = [self.step(step) for step in ranks.steps]
        return replace(
            ranks, program=program, sources=sources, steps=steps, outputs=outputs, updates=updates
        )

    def counterpart(self, part: Any) -> Any:
        if part not in self.counterparts:
            raise Rejected("it has steps that are not calls of the program")
        return self.counterparts[part]

    def local(self, local: ShardedValue) -> ShardedValue:
        if local not in self.counterparts:
            self.counterparts[local] = replace(local, value=self.counterpart(local.value))
            local.layout.check(self.counterparts[local].value.type.shape)
        return self.counterparts[local]

    def step(self, step: Step) -> Step:
        region = self.counterpart(step.region)
        if isinstance(step, Enter | Leave):
            return replace(step, region=region)
        if isinstance(step, Compute):
            return self.compute(step)
        assert isinstance(step, Reshard)
        source, target = self.local(step.source), self.local(step.target)

        def rerouted(hops: Route) -> Route:
            return hops and route(hops[0].source, hops[-1].target, source.value.type.shape)

        step = replace(step, source=source, target=target, region=region)
        return replace(step, forward=rerouted(step.forward), backward=rerouted(step.backward))

    def compute(self, step: Compute) -> Compute:
        call = self.counterpart(step.call)
        if (strategy := _same_strategy(rule_for(call.op), step, self.ranks.mesh)) is None:
            raise Rejected(f"the layouts do not suit {call.op.name} at this size")
        operands, results = (tuple(map(self.local, x)) for x in (step.operands, step.results))
        return compute_step(call, strategy, operands, results)


def _same_strategy(rule: Rule, step: Compute, mesh: Mesh) -> Strategy | None:
    given, made = (tuple(local.layout for local in each) for each in (step.operands, step.results))
    tensors = (*rule.op.operands, *rule.op.results)
    splits: dict[str, Split] = {}
    described = zip(rule.operands + rule.results, tensors, given + made, strict=True)
    for index, each in enumerate(described):
        splits |= factor_splits(*each) if index not in rule.shape_only else {}
    passes = {
        axis: (reduction, group)
        for axis, reduction in step.passed
        for group in rule.linear_in
        if may_pass(rule, reduction, group)
        if all((axis, reduction) in given[index].partials for index in group.operands)
    }
    if needs_expansion(rule, given) or not all(factor in rule.splittable for factor in splits):
        return None
    if (strategy := realise(rule, mesh, splits, passes, given)) is None:
        return None
    is_same = (strategy.operands, strategy.results) == (given, made)
    return strategy if is_same and set(strategy.split_axes) == set(step.split) else None


def _parts(program: Program) -> list[Any]:
    made = [value for call in program.calls for value in call.results]
    return [*regions_in(program.root), *program.sources, *program.calls, *made]
