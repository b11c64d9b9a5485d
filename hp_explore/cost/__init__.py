"""Memory, bytes and time on a described cluster, and advice on how to lower them."""

from hp_explore.cost.hardware import HARDWARE, Hardware, hardware_for
from hp_explore.cost.links import crosses_nodes
from hp_explore.cost.result import Cost, estimate
from hp_explore.cost.timing import Event

__all__ = ["HARDWARE", "Cost", "Event", "Hardware", "crosses_nodes", "estimate", "hardware_for"]
