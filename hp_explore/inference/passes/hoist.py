"""Where shared moves and sends stand among the modules."""

import functools
from collections import defaultdict

from hp_explore.graph.program import Region
from hp_explore.inference.steps import (
    Compute,
    Control,
    Enter,
    Leave,
    Reshard,
    Send,
    ShardedValue,
    Step,
)


def common_region(one: Region | None, other: Region) -> Region:
    """The innermost region around both. None stands for the root."""
    if one is other:
        return other
    around = set()
    while one is not None:
        around.add(one)
        one = one.parent
    while other not in around and other.parent is not None:
        other = other.parent
    return other


def place(steps: list[Step], stage_starts: dict[Region, int]) -> list[Step]:
    """Lift each move to the region around all its users, and each send to its stage's border."""
    moves = [step for step in steps if type(step) is Reshard]
    if not moves and not stage_starts:
        return steps
    entered = {step.region: index for index, step in enumerate(steps) if type(step) is Enter}
    starts = {stage: region for region, stage in stage_starts.items()}
    borders = {stage: entered[region] for stage, region in starts.items()}
    available = _available(steps, {local for move in moves for local in move.reads}, borders)

    users: dict[ShardedValue, list[Region]] = {move.target: [] for move in moves}
    moved = users.keys()
    lifted: dict[int, list[Step]] = defaultdict(list)  # Before which step, last first.
    kept: list[Step] = []
    for index in reversed(range(len(steps))):
        step, before = steps[index], index
        if type(step) is Enter or type(step) is Leave:
            kept.append(step)
            if index in lifted:
                kept += sorted(lifted[index], key=lambda each: isinstance(each, Send))
            continue
        if type(step) is Send:
            start = starts[step.target.stage or 0]
            step.region, before = start.parent or start, entered[start]
        elif type(step) is Reshard:
            goal = functools.reduce(common_region, users[step.target], step.region)
            # In a pipeline the border is the start of a stage, which the move may just precede.
            earliest = available[step.target]
            while step.region is not goal and entered.get(step.region, -1) >= earliest:
                before, step.region = entered[step.region], step.region.parent or goal
        for local in step.reads:
            if local in moved:
                users[local].append(step.region)
        (kept if before == index else lifted[before]).append(step)
    return kept[::-1]


def _available(
    steps: list[Step], moving: set[ShardedValue], borders: dict[int, int]
) -> dict[ShardedValue, int]:
    """For what moves read and make, the first step after which it could be had."""
    available: dict[ShardedValue, int] = {}
    for index, step in enumerate(steps):
        if type(step) is Compute or type(step) is Control:
            if not moving.isdisjoint(step.results):
                available.update(dict.fromkeys(step.results, index))
        elif type(step) is Reshard:
            border = borders[step.stage] if step.stage else 0
            available[step.target] = max(border, *(available.get(at, 0) for at in step.reads))
        elif type(step) is Send:
            available[step.target] = borders[step.target.stage or 0]
    return available
