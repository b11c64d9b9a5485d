"""Places the boxes of a directed graph in rows, top to bottom, with lanes for long edges."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

GAP = 10
ROW_GAP = 18
_LANE = 2
_SWEEPS = 6


class Link(NamedTuple):
    """From box `source`, `offset` right of its middle, to the later box `target`."""

    source: int
    offset: float
    target: int


@dataclass(eq=False)
class Slot:
    """A box, or a place where an edge passes a row. `x` is its middle and `y` its top."""

    width: float
    row: int
    x: float = 0
    y: float = 0
    above: list[tuple["Slot", float]] = field(default_factory=list)
    below: list[tuple["Slot", float]] = field(default_factory=list)


class Arrangement(NamedTuple):
    boxes: list[Slot]
    lanes: list[list[Slot]]  # For each link, where it passes the rows between its ends.
    row_heights: list[float]
    width: float
    height: float


def arrange(sizes: Sequence[tuple[float, float]], links: Sequence[Link]) -> Arrangement:
    depths = _depths(len(sizes), links)
    boxes = [Slot(width, row) for (width, _), row in zip(sizes, depths, strict=True)]
    passing: dict[tuple[int, float, int], Slot] = {}  # Edges from one place share a lane.
    lanes = []
    for source, offset, target in links:
        between = range(depths[source] + 1, depths[target])
        lane = [passing.setdefault((source, offset, row), Slot(_LANE, row)) for row in between]
        lanes.append(lane)
        for upper, lower in itertools.pairwise([boxes[source], *lane, boxes[target]]):
            shift = offset if upper is boxes[source] else 0
            if (upper, shift) not in lower.above:
                lower.above.append((upper, shift))
                upper.below.append((lower, -shift))

    slots = [*boxes, *passing.values()]
    rows: list[list[Slot]] = [[] for _ in range(max(depths) + 1)]
    heights = [0.0] * len(rows)
    for slot in slots:
        rows[slot.row].append(slot)
    for (_, height), row in zip(sizes, depths, strict=True):
        heights[row] = max(heights[row], height)
    _spread(rows)
    tops = list(itertools.accumulate((height + ROW_GAP for height in heights), initial=0.0))
    left = min(slot.x - slot.width / 2 for slot in slots)
    for slot in slots:
        slot.x, slot.y = slot.x - left, tops[slot.row]
    width = max(slot.x + slot.width / 2 for slot in slots)
    return Arrangement(boxes, lanes, heights, width, tops[-1] - ROW_GAP)


def _depths(count: int, links: Sequence[Link]) -> list[int]:
    """Each box stands under all that feed it; a lone chain from a source, just over its use."""
    feeds: list[set[int]] = [set() for _ in range(count)]
    fed: list[set[int]] = [set() for _ in range(count)]
    for source, _, target in links:
        feeds[source].add(target)
        fed[target].add(source)
    depths, is_chain = [0] * count, [True] * count
    for box in range(count):
        depths[box] = max((depths[source] + 1 for source in fed[box]), default=0)
        is_chain[box] = all(is_chain[source] and len(feeds[source]) == 1 for source in fed[box])
    for box in reversed(range(count)):
        if is_chain[box] and feeds[box]:
            depths[box] = min(depths[target] for target in feeds[box]) - 1
    return depths


def _spread(rows: list[list[Slot]]) -> None:
    """Sweep down and up, drawing each slot towards its neighbours in the row before."""
    for row in rows:
        _pack(row, [0.0] * len(row))
    for sweep in range(_SWEEPS + 1):
        downwards = sweep % 2 == 0
        for row in rows if downwards else reversed(rows):
            wishes = {slot: _wish(slot, downwards, settling=sweep >= _SWEEPS - 1) for slot in row}
            if sweep < _SWEEPS - 1:
                row.sort(key=lambda slot: round(wishes[slot], 3))
            _pack(row, [wishes[slot] for slot in row])


def _wish(slot: Slot, downwards: bool, settling: bool) -> float:
    near, far = (slot.above, slot.below) if downwards else (slot.below, slot.above)
    pulls = near or far
    if settling and slot.width == _LANE:
        pulls = [pull for pull in pulls if pull[0].width == _LANE] or near + far
    return statistics.fmean(other.x + shift for other, shift in pulls) if pulls else slot.x


def _pack(row: list[Slot], wishes: list[float]) -> None:
    """The least squares positions in this order without overlap, by pooling neighbours."""
    steps = ((one.width + other.width) / 2 + GAP for one, other in itertools.pairwise(row))
    offsets = list(itertools.accumulate(steps, initial=0.0))
    pools: list[list[float]] = []
    for wish, offset in zip(wishes, offsets, strict=False):
        pools.append([wish - offset])
        while len(pools) > 1 and statistics.fmean(pools[-2]) > statistics.fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    starts = [start for pool in pools for start in [statistics.fmean(pool)] * len(pool)]
    for slot, start, offset in zip(row, starts, offsets, strict=False):
        slot.x = start + offset
