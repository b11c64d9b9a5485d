"""Inference: from a program and a plan to the per-rank program. Start at `partition.py`."""

from hp_explore.inference.collectives import list_collectives
from hp_explore.inference.partition import partition
from hp_explore.inference.steps import Collective, RankProgram
from hp_explore.inference.zero_comm_layouts import free_layouts

__all__ = ["Collective", "RankProgram", "free_layouts", "list_collectives", "partition"]
