"""Undoing what traced code did to the user's modules, containers and closures."""

import contextlib
import inspect
import itertools
import operator
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import nn

from hp_explore.graph.process_state import shared_by_threads
from hp_explore.graph.pytree import ATOMS

_CONTAINERS = (dict, list, set)
_MODULE_PLUMBING = frozenset(vars(nn.Module()))


@contextlib.contextmanager
def random_state_kept() -> Iterator[Callable[[], bool]]:
    """Restore the random generators of torch, Python and numpy on exit.

    It yields a function that tells whether Python's or numpy's has been used.
    """
    states: Any = random.getstate(), numpy.random.get_state()

    def has_drawn() -> bool:
        pairs = zip(numpy.random.get_state(), states[1], strict=True)
        return random.getstate() != states[0] or not all(numpy.array_equal(*x) for x in pairs)

    with _generators_put_back():
        yield has_drawn


@shared_by_threads
@contextlib.contextmanager
def _generators_put_back() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


class Snapshot:
    """Shallow copies of mutable objects. Tensors need none: tracing never writes to them."""

    def __init__(self) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._empty: list[Any] = []
        self._cells: list[tuple[Any, Any]] = []

    def add(self, item: Any) -> None:
        if isinstance(item, _CONTAINERS):
            if not item:
                self._empty.append(item)  # Most are a module's hook tables, which need no copy.
            elif id(item) not in self._containers:
                kind: Any = next(kind for kind in _CONTAINERS if isinstance(item, kind))
                self._containers[id(item)] = item, kind(item)
        elif inspect.isfunction(item):
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # A variable that is not bound yet.
                    self._cells.append((cell, cell.cell_contents))
        elif not (inspect.ismodule(item) or isinstance(item, type)) and hasattr(item, "__dict__"):
            self.add(vars(item))

    def add_module(self, module: nn.Module) -> list[tuple[str, Any]]:
        """Add a module, and return its own attributes, other than numbers and text."""
        attributes = vars(module)
        self.add(attributes)
        own = []
        for name, item in attributes.items():
            if type(item) not in ATOMS:
                self.add(item)
                if name not in _MODULE_PLUMBING:
                    own.append((name, item))
        return own

    def restore(self) -> None:
        for item in self._empty:
            item.clear()
        for item, before in self._containers.values():
            if isinstance(item, list):
                item[:] = before
            elif not _same_entries(item, before):
                item.clear()
                item.update(before)
        for cell, before in self._cells:
            cell.cell_contents = before


def _same_entries(item: Any, before: Any) -> bool:
    if isinstance(item, set):
        return item == before
    entries = itertools.chain(item, item.values()), itertools.chain(before, before.values())
    return len(item) == len(before) and all(map(operator.is_, *entries))
