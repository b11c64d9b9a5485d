"""The casts that `torch.autocast` makes for a call, found by watching torch make them.

No table says which operator gets which dtype: the call runs under torch's own autocast, on meta
tensors that report the device.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.trial_call import on_meta
from hp_explore.graph.autocast_state import autocasting
from hp_explore.graph.op_names import is_users_operator
from hp_explore.graph.torch_private import (
    DispatchMode,
    ReportedOnDevice,
    tensor_leaves,
    tree_map_only,
)

ELIGIBLE = (torch.float32, torch.bfloat16, torch.float16)
_COPIES = ("_to_copy", "clone", "_unsafe_view", "copy_")

Dtypes = tuple[torch.dtype, ...]
Invoke = Callable[[Sequence[torch.Tensor]], Any]


class Casts(NamedTuple):
    """The dtypes to give a call's operands, and its results if the operands do not lead to them."""

    operands: Dtypes
    results: Dtypes | None = None


class _Watched(NamedTuple):
    cast: Dtypes  # What each operand was first cast to.
    kernels: list[Hashable]  # With the dtypes that they read.
    results: Dtypes | None  # None if the call failed.


def casts_for(
    name: str,
    invoke: Invoke,
    operands: Sequence[torch.Tensor],
    device: torch.device,
    dtype: torch.dtype,
) -> Casts:
    """The explicit casts that make `invoke(operands)` do what it does under autocast."""
    given = tuple(operand.dtype for operand in operands)
    wanted = _watch(invoke, operands, given, device, dtype)
    if wanted.results is None:  # Its shapes depend on data, say. Autocast has cast by then.
        if is_users_operator(name) and "::" not in name:
            raise _refusal(name, "does not run on meta tensors")
        return Casts(wanted.cast)
    uniform = (tuple(to if d in ELIGIBLE else d for d in given) for to in (dtype, torch.float32))
    tried = {}
    for choice in dict.fromkeys((given, wanted.cast, *uniform)):
        tried[choice] = seen = _watch(invoke, operands, choice, device, None)
        if (seen.kernels, seen.results) == (wanted.kernels, wanted.results):
            return Casts(choice)
    if is_users_operator(name):
        raise _refusal(name, "computes in several dtypes")
    # One of torch's own functions, which changes dtype part of the way through.
    choices = sorted(tried, key=lambda choice: choice == given)
    for choice in choices:
        if tried[choice].results == wanted.results:
            return Casts(choice)
    return Casts(next((x for x in choices if tried[x].results is not None), given), wanted.results)


def _refusal(name: str, because: str) -> Refusal:
    return Refusal(
        f"{name} is recorded as one call and {because}, so autocast's casts cannot be followed. "
        "Cast its arguments yourself, and call it under torch.autocast(enabled=False)."
    )


def _watch(
    invoke: Invoke,
    operands: Sequence[torch.Tensor],
    dtypes: Dtypes,
    device: torch.device,
    autocast: torch.dtype | None,
) -> _Watched:
    metas = [on_meta(x.detach()).to(dtype) for x, dtype in zip(operands, dtypes, strict=True)]
    mode, results = _Kernels(metas, device), None
    tensors = [ReportedOnDevice(meta, device) for meta in metas]
    try:
        with torch.no_grad(), autocasting(device.type, autocast), mode:
            results = tuple(result.dtype for result in tensor_leaves(invoke(tensors)))
    except Exception as error:
        if "unsafe to autocast" in str(error):
            raise
    cast = tuple(mode.cast.get(index, dtype) for index, dtype in enumerate(dtypes))
    return _Watched(cast, mode.kernels, results)


class _Kernels(DispatchMode):
    """Runs each kernel on meta, and notes the casts of the operands and of their views."""

    def __init__(self, operands: Sequence[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._operand_of = {operand: index for index, operand in enumerate(operands)}
        self.cast: dict[int, torch.dtype] = {}
        self.kernels: list[Hashable] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: dict[torch.Tensor, torch.Tensor] = {}

        def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
            meta = tensor.meta if isinstance(tensor, ReportedOnDevice) else tensor.to("meta")
            given[meta] = tensor
            return meta

        def wrapped(meta: torch.Tensor) -> torch.Tensor:
            return given[meta] if meta in given else ReportedOnDevice(meta, self._device)

        args, kwargs = tree_map_only(torch.Tensor, unwrapped, (args, dict(kwargs or {})))
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        index = self._operand_of.get(next(iter(given))) if given else None
        if index is not None and func.is_view:
            self._operand_of |= dict.fromkeys(tensor_leaves(result), index)
        elif index is not None and name == "_to_copy":
            self.cast.setdefault(index, result.dtype)
        if not func.is_view and name not in _COPIES:
            self.kernels.append((name, *(x.dtype for x in tensor_leaves((args, kwargs)))))
        return tree_map_only(torch.Tensor, wrapped, result)
