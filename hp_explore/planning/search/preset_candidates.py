"""Tries the presets: they are candidates, and show layouts that the search would miss."""

import functools
from collections.abc import Sequence
from typing import Any

from hp_explore.errors import ExploreError
from hp_explore.plan import Plan
from hp_explore.planning.presets import preset, without_warnings
from hp_explore.planning.search.assignments import Assignment
from hp_explore.planning.search.candidates import Candidate, Candidates
from hp_explore.planning.search.solution_pins import overlaid

# Up to this many calls, presets are quick enough to try every one.
SMALL_PROGRAM = 600
_SHARE_OF_TIME = 0.6


def try_presets(
    candidates: Candidates, assignments: Sequence[Assignment], pins: Plan | None, most: int
) -> None:
    """Add presets as candidates: all for a small program, and else the `most` likeliest."""
    if len(candidates.program.calls) <= SMALL_PROGRAM:
        _try_all(candidates, assignments, pins)
    else:
        _try_likeliest(candidates, assignments, pins, most)


def _try_all(candidates: Candidates, assignments: Sequence[Assignment], pins: Plan | None) -> None:
    add, plain = functools.partial(_try, candidates, pins), []
    for done, each in enumerate(assignments):
        candidates.report(0.3 * done / len(assignments), "Trying presets")
        for sequence in (False, True) if "tensor" in each.roles else (False,):
            if not candidates.has_time(_SHARE_OF_TIME) or not (added := add(each, sequence, 0)):
                break
            plain.append((each, sequence, added.cost))
    for each, sequence, cost in sorted(plain, key=lambda entry: entry[2].seconds):
        # ZeRO sends no less, and speeds up nothing but the optimizer.
        update = max(each.seconds for each in cost.simulation.updates)
        if _has_replicas(each) and cost.seconds - update <= candidates.seconds_to_beat:
            for zero in (1, 2, 3):
                if candidates.has_time(_SHARE_OF_TIME):
                    add(each, sequence, zero)


def _try_likeliest(
    candidates: Candidates, assignments: Sequence[Assignment], pins: Plan | None, most: int
) -> None:
    add, tried = functools.partial(_try, candidates, pins), 0
    # Only these roles bring layouts other than a plain shard of one dimension: fused blocks,
    # routed tokens, and positions that are merged with the batch for a matmul.
    merges = any(call.op.name in ("addmm", "mm", "bmm") for call in candidates.program.calls)
    unseen = {"tensor", "expert", *(["context"] if merges else [])}
    stages = pins and pins.pipeline and pins.pipeline.axis
    for each in assignments:
        adds_layouts = each.roles.get("pipeline") == stages and not unseen.isdisjoint(each.roles)
        may_win = tried < most and each.rough_seconds < candidates.seconds_to_beat
        if not (adds_layouts or may_win):
            continue
        if not candidates.has_time(_SHARE_OF_TIME):
            return
        candidates.report(0.4 * tried / max(most, tried + 1), "Trying presets")
        zero = 2 * (_has_replicas(each) and candidates.settings.training)
        sequence = "tensor" in each.roles and "pipeline" in each.roles
        if add(each, sequence, zero) or (sequence and add(each, False, zero)):
            tried += 1
            unseen -= each.roles.keys() if adds_layouts else set()


def _try(
    candidates: Candidates, pins: Plan | None, assignment: Assignment, sequence: bool, zero: int
) -> Candidate | None:
    options: dict[str, Any] = {**assignment.roles, "sequence": sequence, "zero": zero}
    if pins and pins.pipeline:
        del options["pipeline"]
    given = ", ".join(f"{name}={option!r}" for name, option in options.items() if option)
    try:
        with without_warnings():
            plan = preset(candidates.program, assignment.mesh, **options)
        plan = overlaid(plan, pins, candidates.program) if pins else plan
        return candidates.add(plan, f"preset({given})")
    except ExploreError:
        return None  # This role does not suit the program, its sizes or the user's pins.


def _has_replicas(assignment: Assignment) -> bool:
    return "data" in assignment.roles or "context" in assignment.roles
