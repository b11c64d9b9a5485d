"""Decides `test`, `[` and `[[`. The answer is None where it depends on files or commands."""

import fnmatch
import operator
import re
from collections.abc import Iterable, Iterator

from hp_explore.importers.shell.unknown import unknown_in

_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def negated(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


def any_of(truths: Iterable[bool | None]) -> bool | None:
    found = set(truths)
    return True if True in found else None if None in found else False


def all_of(truths: Iterable[bool | None]) -> bool | None:
    return negated(any_of(map(negated, truths)))


def matches(text: str, pattern: str) -> bool | None:
    return None if unknown_in(text + pattern) else fnmatch.fnmatchcase(text, pattern)


def holds(words: list[str], empty: str) -> bool | None:
    """`empty` is the number that an empty word stands for, if any."""
    for separators, combine in ((("||", "-o"), any_of), (("&&", "-a"), all_of)):
        if len(parts := list(_split(words, separators))) > 1:
            return combine(holds(part, empty) for part in parts)
    match words:
        case [left, "=" | "==" | "!=" as sign, right]:
            return negated(matches(left, right)) if sign == "!=" else matches(left, right)
        case ["!", *rest] if rest:
            return negated(holds(rest, empty))
        case ["(", *rest, ")"]:
            return holds(rest, empty)
        case _ if unknown_in("".join(words)):
            return None
        case [] | [_] | ["-n", _]:
            return bool(words and words[-1])
        case ["-z", text]:
            return not text
        case [left, sign, right] if sign in _COMPARISONS:
            left, right = left or empty, right or empty
            are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", each) for each in (left, right))
            return are_numbers and _COMPARISONS[sign](int(left), int(right))
    return None


def _split(words: list[str], separators: tuple[str, ...]) -> Iterator[list[str]]:
    start = depth = 0
    for at, word in enumerate(words):
        depth += (word == "(") - (word == ")")
        if word in separators and not depth:
            yield words[start:at]
            start = at + 1
    yield words[start:]
