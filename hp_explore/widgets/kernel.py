"""Living in the same process as the user's cells.

A run borrows torch's generator and a trace its hooks, so work that the explorer starts by itself
waits for the cell that is running, and a new cell gives such work a moment to finish.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython

if TYPE_CHECKING:
    from hp_explore.widgets.session import Session

# Held by whichever job is using torch.
TORCH = threading.Lock()
_SECONDS_A_CELL_WAITS = 2

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def cell_is_running() -> bool:
    shell = get_ipython()
    return shell is not None and shell.displayhook.exec_result is not None


def notebook_names() -> dict[str, Any]:
    shell = get_ipython()
    return {} if shell is None else dict(shell.user_ns)


def follow_cells(session: Session) -> None:
    """Keep `session` out of the cells' way, and up to date with the rules that they register."""
    _sessions.add(session)
    if (shell := get_ipython()) is not None:
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)


def _before_cell(_: Any) -> None:
    if TORCH.acquire(timeout=_SECONDS_A_CELL_WAITS):
        TORCH.release()


def _after_cell(_: Any) -> None:
    for session in list(_sessions):
        if session.watched and session.rules_changed:
            session.refresh()
