"""The stall of a step that is just past its memory, and may run all the same.

When an allocation fails, torch's allocator waits for the device, frees its cache and tries again.
Each microbatch then gets its activations' memory anew from the driver.
"""

from collections.abc import Mapping

from hp_explore.cost.calibration import MEMORY_ROOM, REALLOCATED_BYTES_A_SECOND
from hp_explore.cost.hardware import Hardware
from hp_explore.cost.tasks import Task


def allocator_stall(memory: Mapping[str, int], hardware: Hardware) -> Task | None:
    """Give the fullest device's stall in each microbatch. Further past, the step cannot run."""
    if not 1 < sum(memory.values()) / hardware.memory <= 1 + MEMORY_ROOM:
        return None
    cached = memory["activations"] + memory["temporary"]
    return Task("freeing and allocating memory", cached / REALLOCATED_BYTES_A_SECOND)
