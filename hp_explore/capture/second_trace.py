"""Checks what a trace has assumed, by tracing again under the other assumption."""

import contextlib
from collections.abc import Callable
from typing import Any

from hp_explore.capture.calls.assumptions import Assumptions
from hp_explore.capture.calls.ragged import with_idle_experts
from hp_explore.capture.calls.shape_prop import shared_trials
from hp_explore.errors import TraceError
from hp_explore.graph.program import Program

Attempt = Callable[[Assumptions], Program]


def checked_trace(attempt: Attempt, may_coarsen: bool) -> Program:
    """A loop over very many chunks is traced with two. If they fold into one, so would all."""
    assumed = Assumptions(pieces=2 if may_coarsen else None)
    program = None
    try:
        program = attempt(assumed)
    except TraceError:
        if not assumed.coarse_splits:
            raise
    if program is None or (assumed.coarse_splits and not _folds(program, assumed, attempt)):
        program = attempt(assumed := Assumptions())
    for idle in (0, 1) if assumed.asked else ():
        skipping = attempt(other := Assumptions(assumed.pieces, idle, is_repeat=True))
        expected = with_idle_experts(program, assumed.asked, idle)
        if expected is None or expected != with_idle_experts(skipping, other.asked, idle):
            raise TraceError(
                f"{program.name} does something else for an expert that gets no rows than skip it, "
                "so one trace would not hold for other weights. Drop the test for no rows."
            )
    return program


def _folds(program: Program, assumed: Assumptions, attempt: Attempt) -> bool:
    if not set(program.calls).isdisjoint(assumed.coarse_splits):
        return False
    places, known = {call.spans[-1:] for call in assumed.coarse_splits}, shared_trials().folding
    if not places <= known:
        with contextlib.suppress(TraceError):  # The code may count its chunks.
            if _calls(attempt(Assumptions(pieces=3, is_repeat=True))) == _calls(program):
                known |= places
    program.folding_loops = frozenset(known)
    return places <= known


def _calls(program: Program) -> list[Any]:
    texts = {call.op: None for call in program.calls}
    described = {op: repr((op.name, op.args, op.kwargs)) for op in texts}
    return [described[call.op] for call in program.calls]
