"""Running a per-rank program on a target, and comparing it with the unsharded answer."""

from hp_explore.targets.job import Mismatch, Timing
from hp_explore.targets.ranks import default_device
from hp_explore.targets.registry import Target
from hp_explore.targets.registry import get as get_target
from hp_explore.targets.registry import names as list_targets
from hp_explore.targets.registry import register as register_target
from hp_explore.targets.registry import reset as reset_targets
from hp_explore.targets.registry import unregister as unregister_target
from hp_explore.targets.result import Run
from hp_explore.targets.runner import run

__all__ = [
    "Mismatch",
    "Run",
    "Target",
    "Timing",
    "default_device",
    "get_target",
    "list_targets",
    "register_target",
    "reset_targets",
    "run",
    "unregister_target",
]
