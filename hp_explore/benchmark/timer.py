"""Times a call on a device, without the time that the host takes to launch it."""

import math
import statistics
from collections.abc import Callable

import torch

from hp_explore.targets.common.clock import Clock

_TRIALS = 3
_MOST_CALLS = 50  # With the delay's, they must fit in CUDA's queue of about a thousand launches.
_MOST_DELAYS = 400
_DELAY_BYTES = 256 << 20
_HOST_SECONDS = 150e-6  # More than the host takes to launch one call.


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self._clock = Clock([device])
        self._trial_seconds = 0.05 if self.on_gpu else 0.005
        self._scratch = None
        if self.on_gpu:
            self._scratch = torch.zeros(self.room(_DELAY_BYTES) // 4, device=device)
            self._delay()
            self._delay_seconds = self._mean(self._delay, 10)

    def room(self, wanted: int) -> int:
        """Give the bytes that one tensor may take, so that several of them fit."""
        return min(wanted, torch.cuda.mem_get_info(self.device)[0] // 8) if self.on_gpu else wanted

    def seconds(
        self, call: Callable[[], object], agree: Callable[[float], float] = lambda own: own
    ) -> float:
        """Time a call. For a collective, `agree` gives every rank the same figure."""
        call()  # The first loads kernels, allocates memory and opens connections.
        once = agree(self._mean(call, 1))
        calls = max(1, min(_MOST_CALLS, int(self._trial_seconds / max(once, 1e-9))))
        trials = []
        for _ in range(_TRIALS):
            if self.on_gpu and once < 10 * _HOST_SECONDS:
                # The GPU is kept busy while the host queues the calls, so they run back to back.
                delays = math.ceil(calls * _HOST_SECONDS / max(self._delay_seconds, 1e-9))
                for _ in range(min(delays, _MOST_DELAYS)):
                    self._delay()
            if self.on_gpu:
                call()  # Ranks leave a collective together, however far apart they came.
            trials.append(self._mean(call, calls))
        # A CPU is shared with other processes, which only ever add time.
        return agree(statistics.median(trials) if self.on_gpu else min(trials))

    def _mean(self, call: Callable[[], object], calls: int) -> float:
        start = self._clock.mark()
        for _ in range(calls):
            call()
        return self._clock.seconds(start, self._clock.mark()) / calls

    def _delay(self) -> None:
        assert self._scratch is not None
        self._scratch.add_(1)
