"""The explorer's own panes and actions, a file for each part of the screen."""

from hp_explore.widgets.panes import (  # noqa: F401  Importing registers them.
    call_editor,
    code,
    files,
    mesh,
    model_menu,
    navigation,
    player,
    rule,
    running,
    tensors,
    values,
    why,
    zero_comm_layouts,
)
