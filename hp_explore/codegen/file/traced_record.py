"""The source of the `TracedCall` record, which an exported file compares each call with."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hp_explore.codegen.emit.expressions import RawSource, literal
from hp_explore.codegen.emit.name_lists import names_text
from hp_explore.codegen.file.storage import StorageLines
from hp_explore.codegen.modules.signature import like, pattern, signature_of
from hp_explore.codegen.select import Selector
from hp_explore.graph.program import Value
from hp_explore.graph.state_values import summary
from hp_explore.graph.walk import regions_in

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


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


def traced_text(selector: Selector, storage: StorageLines, accepted: AcceptedCalls) -> str:
    root, refer = selector.calls.root, selector.namespace.refer

    def tensor(value: Value) -> str:
        return like(root.arguments[value], refer, accepted.names.get(value))

    given = signature_of(root).given
    arguments = {name: RawSource(pattern(each, tensor, refer)) for name, each in given.items()}
    fields: dict[str, Any] = {
        "modules": _modules(selector),
        "sizes": dict(accepted.sizes),
        "why_fixed": accepted.why_fixed,
        "equal_on": list(accepted.equal_on),
        "frozen": _names(storage.frozen()),
        "tied": storage.tied(),
        **({} if accepted.any_mode else _modes(selector)),
        "state": _grouped(accepted.state),
        "caches": _grouped(accepted.caches),
        "unchecked": dict(accepted.unchecked),
    }
    if (program := selector.ranks.program).root.has_autocast:
        fields["autocast"] = str(program.autocast or "off")
    shown = [f"{k}={literal(v, refer)}" for k, v in fields.items() if v or k == "training"]
    return f"TracedCall({', '.join([literal(arguments, refer), *shown])})"


def _names(names: Sequence[str]) -> RawSource | None:
    return RawSource(names_text(names)) if names else None


def _modules(selector: Selector) -> dict[str, RawSource | None]:
    """The modules that were called, and the lists that hold them, by kind."""
    root = selector.calls.root
    called = {id(region.callee) for region in regions_in(root.region)}
    by_kind = defaultdict(list)
    for name, module in root.module.named_modules() if root.module is not None else ():
        inside = module.modules() if isinstance(module, _LISTS) else [module]
        if not called.isdisjoint(map(id, inside)):
            by_kind[summary(module)].append(name)
    return {kind: _names(names) for kind, names in by_kind.items()}


def _modes(selector: Selector) -> dict[str, Any]:
    root = selector.calls.root
    if root.module is None:
        return {}
    training = bool(root.region.training)
    named = list(root.module.named_modules(remove_duplicate=False))
    is_switched = root.module.training != training  # Since it was traced.
    modes = {} if is_switched else {id(module): module.training for _, module in named}
    modes |= {id(region.callee): bool(region.training) for region in selector.calls.by_region}
    others = [name for name, module in named if modes.get(id(module), training) != training]
    return {"training": training, "other_mode": _names(others)}


def _grouped(settings: Sequence[StateValue]) -> list[tuple[RawSource | None, str, Any]]:
    alike = defaultdict(list)
    for setting in settings:
        alike[setting.path, repr(setting.value)].append(setting)
    return [(_names([x.module for x in each]), *each[0][1:]) for each in alike.values()]
