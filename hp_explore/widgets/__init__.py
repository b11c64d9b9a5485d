"""The explorer: one widget that paints HTML which Python draws from one `Plan`."""

import contextlib

from hp_explore.widgets import panes  # noqa: F401  Importing panes registers them.
from hp_explore.widgets.explorer import Explorer
from hp_explore.widgets.opening import explore

with contextlib.suppress(ImportError):
    from hp_explore.widgets import workbench  # noqa: F401

__all__ = ["Explorer", "explore"]
