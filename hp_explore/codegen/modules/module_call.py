"""One call of a module in the per-rank program, with its arguments and results."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.codegen.modules.attribute_paths import AttributePaths, attribute_paths_of
from hp_explore.graph.program import Region, Value
from hp_explore.inference.steps import Compute, Control, RankProgram, Reshard, Send, ShardedValue


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. `items` are its own steps and the calls of its submodules."""

    region: Region
    parent: ModuleCall | None
    ranks: RankProgram
    entering: Mapping[str, Any]
    leaving: Mapping[str, Any] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    takes: dict[ShardedValue, None] = field(default_factory=dict)  # Made outside and used inside.
    gives: dict[ShardedValue, None] = field(default_factory=dict)  # Made inside and used outside.
    arguments: dict[Value, ShardedValue] = field(default_factory=dict)  # What its caller passes,
    results: dict[Value, ShardedValue] = field(default_factory=dict)  # and what it returns.
    updates: dict[Value, ShardedValue] = field(default_factory=dict)  # Sources it writes back.
    result: Any = None  # As `region.result`, with the keys of `results` in it.
    stages: set[int] = field(default_factory=set)
    depth: int = 0
    why_inlined: str = ""  # Why it is not a function of its arguments alone, if so.

    @property
    def module(self) -> torch.nn.Module | None:
        callee = self.region.callee
        return callee if isinstance(callee, torch.nn.Module) else None

    @property
    def forward(self) -> Any:
        """The module's bound `forward`, or the traced function."""
        return self.region.callee if self.module is None else self.module.forward

    @property
    def unbound_forward(self) -> Any:
        return self.region.callee if self.module is None else type(self.module).forward

    @functools.cached_property
    def paths(self) -> AttributePaths:
        return attribute_paths_of(self.ranks.program)

    @property
    def stored(self) -> list[ShardedValue]:
        """The parameters and buffers whose shapes its Python code could read."""
        return [self.ranks.sources[value].local for value in self.paths.stored_in(self.region)]

    def attribute(self, value: Value) -> str | None:
        """The attribute path at which the module keeps a parameter, buffer or other tensor."""
        return self.paths.path(self.region, value) if value.is_stored else None

    def path_of(self, child: ModuleCall) -> str | None:
        return self.paths.path(self.region, child.region)

    @functools.cached_property
    def children(self) -> list[ModuleCall]:
        return [item for item in self.items if isinstance(item, ModuleCall)]

    @property
    def reads(self) -> Sequence[ShardedValue]:
        return list(self.arguments.values())

    @property
    def makes(self) -> Sequence[ShardedValue]:
        return [local for local in self.results.values() if local not in self.arguments.values()]

    @property
    def kept(self) -> list[ShardedValue]:
        """The values that must exist when it returns."""
        return [*self.results.values(), *self.updates.values(), *self.gives]


Item = Compute | Reshard | Send | Control | ModuleCall


def traced_value(local: ShardedValue) -> Value:
    """The traced value behind `local`, also where expert dispatch gave it a per-rank one."""
    value = local.value
    made = value.producer.results if value.producer else ()
    if not made or value in made:
        return value
    return next((each for each in made if value.name.startswith(f"{each.name}/")), value)


def needed_items(items: Sequence[Item], kept: Iterable[ShardedValue]) -> list[Item]:
    """`items` without the calls and slices whose results nothing uses."""
    live, found = set(kept), []
    for item in reversed(items):
        if isinstance(item, Compute):
            is_pure = bool(item.results) and item.has_rule and not item.call.op.random
        else:
            is_pure = isinstance(item, Reshard) and not item.communicates
        if not is_pure or not live.isdisjoint(item.makes):
            live.update(item.reads)
            found.append(item)
    return found[::-1]
