"""The explorer: one widget that shows the HTML which Python draws from one `Plan`."""

from hp_explore.widgets.entry import explore
from hp_explore.widgets.explorer import Explorer

__all__ = ["Explorer", "explore"]
