"""Recording the Python state that traced code reads: attributes, closures and globals.

A program holds the values that these had, so it is right only while they keep them.
"""

import argparse
import dis
import functools
import inspect
import random
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import nn

from hp_explore.capture.patches import NO_STATE, report_reads_of
from hp_explore.graph.program import PythonState, Region, StateRead
from hp_explore.graph.pytree import ATOMS
from hp_explore.graph.spans import is_in_library
from hp_explore.graph.state_values import UNSET, state_at, summary, variables_of
from hp_explore.graph.torch_private import tensor_leaves

_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, types.ModuleType, type)
_SCOPES = (dict, types.CellType, types.ModuleType, type)
_DEEPEST_PATH = 8
_MOST_ITEMS = 64

Place = tuple[str, str]  # A module's name, and a path from it as `state_at` takes it.


class StateRecorder:
    def __init__(self, callee: Any) -> None:
        self._reads: dict[tuple[int, str], StateRead | None] = {}
        # Each object whose attributes are followed, with its place and what they were at first.
        self._objects: dict[int, tuple[Any, Place, dict[str, Any]]] = {}
        self._functions: dict[int, tuple[Any, list[StateRead]]] = {}
        self._through: dict[tuple[int, str], list[StateRead]] = {}
        self._class_attribute: Callable[..., Any] = functools.cache(inspect.getattr_static)
        self._is_random = False
        self._callee = callee

    def start(self, root: Region) -> None:
        if isinstance(self._callee, nn.Module):
            for name, module in self._callee.named_modules():
                self._objects[id(module)] = module, (name, ""), dict(vars(module))
        else:
            root.state.update(dict.fromkeys(self._follow(self._callee, ("", ""), frozenset())))

    def known(self, holder: Any, name: str) -> list[StateRead] | None:
        """What reading this attribute reads, if that is known already."""
        return self._through.get((id(holder), name))

    def read(self, holder: Any, name: str) -> list[StateRead]:
        """Note the first read of an attribute. It is state unless this call has just set it."""
        found = self._through[id(holder), name] = []
        if id(holder) not in self._objects or name.startswith("__"):
            return found
        _, place, before = self._objects[id(holder)]
        own, shared = vars(holder), self._class_attribute(type(holder), name, UNSET)
        if own.get(name, UNSET) is not before.get(name, UNSET):
            return found
        if name == "forward" or (name not in own and inspect.isfunction(shared)):
            found += self._follow(shared, _inside(place, name), frozenset())
        elif name in own or not hasattr(shared, "__get__"):  # A property's own reads are seen.
            value = getattr(holder, name, UNSET)
            if name in own or not isinstance(value, (torch.Tensor, nn.Module)):
                found += self._note(holder, name, value, _inside(place, name), frozenset())
        return found

    def _note(
        self, holder: Any, key: str, value: Any, place: Place, names: frozenset[str]
    ) -> list[StateRead]:
        """The read of one value, and of all that is reached through it unseen."""
        if (id(holder), key) in self._reads:
            return [read] if (read := self._reads[id(holder), key]) else []
        # An import or a definition is no state; a function that an object holds is.
        is_fixed = isinstance(holder, _SCOPES) and (
            inspect.isroutine(value) or isinstance(value, types.ModuleType | type)
        )
        read = None if is_fixed else StateRead(*place, summary(value), holder, key)
        self._reads[id(holder), key] = read
        return ([read] if read else []) + self._follow(value, place, names)

    def _follow(self, value: Any, place: Place, names: frozenset[str]) -> list[StateRead]:
        """The reads that `value` leads to. `names` are those that the code around it mentions."""
        is_leaf = type(value) in ATOMS or isinstance(value, torch.Tensor)
        if is_leaf or place[1].count(".") >= _DEEPEST_PATH:
            return []
        if id(value) in self._functions:
            return self._functions[id(value)][1]
        if isinstance(value, _GENERATORS):
            self._is_random = True
        elif inspect.isfunction(function := getattr(value, "__func__", value)):
            return self._variables(inspect.unwrap(function), place)
        elif isinstance(value, nn.Module):
            for name, module in value.named_modules():
                self._add_object(module, _inside(place, name))
        elif isinstance(value, tuple | list | dict) and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner = [(_inside(place, str(k)), x) for k, x in items if "." not in str(k)]
            return [read for at, item in inner for read in self._follow(item, at, names)]
        elif type(value) is types.SimpleNamespace or _is_users_namespace(value):
            # Reads of these cannot be seen, so all that the code could mean counts.
            keys = [key for key in vars(value) if key in names or not (names or key[0] == "_")]
            each = (self._note(value, k, getattr(value, k), _inside(place, k), names) for k in keys)
            return [read for reads in each for read in reads]
        elif _holds_settings(value):
            report_reads_of(type(value))
            self._add_object(value, place)
        return []

    def _add_object(self, item: Any, place: Place) -> None:
        self._objects.setdefault(id(item), (item, place, dict(vars(item))))

    def _variables(self, function: Any, place: Place) -> list[StateRead]:
        """The closure and globals of a user's function. A library's differ among machines."""
        if id(function) not in self._functions and inspect.isfunction(function):
            self._functions[id(function)] = function, (found := [])
            code, variables = function.__code__, variables_of(function)
            names = _names_in(code)
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            is_users = not is_in_library(code.co_filename)
            for name in sorted(cells.keys() | _globals_of(code)) if is_users else ():
                if name in variables and name != "__class__":
                    holder = cells.get(name) or function.__globals__
                    found += self._note(holder, name, variables[name], _inside(place, name), names)
        return self._functions.get(id(function), (None, []))[1]

    def finish(self, is_constant: Callable[[torch.Tensor], bool], drew: bool) -> PythonState:
        """What was read and written. Call this before the traced code's writes are undone."""
        reads = [read for read in self._reads.values() if read]
        written: dict[Place, Any] = {}
        for holder, place, before in self._objects.values():
            for name, value in vars(holder).items():
                if before.get(name, UNSET) is not value and name not in NO_STATE:
                    written[_inside(place, name)] = value
        for read in reads:
            now = value_of(read)
            if now is not read.value and repr(summary(now)) != repr(read.value):
                read.changed, written[read.module, read.path] = True, now
        for read in reads:
            read.is_cache = read.changed and _is_cache(read, written, is_constant)
        return PythonState(reads, list(written), drew or self._is_random)


