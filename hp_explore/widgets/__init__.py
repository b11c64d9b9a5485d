"""The explorer: one widget that paints HTML which Python draws from one `Plan`."""

from hp_explore.widgets import panes, workbench  # noqa: F401  Importing registers their panes.
from hp_explore.widgets.explorer import Explorer
from hp_explore.widgets.opening import explore

__all__ = ["Explorer", "explore"]
