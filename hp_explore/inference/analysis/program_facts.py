"""Facts about a program that hold under every plan, worked out once."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from hp_explore.graph.analysis_cache import Analyses, cached_analysis
from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.inference.analysis.moe_match import Routing, find_routings
from hp_explore.inference.solver.solve import PricingContext
from hp_explore.inference.solver.strategy import may_pass
from hp_explore.rules.registry import registered, rule_for

# The experts of a loop add to one tensor, and so share one reduction.
_ONE_OF_MANY_EXPERTS = 1e-3


class ProgramFacts:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.analyses = Analyses()  # Of what depends on the rules.
        self.calls: list[Call] = []  # With those in branches and loops.
        self.modules: dict[str, list[Region]] = {}  # Each module's calls, in order of the first.
        self.conditional: set[Region] = set()  # Modules that are called in a branch or loop.
        self.from_inputs: set[Value] = set(program.inputs.values())
        self.uses: dict[Value, int] = {}  # By how many calls, of the values that any reads.
        self._contexts: dict[Call, PricingContext] = {}
        self._visit(program.root.nodes, conditional=False)
        self.unused = self._unused(program)
        idle = Counter(value for call in self.unused for value in set(call.operands))
        self.uses = dict(Counter(self.uses) - idle)
        needed = (call for call in self.calls if call not in self.unused)
        self.read_for_shape = Counter(v for c in needed for v in set(c.operands) - set(_read_by(c)))
        self.needs_reducing = self._needs_reducing()
        self.least_bytes = self._least_bytes()
        self.routings = self._routings()
        self.padded = self._padded()

    @functools.cached_property
    def values(self) -> dict[str, Value]:
        return {value.name: value for call in self.calls for value in call.results}

    def context(self, call: Call) -> PricingContext:
        """What the rest of the program means for a call, whatever the plan."""
        if call not in self._contexts:
            self._contexts[call] = self._context(call)
        return self._contexts[call]

    def _context(self, call: Call) -> PricingContext:
        stored, shared = [], []
        for index, value in enumerate(call.operands):
            if value.is_stored:
                stored.append(index)
            elif self._readers(value) > 1 and value in self.needs_reducing:
                shared.append(index)
        later = not self.needs_reducing.isdisjoint(call.results)
        is_last = self.uses.keys().isdisjoint(call.results)
        share = 1.0
        if later and (least := self.least_bytes.get(call.results[0])) and not call.results[1:]:
            share = min(1, least / (_bytes(call.results[0]) or 1))
        if any(value.ragged is not None for value in (*call.operands, *call.results)):
            share = _ONE_OF_MANY_EXPERTS
        return PricingContext((), later, is_last, frozenset(stored), frozenset(shared), share)

    def _readers(self, value: Value) -> int:
        return self.uses.get(value, 0) - self.read_for_shape[value]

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
                self._count(body.results)
            self.calls.append(node)
            self._count(set(node.operands))
            if node.bodies or not self.from_inputs.isdisjoint(_read_by(node)):
                self.from_inputs.update(node.results)

    def _count(self, used: Iterable[Value]) -> None:
        for value in used:
            self.uses[value] = self.uses.get(value, 0) + 1

    def _unused(self, program: Program) -> set[Call]:
        """Calls whose results nothing reads, such as `rows[0]` in `rows[0].numel()`."""
        needed = {*self.uses, *program.updates.values()}
        for region in itertools.chain([program.root], *self.modules.values()):
            needed.update(region.inputs.values(), region.outputs.values())
        return {
            call
            for call in self.calls
            if needed.isdisjoint(call.results)
            if call.results and not call.op.random and not call.op.mutates
        }

    def _routings(self) -> dict[Call, Routing]:
        if not any(
            "grouped_mm" in call.op.name or call.op.name == "routed_rows" for call in self.calls
        ):
            return {}
        users: dict[Value, list[Call]] = {}
        seen_outside = {*self.program.outputs.values(), *self.program.updates.values()}
        for call in self.calls:
            seen_outside.update(value for body in call.bodies for value in body.results)
            for value in call.operands:
                users.setdefault(value, []).append(call)
        found = list(find_routings(self.calls, users, seen_outside))
        # Two proofs that meet in one call say nothing of each other's order.
        claims = Counter(call for routing in found for call in routing.parts)
        sure = [routing for routing in found if all(claims[call] == 1 for call in routing.parts)]
        return {call: routing for routing in sure for call in routing.parts}

    def _padded(self) -> dict[Call, Call]:
        """Each `pad` whose result only one call reads, in windows, and that call."""
        outside = {*self.program.outputs.values(), *self.program.updates.values()}
        return {
            pad: call
            for call in self.calls
            if call.operands and (pad := call.operands[0].producer) and pad.op.name == "pad"
            if self.uses.get(padded := call.operands[0]) == 1 and padded not in outside
            if rule_for(call.op).bare_windows and call.operands.count(padded) == 1
            if len(pad.operands) == 1 and call.region not in self.conditional
        }

    def _needs_reducing(self) -> set[Value]:
        """The values in which a partial sum could not stay partial to the end."""
        found: set[Value] = set()
        for call in reversed(self.calls):
            if call in self.unused:
                continue
            rule = rule_for(call.op)
            passing = set(rule.shape_only)
            if found.isdisjoint(call.results):
                for group in rule.linear_in:
                    if may_pass(rule, "sum", group):
                        passing |= group.operands
            found.update(v for index, v in enumerate(call.operands) if index not in passing)
        return found

    def _least_bytes(self) -> dict[Value, int]:
        """The smallest later tensor to which a partial sum could be carried, by its only users."""
        found: dict[Value, int] = {}
        for call in reversed(self.calls):
            if len(call.results) != 1 or call in self.unused or call.bodies:
                continue
            (result,), rule = call.results, rule_for(call.op)
            rule = next((x.rule for x in rule.implementations if x.rule.rounds_terms), rule)
            groups = (group for group in rule.linear_in if may_pass(rule, "sum", group))
            least = min(_bytes(result), found.get(result, _bytes(result)))
            for value in {call.operands[index] for group in groups for index in group.operands}:
                if self._readers(value) == 1 and not rule.flops:
                    found[value] = least
        return found


def _bytes(value: Value) -> int:
    return value.type.numel * value.type.dtype.itemsize


def _read_by(call: Call) -> Sequence[Value]:
    if not (ignored := rule_for(call.op).shape_only):
        return call.operands
    return [value for index, value in enumerate(call.operands) if index not in ignored]


def facts_of(program: Program) -> ProgramFacts:
    return _facts_under(program, registered())


@cached_analysis
def _facts_under(program: Program, registered_rules: object) -> ProgramFacts:
    """Finds the facts again when a user registers a rule, since they follow from the rules."""
    return ProgramFacts(program)
