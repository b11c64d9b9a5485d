"""What the explorer adds for a whole model: its tree and diagram, cost, comparison and search."""

from hp_explore.widgets.workbench import (
    advice,
    compare,
    costs,
    devices,
    modules,
    presets,
    search,
    setting,
    summary,
)

__all__ = [
    "advice",
    "compare",
    "costs",
    "devices",
    "modules",
    "presets",
    "search",
    "setting",
    "summary",
]
