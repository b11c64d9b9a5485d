"""Running a per-rank program on a target, and comparing it with the unsharded answer."""

from hp_explore.targets.registry import Target, target_registry
from hp_explore.targets.result import Run
from hp_explore.targets.runner import run

__all__ = ["Run", "Target", "run", "target_registry"]
