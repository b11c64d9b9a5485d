"""Where shared moves and sends stand among the modules."""

from collections import defaultdict

from hp_explore.graph.program import Region
from hp_explore.inference.steps import Enter, Local, Move, Send, Step, makes, reads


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
    entered: dict[Region, int] = {}
    available: dict[Local, int] = {}  # The first step after which it could be had.
    moved: set[Local] = set()
    for index, step in enumerate(steps):
        if isinstance(step, Enter):
            entered[step.region] = index
        elif isinstance(step, Move):
            available[step.target] = max(available.get(local, 0) for local in reads(step))
            moved.add(step.target)
        else:
            available.update(dict.fromkeys(makes(step), index))
    starts = {stage: region for region, stage in stage_starts.items()}
    for step in steps if starts else ():
        if isinstance(step, Send):
            available[step.target] = entered[starts[step.target.stage or 0]]
        elif isinstance(step, Move):
            border = entered[starts[step.stage]] if step.stage else 0
            available[step.target] = max(border, *(available.get(at, 0) for at in reads(step)))

    users: dict[Local, list[Region]] = defaultdict(list)
    lifted: dict[int, list[Step]] = defaultdict(list)  # Before which step, last first.
    kept: list[Step] = []
    for index in reversed(range(len(steps))):
        step, before = steps[index], index
        if isinstance(step, Send):
            start = starts[step.target.stage or 0]
            step.region, before = start.parent or start, entered[start]
        elif isinstance(step, Move):
            goal = step.region
            for region in users[step.target]:
                goal = common_region(goal, region)
            # In a pipeline the border is the start of a stage, which the move may just precede.
            earliest = available[step.target]
            while step.region is not goal and entered.get(step.region, -1) >= earliest:
                before, step.region = entered[step.region], step.region.parent or goal
        for local in reads(step):
            if local in moved:
                users[local].append(step.region)
        if before != index:
            lifted[before].append(step)
            continue
        kept.append(step)
        kept += sorted(lifted.pop(index, ()), key=lambda each: isinstance(each, Send))
    return kept[::-1]
