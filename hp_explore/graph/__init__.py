"""The recorded program, and how it is walked and replayed."""

from hp_explore.graph.op_names import op_name
from hp_explore.graph.program import Program
from hp_explore.graph.replay import interpret

__all__ = ["Program", "interpret", "op_name"]
