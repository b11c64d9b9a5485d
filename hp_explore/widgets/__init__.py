"""The explorer: one widget that paints HTML which Python draws from one `Plan`."""

from hp_explore.widgets import panes  # noqa: F401  Importing registers them.
from hp_explore.widgets.explorer import Explorer
from hp_explore.widgets.opening import explore

__all__ = ["Explorer", "explore"]
