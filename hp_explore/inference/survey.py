"""Facts about a program that hold under every plan, worked out once."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter

from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.inference.choice import may_pass
from hp_explore.inference.routing import Routing, find_routings
from hp_explore.inference.solver import Outlook
from hp_explore.rules.registry import registered, rule_for


class Survey:
    def __init__(self, program: Program) -> None:
        self._program = weakref.ref(program)
        self.rules = registered()
        self.calls: list[Call] = []  # With those in branches and loops.
        self.modules: dict[str, list[Region]] = {}  # Each module's calls, in order of the first.
        self.conditional: set[Region] = set()  # Modules that are called in a branch or loop.
        self.from_inputs: set[Value] = set(program.inputs.values())
        self.uses: Counter[Value] = Counter()
        self._visit(program.root.nodes, conditional=False)
        self.values = {value.name: value for call in self.calls for value in call.results}
        self.unused = self._unused()
        if self.unused:
            self.uses -= Counter(value for call in self.unused for value in set(call.operands))
        self.settling = self._settling()
        self.routings = {call: each for each in self._routings() for call in each.parts}

    @property
    def program(self) -> Program:
        program = self._program()
        assert program is not None
        return program

    def outlook(self, call: Call) -> Outlook:
        """What the rest of the program means for a call, whatever the plan."""
        values = list(enumerate(call.operands))
        stored = frozenset(index for index, value in values if value.is_stored)
        shared = (i for i, value in values if self.uses[value] > 1 and value in self.settling)
        return Outlook(
            settles=not self.settling.isdisjoint(call.results),
            may_invent=not any(map(self.uses.__contains__, call.results)),
            stored=stored,
            reduce_now=frozenset(shared) - stored,
        )

    @functools.cached_property
    def situations(self) -> dict[Call, int]:
        """A number for each ordinary call, shared by those with the same `Op` and outlook."""
        numbers: dict[object, int] = {}
        return {
            call: numbers.setdefault((call.op, self.outlook(call)), len(numbers))
            for call in self.calls
            if call.results and not (call.bodies or call in self.unused or call in self.routings)
        }

    def _visit(self, nodes: list[Call | Region], conditional: bool) -> None:
        for node in nodes:
            if isinstance(node, Region):
                self.modules.setdefault(node.name, []).append(node)
                if conditional:
                    self.conditional.add(node)
                self._visit(node.nodes, conditional)
                continue
            for body in node.bodies:
                self.from_inputs.update(body.arguments)
                self._visit(body.nodes, conditional=True)
                self.uses.update(body.results)
            self.calls.append(node)
            self.uses.update(set(node.operands))
            ignored = rule_for(node.op).shape_only
            read = [value for index, value in enumerate(node.operands) if index not in ignored]
            if node.bodies or not self.from_inputs.isdisjoint(read):
                self.from_inputs.update(node.results)

    def _unused(self) -> set[Call]:
        """Calls whose results nothing reads, such as `rows[0]` in `rows[0].numel()`."""
        needed = {*self.uses, *self.program.updates.values()}
        for region in itertools.chain([self.program.root], *self.modules.values()):
            needed.update(region.inputs.values(), region.outputs.values())
        pure = (call for call in self.calls if not call.op.random and not call.op.mutates)
        return {call for call in pure if call.results and needed.isdisjoint(call.results)}

    def _routings(self) -> list[Routing]:
        if not any("grouped_mm" in call.op.name for call in self.calls):
            return []
        users: dict[Value, list[Call]] = {}
        seen_outside = {*self.program.outputs.values(), *self.program.updates.values()}
        for call in self.calls:
            seen_outside.update(value for body in call.bodies for value in body.results)
            for value in call.operands:
                users.setdefault(value, []).append(call)
        found = list(find_routings(self.calls, users, seen_outside))
        # Two proofs that meet in one call say nothing of each other's order.
        claims = Counter(call for routing in found for call in routing.parts)
        return [routing for routing in found if all(claims[call] == 1 for call in routing.parts)]

    def _settling(self) -> set[Value]:
        """The values in which a pending sum could not stay pending to the end."""
        settling: set[Value] = set()
        for call in reversed(self.calls):
            if call in self.unused:
                continue
            rule = rule_for(call.op)
            passing = set(rule.shape_only)
            if settling.isdisjoint(call.results):
                for group in rule.linear_in:
                    if may_pass(rule, "sum", group):
                        passing |= group.operands
            settling.update(v for index, v in enumerate(call.operands) if index not in passing)
        return settling


_surveys: weakref.WeakKeyDictionary[Program, Survey] = weakref.WeakKeyDictionary()


def survey_of(program: Program) -> Survey:
    survey = _surveys.get(program)
    if survey is None or survey.rules != registered():
        survey = _surveys[program] = Survey(program)
    return survey
