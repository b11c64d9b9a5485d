"""The explorer's own panes and actions, a file for each part of the screen."""

from hp_explore.widgets.panes import (
    call_editor,
    code,
    files,
    frame,
    mesh,
    player,
    rule,
    running,
    tensors,
    values,
    why,
    zero_comm_layouts,
)

__all__ = [
    "call_editor",
    "code",
    "files",
    "frame",
    "mesh",
    "player",
    "rule",
    "running",
    "tensors",
    "values",
    "why",
    "zero_comm_layouts",
]
