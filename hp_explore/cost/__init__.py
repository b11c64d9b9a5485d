"""Memory, bytes and time on a described cluster, and advice on how to lower them."""

from hp_explore.cost.advice.advise import Advice, advise
from hp_explore.cost.advice.explanation import Explanation, explain
from hp_explore.cost.hardware import HARDWARE, Hardware, hardware_for
from hp_explore.cost.network import crosses_nodes
from hp_explore.cost.result import Cost, estimate
from hp_explore.cost.timeline import Event

__all__ = [
    "HARDWARE",
    "Advice",
    "Cost",
    "Event",
    "Explanation",
    "Hardware",
    "advise",
    "crosses_nodes",
    "estimate",
    "explain",
    "hardware_for",
]
