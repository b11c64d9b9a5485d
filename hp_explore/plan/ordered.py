"""Keeps the order of axes and pins in a file whose keys are sorted: as lists of single entries."""

import re
from collections.abc import Mapping
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.plan.fields import at, short

BY_MODULE = ("module_inputs", "module_outputs")
BY_NAME = ("inputs", "outputs", "params", "params_used", "grads", "optimizer", "values")

_WILDCARD = re.compile(r"[*{\\]")


def to_entries(data: dict[str, Any]) -> dict[str, Any]:
    """Turn each mapping whose order counts into a list of mappings with one key."""
    found = dict(data)
    for key in data.keys() & {"mesh", *BY_NAME, *BY_MODULE}:
        found[key] = _entries(data[key])
    if "inputs" in data.get("model", ()):
        found["model"] = data["model"] | {"inputs": _entries(data["model"]["inputs"])}
    return found


def _entries(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return [{key: _entries(entry)} for key, entry in value.items()]


def from_entries(data: Mapping[str, Any], keys_have_order: bool) -> dict[str, Any]:
    """Undo `to_entries`. Unless `keys_have_order`, refuse a plain mapping whose order counts."""
    found = dict(data)
    for section, spec in data.items():
        with at(section):
            if section == "model" and isinstance(spec, Mapping) and "inputs" in spec:
                with at("inputs"):
                    found[section] = {**spec, "inputs": _joined(spec["inputs"])}
            elif section == "mesh":
                found[section] = _joined(spec) if keys_have_order else _axes(spec)
            elif section in (*BY_NAME, *BY_MODULE):
                found[section] = _joined(spec) if keys_have_order else _pins(spec)
            if section in BY_MODULE and isinstance(found[section], Mapping):
                modules = found[section] = dict(found[section])
                for module, ports in modules.items():
                    with at(module):
                        modules[module] = _joined(ports) if keys_have_order else _ports(ports)
    return found


def _axes(spec: Any) -> Any:
    if isinstance(spec, Mapping) and len(spec.keys() - {"ranks"}) > 1:
        axes = ", ".join(f"{name}: {size}" for name, size in spec.items() if name != "ranks")
        raise PlanError(
            "The order of the axes matters, and tools may sort the keys of a mapping. Write a "
            f"list, outermost axis first, as in mesh: [{axes:.200}]."
        )
    for entry in spec if isinstance(spec, list) else ():
        if isinstance(entry, str) and re.fullmatch(r"\w+:[0-9]+", entry):
            raise PlanError(f"{short(entry)} needs a space after the colon.")
    return _joined(spec)


def _pins(spec: Any) -> Any:
    # Patterns with no name in common may still reach one tied weight. For names that is an error.
    if isinstance(spec, Mapping) and any(map(_WILDCARD.search, spec)):
        _check_agree(spec, "The last pattern that matches a name wins")
    return _sorted(spec)


def _ports(spec: Any) -> Any:
    if isinstance(spec, Mapping):
        _check_agree(spec, "A tensor may have several names and positions, of which the last wins")
    return _sorted(spec)


def _check_agree(spec: Mapping[str, Any], because: str) -> None:
    first = next(iter(spec), "")
    if any(pin != spec[first] for pin in spec.values()):
        raise PlanError(
            f"{because}, and tools may sort the keys of a mapping. Write a list, with a dash "
            f"before each entry, as in - {short(first)}: ... (in JSON, objects with one key)."
        )


def _sorted(spec: Any) -> Any:
    """Give a plain mapping one order, so that it makes an equal plan however it is typed."""
    return dict(sorted(spec.items())) if isinstance(spec, Mapping) else _joined(spec)


def _joined(spec: Any) -> Any:
    """Join a list of entries into one mapping. Anything else is left to the section's reader."""
    if not isinstance(spec, list) or (spec and not any(isinstance(each, dict) for each in spec)):
        return spec
    joined: dict[str, Any] = {}
    for index, entry in enumerate(spec):
        with at(index):
            if not isinstance(entry, dict) or len(entry) != 1:
                raise PlanError(
                    "Each entry of this list is one key and its value, after a dash of its own; "
                    f"got {short(entry)}."
                )
            if not joined.keys().isdisjoint(entry):
                raise PlanError(f"{short(next(iter(entry)))} is repeated; keep one.")
            joined |= entry
    return joined
