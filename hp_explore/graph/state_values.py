"""Python state as plain data: the same code describes it when tracing and in an exported file.

Exported files copy these by their source, so they use only torch and the standard library.
"""

import contextlib
import enum
import functools
import inspect
import numbers
import re
import zlib
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch

UNSET = "<not set>"


def summary(value: Any, depth: int = 0) -> Any:
    """`value` as literals to compare. A tensor, module or other object gives only its kind."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, enum.Enum):
        return f"<{value!r}>"
    if isinstance(value, torch.device) or (
        isinstance(value, str) and re.fullmatch(r"(cpu|cuda|mps|xpu)(:\d+)?", value)
    ):
        return "<a device>"  # The generated code uses the rank's own.
    if isinstance(value, str | bytes | torch.dtype):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, torch.Tensor):
        return "<a tensor>"
    if isinstance(value, torch.nn.Module):
        is_list = isinstance(value, torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential)
        return f"<{type(value).__name__}{f' of {len(value)}' if is_list else ''}>"  # type: ignore[arg-type]
    if inspect.isroutine(value) or isinstance(value, type) or inspect.ismodule(value):
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    if isinstance(value, functools.partial):
        return summary([value.func, value.args, value.keywords], depth)
    if hasattr(value, "__array_interface__"):
        return summary(value.tolist(), depth)
    items: Any = None
    if depth < 4 and isinstance(value, Mapping):
        items = {str(key): summary(item, depth + 1) for key, item in value.items()}
    elif depth < 4 and isinstance(value, tuple | list | set | frozenset):
        items = [summary(item, depth + 1) for item in value]
        items = items if isinstance(value, tuple | list) else sorted(items, key=repr)
    if items is None:
        return f"<{value!r}>" if isinstance(value, slice | range | complex) else "<an object>"
    if len(repr(items)) > 2000:
        return f"<{len(items)} items with checksum {zlib.crc32(repr(items).encode())}>"
    return items


def any_like(value: Any) -> str:
    """What stands for a value that may change but must keep its kind: code may ask `is None`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return "<any number>" if is_number else f"<any {type(value).__name__}>"


def variables_of(function: Any) -> Mapping[str, Any]:
    """The closure and the globals of a function or method, beneath its decorators."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    closed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that is not bound yet.
            closed[name] = cell.cell_contents
    return ChainMap(closed, function.__globals__)


def state_at(owner: Any, path: str) -> Any:
    """What a dotted path of attributes, keys, indices and functions' variables leads to."""
    for key in path.split(".") if path else ():
        if inspect.isfunction(getattr(owner, "__func__", owner)):
            owner = variables_of(owner).get(key, UNSET)
        elif isinstance(owner, Mapping):
            owner = owner.get(key, UNSET)
        elif isinstance(owner, tuple | list) and key.isdecimal():
            owner = owner[int(key)] if int(key) < len(owner) else UNSET
        else:  # A module's own forward stays on its class, whichever is installed.
            is_forward = key == "forward" and isinstance(owner, torch.nn.Module)
            owner = getattr(type(owner) if is_forward else owner, key, UNSET)
    return owner
