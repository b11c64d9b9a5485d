"""What goes into an exported file: the calls that it can run, and the engine that it stands on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hp_explore.codegen.emit.listing import Rewrite
from hp_explore.codegen.file.torch_storage import TorchStorage
from hp_explore.codegen.file.training import StepText
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.select import Selector
from hp_explore.graph.program import Region, Value


class StateValue(NamedTuple):
    """A piece of Python state, with the `summary` of its value."""

    module: str
    path: str
    value: Any


@dataclass(frozen=True)
class AcceptedCalls:
    """How a call may differ from the traced one. The runtime's `TracedCall` has these fields."""

    names: Mapping[Value, Mapping[int, str]] = field(default_factory=dict)  # Of inputs' dimensions.
    sizes: Mapping[str, range] = field(default_factory=dict)
    why_fixed: str = ""
    equal_on: Sequence[str] = ()
    any_mode: bool = False
    state: Sequence[StateValue] = ()
    caches: Sequence[StateValue] = ()
    unset: Sequence[str] = ()
    unchecked: Mapping[str, str] = field(default_factory=dict)
    takes_microbatches: bool = False  # Whether `sizes` has the size of the plan's.
    for_any_size: Callable[[str], str] = str  # Of a printed forward's text.


@dataclass
class Variant:
    """One distinct forward, with the calls that it serves."""

    rewrite: Rewrite
    calls: list[ModuleCall]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(call.region.name for call in self.calls))


@dataclass
class ExportedCall:
    """One traced call of the model, with its code."""

    selector: Selector
    accepted: AcceptedCalls = field(default_factory=AcceptedCalls)

    @functools.cached_property
    def variants(self) -> list[Variant]:
        found: dict[object, Variant] = {}
        for call, first in self.selector.in_use():
            rewrite = self.selector.rewrite(first)
            rules = self.selector.source_rules.get(call.region.name)
            key = type(call.region.callee), call.parent is None, rewrite.text, rules
            found.setdefault(key, Variant(rewrite, [])).calls.append(call)
        return list(found.values())

    @functools.cached_property
    def inlined(self) -> set[str]:
        """The modules whose work is printed in their callers, and which are never called."""
        return {x.region.name for x in self.selector.calls if self.selector.host(x) is not x}


@dataclass
class Contents:
    calls: Sequence[ExportedCall]
    zero: int
    step: StepText | None = None  # None for a file that only runs the traced call.
    on_torch: TorchStorage | None = None
    notes: Sequence[str] = ()

    def host(self, region: Region) -> Region:
        """The innermost module around a region that every call of the model calls."""
        while region.parent and any(region.name in each.inlined for each in self.calls):
            region = region.parent
        return region
