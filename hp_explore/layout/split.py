"""How one tensor dimension is sharded: a sequence of mesh axes and blocks, outermost first."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

Coordinates = Mapping[str, int]


class Axis(NamedTuple):
    """A mesh axis, or the part of one that is `coordinate // stride % size`."""

    name: str
    size: int
    stride: int
    full_size: int

    def __str__(self) -> str:
        if self.size == self.full_size and self.stride == 1:
            return self.name
        divided = f"/{self.stride}" if self.stride > 1 else ""
        wrapped = f"%{self.size}" if self.stride * self.size < self.full_size else ""
        return self.name + divided + wrapped

    @property
    def is_part(self) -> bool:
        return self.size < self.full_size

    def position(self, at: Coordinates) -> int:
        return at[self.name] // self.stride % self.size

    def overlaps(self, other: "Axis") -> bool:
        """Whether a rank's position on one says anything about its position on the other."""
        if self.name != other.name:
            return False
        inner, outer = (self, other) if self.stride <= other.stride else (other, self)
        return self == other or outer.stride % (inner.stride * inner.size) != 0

    def cut(self, outer_size: int) -> tuple["Axis", "Axis"]:
        """The axis as an outer and an inner part."""
        inner_size = self.size // outer_size
        outer = self._replace(size=outer_size, stride=self.stride * inner_size)
        return outer, self._replace(size=inner_size)


