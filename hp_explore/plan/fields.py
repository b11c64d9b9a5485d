"""Checks on the plain data that a plan is made of, with errors that say where."""

import contextlib
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from hp_explore.errors import ExploreError, PlanError, suggest
from hp_explore.plan.layer_numbers import fold_layers

KeyPath = tuple[str | int, ...]

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 2
short = _SHORT.repr
_TRUTHS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@contextlib.contextmanager
def at(*keys: str | int) -> Iterator[None]:
    """Record where in a plan a mistake lies. `located` reads it back, outermost key first."""
    try:
        yield
    except ExploreError as error:
        vars(error)["keys"] = (*keys, *located(error))
        raise


@contextlib.contextmanager
def saying_where() -> Iterator[None]:
    """Put the keys that `at` recorded in front of the message."""
    try:
        yield
    except ExploreError as error:
        if located(error):
            error.args = (f"{path_text(located(error))}: {error}",)
        raise


def located(error: ExploreError) -> KeyPath:
    return vars(error).get("keys", ())


def path_text(keys: KeyPath) -> str:
    return f"{keys[0]!s:.120}{''.join(f'[{short(key)}]' for key in keys[1:])}"


def mapping(value: Any, example: str) -> Mapping[Any, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise PlanError(f"Expected keys and values, as in {example}; got {short(value)}.")
    return value


def record(value: Any, known: Collection[str], required: Sequence[str] = ()) -> Mapping[str, Any]:
    """Check that every key is known and no required one is missing. Drop those set to None."""
    given = mapping(value, f"{{{next(iter(known))}: ...}}")
    for key in given:
        if key not in known:
            hint = suggest(str(key).lower(), known) or f" The keys are {', '.join(known)}."
            with at(str(key)):
                raise PlanError(f"There is no such key.{hint}")
    for key in required:
        if given.get(key) is None:
            raise PlanError(f"The key {key!r} is missing.")
    return {key: entry for key, entry in given.items() if entry is not None}


def as_list(value: Any) -> Sequence[Any]:
    """Return a list as it is, None as empty, and anything else as a list of one."""
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise PlanError(f"Expected {what}; got {short(value)}.")
    return str(value)


def count(value: Any, least: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}(\.0*)?", value):
        value = int(value.partition(".")[0])
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PlanError(f"Expected a whole number of at least {least}; got {short(value)}.")
    return int(value)


def truth(value: Any) -> bool | None:
    """Read true or false, which a file gives as text. Return None for anything else."""
    if isinstance(value, str):
        return _TRUTHS.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def bulleted(sentences: Iterable[str], most: int = 12) -> str:
    """Make a bulleted list. Sentences that differ only in a layer's number stand once."""
    alike: dict[str, list[str]] = {}
    for sentence in dict.fromkeys(sentences):
        alike.setdefault(fold_layers(sentence), []).append(sentence)
    lines = [
        f"- {first}" + (f" (and {len(others)} more like it)" if others else "")
        for first, *others in alike.values()
    ]
    if len(lines) > most:
        lines[most:] = [f"- and {len(lines) - most} more"]
    return "\n".join(lines)
