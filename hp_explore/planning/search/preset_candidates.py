"""Trying the presets: they are candidates, and show layouts that the search would miss."""

from collections.abc import Sequence
from typing import Any

from hp_explore.errors import ExploreError
from hp_explore.plan import Plan
from hp_explore.planning.presets import preset
from hp_explore.planning.search.assignments import Assignment
from hp_explore.planning.search.candidates import Candidate, Candidates
from hp_explore.planning.search.solution_pins import overlaid

# Up to this many calls, presets are quick enough to try every one.
SMALL_PROGRAM = 600
_SHARE_OF_TIME = 0.6


def try_presets(
    candidates: Candidates, assignments: Sequence[Assignment], pins: Plan | None, most: int
) -> None:
    """Of a large program, only the `most` likeliest assignments are tried."""
    loop = _PresetLoop(candidates, pins)
    if len(candidates.program.calls) <= SMALL_PROGRAM:
        loop.every_one(assignments)
    else:
        loop.likeliest(assignments, most)


class _PresetLoop:
    def __init__(self, candidates: Candidates, pins: Plan | None) -> None:
        self.candidates, self.pins = candidates, pins

    def every_one(self, assignments: Sequence[Assignment]) -> None:
        candidates, plain = self.candidates, []
        for done, each in enumerate(assignments):
            candidates.report(0.3 * done / len(assignments), "Trying presets")
            for sequence in (False, True) if "tensor" in each.roles else (False,):
                if not candidates.has_time(_SHARE_OF_TIME) or not (
                    candidate := self._try(each, sequence)
                ):
                    break
                plain.append((each, sequence, candidate))
        for each, sequence, candidate in sorted(plain, key=lambda entry: entry[2].cost.seconds):
            # ZeRO sends no less, and speeds up nothing but the optimizer.
            update = sum(e.seconds for e in candidate.cost.timeline() if e.phase == "optimizer")
            if (
                _has_replicas(each)
                and candidate.cost.seconds - update <= candidates.seconds_to_beat
            ):
                for zero in (1, 2, 3):
                    if candidates.has_time(_SHARE_OF_TIME):
                        self._try(each, sequence, zero)

    def likeliest(self, assignments: Sequence[Assignment], most: int) -> None:
        candidates, tried = self.candidates, 0
        # Only these roles bring layouts other than a plain split of one dimension: fused blocks,
        # routed tokens, and positions that are merged with the batch for a product of matrices.
        merges = any(call.op.name in ("addmm", "mm", "bmm") for call in candidates.program.calls)
        unseen = {"tensor", "expert", *(["context"] if merges else [])}
        stages = self.pins and self.pins.pipeline and self.pins.pipeline.axis
        for each in assignments:
            instructive = each.roles.get("pipeline") == stages and not unseen.isdisjoint(each.roles)
            hopeful = tried < most and each.rough_seconds < candidates.seconds_to_beat
            if not (instructive or hopeful):
                continue
            if not candidates.has_time(_SHARE_OF_TIME):
                return
            candidates.report(0.4 * tried / max(most, tried + 1), "Trying presets")
            zero = 2 * (_has_replicas(each) and candidates.settings.training)
            sequence = "tensor" in each.roles and "pipeline" in each.roles
            candidate = self._try(each, sequence, zero) or (
                sequence and self._try(each, False, zero)
            )
            if candidate:
                tried += 1
                unseen -= each.roles.keys() if instructive else set()

    def _try(self, assignment: Assignment, sequence: bool, zero: int = 0) -> Candidate | None:
        options: dict[str, Any] = {**assignment.roles, "sequence": sequence, "zero": zero}
        program, pins = self.candidates.program, self.pins
        if pins and pins.pipeline:
            del options["pipeline"]
        given = ", ".join(f"{name}={option!r}" for name, option in options.items() if option)
        try:
            plan = preset(program, assignment.mesh, **options)
            return self.candidates.add(
                overlaid(plan, pins, program) if pins else plan, f"preset({given})"
            )
        except ExploreError:
            return None  # This role does not suit the program, its sizes or the user's pins.


def _has_replicas(assignment: Assignment) -> bool:
    return "data" in assignment.roles or "context" in assignment.roles
