"""Programs, and how they are recorded, walked and replayed."""

from hp_explore.graph.entry import trace
from hp_explore.graph.names import op_name
from hp_explore.graph.program import Program
from hp_explore.graph.replay import interpret

__all__ = ["Program", "interpret", "op_name", "trace"]
