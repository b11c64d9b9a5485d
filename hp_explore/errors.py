"""The errors that a user's mistake can raise, and the spelling help that they share."""

import difflib
from collections.abc import Iterable


class ExploreError(ValueError):
    """What the public errors have in common, so that a shell can catch them as one."""


class LayoutError(ExploreError):
    """A mesh or layout is malformed, does not fit its tensor, or cannot be had."""


class TraceError(ExploreError):
    """A function or model cannot be recorded, or inputs differ from the recorded ones."""


class PlanError(ExploreError):
    """A plan is malformed or does not fit the program."""


class RunError(ExploreError):
    """A run cannot start or finish: it is too large, a worker died, or its target is unknown."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence with the nearest spellings and a leading space, or "" if none is near."""
    nearest = difflib.get_close_matches(wrong[:200], list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
