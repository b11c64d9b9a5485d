"""Pipeline stages: runs of consecutive layers, balanced by their FLOPs."""

import bisect
import itertools
from collections import Counter

from hp_explore.errors import LayoutError
from hp_explore.graph.program import Region
from hp_explore.layout import Axis, Mesh
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.rules import rule_for

# With this many microbatches for each stage, the bubble is under a fifth of the step.
MICROBATCHES_PER_STAGE = 4


def split_into_stages(draft: DraftPlan, axis: Axis, virtual_stages: int) -> tuple[str, ...]:
    """Name the first module of each stage after the first."""
    work = _work(draft)
    units = _units(draft, work, axis, virtual_stages)
    starts = balanced_starts([work[unit] for unit in units], axis.size, virtual_stages)
    return tuple(units[at].name for at in starts)


def stage_units(draft: DraftPlan) -> list[str]:
    """Name the modules at which a stage may start without cutting a layer."""
    work = _work(draft)
    return [unit.name for unit in _units(draft, work, Mesh(pp=1).axis("pp"), 0)]


def balanced_starts(work: list[int], ranks: int, virtual_stages: int) -> list[int]:
    """Number the unit at which each stage after the first starts."""
    starts = _balanced(work, ranks * virtual_stages)
    return _level_ranks(work, starts, ranks) if virtual_stages > 1 else starts


def _work(draft: DraftPlan) -> Counter[Region]:
    """Count the FLOPs in each module, with those of its submodules."""
    work: Counter[Region] = Counter()
    for call in draft.facts.calls:
        flops = rule_for(call.op).flops
        region: Region | None = call.region
        while flops and region is not None:
            work[region] += flops
            region = region.parent
    return work


def _units(draft: DraftPlan, work: Counter[Region], axis: Axis, virtual: int) -> list[Region]:
    """List the modules at which a stage may start: layers, or their parts if those are too few."""

    def children(region: Region) -> list[Region]:
        return [node for node in region.nodes if isinstance(node, Region) and work[node]]

    def holds_layers(region: Region) -> bool:
        kinds = Counter(type(child.callee) for child in children(region) if children(child))
        return max(kinds.values(), default=0) > 1 or any(map(holds_layers, children(region)))

    def layers(region: Region) -> list[Region]:
        parts = (layers(child) if holds_layers(child) else [child] for child in children(region))
        return list(itertools.chain(*parts))

    units = layers(draft.program.root)
    while True:
        # A stage is named by its first module, so only a module's first call can start one.
        named = [unit for unit in units if draft.facts.modules[unit.name][0] is unit]
        if len(named) >= axis.size * virtual:
            return named
        finer = [part for unit in units for part in children(unit) or [unit]]
        if finer == units:
            raise _too_few(draft.program.name, len(named), axis, virtual)
        units = finer


def _too_few(model: str, modules: int, axis: Axis, virtual: int) -> LayoutError:
    stages = f"{axis.name}={axis.size}"
    stages += f" × virtual_stages={virtual} = {axis.size * virtual}" if virtual > 1 else ""
    if modules >= 2 * axis.size:
        advice = f"Use virtual_stages={modules // axis.size} or less."
    elif modules >= axis.size:
        advice = "Use schedule='1f1b', without virtual stages."
    elif modules > 1:
        advice = f"Use {axis.name}={modules} or less{', without virtual stages' * (virtual > 1)}."
    else:
        advice = "Use no pipeline."
    return LayoutError(
        f"Cannot split {model} into {stages} stages: only {modules} of its modules multiply "
        f"matrices. {advice}"
    )


def _balanced(work: list[int], stages: int) -> list[int]:
    """Choose where each stage after the first starts, so that the largest sum is least."""
    done = [0, *itertools.accumulate(work)]

    def fits(limit: int) -> bool:
        end = 0
        for _ in range(stages):
            end = bisect.bisect_right(done, done[end] + limit) - 1
        return end == len(work)

    low, high = max(work), done[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle + 1, high)
    # Filling each stage to the limit would starve the last: stay near equal shares within it.
    starts: list[int] = []
    earliest = [len(work)]
    for _ in range(stages - 1):
        earliest.insert(0, bisect.bisect_left(done, done[earliest[0]] - low))
    for stage in range(1, stages):
        before = starts[-1] if starts else 0
        latest = min(bisect.bisect_right(done, done[before] + low) - 1, len(work) - stages + stage)
        allowed = range(max(before + 1, earliest[stage - 1]), latest + 1)
        share = done[-1] * stage / stages
        starts.append(min(allowed, key=lambda at: abs(done[at] - share)))
    return starts


def _level_ranks(work: list[int], starts: list[int], ranks: int) -> list[int]:
    """Hand units from the busiest rank to the idlest, while the largest stage does not grow."""
    done = [0, *itertools.accumulate(work)]

    def loads(counts: list[int]) -> tuple[int, list[int]]:
        borders = [done[at] for at in itertools.accumulate(counts, initial=0)]
        stages = [end - start for start, end in itertools.pairwise(borders)]
        return max(stages), [sum(stages[rank::ranks]) for rank in range(ranks)]

    def badness(counts: list[int]) -> tuple[int, list[int]]:
        largest, totals = loads(counts)
        return largest, sorted(totals, reverse=True)

    counts = [end - start for start, end in itertools.pairwise([0, *starts, len(work)])]
    while True:
        totals = loads(counts)[1]
        busiest, idlest = totals.index(max(totals)), totals.index(min(totals))
        trials = (
            [count - (stage == giver) + (stage == taker) for stage, count in enumerate(counts)]
            for giver in range(busiest, len(counts), ranks)
            for taker in range(idlest, len(counts), ranks)
            if counts[giver] > 1
        )
        if (better := min([counts, *trials], key=badness)) is counts:
            return list(itertools.accumulate(counts))[:-1]
        counts = better
