"""Hoists each reshard out to the module around all its users, and each send to a stage's border."""

import functools
from collections import defaultdict

from hp_explore.graph.program import Region
from hp_explore.inference.passes.state import PassState
from hp_explore.inference.steps import Enter, Reshard, Send, ShardedValue, Step


def common_region(one: Region | None, other: Region) -> Region:
    """The innermost region around both. None stands for the root."""
    around = set()
    while one is not None:
        around.add(one)
        one = one.parent
    while other not in around and other.parent is not None:
        other = other.parent
    return other


def hoist(state: PassState) -> None:
    steps = state.ranks.steps
    entered = {step.region: index for index, step in enumerate(steps) if isinstance(step, Enter)}
    starts = {stage: region for region, stage in state.pins.stage_starts.items()}
    available = _available(steps, {stage: entered[region] for stage, region in starts.items()})
    users: dict[ShardedValue, list[Region]] = defaultdict(list)
    hoisted: dict[int, list[Step]] = defaultdict(list)  # Before which step, last first.
    kept: list[Step] = []
    for index, step in reversed(list(enumerate(steps))):
        before = index
        if isinstance(step, Send):
            start = starts[step.target.stage or 0]
            step.region, before = start.parent or start, entered[start]
        elif isinstance(step, Reshard):
            goal = functools.reduce(common_region, users[step.target], step.region)
            # In a pipeline the border is the start of a stage, which the reshard may just precede.
            while (
                step.region is not goal and entered.get(step.region, -1) >= available[step.target]
            ):
                before, step.region = entered[step.region], step.region.parent or goal
        for local in step.reads:
            users[local].append(step.region)
        (kept if before == index else hoisted[before]).append(step)
        if index in hoisted:
            kept += sorted(hoisted[index], key=lambda each: isinstance(each, Send))
    state.ranks.steps = kept[::-1]


def _available(steps: list[Step], borders: dict[int, int]) -> dict[ShardedValue, int]:
    """For each value that a step makes, the first step after which it could be had."""
    available: dict[ShardedValue, int] = {}
    for index, step in enumerate(steps):
        if isinstance(step, Reshard):
            border = borders[step.stage] if step.stage else 0
            available[step.target] = max(border, *(available.get(at, 0) for at in step.reads))
        elif isinstance(step, Send):
            available[step.target] = borders[step.target.stage or 0]
        else:
            available.update(dict.fromkeys(step.makes, index))
    return available
