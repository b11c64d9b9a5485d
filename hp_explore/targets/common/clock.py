"""Time spans on the CPU's clock, or by CUDA events where work is queued on a GPU."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from hp_explore.targets.common.gpu import gpus_among


class Clock:
    """A clock whose `mark` does not synchronise. `seconds` waits for the marked work to end."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.gpus = gpus_among(devices)

    def mark(self) -> Any:
        if not self.gpus:
            return time.perf_counter()
        events = [torch.cuda.Event(enable_timing=True) for _ in self.gpus]
        for event, gpu in zip(events, self.gpus, strict=True):
            event.record(torch.cuda.current_stream(gpu))
        return events

    def seconds(self, start: Any, end: Any) -> float:
        """The time between two marks, added up over the devices."""
        if not self.gpus:
            return end - start
        for event in end:
            event.synchronize()
        return sum(first.elapsed_time(last) for first, last in zip(start, end, strict=True)) / 1e3
