"""Name patterns: `*` is any run of characters, `{a,b}` alternatives, and `\\` escapes."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hp_explore.errors import PlanError, suggest
from hp_explore.plan.fields import short, text
from hp_explore.plan.layer_numbers import fold_layers

MAX_LENGTH = 10_000
MAX_ALTERNATIVES = 4096
MAX_NESTING = 8
MAX_IN_A_SECTION = 200_000
_MAX_EXPANDED_LENGTH = 1_000_000

# A pattern without braces: the literal text before, between and after its stars.
Glob = tuple[str, ...]

# Spaces beside a brace or a comma are read with it: `{q, k}` is `{q,k}`.
_TOKEN = re.compile(r"\\.?|\{ *|[*}]|, *| +|[^\\{},* ]+", re.DOTALL)
_ESCAPES = str.maketrans({sign: f"\\{sign}" for sign in "\\*{}"})


def escape(name: str) -> str:
    """The pattern that matches `name` alone."""
    return name.translate(_ESCAPES)


def checked(pattern: Any) -> str:
    """Check that `pattern` is well formed, and return it."""
    pattern = text(pattern, "a name or a pattern such as '*.up_proj.weight'")
    globs(pattern)
    return pattern


class PatternBudget:
    """Checks a section's patterns, and limits the total of names that their braces expand to."""

    def __init__(self) -> None:
        self._left = MAX_IN_A_SECTION

    def checked(self, pattern: Any) -> str:
        pattern = checked(pattern)
        self._left -= len(globs(pattern))
        if self._left < 0:
            raise PlanError(
                f"The section's patterns spell more than the limit of {MAX_IN_A_SECTION:,} names. "
                "Use * in place of braces."
            )
        return pattern


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that `pattern` matches, in their order."""
    ordered = dict.fromkeys(names)
    found = _matches(pattern, ordered)
    return [name for name in ordered if name in found]


def resolve(patterns: Iterable[str], names: Iterable[str], section: str) -> dict[str, str]:
    """Map each name to the last pattern that matches it. Every pattern must match a name."""
    return dict(_resolve(tuple(patterns), tuple(names), section))


@functools.lru_cache(maxsize=32)
def _resolve(patterns: tuple[str, ...], names: tuple[str, ...], section: str) -> dict[str, str]:
    known = dict.fromkeys(names)
    winners: dict[str, str] = {}
    for pattern in patterns:
        found = _matches(pattern, known)
        if not found:
            raise PlanError(
                f"{section}: {short(pattern)} matches nothing.{_nearest(pattern, names)}"
            )
        winners.update(dict.fromkeys(found, pattern))
    return {name: winners[name] for name in names if name in winners}


def _matches(pattern: str, names: Mapping[str, None]) -> set[str]:
    found: set[str] = set()
    for glob in globs(pattern):
        if len(glob) == 1:
            found.update(names.keys() & glob)
            continue
        first, last = glob[0], glob[-1]
        found.update(
            name
            for name in names
            if name.endswith(last) and name.startswith(first) and _has_middle(name, glob)
        )
    return found


def _has_middle(name: str, glob: Glob) -> bool:
    """Whether the glob's inner parts occur in order. Greedy matching needs no backtracking."""
    start, stop = len(glob[0]), len(name) - len(glob[-1])
    for part in glob[1:-1]:
        start = name.find(part, start, stop)
        if start < 0:
            return False
        start += len(part)
    return start <= stop


def _nearest(pattern: str, names: Sequence[str]) -> str:
    if not names:
        return " The model has nothing of this kind."
    folded = dict.fromkeys(fold_layers(name) for name in names)
    # A name's tail is what a pattern with a leading star, or a forgotten prefix, is close to.
    typed = pattern.strip("*.").count(".") + 1
    tails = dict.fromkeys(
        "*." + ".".join(name.split(".")[-parts:])
        for name in folded
        for parts in (typed, typed + 1)
        if name.count(".") >= parts and "*" not in pattern[1:]
    )
    candidates = list(itertools.islice({**folded, **tails}, 5000))
    examples = ", ".join(map(short, itertools.islice(folded, 5)))
    return suggest(pattern, candidates) or f" Names here are like {examples}."


@functools.lru_cache(maxsize=4096)
def globs(pattern: str) -> tuple[Glob, ...]:
    """Expand the pattern's braces."""
    try:
        if len(pattern) > MAX_LENGTH:
            raise PlanError(f"it is longer than the limit of {MAX_LENGTH:,} characters.")
        limit = min(MAX_ALTERNATIVES, _MAX_EXPANDED_LENGTH // max(len(pattern), 1))
        expanded, _ = _expand(iter(_TOKEN.findall(pattern)), depth=0, limit=limit)
    except PlanError as error:
        raise PlanError(f"In the pattern {short(pattern)}, {error}") from None
    return tuple(dict.fromkeys(expanded))


def _expand(tokens: Iterator[str], depth: int, limit: int) -> tuple[list[Glob], str]:
    """Read up to the end, or in braces up to the comma or brace that is also returned."""
    if depth > MAX_NESTING:
        raise PlanError(f"braces are nested deeper than the limit of {MAX_NESTING}.")
    heads: list[Glob] = [("",)]
    for token in tokens:
        if depth and token[0] in ",}":
            return heads, token[0]
        if token == "}":
            raise PlanError("a } closes nothing. Write \\} for the character itself.")
        if token == "\\":
            raise PlanError("the last \\ escapes nothing. Write \\\\ for the character itself.")
        tails: list[Glob] = [("", "") if token == "*" else (token.removeprefix("\\"),)]
        if token[0] == "{":
            tails, end = [], ","
            while end == ",":
                alternatives, end = _expand(tokens, depth + 1, limit)
                tails += alternatives
                if len(heads) * len(tails) > limit:
                    raise PlanError(f"the braces spell more than {limit:,} names. Use * instead.")
        heads = [(*head[:-1], head[-1] + tail[0], *tail[1:]) for head in heads for tail in tails]
    if depth:
        raise PlanError("a { is never closed. Write \\{ for the character itself.")
    return heads, ""
