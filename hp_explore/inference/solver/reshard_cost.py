"""What a move costs. The solver asks this far more often than it needs the move itself."""

from collections.abc import Sequence
from typing import Any

from hp_explore.layout import Axis, Layout, route
from hp_explore.layout.layout import is_plain
from hp_explore.layout.route import LATENCY_BYTES, price


def reshard_cost(source: Layout, target: Layout, shape: tuple[int, ...], itemsize: int) -> float:
    if source == target:
        return 0
    if is_plain(source) and is_plain(target):
        return plain_price(source.dims, target.dims, shape, itemsize)
    return price(route(source, target, shape), shape, itemsize)


def plain_price(source: Any, target: Any, shape: Sequence[int], itemsize: int) -> float:
    """The price of the route between two plain layouts' `dims`. It has at most one collective."""
    busy: tuple[Axis, ...] = sum(source, ())
    leaving: tuple[Axis, ...] = ()
    arriving: tuple[Axis, ...] = ()
    held = got = members = 1
    same_pieces = nested = True
    for size, now, wanted in zip(shape, source, target, strict=True):
        if not now and not wanted:
            held, got = held * size, got * size
            continue
        shared, count, most = 0, len(now), len(wanted)
        while shared < count and shared < most and now[shared] == wanted[shared]:
            shared += 1
        if shared == count:  # Slicing first is free.
            while shared < most and wanted[shared] not in busy:
                shared += 1
            now = wanted[:shared]
        elif shared < most:
            nested = False
        leaving, arriving = leaving + now[shared:], arriving + wanted[shared:]
        before = after = 1
        for axis in now:
            before *= axis.size
        for axis in wanted:
            after *= axis.size
        held, got = held * -(-size // before), got * -(-size // after)
        if now != wanted and (before != after or size % before):
            same_pieces = False
    if not leaving:
        return 0
    kept = 1
    for axis in leaving:
        members *= axis.size
        kept *= axis.size if axis in arriving else 1
    if not arriving:
        sent = got * (members - 1) / members
    elif same_pieces:
        sent = held
    elif nested and kept == members and len(arriving) == len(leaving):
        sent = held * (members - 1) / members
    else:
        sent = held * min(members - 1, max(1, members / kept))
    return LATENCY_BYTES + sent * itemsize
