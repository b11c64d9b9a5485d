"""Compares two plans, pin by pin."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hp_explore.plan.files import plan_data
from hp_explore.plan.plan import SECTIONS, Plan
from hp_explore.plan.precision import precision_text


class Change(NamedTuple):
    """One difference. `before` or `after` is None where that plan has no such key."""

    section: str
    key: str
    before: str | None
    after: str | None


def differences(before: Plan, after: Plan) -> list[Change]:
    """List the differences. The list is empty exactly when the plans are equal."""
    found = []
    if before.mesh != after.mesh:
        found.append(Change("mesh", "", str(before.mesh), str(after.mesh)))
    sides = _data(before), _data(after)
    for section in SECTIONS:
        old, new = (dict(_entries(side.get(section, {}), "")) for side in sides)
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        found += [Change(section, key, old.get(key), new.get(key)) for key in changed]
        # The last match wins, so the same patterns in another order are another plan.
        orders = [
            ", ".join(key for key in side if key in old and key in new) for side in (old, new)
        ]
        if orders[0] != orders[1]:
            found.append(Change(section, "(order)", *orders))
    return found


def _data(plan: Plan) -> dict[str, Any]:
    """Give the plan's data, with the sections that read best as one line joined into one."""
    data = plan_data(plan)
    if plan.precision:
        data["precision"] = precision_text(plan.precision)
    if plan.recompute:
        data["recompute"] = ", ".join(
            repr(each) if "," in each else each for each in plan.recompute
        )
    return data


def _entries(data: Any, path: str) -> Iterator[tuple[str, str]]:
    if not isinstance(data, dict | list):
        yield path, "open" if data is None else str(data)
        return
    if path and not data:
        yield path, "empty"
    for key, entry in data.items() if isinstance(data, dict) else enumerate(data):
        yield from _entries(entry, f"{path}[{key}]" if path else str(key))
