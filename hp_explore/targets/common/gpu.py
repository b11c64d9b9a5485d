"""Recognising CUDA's errors, and measuring peak GPU memory."""

import re
from collections.abc import Sequence

import torch

from hp_explore.errors import RunError

# Most are plain RuntimeErrors, so only their text tells them from a call's bad arguments.
_NO_KERNEL = re.compile(
    r"(?i)cuda\w*\" not implemented for|with arguments from the '\w+' backend|cudnn RNN"
)
_FAILURE = re.compile(
    r"(?i)\b(CUDA|HIP|NCCL|cuDNN|cuFFT|cusolver)( driver| unknown)? error|\bCU[A-Z]+_STATUS_"
    r"|NVIDIA driver|Cannot re-initialize CUDA"
)


class UnsupportedCall(RunError):
    """The device works, but torch does not support one of the calls on it."""


def gpus_among(devices: Sequence[torch.device]) -> list[torch.device]:
    return [device for device in dict.fromkeys(devices) if device.type == "cuda"]


def device_names(devices: Sequence[torch.device]) -> str:
    return ", ".join(map(str, dict.fromkeys(devices)))


def is_device_error(error: BaseException) -> bool:
    """Whether the device, its driver or a missing kernel is the cause, whatever the plan."""
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        return True
    text = str(error)
    return isinstance(error, RuntimeError) and bool(
        _FAILURE.search(text) or _NO_KERNEL.search(text)
    )


def device_failure(error: RuntimeError, where: str) -> RunError:
    """The error to show the user, for one that `is_device_error` accepts."""
    reason = str(error).strip().partition("\n")[0].partition(". This could be")[0].rstrip(".")
    advice = "Use device='cpu'."
    if "'CPU' backend" in reason:
        where, advice = "cpu", "Put the model and its inputs on a GPU, and use device='cuda'."
    if "device-side assert" in reason or "illegal memory access" in reason:
        advice += " CUDA stays unusable in this process until it is restarted."
    return (UnsupportedCall if _NO_KERNEL.search(reason) else RunError)(
        f"The run failed on {where}, which says nothing about the plan: {reason:.300}. {advice}"
    )


class PeakMemory:
    """The most memory that any one of the GPUs has added since this object was made."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._before = {}
        for gpu in gpus_among(devices):
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(gpu)
            self._before[gpu] = torch.cuda.memory_allocated(gpu)

    def peak(self) -> int | None:
        grown = (torch.cuda.max_memory_allocated(gpu) - n for gpu, n in self._before.items())
        return max(grown, default=None)
