"""Converts between a dimension's split and the splits of the factors that make it up.

`project` only proposes, so it may lose detail. `compose` decides what ranks hold and is exact.
"""

import itertools
import math
from collections.abc import Collection, Mapping

from hp_explore.layout.split import (
    ZIGZAG,
    Axis,
    Blocks,
    Split,
    Term,
    axes_of,
    blocks_of,
    is_even,
    join_axes,
    piece_lengths,
    tidy,
)
from hp_explore.rules.rule import Dim, Product, Section, Sections


def project(dim: Dim, size: int, split: Split) -> dict[str, Split]:
    """As much of `split` as the factors of `dim` can express."""
    if dim is None or not split:
        return {}
    if isinstance(dim, str):
        return {dim: split[1:] if isinstance(dim, Section) and _has_blocks(split) else split}
    if isinstance(dim, Sections):
        return {dim.factor: split[1:]} if _follows_sections(dim, size, split) else {}
    return {factor: own for factor, own in _project_product(dim, size, split).items() if own}


def compose(
    dim: Dim, size: int, splits: Mapping[str, Split], like: Split = (), edges: Collection[int] = ()
) -> Split | None:
    """The split of `dim` when its factors are split so; None if the notation cannot express it.

    Where several splits would do, `like` is preferred. Nested sections also break at `edges`.
    """
    if dim is None:
        return ()
    if isinstance(dim, Product):
        return _compose_product(dim, size, splits)
    if isinstance(dim, str):
        split = splits.get(dim, ())
        if split and edges and isinstance(dim, Section):
            split = _in_blocks(size, {edge - dim.start for edge in edges}, split)
        if len(split) < 2 or len(split) == len({t.name for t in split if isinstance(t, Axis)}):
            return split  # It has no blocks to fit, and no two parts of one axis to join.
        if piece_lengths(size, split) is None:
            return None
        return join_axes(split) if is_even(size, split) else split
    split = splits.get(dim.factor, ())
    if not split or len(axes_of(split)) + (split[0] == ZIGZAG) < len(split):
        return None if split else ()
    if like[1:] == split and _follows_sections(dim, size, like):
        return like
    split = _in_blocks(size, {*edges, *itertools.chain(*dim.spans)}, split)
    if piece_lengths(size, split) is None:
        return None
    return join_axes(split) if is_even(size, split) else split


def nested_edges(dim: Dim, size: int, split: Split, splits: Mapping[str, Split]) -> list[int]:
    """Where the blocks of a section, or of nested sections, begin and end in the joined tensor."""
    if isinstance(dim, Section):
        start, factor = dim.start, str(dim)
    elif isinstance(dim, Sections) and dim.nested and _follows_sections(dim, size, split):
        start, factor = 0, dim.factor
    else:
        return []
    if not _has_blocks(split) or split[1:] != splits.get(factor):
        return []
    return [start + edge for edge in _edges(size, split)]


def _has_blocks(split: Split) -> bool:
    return bool(split) and isinstance(split[0], Blocks) and not split[0].zigzag


def _edges(size: int, split: Split) -> list[int]:
    assert isinstance(split[0], Blocks)
    return list(itertools.accumulate(split[0].lengths(size), initial=0))


def _in_blocks(size: int, edges: set[int], split: Split) -> Split:
    inside = sorted({0, size, *(edge for edge in edges if 0 < edge < size)})
    return tidy((blocks_of(b - a for a, b in itertools.pairwise(inside)), *split))


def _follows_sections(dim: Sections, size: int, split: Split) -> bool:
    if not _has_blocks(split):
        return False
    edges, spans = _edges(size, split), [span for span in dim.spans if span[0] < span[1]]
    if dim.nested:
        return set(edges).issuperset(itertools.chain(*spans))
    return set(itertools.pairwise(edges)).issuperset(spans)


def _count(term: Term) -> int:
    return term.size if isinstance(term, Axis) else term.number


def _project_product(dim: Product, size: int, split: Split) -> dict[str, Split]:
    terms, found = list(split), {}
    even, minor = is_even(size, split), size
    for factor, room in dim.factors[:-1]:
        minor //= room
        taken: list[Term] = []
        sealed = False  # After unequal blocks, no split can reach the next factor.
        while terms and room > 1:
            term = terms.pop(0)
            if isinstance(term, Blocks) and term.sizes:
                sealed = True
                if any(length % minor for length in term.sizes):
                    break
                taken.append(blocks_of(length // minor for length in term.sizes))
                room = math.gcd(*term.sizes) // minor
                continue
            shared = math.gcd(room, _count(term))
            if shared < _count(term):
                if shared == 1 or (isinstance(term, Axis) and not even):
                    break
                inner: Term
                if isinstance(term, Axis):
                    term, inner = term.cut(shared)
                else:
                    term, inner = Blocks(shared), Blocks(term.number // shared)
                terms.insert(0, inner)
            taken.append(term)
            room //= shared
        found[factor] = tidy(taken)
        if room > 1 or sealed:
            return found
    found[dim.factors[-1][0]] = tidy(terms)
    return found


def _compose_product(dim: Product, size: int, splits: Mapping[str, Split]) -> Split | None:
    sharded = [index for index, (factor, _) in enumerate(dim.factors) if splits.get(factor)]
    if not sharded:
        return ()
    terms: list[Term] = []
    minor = size
    for index, (factor, room) in enumerate(dim.factors[: sharded[-1] + 1]):
        split = splits.get(factor, ())
        minor //= room
        # Uneven runs of `minor` elements are not where `torch.chunk` would split the dimension.
        if not (is_even(room, split) if minor > 1 else piece_lengths(room, split)):
            return None
        if ZIGZAG in split and index < sharded[-1]:
            return None  # It would mirror the later factors' axes too.
        for term in split:
            if isinstance(term, Blocks) and term.sizes:
                if index < sharded[-1]:
                    return None
                term = Blocks(term.number, tuple(length * minor for length in term.sizes))
            terms.append(term)
        terms.append(Blocks(room // math.prod(map(_count, split))))
    split = tidy(terms)
    return join_axes(split) if is_even(size, split) else split
