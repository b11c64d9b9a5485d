"""The warning that a role has left much of the model replicated."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

from hp_explore.errors import ReplicationWarning
from hp_explore.inference.replication import replication_in
from hp_explore.inference.steps import RankProgram
from hp_explore.layout import Axis

_is_wanted = contextvars.ContextVar("warns of replication", default=True)


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """For presets that no user has asked for, as in a search. It holds for this thread only."""
    token = _is_wanted.set(False)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def warn_of_replication(ranks: RankProgram, tensor: Axis | None) -> None:
    for each in replication_in(ranks, tensor) if _is_wanted.get() else ():
        warnings.warn(f"{each.title}. {each.why}", ReplicationWarning, stacklevel=4)
