"""What a run needs of CUDA beside its tensors: exact float32, and the memory that it took."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def gpus_among(devices: Sequence[torch.device]) -> list[torch.device]:
    return [device for device in dict.fromkeys(devices) if device.type == "cuda"]


@contextlib.contextmanager
def full_float32(devices: Sequence[torch.device]) -> Iterator[None]:
    """TF32 keeps 10 bits of a float32, an error that would pass for a wrong plan."""
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn] if gpus_among(devices) else []
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


class PeakMemory:
    """The most that any one of the GPUs has held since, beyond what it held then."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._before = {}
        for gpu in gpus_among(devices):
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(gpu)
            self._before[gpu] = torch.cuda.memory_allocated(gpu)

    def peak(self) -> int | None:
        grown = (torch.cuda.max_memory_allocated(gpu) - n for gpu, n in self._before.items())
        return max(grown, default=None)
