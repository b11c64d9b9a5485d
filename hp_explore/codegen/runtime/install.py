"""Shards a model's tensors, and gives its modules their new forwards."""

import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from hp_explore.codegen.runtime.current_call import CALL
from hp_explore.codegen.runtime.mesh import MESH, held, indices
from hp_explore.graph.torch_private import version_of


class Stored(NamedTuple):
    """How a tensor of the model is sharded."""

    shape: tuple[int, ...]  # As this rank's model shows it.
    whole: tuple[int, ...]
    splits: tuple[str, ...] = ()
    largest: int = 0  # The most elements that any rank has.
    is_weight: bool = False  # A parameter, or another tensor that is trained.
    is_partial: bool = False
    is_here: bool = True  # False where only other pipeline stages use it.
    share_of_stages: float = 1.0  # Of the ranks along the pipeline's axis, how many have it.

    def require(self, name: str, weight: torch.Tensor) -> None:
        if self.is_here and weight.shape != self.shape:
            raise ValueError(
                f"{name} has shape {list(weight.shape)}, but this rank's shard of it has "
                f"{list(self.shape)}. Load unsharded weights before parallelize(), or shards after."
            )


STORED: dict[str, Stored] = {}
FIRST_NAMES: dict[str, str] = {}  # Those in `STORED`, by the other names of tied tensors.
CONSTANTS: dict[str, torch.Tensor] = {}
KEPT: dict[str, tuple[torch.Tensor, int]] = {}  # What those were copied from, and its version.


def numbered(before: str, numbers: Iterable[int], after: str = "") -> list[str]:
    return [f"{before}{number}{after}" for number in numbers]


def find(model: Any, name: str) -> Any:
    """The module, parameter or buffer with this qualified name."""
    return functools.reduce(getattr, name.split("."), model) if name else model


def found(model: Any, names: Iterable[str]) -> list[torch.Tensor]:
    """The model's tensors of these names, or the file's own copies of them."""
    return [CONSTANTS[name] if name in CONSTANTS else find(model, name) for name in names]


def shard(model: Any, names: list[str], shape: tuple[int, ...], *splits: str) -> None:
    """Keeps this rank's shard of each tensor in the same object, so tied weights stay tied."""
    for name, tensor in zip(names, found(model, names), strict=True):
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but had {list(shape)} when it was traced. "
                "Pass the unsharded model that this file was made for."
            )
        part, largest = tensor.detach(), list(shape)
        for dim, split in enumerate(splits):
            if split != "_":
                mine = indices(held(shape[dim], split, MESH.here), part.device)
                part = part.index_select(dim, mine)
                largest[dim] = sum(map(len, held(shape[dim], split, dict.fromkeys(MESH.shape, 0))))
        tensor.data, tensor.grad = part, None
        is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        STORED[name] = Stored(tuple(part.shape), shape, splits, math.prod(largest), is_weight)


def stored_as(name: str, tensor: torch.Tensor) -> Stored:
    return STORED.get(name) or Stored(tuple(tensor.shape), tuple(tensor.shape))


def replicate(model: Any, names: list[str], shape: tuple[int, ...]) -> None:
    shard(model, names, shape)


def as_partial(model: Any, names: list[str], hop: Callable[..., torch.Tensor]) -> None:
    """Turns each replicated tensor into this rank's term of a partial reduction."""
    for name, tensor in zip(names, found(model, names), strict=True):
        tensor.data = hop(tensor.detach())
        STORED[name] = stored_as(name, tensor)._replace(is_partial=True)


def to_device(model: torch.nn.Module, others: Iterable[str] = ()) -> None:
    """Moves the shards to this rank's device. Those on meta wait for a checkpoint."""
    for tensor in itertools.chain(model.parameters(), model.buffers(), found(model, others)):
        if not tensor.is_meta:
            tensor.data = tensor.data.to(MESH.device)


