"""Propagates pins backwards, so that each call's strategy is chosen with them in mind."""

import functools
from collections.abc import Collection

from hp_explore.graph.program import Value
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.solver.strategy import may_pass, producing
from hp_explore.layout import Layout
from hp_explore.rules import Rule, rule_for


def wanted_layouts(facts: ProgramFacts, pins: ResolvedPins) -> dict[Value, Layout]:
    """For the values that lead straight to a pin, the layout that would meet it for free."""
    wanted = {facts.program.outputs[name]: pin.layout for name, pin in pins.outputs.items()}
    for pinned in (*pins.entering.values(), *reversed(pins.leaving.values()), pins.values):
        wanted.update({value: pin.layout for value, pin in pinned.items()})
    queue = list(wanted)
    while queue:
        value = queue.pop()
        call = value.producer
        if call is None or len(call.results) != 1:
            continue
        for index, layout in _through(rule_for(call.op), wanted[value]):
            operand = call.operands[index]
            if operand not in wanted and facts.uses.get(operand) == 1:
                wanted[operand] = layout
                queue.append(operand)
    return wanted


def terms_of_sums(facts: ProgramFacts, wanted: Collection[Value]) -> set[Value]:
    """The wanted values that reach a sum of several linearly, so one reduction could serve all."""
    terms: set[Value] = set()
    for value in wanted:  # Each comes before the operands that are wanted for it.
        if (call := value.producer) is None:
            continue
        rule = rule_for(call.op)
        for group in rule.linear_in:
            operands = {call.operands[index] for index in group.operands}
            own = [each for each in operands if each in wanted and facts.uses.get(each) == 1]
            if (len(own) > 1 or (own and value in terms)) and may_pass(rule, "sum", group):
                terms.update(own)
    return terms


@functools.lru_cache(maxsize=4096)
def _through(rule: Rule, wanted: Layout) -> tuple[tuple[int, Layout], ...]:
    """The operands that the call only reshapes or maps element by element, and their layouts."""
    if not rule.known or rule.reductions or wanted.partials:
        return ()
    op = rule.op
    replicated = [Layout.replicated(wanted.mesh, operand.ndim) for operand in op.operands]
    strategy = producing(rule, 0, wanted, replicated)
    if strategy is None or strategy.results[0] != wanted:
        return ()
    return tuple(
        (operand.index, layout)
        for operand, layout in zip(op.operands, strategy.operands, strict=True)
        if operand.numel == op.results[0].numel and operand.index not in rule.shape_only
    )
