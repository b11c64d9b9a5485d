"""Reading and setting the state of `torch.autocast`, which each thread has for itself."""

import contextlib
from collections.abc import Iterator

import torch

_DEVICE_TYPES = ("cpu", "cuda")


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast gives products on this type of device now; None if it is off."""
    if not torch.amp.is_autocast_available(device_type):
        return None
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@contextlib.contextmanager
def autocasting(device_type: str = "cpu", dtype: torch.dtype | None = None) -> Iterator[None]:
    """Turn autocast off everywhere, except to `dtype` on `device_type` if that is given.

    Unlike `torch.autocast`, it needs no such device, and shares no cached casts with the caller.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for kind in filter(torch.amp.is_autocast_available, {*_DEVICE_TYPES, device_type}):
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, kind == device_type and dtype is not None)
        if dtype is not None:
            before = torch.get_autocast_dtype(device_type)
            undo.callback(torch.set_autocast_dtype, device_type, before)
            torch.set_autocast_dtype(device_type, dtype)
        yield
