"""Compresses a pin for every name into the few patterns that a person would write."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import TypeVar

from hp_explore.plan.layer_numbers import fold_layers
from hp_explore.plan.patterns import escape, matching

T = TypeVar("T")

# A name split at its dots and colons, with the alternatives that may stand at each place.
Row = tuple[tuple[str, ...], ...]

_SEPARATOR = re.compile(r"([.:])")
_MOST_NAMES_IN_BRACES = 512
_MOST_CHARACTERS = 1500


def compress(pins: Mapping[str, T], universe: Iterable[str]) -> dict[str, T]:
    """Find a few readable patterns that, among the names in `universe`, resolve to `pins`."""
    names = dict.fromkeys([*universe, *pins])
    # Values need not be hashable; from here on each is its place in this list.
    values: list[T] = []
    pinned: dict[str, int] = {}
    repeats: dict[Row, list[str]] = defaultdict(list)
    for name in filter(pins.__contains__, names):
        if pins[name] not in values:
            values.append(pins[name])
        pinned[name] = values.index(pins[name])
        repeats[_row(fold_layers(escape(name), leading=True))].append(name)

    general: list[tuple[Row, int]] = []
    exceptions: list[tuple[Row, int]] = []
    for starred, members in repeats.items():
        usual, uses = Counter(pinned[name] for name in members).most_common(1)[0]
        if len(members) == 1 or (uses > 1 and matching(_pattern(starred), names) == members):
            general.append((starred if uses > 1 else _row(escape(members[0])), usual))
            members = [name for name in members if pinned[name] != usual]
        exceptions += [(_row(escape(name)), pinned[name]) for name in members]
    rows = _merged(general) + _merged(exceptions)
    return {_pattern(row): values[value] for row, value in rows}


def _row(pattern: str) -> Row:
    return tuple([(part,) for part in _SEPARATOR.split(pattern)])


def _merged(rows: list[tuple[Row, int]]) -> list[tuple[Row, int]]:
    """Join rows with one value that differ at one place: repeats first, then siblings."""
    places = range(0, max((len(row) for row, _ in rows), default=0), 2)
    for is_alternative in (str.isdigit, re.compile(r"[\w#]+").fullmatch):
        for place in reversed(places):
            joined: list[tuple[Row, int]] = []
            growing: dict[tuple[Row, Row, int], int] = {}
            for row, value in rows:
                if place < len(row) and all(map(is_alternative, row[place])):
                    before, after = row[:place], row[place + 1 :]
                    index = growing.get((before, after, value))
                    if index is not None:
                        wider = (*before, joined[index][0][place] + row[place], *after)
                        if _is_short(wider):
                            joined[index] = (wider, value)
                            continue
                    growing[before, after, value] = len(joined)
                joined.append((row, value))
            rows = joined
    return rows


def _is_short(row: Row) -> bool:
    characters = sum(len(part) + 1 for place in row for part in place)
    return math.prod(map(len, row)) <= _MOST_NAMES_IN_BRACES and characters <= _MOST_CHARACTERS


def _pattern(row: Row) -> str:
    return "".join(map(_braces, row))


def _braces(alternatives: tuple[str, ...]) -> str:
    """Write `{q,k}_proj` for q_proj and k_proj: the words that all share stand outside."""
    if len(alternatives) == 1:
        return alternatives[0]
    suffix = "".join(_shared_start([word[::-1] for word in alternatives])[::-1].partition("_")[1:])
    stems = [word.removesuffix(suffix) for word in alternatives]
    prefix = "".join(_shared_start(stems).rpartition("_")[:2])
    return f"{prefix}{{{','.join(stem.removeprefix(prefix) for stem in stems)}}}{suffix}"


def _shared_start(words: list[str]) -> str:
    columns = zip(*words, strict=False)
    return "".join(same[0] for same in takewhile(lambda column: len(set(column)) == 1, columns))
