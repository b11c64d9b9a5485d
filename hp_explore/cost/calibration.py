"""What the trainers' constants were fitted to, and how far the estimates were from those runs."""

from typing import NamedTuple


class Calibration(NamedTuple):
    source: str
    cards: tuple[str, ...]
    devices: int  # The most in one run.
    schedules: tuple[str, ...]
    error: float  # Nine in ten step times were within this share.


CALIBRATIONS = {
    "nanotron": Calibration("the Ultra-Scale Playbook", ("h100",), 128, ("1f1b",), 0.13),
    "fsdp": Calibration("MosaicML's benchmarks", ("a100", "h100"), 512, (), 0.07),
    "megatron": Calibration(
        "Korthikanti et al. 2022", ("a100",), 280, ("1f1b", "interleaved"), 0.05
    ),
}
MEASURED_CARDS = ("a100", "h100")
# For a step unlike the measured runs. It is a judgement, not a measurement.
UNCALIBRATED_ERROR = 0.3
# The largest median error in time. Much of the rest is common to all plans for a job.
TIED_WITHIN = 0.04
# The share of a device's memory that a search leaves free, for the error in memory.
MEMORY_ROOM = 0.08
# Of memory that the driver frees and maps again. The two runs past their memory give 43e9 and 65e9.
REALLOCATED_BYTES_A_SECOND = 50e9
