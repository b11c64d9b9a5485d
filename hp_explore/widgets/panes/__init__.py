"""The explorer's own panes and actions, a file for each part of the screen."""

from hp_explore.widgets.panes import (
    code,
    files,
    frame,
    free,
    mesh,
    player,
    rule,
    running,
    stage,
    subject,
    values,
    why,
)

__all__ = [
    "code",
    "files",
    "frame",
    "free",
    "mesh",
    "player",
    "rule",
    "running",
    "stage",
    "subject",
    "values",
    "why",
]
