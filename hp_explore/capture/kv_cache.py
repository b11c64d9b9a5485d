"""Finds the tensors of a KV cache, which hides them from the walk over arguments and results."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hp_explore.graph.pytree import ATOMS, entries

_NAMES = ("past_key_values", "past_key_value", "kv_cache", "kv_caches")
_MODULE = re.compile(r"(kv|keyvalue)_?cache", re.I)
_DEEPEST = 8


def caches_in(tree: Any, name: Any = "") -> Iterator[Any]:
    """Yield the objects of a class called ...Cache, and whatever has a cache's usual name."""
    if name in _NAMES or any(kind.__name__.endswith("Cache") for kind in type(tree).__mro__):
        yield tree
    elif not isinstance(tree, torch.Tensor) and (node := entries(tree)):
        for key, child in node[0].items():
            yield from caches_in(child, key)


def cache_modules(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if _MODULE.search(type(module).__name__)]


def held_by(item: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """Yield the keys and values in a cache, without its counters and positions."""
    if isinstance(item, torch.Tensor):
        if item.ndim > 2 and item.numel() and not isinstance(item, nn.Parameter):
            yield item
    elif depth < _DEEPEST and type(item) not in ATOMS:
        if isinstance(item, list | tuple | Mapping):
            inside = item.values() if isinstance(item, Mapping) else item
        elif inspect.ismodule(item) or inspect.isclass(item):
            return
        else:
            inside = getattr(item, "__dict__", {}).values()
        for each in list(inside):
            yield from held_by(each, depth + 1)