def borrowed(owner: Any, path: str, given: Mapping[str, Any] | None, default: Any = None) -> Any:
    """Looks up `path` in `given`, among the names that `owner` sees, or among its attributes."""
    if not path or (given and path in given):
        return given[path] if given and path else owner
    owner = inspect.unwrap(owner)
    item: Any = {}
    function = type(owner).forward if isinstance(owner, torch.nn.Module) else owner
    if inspect.isfunction(function := inspect.unwrap(getattr(function, "__func__", function))):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        item = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    owner = getattr(owner, "__self__", owner)
    item.setdefault(getattr(owner, "__name__", ""), owner)
    keys = path.split(".")
    item = owner if keys[0] not in item and hasattr(owner, keys[0]) else item
    try:
        for key in keys:
            if isinstance(item, list | tuple):
                item = item[int(key)]
            else:
                item = item[key] if isinstance(item, dict) else getattr(item, key)
    except (AttributeError, LookupError, ValueError):
        if default is None:
            raise ValueError(
                f"The traced code used {path!r}, which this file can neither hold nor import. "
                f"Pass it as parallelize(..., constants={{{path!r}: ...}})."
            ) from None
        return default
    return item


def keep(name: str, original: torch.Tensor, requires_grad: bool = False) -> None:
    """Copies a tensor that the traced code closed over into `CONSTANTS`."""
    CONSTANTS[name] = original.detach().to(MESH.device, copy=True).requires_grad_(requires_grad)
    KEPT[name] = original, version_of(original)


def redecorated(original: Any, body: Callable[..., Any]) -> Any:
    """`body` inside copies of the decorators that are around `original`, with its defaults."""
    inner = getattr(original, "__wrapped__", None)
    if inner is None:
        template: Any = body
        cells = template.__closure__
    else:
        template, changed = original, redecorated(inner, body)
        cells = tuple(
            types.CellType(changed) if cell.cell_contents is inner else cell
            for cell in original.__closure__ or ()
        )
    made = types.FunctionType(
        template.__code__, template.__globals__, None, original.__defaults__, cells
    )
    made.__kwdefaults__ = original.__kwdefaults__
    return made if inner is None else functools.update_wrapper(made, changed)


def install(
    model: Any, names: Iterable[str], forward: Callable[..., Any], calls: Container[int] = ()
) -> None:
    """Gives the modules this forward: for every call of the model, or for those like `calls`."""

    def beside(other: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(other)(
            lambda *args, **kwargs: (forward if CALL.like in calls else other)(*args, **kwargs)
        )

    for name in names:
        module = find(model, name)
        chosen = beside(module.forward.__func__) if calls else forward
        module.forward = types.MethodType(chosen, module)


def on_this_device(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, with the tensors that it makes without `device=` on this rank's device."""

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with MESH.device:
            return forward(*args, **kwargs)

    return forward if MESH.device.type == "cpu" else call


def unset(model: Any, names: list[str]) -> None:
    """Deletes attributes that the original forward updates and the printed one does not."""
    for name in names:
        owner, _, key = name.rpartition(".")
        vars(find(model, owner)).pop(key, None)


def without_hooks(model: torch.nn.Module) -> None:
    """Removes the model's forward hooks, whose work is part of its printed forward."""
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        vars(model)[name] = type(vars(model)[name])()


def patch(
    model: Any, names: list[str], body: Callable[..., Any], calls: Container[int] = ()
) -> None:
    """Installs an edited copy of the modules' own forward, inside its decorators."""
    install(model, names, redecorated(type(find(model, names[0])).forward, body), calls)


def replace(model: torch.nn.Module, names: list[str], factory: Callable[..., Any]) -> None:
    """Replaces each module, whose tensors are shards by now, by what `factory` makes of it."""
    for name in names:
        model.set_submodule(name, factory(find(model, name)))


def wrap(model: Any, names: list[str], wrapper: Callable[..., Any]) -> None:
    """Puts `wrapper` around the forwards that these modules have now."""
    for name in names:
        install(model, [name], wrapper(find(model, name).forward.__func__))
