"""The attribute paths from modules to their tensors and submodules, cached for each program."""

import functools
from typing import Any

import torch

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Program, Region, Value


class AttributePaths:
    def __init__(self, program: Program) -> None:
        self._values = {id(value.data): value for value in program.sources if value.is_stored}
        self.path, self.stored_in = functools.cache(_path), functools.cache(self._stored_in)

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        return self._values.get(id(tensor))

    def _stored_in(self, region: Region) -> list[Value]:
        """The parameters and buffers of a module and of those inside it."""
        if not isinstance(module := region.callee, torch.nn.Module):
            return []
        return [*filter(None, map(self.value_of, (*module.parameters(), *module.buffers())))]


attribute_paths_of = cached_analysis(AttributePaths)


def _path(owner: Region, wanted: Region | Value) -> str | None:
    """The attributes that lead from the module `owner` to a tensor, or to a module it calls."""
    module, item = owner.callee, wanted.data if isinstance(wanted, Value) else wanted.callee
    if not isinstance(module, torch.nn.Module) or item is module:
        return None
    prefix = f"{owner.name}." if owner.name else ""
    for name in (wanted.name, *getattr(wanted, "other_names", ())):
        if name.startswith(prefix) and _found_at(module, name[len(prefix) :]) is item:
            return name[len(prefix) :]
    # A shared module is named after the first place where it stands.
    others = module.named_modules() if isinstance(wanted, Region) else ()
    return next((name for name, each in others if each is item), None)


def _found_at(module: Any, path: str) -> Any:
    for key in path.split("."):
        module = getattr(module, key, None) if isinstance(module, torch.nn.Module) else None
    return module
