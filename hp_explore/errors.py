"""The errors that a user's mistake can raise, and the spelling help that they share."""

import difflib
import traceback
import warnings
from collections.abc import Iterable


class ExploreError(ValueError):
    """The base of the public errors, so that a caller can catch them as one."""


class LayoutError(ExploreError):
    """A mesh or layout is malformed or does not fit its tensor, or a reshard is not allowed."""


class TraceError(ExploreError):
    """A function or model cannot be recorded, or inputs differ from the recorded ones."""


class PlanError(ExploreError):
    """A plan is malformed or does not fit the program."""


class RunError(ExploreError):
    """A run cannot start or finish: it is too large, a worker died, or its target is unknown."""


class ReplicationWarning(UserWarning):
    """A preset's role leaves a large share of the weights or the activations replicated."""


class BugWarning(RuntimeWarning):
    """The package's own code raised, and a safe fallback took its place."""


def warn_of_bug(what: str, error: BaseException) -> None:
    """Warn of an internal error. `what` says what failed and what is done instead."""
    trace = "".join(traceback.format_exception(error))
    text = f"{what} This is a bug in hp_explore. Please report it, with this traceback:\n{trace}"
    warnings.warn(text, BugWarning, stacklevel=2)


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" with the nearest spellings, or "" if none is near."""
    nearest = difflib.get_close_matches(wrong[:200], list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
