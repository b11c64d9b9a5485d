"""The cluster that an estimate is made for: its record, the known cards, and hardware files."""

from hp_explore.cost.hardware.cards import HARDWARE
from hp_explore.cost.hardware.figures import is_number
from hp_explore.cost.hardware.files import HardwareSpec, hardware_for
from hp_explore.cost.hardware.measurements import Measurement
from hp_explore.cost.hardware.record import Hardware

__all__ = ["HARDWARE", "Hardware", "HardwareSpec", "Measurement", "hardware_for", "is_number"]
