"""The data flow that presets read: who uses each value, and which calls multiply by a weight."""

from collections import defaultdict
from typing import NamedTuple

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.known_values import choices_of
from hp_explore.graph.program import Call, Value
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.rules import rule_for
from hp_explore.rules.rule import factors_in


class Projection(NamedTuple):
    """A call that multiplies an activation by a weight; both are indices of its operands."""

    call: Call
    activation: int
    weight: int
    inner: str  # The factor that it sums over.
    outer: str | None  # The factor of its output features.


class Dataflow:
    def __init__(self, facts: ProgramFacts) -> None:
        program = facts.program
        self.order = {call: index for index, call in enumerate(facts.calls)}
        self.activations = set(facts.from_inputs)
        self.users: dict[Value, list[Call]] = defaultdict(list)
        self.weights: set[Value] = {*program.params.values(), *program.constants.values()}
        self.projections: dict[Call, Projection] = {}
        self.attention: dict[Call, None] = {}  # Matmuls of activations with each other.
        for call in facts.calls:
            rule = rule_for(call.op)
            read = [v for index, v in enumerate(call.operands) if index not in rule.shape_only]
            for value in dict.fromkeys(read):
                self.users[value].append(call)
            if not call.bodies and (
                self.activations.isdisjoint(read) or self._picks_matrices(call)
            ):
                self.activations.difference_update(call.results)
                if not self.weights.isdisjoint(read):
                    self.weights.update(call.results)
            elif rule.expansion:
                continue
            elif rule.flops and (projection := self._projection(call)):
                self.projections[call] = projection
            elif rule.flops and sum(value in self.activations for value in read) > 1:
                self.attention[call] = None

    def consumers(self, call: Call) -> list[Call]:
        return [user for value in call.results for user in self.users[value]]

    def _picks_matrices(self, call: Call) -> bool:
        """As in `weights[experts]`, which gives each token its experts' weights."""
        if call.op.name not in ("getitem", "index_select") or len(call.operands) != 2:
            return False
        stack, ids = call.operands
        return stack in self.weights and stack.type.ndim > 1 and choices_of(ids) is not None

    def _projection(self, call: Call) -> Projection | None:
        rule = rule_for(call.op)
        factors = [factors_in(dims) for dims in rule.operands]
        # Of heads and their features, a weight has the heads first.
        for inner in dict.fromkeys(f for own in factors for f in own if f in rule.reductions):
            summed = [index for index, found in enumerate(factors) if inner in found]
            weights = [index for index in summed if call.operands[index] in self.weights]
            activations = [index for index in summed if call.operands[index] in self.activations]
            if len(weights) == len(activations) == 1 and inner in rule.splittable:
                made = factors_in(rule.results[0])
                own = [f for f in factors[weights[0]] if f not in factors[activations[0]]]
                outer = next((f for f in own if f in made and f in rule.splittable), None)
                return Projection(call, activations[0], weights[0], inner, outer)
        return None


@cached_analysis
def dataflow_of(facts: ProgramFacts) -> Dataflow:
    return Dataflow(facts)
