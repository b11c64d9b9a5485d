"""The attribute paths from modules to their tensors and submodules, cached for each program."""

from typing import Any

import torch

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Program, Region, Value


class AttributePaths:
    def __init__(self, program: Program) -> None:
        self._values = {id(value.data): value for value in program.sources if value.is_stored}
        self._paths: dict[tuple[Region, Region | Value], str | None] = {}
        self._inside: dict[Region, list[Value]] = {}

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        return self._values.get(id(tensor))

    def path(self, owner: Region, wanted: Region | Value) -> str | None:
        """The attributes that lead from the module `owner` to a tensor, or to a module it calls."""
        if (owner, wanted) not in self._paths:
            self._paths[owner, wanted] = _path(owner, wanted)
        return self._paths[owner, wanted]

    def stored_in(self, region: Region) -> list[Value]:
        """The parameters and buffers of a module and of those inside it."""
        if region not in self._inside:
            module = region.callee
            is_module = isinstance(module, torch.nn.Module)
            tensors = [*module.parameters(), *module.buffers()] if is_module else []
            self._inside[region] = [value for x in tensors if (value := self.value_of(x))]
        return self._inside[region]


@cached_analysis
def attribute_paths_of(program: Program) -> AttributePaths:
    return AttributePaths(program)


def _path(owner: Region, wanted: Region | Value) -> str | None:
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
