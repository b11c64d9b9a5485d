"""Searches for the batch sizes and sequence lengths that the generated code is right for.

Each sample logs the decisions that Python made by size, unsharded and on shards. If the code is
right at the corners of a range and they decided alike, every size inside takes the same path. If
they did not, the range is divided where the first decision flips, and each part is checked.
"""

import bisect
import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hp_explore.capture.state.tracked import Decision, rounds

# On a rank: the least size tried, and the largest unless eight times the traced one is more.
ENDS = {"batch": (1, 256), "sequence": (2, 8192)}
_MOST_SPLITS = 16
_DOES: dict[object, str] = {
    None: "turns it into a plain Python number",
    rounds: "rounds a quotient of it",
}
_EQUALITIES = (operator.eq, operator.ne)

Sizes = dict[str, int]
Ranges = dict[str, range]
Sample = Callable[[Sizes], Sequence[Decision] | None]  # None where the code does not hold.


class _Flip(NamedTuple):
    """The first decision that is not the same at two sizes."""

    decision: Decision
    share: float | None  # How far from the first to the second it flips; None if repeatedly.


class SizeRanges:
    def __init__(self, traced: Sizes, sample: Sample, devices: int, steps: Sizes) -> None:
        self.traced, self.devices, self.steps = traced, devices, steps
        self._at = sample
        self._reasons: dict[str, Decision] = {}
        self._splits_left = 0

    def widest(self) -> Ranges:
        """The widest ranges found: of both sizes at once where that holds, else of each."""
        full = {name: self._widest(name, self.steps[name]) for name in self.traced}
        if held := full and self._held_from_above(full):
            return held
        found = {name: each for name in self.traced if len(each := self._range(name)) > 1}
        return (
            found if len(found) < 2 else self._held_from_above(found) or dict([*found.items()][:1])
        )

    def _held_from_above(self, box: Ranges) -> Ranges:
        """`box` if it holds, if need be without its least sizes; or else nothing."""
        if self.hold(box):
            return box
        # For one row or a handful of tokens, inference may choose otherwise.
        if len(box) > 1 and self._at({name: each[0] for name, each in box.items()}) is None:
            for lows in ((1, 4), (1, 16), (2, 16), (2, 256)):
                larger = {
                    name: each[bisect.bisect_left(each, min(low, self.traced[name])) :]
                    for low, (name, each) in zip(lows, box.items(), strict=True)
                }
                if self.hold(larger):
                    return larger
        return {}

    def holds_inside(self, ranges: Ranges) -> bool:
        """Tries sizes that lie on no line through the ends and the traced ones."""
        shares = dict(zip(ranges, (0.37, 0.61), strict=False))
        inside = {name: each[int(len(each) * shares[name])] for name, each in ranges.items()}
        return self._at(self.traced | inside) is not None

    def why_fixed(self, ranges: Ranges) -> str:
        return "".join(
            f"The {name} size is fixed because of {os.path.basename(x.file)}:{x.line}, which "
            f"{_DOES.get(x.test, 'branches on it')}. "
            for name, x in self._reasons.items()
            if name not in ranges
        )

    def hold(self, ranges: Ranges) -> bool:
        self._splits_left = _MOST_SPLITS
        return self._hold({name: range(n, n + 1) for name, n in self.traced.items()} | ranges)

    def _hold(self, box: Ranges) -> bool:
        least, most = ({name: each[end] for name, each in box.items()} for end in (0, -1))
        if (first := self._at(least)) is None or (last := self._at(most)) is None:
            return False
        if _ends_suffice(first, last):
            return True
        slanted = []
        for name in (name for name in box if len(box[name]) > 1):
            flips, edges = [], []
            for corner in (least, most):
                ends = [self._at(corner | {name: box[name][end]}) for end in (0, -1)]
                if ends[0] is None or ends[1] is None:
                    return False
                flips.append(_first_flip(ends[0], ends[1], len(box[name]) - 1))
                edges.append({n: range(x, x + 1) for n, x in corner.items()} | {name: box[name]})
            for flip in filter(None, flips):
                self._reasons.setdefault(name, flip.decision)
                if flip.share is None:
                    return False
            if flips[0] and flips[1] and flips[0].share == flips[1].share:
                if len(box[name]) > 2:
                    return self._parts_hold(box, name, flips[0])
            elif any(flips):
                # It flips along a curve, as a limit on batch times sequence does. Each side of
                # that reaches the edges, but the curve itself may not.
                for flip in filter(None, flips):
                    if flip.decision.test in _EQUALITIES and len(box[name]) > 2:
                        return self._parts_hold(box, name, flip)
                slanted += edges
        return all(map(self._hold, slanted))

    def _parts_hold(self, box: Ranges, name: str, flip: _Flip) -> bool:
        self._splits_left -= 1
        if flip.share is None or self._splits_left < 0:
            return False
        sizes = box[name]
        at = min(max(math.floor(flip.share * (len(sizes) - 1) + 1e-9), 0), len(sizes) - 2) + 1
        return all(self._hold(box | {name: part}) for part in (sizes[:at], sizes[at:]))

    def _widest(self, name: str, step: int) -> range:
        least, most = ENDS[name]
        most = max(most, 8 * self.traced[name]) // step * step
        # The top is an odd number of steps, which shows code that needs a multiple of something.
        top = most if most // step % 2 else most + step
        return range(min(-(-least // step) * step, self.traced[name]), top + 1, step)

    def _range(self, name: str) -> range:
        size = self.traced[name]

        def holds(low: int, top: int, step: int) -> bool:
            return self.hold({name: range(low, top + 1, step)})

        least = self.steps[name]
        steps = dict.fromkeys((least, math.lcm(least, math.gcd(size, self.devices)), size))
        step = next((n for n in steps if holds(size, size + n, n)), None)
        if step is None:
            return range(size, size + 1)
        widest = self._widest(name, step)
        low = widest[0]
        while low < size and not holds(low, size, step):
            low = min(2 * low, size)
        # Limits in models, such as a table of positions, are mostly powers of two.
        tops = [step << n for n in range(64) if size + step < step << n < widest[-1] - step]
        tops = [size + step, *tops, widest[-1]]
        if not holds(size, tops[-1], step):
            del tops[bisect.bisect(tops, False, 1, key=lambda top: not holds(size, top, step)) :]
        return range(low, tops[-1] + 1, step)


def _ends_suffice(first: Sequence[Decision], last: Sequence[Decision]) -> bool:
    """Whether the smallest and the largest sizes, having decided alike, cover all between.

    They do where a size that never falls is compared with a constant, or with its equal.
    """

    def is_simple(one: Decision, other: Decision) -> bool:
        has_constant = one.left == other.left or one.right == other.right
        is_constant = one.left == other.left and one.right == other.right
        is_level = one.left - one.right == other.left - other.right
        is_steady = one.grows and (has_constant or is_level)
        return one.divisions == other.divisions and (is_constant or is_steady)

    return all(map(is_simple, first, last)) and _first_flip(first, last, 1) is None


def _first_flip(first: Sequence[Decision], last: Sequence[Decision], steps: int) -> _Flip | None:
    """The first decision that differs between two samples, which are `steps` steps apart."""
    for one, other in zip(first, last, strict=False):
        if one[:3] != other[:3] or len(one.divisions) != len(other.divisions):
            return _Flip(one, 0.5)
        # A remainder must be the same at each step, as it is for multiples of the divisor.
        for (a, b), (c, d) in zip(one.divisions, other.divisions, strict=True):
            if b != d or (c - a) % (b * steps):
                return _Flip(one, None)
        start, end = one.left - one.right, other.left - other.right
        if one.test is None:
            if start != end:
                return _Flip(one, None)
        elif one.test(start, 0) != one.test(end, 0) or (
            one.test in _EQUALITIES and start * end < 0
        ):
            return _Flip(one, start / (start - end) if math.isfinite(start - end) else 0.5)
    longer = max(first, last, key=len)
    return _Flip(longer[-1], 0.5) if len(first) != len(last) else None
