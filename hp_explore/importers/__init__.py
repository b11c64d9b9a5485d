"""Plans from other tools: trainers' jobs, a tp_plan, a DTensor model, HyperParallel's overrides."""

from hp_explore.importers.entry import import_plan

__all__ = ["import_plan"]
