"""Holding a target's outcome against the unsharded answer."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from hp_explore.graph.program import Call, Program, Value
from hp_explore.inference.steps import RankProgram
from hp_explore.layout import Layout
from hp_explore.targets import rounding
from hp_explore.targets.compare import (
    Difference,
    difference,
    magnitudes,
    malformed,
    tolerance_of,
    typical_of,
)
from hp_explore.targets.job import Draw, Mismatch, Outcome
from hp_explore.targets.ranks import Shards
from hp_explore.targets.reductions import is_inexact
from hp_explore.targets.reference import Answer, Reference, Slot
from hp_explore.targets.shards import assemble

_NAMES_IN_A_NOTE = 3


@dataclass
class Verdict:
    max_error: float = 0.0
    mismatch: Mismatch | None = None
    in_backward: bool = False  # Whether the forward pass is right and a gradient wrong.
    notes: list[str] = field(default_factory=list)


class _Held(NamedTuple):
    slot: Slot
    what: str
    value: Value
    layout: Layout
    shards: Shards


def judge(
    rank_program: RankProgram, outcome: Outcome, reference: Reference, draws: Sequence[Draw]
) -> Verdict:
    program, verdict = rank_program.program, Verdict()
    answer = reference.answer(draws)
    second = _SecondOpinion(program, reference, draws, answer)
    unknown: list[str] = []
    for held in _everything(rank_program, outcome):
        want = answer.tensors[held.slot]
        if not answer.same_draws and any(call.op.random for call in _calls_behind(program, held)):
            unknown.append(held.what)
            found = _copies_agree(held, want)
        else:
            found = difference(held.shards, held.layout, want, tolerance_of(want.dtype))
            if found.why and is_inexact(want.dtype) and math.isfinite(found.error):
                found = second.difference(held, want) if verdict.mismatch is None else found
        verdict.max_error = max(verdict.max_error, found.error)
        if found.why and verdict.mismatch is None:
            verdict.mismatch = Mismatch(held.what, found.why, found.rank)
            verdict.in_backward = held.slot[0] == "gradient"
            if second.moves_as_far(held, found.error):
                verdict.notes.append(
                    "Rounding alone moves the unsharded answer as far, as it does at a tie or a "
                    "threshold, so the plan may yet be right. Try other inputs or a wider dtype."
                )
    verdict.notes += _notes_on_randomness(draws, answer, unknown)
    return verdict


def _everything(rank_program: RankProgram, outcome: Outcome) -> Iterator[_Held]:
    outputs = zip(rank_program.program.outputs, rank_program.outputs, outcome.outputs, strict=True)
    for index, (name, local, shards) in enumerate(outputs):
        yield _Held(("output", index), f"output {name}", local.value, local.layout, shards)
    for value, shards in outcome.updates.items():
        last = rank_program.updates[value]
        yield _Held(("update", value), f"the updated {value.name}", last.value, last.layout, shards)
    for value, shards in outcome.gradients.items():
        layout = outcome.gradient_layouts[value]
        yield _Held(("gradient", value), f"the gradient of {value.name}", value, layout, shards)


def _copies_agree(held: _Held, want: torch.Tensor) -> Difference:
    if found := malformed(held.shards, held.layout, want):
        return found
    first_copy = assemble(held.shards, held.layout, tuple(want.shape))
    found = difference(held.shards, held.layout, first_copy, tolerance_of(want.dtype))
    return found._replace(why=found.why.replace("the unsharded value", "another rank's copy"))


def _calls_behind(program: Program, held: _Held) -> list[Call]:
    """The calls that `held` may depend on, with those in their bodies."""
    waiting = list(program.calls) if held.slot[0] == "gradient" else [held.value.producer]
    found: dict[Call, None] = {}
    while waiting:
        if (call := waiting.pop()) is not None and call not in found:
            found[call] = None
            read = [*call.operands, *(value for body in call.bodies for value in body.results)]
            waiting += [value.producer for value in read]
    return list(found)


class _SecondOpinion:
    """For a tensor outside its dtype's tolerance: does rounding on the way explain it?"""

    def __init__(
        self, program: Program, reference: Reference, draws: Sequence[Draw], answer: Answer
    ) -> None:
        self.program, self.reference, self.draws = program, reference, draws
        self.answer = answer

    def difference(self, held: _Held, want: torch.Tensor) -> Difference:
        calls = _calls_behind(self.program, held)
        dtypes = {value.type.dtype for call in calls for value in (*call.operands, *call.results)}
        tolerance = max(map(tolerance_of, {want.dtype, *dtypes}))
        size = max(self._scale, float(magnitudes(want).clamp(max=1e30).max()))
        moved = self._moved.get(held.slot)
        slack = None if moved is None else rounding.slack(moved, tolerance, size)
        if slack is not None and not want.any():
            slack = slack.clamp(min=rounding.around_zero(want.dtype, self._scale))
        return difference(held.shards, held.layout, want, tolerance, slack)

    def moves_as_far(self, held: _Held, error: float) -> bool:
        """Whether a nudge alone changes the answer by about `error`, by flipping a comparison."""
        moved = self._moved.get(held.slot) if math.isfinite(error) else None
        return moved is not None and bool(moved.max() > error / 4)

    @functools.cached_property
    def _moved(self) -> dict[Slot, torch.Tensor]:
        trials = self.reference.nudged(self.draws, rounding.TRIALS)
        return rounding.largest_moves(self.answer.tensors, trials)

    @functools.cached_property
    def _scale(self) -> float:
        seen = (*self.answer.tensors.values(), *self.reference.tensors.values())
        return max(typical_of(t) for t in seen if is_inexact(t.dtype))


def _notes_on_randomness(
    draws: Sequence[Draw], answer: Answer, unknown: Sequence[str]
) -> list[str]:
    if unknown:
        more = len(unknown) - _NAMES_IN_A_NOTE
        names = ", ".join(unknown[:_NAMES_IN_A_NOTE]) + (f" and {more} more" if more > 0 else "")
        return [
            f"Not compared with the unsharded values, since the ranks' random numbers could not be "
            f"replayed there: {names}. Their shapes were checked, and that copies are equal."
        ]
    notes = []
    if draws and answer.same_draws:
        notes.append("The unsharded call was given the random numbers that the ranks drew.")
    if answer.adopted:
        notes.append(
            f"What {', '.join(sorted(answer.adopted))} draws depends on its operands. The ranks' "
            "draws were taken as they are, so their distribution was not compared."
        )
    return notes