class Blocks(NamedTuple):
    """Side-by-side blocks that later axes split one by one. No `sizes` means equal blocks."""

    number: int
    sizes: tuple[int, ...] = ()
    zigzag: bool = False  # Two halves; later axes deal out the second from its end, and evenly.

    def __str__(self) -> str:
        if self.zigzag:
            return "zigzag"
        return f"({'+'.join(map(str, self.sizes))})" if self.sizes else str(self.number)

    def lengths(self, total: int) -> tuple[int, ...]:
        return self.sizes or (total // self.number,) * self.number

    def fits(self, total: int) -> bool:
        return sum(self.sizes) == total if self.sizes else total % self.number == 0


Term = Axis | Blocks
Split = tuple[Term, ...]

ZIGZAG = Blocks(2, zigzag=True)


def split_text(split: Split) -> str:
    if ZIGZAG in split:
        at = split.index(ZIGZAG)
        return "*".join([*map(str, split[:at]), f"zigzag({split_text(split[at + 1 :])})"])
    return "*".join(map(str, split)) or "_"


def axes_of(split: Iterable[Term]) -> tuple[Axis, ...]:
    return tuple([term for term in split if isinstance(term, Axis)])


def ways(split: Iterable[Term]) -> int:
    """How many different pieces the ranks hold."""
    count = 1
    for term in split:
        if isinstance(term, Axis):
            count *= term.size
    return count


def piece_count(split: Iterable[Term]) -> int:
    """How many innermost pieces a dimension is cut into."""
    return math.prod(term.size if isinstance(term, Axis) else term.number for term in split)


def blocks_of(lengths: Iterable[int]) -> Blocks:
    sizes = tuple(length for length in lengths if length)
    return Blocks(len(sizes), sizes if len(set(sizes)) > 1 else ())


def tidy(split: Iterable[Term]) -> Split:
    """The same split without blocks that change nothing, and with nested equal blocks joined."""
    terms: list[Term] = []
    for term in split:
        if isinstance(term, Blocks):
            if term.number <= 1:
                continue
            last = terms[-1] if terms else None
            if isinstance(last, Blocks) and _are_equal(last) and _are_equal(term):
                terms[-1] = Blocks(last.number * term.number)
                continue
        terms.append(term)
    while terms and isinstance(terms[-1], Blocks):
        terms.pop()
    return tuple(terms)


def _are_equal(blocks: Blocks) -> bool:
    return not blocks.sizes and not blocks.zigzag


def _chunk_lengths(total: int, pieces: int) -> set[int]:
    step = -(-total // pieces)
    if step * pieces == total:
        return {step}
    full, rest = divmod(total, step)
    return {step, rest} | ({0} if full + 1 < pieces else set())


def piece_lengths(size: int, split: Split) -> set[int] | None:
    """Every length that an innermost piece has on some rank; None if blocks do not fit."""
    lengths = {size}
    if ZIGZAG in split and not is_even(size, split):
        return None
    for term in split:
        if isinstance(term, Axis):
            lengths = {piece for n in lengths for piece in _chunk_lengths(n, term.size)}
        elif all(term.fits(n) for n in lengths):
            lengths = {piece for n in lengths for piece in term.sizes or (n // term.number,)}
        else:
            return None
    return lengths


def is_even(size: int, split: Split) -> bool:
    """Whether every axis splits into equal pieces."""
    for term in split:
        if isinstance(term, Axis):
            if size % term.size:
                return False
            size //= term.size
        elif not term.fits(size):
            return False
        else:
            size = math.gcd(*term.sizes) if term.sizes else size // term.number
    return True


def in_equal_pieces(size: int, split: Split) -> bool:
    """Whether the split is even, and gives a rank one run or the two of a zigzag."""
    return is_even(size, split) and split[split[:1] == (ZIGZAG,) :] == axes_of(split)


def longest(size: int, split: Split) -> int:
    """The local length on the first rank, which no other rank exceeds."""
    copies = 1
    for index, term in enumerate(split):
        if isinstance(term, Axis):
            size = -(-size // term.size)
        elif term.sizes:
            return copies * sum(longest(n, split[index + 1 :]) for n in term.sizes)
        else:
            copies, size = copies * term.number, size // term.number
    return copies * size


def segments(size: int, split: Split, at: Coordinates) -> list[range]:
    """The runs of global indices that the rank at `at` holds, in local order."""
    held = [(range(size), False)]  # Each run, and whether it is dealt out from its end.
    for term in split:
        if isinstance(term, Axis):
            position, pieces = term.position(at), []
            for run, mirrored in held:
                step, place = -(-len(run) // term.size), position
                place = term.size - 1 - place if mirrored else place
                pieces.append((run[step * place : step * (place + 1)], mirrored))
            held = pieces
        else:
            held = [
                (run[start:stop], mirrored or (term.zigzag and start > 0))
                for run, mirrored in held
                for start, stop in itertools.pairwise(
                    itertools.accumulate(term.lengths(len(run)), initial=0)
                )
            ]
    return [run for run, _ in held if run]


def join_axes(axes: Iterable[Term]) -> Split:
    """Joins neighbouring parts of one axis. On a dimension, this is exact for even splits only."""
    terms: list[Term] = []
    for term in axes:
        last = terms[-1] if terms else None
        if (
            isinstance(term, Axis)
            and isinstance(last, Axis)
            and last.name == term.name
            and last.stride == term.stride * term.size
        ):
            terms[-1] = term._replace(size=last.size * term.size)
        else:
            terms.append(term)
    return tuple(terms)


def as_group(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """A set of axes in one fixed order, with the parts of an axis joined."""
    ordered = sorted(set(axes), key=lambda axis: (axis.name, -axis.stride))
    return axes_of(join_axes(ordered)) if ordered[1:] else tuple(ordered)


def cut_axes(terms: Iterable[Term], like: Iterable[Axis]) -> Split:
    """Divides axes where any of `like` begins or ends, so that parts compare one to one."""
    edges = {(axis.name, edge) for axis in like for edge in (axis.stride, axis.stride * axis.size)}
    result: list[Term] = []
    for term in terms:
        if isinstance(term, Axis):
            for name, edge in sorted(edges, reverse=True):
                top = term.stride * term.size
                inside = term.stride < edge < top and top % edge == 0 == edge % term.stride
                if name == term.name and inside:
                    outer, term = term.cut(top // edge)
                    result.append(outer)
        result.append(term)
    return tuple(result)


def without(axes: Iterable[Axis], removed: Iterable[Axis]) -> tuple[Axis, ...]:
    """What is left of `axes` once the parts in `removed` are taken out."""
    removed = tuple(removed)
    parts = axes_of(cut_axes(axes, removed))
    return tuple(part for part in parts if not any(map(part.overlaps, removed)))