def value_of(read: StateRead) -> Any:
    """What the variable holds now."""
    if isinstance(read.holder, types.CellType):
        return read.holder.cell_contents
    return state_at(read.holder, read.key)


def _is_cache(
    read: StateRead, written: Mapping[Place, Any], is_constant: Callable[[torch.Tensor], bool]
) -> bool:
    """Whether the variable was empty, and its owner stored tensors that follow from sizes alone."""
    can_be_emptied = read.value == {} or (
        read.value in (None, UNSET) and isinstance(read.holder, nn.Module)
    )
    owner = read.module, read.path.rpartition(".")[0]
    stored = [x for at, x in written.items() if (at[0], at[1].rpartition(".")[0]) == owner]
    tensors = tensor_leaves(value_of(read)) or tensor_leaves(stored)
    return can_be_emptied and bool(tensors) and all(map(is_constant, tensors))


def _inside(place: Place, key: str) -> Place:
    return place[0], f"{place[1]}.{key}" if place[1] and key else place[1] or key


def _is_users_namespace(value: Any) -> bool:
    if not isinstance(value, types.ModuleType | type):
        return False
    module = value if inspect.ismodule(value) else sys.modules.get(value.__module__)
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    return name.partition(".")[0] not in sys.stdlib_module_names and not is_in_library(file)


def _holds_settings(value: Any) -> bool:
    """Whether `value` is like a config, and not a logger, a lock or another library object."""
    if isinstance(value, _NAMESPACES):
        return isinstance(value, argparse.Namespace)
    package = type(value).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "numpy", "hp_explore")
    return not is_foreign and hasattr(value, "__dict__")


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    """`code` and that of the functions defined inside it, outer ones first."""
    codes = [code]
    for each in codes:
        codes += filter(inspect.iscode, each.co_consts)
    return codes


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for each in codes_in(code) for name in each.co_names)


@functools.lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    instructions = (x for each in codes_in(code) for x in dis.get_instructions(each))
    return frozenset(x.argval for x in instructions if x.opname == "LOAD_GLOBAL")
