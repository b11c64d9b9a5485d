"""Names for the modules, parameters, buffers and other tensors that a callable can reach."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import type_of
from hp_explore.capture.state.reads import codes_in
from hp_explore.capture.state.snapshot import Snapshot
from hp_explore.graph.program import Value
from hp_explore.graph.pytree import unique
from hp_explore.graph.torch_private import has_gradient_hooks, own_tensors

_DEEPEST_CONTAINER = 3


class Sources:
    def __init__(self, snapshot: Snapshot, compute_dtype: torch.dtype | None = None) -> None:
        self.compute_dtype = compute_dtype
        self.params: dict[str, Value] = {}
        self.buffers: dict[str, Value] = {}
        self.constants: dict[str, Value] = {}
        self.modules: dict[str, nn.Module] = {}
        self._snapshot = snapshot
        self._module_names: dict[int, str] = {}
        self._values: dict[int, Value] = {}
        self._hints: dict[int, tuple[str, torch.Tensor]] = {}
        self._seen: dict[int, Any] = {}

    def discover(self, callee: Any) -> None:
        """Register the traced module, or name what the traced function closes over."""
        owner = getattr(callee, "__self__", callee)
        if isinstance(owner, nn.Module):
            self.add_module("", owner)
        else:
            self.look_into("", callee)

    def look_into(self, name: str, item: Any, depth: int = 0) -> None:
        """Remember `name` for the tensors and modules in `item`, should they be used."""
        if id(item) in self._seen or depth > _DEEPEST_CONTAINER:
            return
        if isinstance(item, torch.Tensor):
            self._hints.setdefault(id(item), (name, item))
            return
        self._seen[id(item)] = item
        if isinstance(item, nn.Module):
            self.add_module(name, item)
            return
        self._snapshot.add(item)
        for inner_name, inner in _contents(name, item):
            self.look_into(inner_name, inner, depth + 1)

    def add_module(self, name: str, root: nn.Module) -> None:
        name = unique(name, self.modules) if name else name
        for path, module in root.named_modules(prefix=name, remove_duplicate=False):
            self.modules.setdefault(path, module)
            prefix = f"{path}." if path else ""
            params, buffers = own_tensors(module)
            for kind, tensors in (("param", params), ("buffer", buffers)):
                for key, tensor in tensors.items():
                    if tensor is not None:
                        self._add(prefix + key, kind, tensor)
            if id(module) not in self._module_names:
                self._module_names[id(module)] = path
                for key, item in self._snapshot.add_module(module):
                    self._hint(prefix + key, item)

    def _hint(self, name: str, item: Any) -> None:
        inside = enumerate(item[:64]) if isinstance(item, list | tuple) else ()
        for path, each in [(name, item), *((f"{name}.{i}", x) for i, x in inside)]:
            if isinstance(each, torch.Tensor):
                self._hints.setdefault(id(each), (path, each))

    def module_name(self, module: nn.Module) -> str | None:
        """The module's name. One with no tensors and no parent, like an inline loss, has none."""
        if id(module) not in self._module_names and module.state_dict(keep_vars=True):
            self.add_module(type(module).__name__.lower(), module)
        return self._module_names.get(id(module))

    def value_of(self, tensor: torch.Tensor) -> Value:
        """The source that `tensor` is. One that no module holds is registered on first use."""
        if id(tensor) not in self._values:
            if id(tensor) not in self._hints and (tensor.is_meta or tensor.grad_fn):
                raise Refusal(
                    f"this uses a {type_of(tensor).text} tensor that was computed out of sight, "
                    "as in another thread or an extension. Compute it in this thread with torch's "
                    "operators, wrap the extension in torch.library.custom_op, or pass it in."
                )
            kind = "param" if isinstance(tensor, nn.Parameter) else "constant"
            self._add(self._hints.get(id(tensor), (kind,))[0], kind, tensor)
        value = self._values[id(tensor)]
        check_source(value.name, tensor)
        return value

    def _add(self, name: str, kind: str, tensor: torch.Tensor) -> None:
        if known := self._values.get(id(tensor)):
            if name != known.name:
                known.other_names += (name,)
            return
        if nn.parameter.is_lazy(tensor):
            raise Refusal(f"{name} has no shape yet. Run the lazy module once, then trace it.")
        group = {"param": self.params, "buffer": self.buffers, "constant": self.constants}[kind]
        name = unique(name, group)
        seen_as = type_of(tensor)
        if self.compute_dtype and kind == "param" and tensor.is_floating_point():
            seen_as = dataclasses.replace(seen_as, dtype=self.compute_dtype)
        group[name] = self._values[id(tensor)] = Value(name, kind, seen_as, data=tensor)


def check_source(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Refusal(f"{name} is sparse, nested or quantized. Only dense tensors can be sharded.")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Refusal(f"{name} is a {type(tensor).__name__}. Trace with plain, unsharded tensors.")
    if has_gradient_hooks(tensor):
        raise Refusal(f"{name} has a gradient hook, which shards would not run. Remove it first.")


def check_written_apart(written: Iterable[Value], tensors: Mapping[Value, torch.Tensor]) -> None:
    """Refuse a write to memory that two sources share, since their shards would not share it."""
    sharers = collections.defaultdict(list)
    for value, tensor in tensors.items():
        sharers[tensor.untyped_storage()].append(value)
    for value in written:
        for other in sharers[tensors[value].untyped_storage()] if value in tensors else ():
            if other is not value:
                raise Refusal(
                    f"{value.name} is written in place and shares memory with {other.name}, "
                    "which their shards would not. Pass a clone of one of them."
                )


def _contents(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """What `item` holds or refers to, each with a name."""
    prefix = f"{name}." if name else ""
    if isinstance(item, list | tuple | dict):
        if len(item) <= 1024:
            for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
                yield f"{prefix}{key}", inner
    elif isinstance(item, functools.partial):
        yield name, item.func
        yield from ((f"arg{index}", inner) for index, inner in enumerate(item.args))
        yield from item.keywords.items()
    elif inspect.ismethod(item):
        yield name, item.__self__
        yield name, item.__func__
    elif inspect.isfunction(item):
        yield from _references(item)
    elif not (inspect.ismodule(item) or isinstance(item, type)):
        attributes = getattr(item, "__dict__", {})
        yield from ((f"{prefix}{key}", inner) for key, inner in list(attributes.items()))


def _references(fn: Any) -> Iterator[tuple[str, Any]]:
    """The closure, defaults and globals of a function that is not torch's own."""
    if (fn.__module__ or "").partition(".")[0] == "torch" and not hasattr(fn, "__wrapped__"):
        return
    code = fn.__code__
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that is not bound yet.
            yield name, cell.cell_contents
    positional = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(positional), reversed(fn.__defaults__ or ()), strict=False)
    yield from (fn.__kwdefaults__ or {}).items()
    for each in codes_in(code):
        yield from (
            (name, fn.__globals__[name]) for name in each.co_names if name in fn.__globals__
        )
