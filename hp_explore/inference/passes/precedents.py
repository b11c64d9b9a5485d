"""A shortcut through repeated layers: a call that is like an earlier one is run like it."""

from hp_explore.graph.program import Call, Value
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.passes.insert_reshards import ValueLayouts
from hp_explore.inference.steps import Compute, ShardedValue
from hp_explore.layout import Layout


class Precedents:
    """Only calls that took their operands as they were held count, so no move is ever skipped.

    Layouts are told apart by identity, which is quick; the steps keep them alive.
    """

    def __init__(
        self, survey: ProgramFacts, held: ValueLayouts, wanted: dict[Value, Layout]
    ) -> None:
        self.situations = survey.situations if len(survey.calls) > 1 else {}
        self.held, self.wanted = held, wanted
        self.known: dict[tuple[int, ...], Compute] = {}

    def key(self, call: Call, operands: tuple[ShardedValue, ...]) -> tuple[int, ...]:
        layouts = [id(local.layout) for local in operands]
        return (self.situations[call], *layouts, *map(id, map(self.wanted.get, call.results)))

    def follow(self, call: Call) -> bool:
        """Append the call's step, if there is a precedent for it."""
        held = self.held
        operands = tuple(map(held.home.__getitem__, call.operands))
        like, stage = self.known.get(self.key(call, operands)), held.stage
        if like is None:
            return False
        if stage is not None:
            operands = tuple([held.in_this_stage(value, call.region) for value in call.operands])
        if len(call.results) == 1:
            results: tuple[ShardedValue, ...] = (
                held.add(call.results[0], like.results[0].layout, stage),
            )
        else:
            made = zip(call.results, like.results, strict=True)
            results = tuple([held.add(value, local.layout, stage) for value, local in made])
        held.steps.append(
            Compute(
                call,
                like.local,
                operands,
                results,
                call.region,
                like.reason,
                like.split,
                like.passed,
                like.idle,
                like.has_rule,
                None,
                stage,
            )
        )
        return True

    def note(self, step: Compute, given: tuple[tuple[Layout, ...], ...]) -> None:
        """`given` has each operand's layouts before the call: its own, and any copies."""
        pairs = zip(given, step.operands, strict=True)
        if all(len(before) == 1 and before[0] is local.layout for before, local in pairs):
            self.known[self.key(step.call, step.operands)] = step
