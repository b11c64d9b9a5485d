"""Follows the tokens of an attention call back through the graph, to how they were put together."""

import itertools

from hp_explore.graph.program import Value
from hp_explore.planning.presets.dataflow import Dataflow
from hp_explore.rules import rule_for
from hp_explore.rules.rule import Sections

Dim = tuple[Value, int]


class JoinedSequences:
    """The lengths of the sequences that are joined along a dimension, such as text and image."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self._found: dict[Dim, tuple[int, ...]] = {}

    def lengths(self, value: Value, dim: int) -> tuple[int, ...]:
        path = [(value, dim)]
        while path[-1] not in self._found and len(earlier := self._made_from(*path[-1])) == 1:
            path += earlier
        if (last := path[-1]) not in self._found:
            parts = [self.lengths(*each) for each in self._made_from(*last)]
            self._found[last] = tuple(itertools.chain(*parts)) or (value.type.shape[dim],)
        self._found |= dict.fromkeys(path, self._found[last])
        return self._found[last]

    def _made_from(self, value: Value, dim: int) -> list[Dim]:
        """The one dimension of an operand that this is, or the several that it joins."""
        if (call := value.producer) is None or call.bodies:
            return []
        rule, size = rule_for(call.op), value.type.shape[dim]
        made = rule.results[call.results.index(value)][dim]
        factor = made.factor if isinstance(made, Sections) else made
        found = [
            (operand, dims.index(factor))
            for operand, dims in zip(call.operands, rule.operands, strict=True)
            if factor is not None and factor in dims
        ]
        if isinstance(made, Sections):
            return [(operand, at) for operand, at in found if operand.type.shape[at]]
        whole = [(operand, at) for operand, at in found if operand.type.shape[at] == size]
        return [each for each in whole if each[0] in self.flow.activations][:1]
