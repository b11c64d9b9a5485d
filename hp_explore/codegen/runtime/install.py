"""Cutting a model's tensors and giving its modules their new forwards."""

import copy
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from hp_explore.codegen.runtime.mesh import MESH, held, indices

CONSTANTS: dict[str, torch.Tensor] = {}


def numbered(before: str, numbers: Iterable[int], after: str = "") -> list[str]:
    return [f"{before}{number}{after}" for number in numbers]


def find(model: Any, name: str) -> Any:
    """The module, parameter or buffer with this qualified name."""
    return functools.reduce(getattr, name.split("."), model) if name else model


def shard(tensor: torch.Tensor, shape: tuple[int, ...], *cuts: str) -> None:
    """Keep this rank's part of `tensor`. It stays the same object, so tied weights stay tied."""
    if tensor.shape != shape:
        raise ValueError(
            f"The model has a tensor of shape {list(tensor.shape)} where the traced one had "
            f"{list(shape)}. Pass the whole, unsharded model that this file was made for."
        )
    part, largest = tensor.detach(), list(shape)
    for dim, cut in enumerate(cuts):
        if cut != "_":
            part = part.index_select(dim, indices(held(shape[dim], cut, MESH.here), part.device))
            largest[dim] = sum(map(len, held(shape[dim], cut, dict.fromkeys(MESH.shape, 0))))
    tensor.data, tensor.grad = part, None
    vars(tensor)["largest_shard"] = largest


def place(model: torch.nn.Module) -> None:
    """Move the shards to this rank's device. Those on meta wait for a checkpoint."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.data.to(MESH.device)


def borrowed(owner: Any, path: str, constants: Mapping[str, Any] | None, default: Any = None) -> Any:
    """What a module or function calls `path`: an attribute, or a variable that it can see."""
    if constants and path in constants:
        return constants[path]
    owner = inspect.unwrap(owner)
    found: Any = {}
    function = type(owner).forward if isinstance(owner, torch.nn.Module) else owner
    if inspect.isfunction(function := inspect.unwrap(getattr(function, "__func__", function))):
        found = function.__globals__ | inspect.getclosurevars(function).nonlocals
    owner = getattr(owner, "__self__", owner)
    found[getattr(owner, "__name__", "")] = owner
    try:
        keys = path.split(".")
        found = owner if hasattr(owner, keys[0]) else found
        for key in keys:
            if isinstance(found, list | tuple):
                found = found[int(key)]
            else:
                found = found[key] if isinstance(found, dict) else getattr(found, key)
    except (AttributeError, LookupError, ValueError):
        if default is None:
            raise ValueError(
                f"The traced code used {path!r}, which this file can neither hold nor import. "
                f"Pass it as parallelize(..., constants={{{path!r}: ...}})."
            ) from None
        return default
    return found


def keep(name: str, whole: torch.Tensor, requires_grad: bool = False) -> None:
    """Copy a tensor that the traced code closed over into `CONSTANTS`."""
    CONSTANTS[name] = whole.detach().to(MESH.device, copy=True).requires_grad_(requires_grad)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def redecorated(original: Any, body: Callable[..., Any]) -> Any:
    """`body` inside copies of the decorators that are around `original`, with its defaults."""
    inner = getattr(original, "__wrapped__", None)
    if inner is None:
        template: Any = body
        cells = template.__closure__
    else:
        template, changed = original, redecorated(inner, body)
        cells = tuple(
            types.CellType(changed) if cell == types.CellType(inner) else cell
            for cell in original.__closure__
        )
    made = types.FunctionType(
        template.__code__, template.__globals__, None, original.__defaults__, cells
    )
    made.__kwdefaults__ = original.__kwdefaults__
    return made if inner is None else functools.update_wrapper(made, changed)


def install(model: Any, names: Iterable[str], forward: Callable[..., Any]) -> None:
    for name in names:
        module = find(model, name)
        module.forward = types.MethodType(forward, module)


def patch(model: Any, names: list[str], body: Callable[..., Any]) -> None:
    """Install a changed copy of the modules' own forward, which keeps its decorators."""
    install(model, names, redecorated(type(find(model, names[0])).forward, body))


def changed_at(value: Any, path: tuple[Any, ...], change: Callable[..., Any]) -> Any:
    """A copy of `value` with `change` applied to what the indices and keys in `path` lead to."""
    if not path:
        return change(value)
    key, rest = path[0], path[1:]
    if isinstance(value, tuple):
        items = changed_at(list(value), path, change)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    value = copy.copy(value)
    if isinstance(value, list | dict):
        value[key] = changed_at(value[key], rest, change)
    else:
        object.__setattr__(value, key, changed_at(getattr(value, key), rest, change))
    return value


def divided(sizes: Iterable[int], ways: dict[int, int]) -> tuple[int, ...]:
    """`sizes` with some of them made local. `ways` says which, and into how many parts."""
    return tuple(size // ways.get(index, 1) for index, size in enumerate(sizes))
