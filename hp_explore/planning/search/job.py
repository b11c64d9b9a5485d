"""What a search is asked, and its first part: the best standard plans, estimated in full."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from hp_explore.cost.calibration import MEMORY_ROOM
from hp_explore.cost.hardware import HardwareSpec
from hp_explore.cost.settings import settings_for
from hp_explore.errors import ExploreError
from hp_explore.graph.program import Program
from hp_explore.inference import RankProgram
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.plan.plan import pinned_layouts
from hp_explore.planning.search.assignments import Assignments
from hp_explore.planning.search.candidates import Candidates
from hp_explore.planning.search.guesses import Guesses
from hp_explore.planning.search.optimise import FEW_CALLS
from hp_explore.planning.search.profiles import Profiles
from hp_explore.planning.search.solution_pins import overlaid
from hp_explore.planning.search.standard_plans import Choices, Predicted, StandardPlans
from hp_explore.planning.standard.limits import LIMITS, layout_reasons, reasons
from hp_explore.planning.standard.recognise import recognise
from hp_explore.planning.standard.record import StandardPlan
from hp_explore.rules.from_plans import as_planned

# Up to this many calls estimates are quick, and latencies make predictions rough.
SMALL_PROGRAM = 600
_ROUGHNESS = 1.15
# So many calls are estimated in all, in a number of plans within these bounds.
_CALLS_ESTIMATED, _FEWEST_ESTIMATES, _MOST_ESTIMATES = 18_000, 3, 8
_WORTH_A_TRY = 0.995  # Of the best time so far.
_SLOWEST_ALTERNATIVE = 1.5
_LOWER_LIMITS = (0.85, 0.5)
_MOST_CORRECTION = 0.95  # Of the limit, for predictions of memory that were too low.


def family(standard: StandardPlan) -> object:
    """Plans of one family are no alternatives to each other: they differ only in details."""
    roles = ("pipeline", "tensor", "context", "expert")
    return *map(standard.degree, roles), standard.zero == 3


class Job:
    def __init__(
        self,
        program: Program,
        hardware: HardwareSpec,
        pins: Plan | None = None,
        *,
        recompute: bool | str | Sequence[str] | None = None,
        precision: Any = None,
        loss_chunks: int | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of an estimate."""
        given = {"recompute": recompute, "precision": precision, "loss_chunks": loss_chunks}
        given = {name: value for name, value in given.items() if value is not None}
        step = (pins or Plan(Mesh(dp=1))).replace(**given)
        self.program, self.rules = as_planned(program, step), step.rules
        self.step, self.has_pins = step.replace(rules=None), pins is not None
        self.pins_layouts = any(pinned_layouts(self.step))
        self.recompute = step.recompute if step.recompute or "recompute" in given else None
        self.settings = settings_for(self.program, hardware, **options).under(self.program, step)
        self.limits = LIMITS.get(self.settings.trainer.name, LIMITS["torch"])
        self.is_small = len(program.calls) <= SMALL_PROGRAM

    @functools.cached_property
    def profiles(self) -> Profiles:
        return Profiles(self.program, self.settings, self.step)

    @functools.cached_property
    def _guesses(self) -> Guesses:
        return Guesses(self.profiles)

    @functools.cached_property
    def _assignments(self) -> Assignments:
        return Assignments(self.program, self.settings.hardware, len(self.profiles.units))

    def memory_limit(self, memory: float | None) -> float:
        """The user's limit, or else the device's memory less room for the estimate's error."""
        return memory or self.settings.hardware.memory * (1 - MEMORY_ROOM)

    def assignments(self, where: Mesh | int) -> list[StandardPlan]:
        if not isinstance(where, Mesh):
            return list(self._assignments.on_devices(where, self.limits))
        stages = self.step.pipeline and self.step.pipeline.axis
        found = self._assignments.on_mesh(where, pinned=self.pins_layouts or bool(stages))
        if stages and where.shape[stages] > 1:
            return [each for each in found if each.pipeline == stages]
        sharded = {axis.name for _, layout in pinned_layouts(self.step) for axis in layout.axes}
        return [each for each in found if each.pipeline not in sharded]

    def standard_plans(self, where: Mesh | int, limit: float) -> StandardPlans:
        step = self.step
        count = step.microbatches if step.microbatches > 1 or step.pipeline else None
        choices = Choices(self.limits, self.recompute, count, step.pipeline, isinstance(where, int))
        return StandardPlans(self._guesses, choices, limit, self.assignments(where))

    def add_standard(
        self, candidates: Candidates, where: Mesh | int, share: float = 1, alternatives: bool = True
    ) -> None:
        """Estimate the plans that could be the best, and then the best of some other families."""
        run = functools.partial(self._add_within, candidates, where, share)
        any_predicted = run(candidates.limit, alternatives)
        if self.is_small and any(
            each.cost.total_memory > candidates.limit / 2 for each in candidates
        ):
            run(_ROUGHNESS * candidates.limit, False)
        # If all that should have fitted did not, the predictions of memory are too low here.
        for lower in _LOWER_LIMITS:
            if any_predicted and candidates.seconds_to_beat == math.inf:
                any_predicted = run(lower * candidates.limit, False)

    def _add_within(
        self, candidates: Candidates, where: Mesh | int, share: float, limit: float, others: bool
    ) -> bool:
        """Go by predictions within `limit` bytes. Returns whether there were any."""
        plans, most = self.standard_plans(where, limit), self._most_estimates
        families, mispredicted, tried, too_large = set[object](), set[object](), 0, 0
        known, to_beat = {each.standard for each in candidates}, candidates.seconds_to_beat

        def kind(standard: StandardPlan) -> object:
            return self.profiles.layout_key(standard), standard.degree("pipeline")

        def is_wanted(found: Predicted) -> bool:
            if found.memory > plans.limit:  # Only to say how near to fitting a plan comes.
                return to_beat == math.inf and too_large < 2
            if to_beat < math.inf and kind(found.standard) in mispredicted:
                return False
            if found.seconds < to_beat * (_ROUGHNESS if self.is_small else _WORTH_A_TRY):
                return True
            is_new = others and tried < most and family(found.standard) not in families
            return is_new and found.seconds < _SLOWEST_ALTERNATIVE * to_beat

        has_time = functools.partial(candidates.has_time, share)
        while tried < 2 * most and (found := plans.best(is_wanted, has_time)):
            standard, tried = found.standard, tried + 1
            done = share * min(1, tried / (most + 1)) * others
            candidates.report(done, f"Estimating {standard.words()}")
            too_large += found.memory > plans.limit
            if standard in known or not self._add(candidates, standard):
                continue
            known.add(standard)
            to_beat, cost = candidates.seconds_to_beat, candidates[-1].cost
            if not self.is_small and cost.seconds > _ROUGHNESS * found.seconds:
                mispredicted.add(kind(standard))
            if cost.total_memory <= candidates.limit:
                families.add(family(standard))
            elif not self.is_small and not self.pins_layouts:
                share_predicted = max(found.memory / cost.total_memory, _MOST_CORRECTION)
                plans.limit = min(plans.limit, candidates.limit * share_predicted)
        return tried > too_large

    @property
    def _most_estimates(self) -> int:
        calls = len(self.program.calls)
        if calls <= FEW_CALLS and self.limits.any_layouts:
            return 2  # The integer program goes through all its layouts.
        return min(max(_CALLS_ESTIMATED // (calls or 1), _FEWEST_ESTIMATES), _MOST_ESTIMATES)

    def _add(self, candidates: Candidates, standard: StandardPlan) -> bool:
        try:
            plan = self.with_pins(standard.plan_for(self.program))
            candidate = candidates.estimate(plan, standard.words())
        except ExploreError:
            return False  # A role does not suit the program, its sizes or the user's pins.
        if self.pins_layouts and self.refusal(candidate.ranks):
            return False
        candidates.append(candidate._replace(standard=standard))
        return True

    def with_pins(self, plan: Plan) -> Plan:
        if not self.has_pins:
            return plan
        merged = overlaid(plan, self.step, self.program)
        return merged.replace(microbatches=plan.microbatches, recompute=plan.recompute)

    def refusal(self, ranks: RankProgram) -> list[str]:
        """Say why the trainer cannot run a plan."""
        if self.limits.any_layouts:
            return []
        standard, differences = recognise(ranks)
        return differences + reasons(self.limits, standard, self.program)

    def why_none(self, where: Mesh | int) -> list[str]:
        """Say why the trainer cannot run the simplest plan that uses these devices."""
        simplest = StandardPlan.of_degrees(data=where if isinstance(where, int) else where.size)
        found = self.assignments(where) if isinstance(where, Mesh) else []
        plans = [each._replace(sequence=bool(each.tensor)) for each in found or [simplest]]
        return min(
            (list(layout_reasons(self.limits, each, self.program)) for each in plans), key=len
        )

    def presets(self, base: Plan) -> Iterator[Plan]:
        """Yield data parallelism and presets with more than plain shards, under `base`.

        Those have fused blocks, routed tokens, or positions that a matmul merges with the batch.
        """
        merges = any(call.op.name in ("addmm", "mm", "bmm") for call in self.program.calls)
        roles = ("tensor", "expert", *["context"] * merges)
        stages = base.pipeline and base.pipeline.axis
        found = [each for each in self.assignments(base.mesh) if each.pipeline == stages]
        chosen = [max(found, key=lambda each: each.replicas)] if found else []
        shown = set[object]()
        for each in sorted(found, key=lambda each: (bool(each.replicate), -len(each.roles))):
            named = each.roles.items()
            own = {(role, self.is_small and name) for role, name in named if role in roles}
            if not own <= shown:
                sequences = {bool(each.tensor), bool(each.tensor) and not self.is_small}
                chosen += [each._replace(sequence=sequence) for sequence in sorted(sequences)]
            shown |= own
        for standard in dict.fromkeys(chosen):
            with contextlib.suppress(ExploreError):
                plan = standard._replace(pipeline=None).plan_for(self.program)
                yield overlaid(plan, base, self.program)
