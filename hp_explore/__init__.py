"""A sharding explorer for PyTorch: see a parallel plan, prove it, ship it."""

import importlib
from typing import Any

from hp_explore.errors import LayoutError, PlanError, RunError, TraceError
from hp_explore.layout import Layout, Mesh

# Loaded on first use, so that importing the package loads no torch.
_LAZY = {
    "Hardware": "hp_explore.cost",
    "Plan": "hp_explore.plan",
    "Program": "hp_explore.graph",
    "Sharded": "hp_explore.sharded",
    "Target": "hp_explore.targets",
    "explore": "hp_explore.widgets",
    "import_plan": "hp_explore.importers",
    "infer": "hp_explore.sharded",
    "preset": "hp_explore.planning.presets",
    "register_rule": "hp_explore.rules",
    "scaling": "hp_explore.planning.search",
    "search": "hp_explore.planning.search",
    "target_registry": "hp_explore.targets",
    "trace": "hp_explore.capture",
}

__all__ = ["Layout", "LayoutError", "Mesh", "PlanError", "RunError", "TraceError", "course", *_LAZY]


def __getattr__(name: str) -> Any:
    if name == "course":
        return importlib.import_module("hp_explore.course")
    if name not in _LAZY:
        raise AttributeError(f"module 'hp_explore' has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return found


def __dir__() -> list[str]:
    return sorted(__all__)
