"""Sharing the kernel's process with the user's cells.

A run uses torch's random generator and a trace patches torch, so the explorer's jobs wait for the
cell that is running, and a new cell gives a running job a moment to finish.
"""

import threading
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

# Held by whichever job is using torch.
TORCH = threading.Lock()
_SECONDS_A_CELL_WAITS = 2


def cell_is_running() -> bool:
    shell = get_ipython()
    return shell is not None and shell.displayhook.exec_result is not None


def notebook_names() -> dict[str, Any]:
    shell = get_ipython()
    return {} if shell is None else dict(shell.user_ns)


def follow_cells(after_cell: Callable[[Any], None]) -> None:
    """Make each cell wait a moment for the job that is using torch, and then call `after_cell`."""
    if (shell := get_ipython()) is not None:
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", after_cell)


def _before_cell(_: Any) -> None:
    if TORCH.acquire(timeout=_SECONDS_A_CELL_WAITS):
        TORCH.release()
