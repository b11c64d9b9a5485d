"""The same layouts for the same calls at other sizes, where inference might prefer others."""

import dataclasses
from typing import Any

from hp_explore.codegen.rehearsal import Unproved
from hp_explore.graph.program import Program
from hp_explore.graph.walk import regions_in
from hp_explore.inference.choice import producing
from hp_explore.inference.localise import compute_step
from hp_explore.inference.solver import Outlook, solve
from hp_explore.inference.steps import Compute, Enter, Leave, Local, Move, RankProgram, Step
from hp_explore.layout import Route, route
from hp_explore.rules import rule_for


def carried_over(ranks: RankProgram, program: Program) -> RankProgram:
    """`ranks` for a program that makes the same calls. Each call's rule must allow that."""
    return _Carrier(ranks, program).carried()


class _Carrier:
    def __init__(self, ranks: RankProgram, program: Program) -> None:
        self.ranks, self.program, old = ranks, program, ranks.program
        before, after = (_parts(each) for each in (old, program))
        if [getattr(x, "op", x).name for x in before] != [getattr(x, "op", x).name for x in after]:
            raise Unproved("it makes other calls")
        self.twins: dict[Any, Any] = dict(zip(before, after, strict=True))
        for call in old.calls:
            if [self.twins.get(value) for value in call.operands] != [*self.twins[call].operands]:
                raise Unproved("its calls take other operands")

    def carried(self) -> RankProgram:
        ranks = self.ranks
        sources = {
            self.twin(value): dataclasses.replace(source, local=self.local(source.local))
            for value, source in ranks.sources.items()
        }
        outputs = tuple(map(self.local, ranks.outputs))
        if [local.value for local in outputs] != list(self.program.outputs.values()):
            raise Unproved("it returns other values")
        updates = {self.twin(value): self.local(last) for value, last in ranks.updates.items()}
        steps = [self.step(step) for step in ranks.steps]
        return RankProgram(self.program, ranks.plan, sources, steps, outputs, updates)

    def twin(self, part: Any) -> Any:
        if part not in self.twins:
            raise Unproved("it has steps that are not calls of the program")
        return self.twins[part]

    def local(self, local: Local) -> Local:
        if local not in self.twins:
            self.twins[local] = dataclasses.replace(local, value=self.twin(local.value))
            local.layout.check(self.twins[local].value.type.shape)
        return self.twins[local]

    def step(self, step: Step) -> Step:
        region = self.twin(step.region)
        if isinstance(step, Enter | Leave):
            return type(step)(region, step.layouts)
        if isinstance(step, Compute) and step.results:
            return self.compute(step)
        if not isinstance(step, Move):
            raise Unproved("it has guards, branches or stages")
        source, target = self.local(step.source), self.local(step.target)

        def again(hops: Route) -> Route:
            return hops and route(hops[0].source, hops[-1].target, source.value.type.shape)

        there, back = again(step.forward), again(step.backward)
        return Move(source, target, there, region, step.cause, back, step.regather)

    def compute(self, step: Compute) -> Compute:
        call = self.twin(step.call)
        rule, given = rule_for(call.op), tuple(local.layout for local in step.operands)
        wanted = tuple(local.layout for local in step.results)
        found = solve(rule, self.ranks.mesh, tuple((x,) for x in given), Outlook(may_invent=False))
        choice = found if found.results == wanted else producing(rule, 0, wanted[0], list(given))
        planned = (given, wanted, step.split, step.passed)
        if (
            not choice
            or (choice.operands, choice.results, choice.split_axes, choice.passed) != planned
        ):
            raise Unproved(f"the layouts do not suit {call.op.name} at this size")
        operands, results = (tuple(map(self.local, x)) for x in (step.operands, step.results))
        return compute_step(call, choice, operands, results, self.twin(step.region), None)


def _parts(program: Program) -> list[Any]:
    made = [value for call in program.calls for value in call.results]
    return [*regions_in(program.root), *program.sources, *program.calls, *made]
