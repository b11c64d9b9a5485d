"""What the explorer adds for a model: its tree and diagram, cost, comparison and search."""

from hp_explore.widgets.workbench import (  # noqa: F401  Importing registers them.
    advice,
    compare,
    costs,
    devices,
    modules,
    presets,
    search,
    step_menu,
    summary,
)
