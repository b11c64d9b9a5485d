"""The source of the `TracedCall` record, which an exported file compares each call with."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from hp_explore.codegen.emit.expressions import RawSource, literal
from hp_explore.codegen.emit.name_lists import names_text
from hp_explore.codegen.file.contents import ExportedCall, StateValue
from hp_explore.codegen.file.storage import StorageLines
from hp_explore.codegen.modules.signature import like, pattern, signature_of
from hp_explore.codegen.select import Selector
from hp_explore.graph.program import Value
from hp_explore.graph.state_values import summary
from hp_explore.graph.walk import regions_in

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def traced_text(calls: Sequence[ExportedCall], storage: StorageLines) -> str:
    """The first call's record has what all the calls ask of the model, and the others' records."""
    selector, every = calls[0].selector, [each.accepted for each in calls]
    others = [RawSource(_record(each, {})) for each in calls[1:]]
    fields: dict[str, Any] = {
        "modules": _modules(selector),
        "frozen": _names(storage.frozen()),
        "tied": storage.tied(),
        **({} if all(each.any_mode for each in every) else _modes(selector)),
        "state": _grouped([value for each in every for value in each.state]),
        "caches": _grouped([value for each in every for value in each.caches]),
        "unchecked": {key: name for each in every for key, name in each.unchecked.items()},
        "others": others,
    }
    if (program := selector.ranks.program).root.has_autocast:
        fields["autocast"] = str(program.autocast or "off")
    return _record(calls[0], fields)


def _record(call: ExportedCall, fields: dict[str, Any]) -> str:
    root, refer, accepted = call.selector.calls.root, call.selector.namespace.refer, call.accepted

    def tensor(value: Value) -> str:
        return like(root.arguments[value], refer, accepted.names.get(value))

    given = signature_of(root).given
    arguments = {name: RawSource(pattern(each, tensor, refer)) for name, each in given.items()}
    own = {"why_fixed": accepted.why_fixed, "equal_on": list(accepted.equal_on)}
    fields = {"sizes": dict(accepted.sizes)} | own | fields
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
