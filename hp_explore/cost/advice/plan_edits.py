"""Small changes to a plan, each with the words for it. A changed pattern keeps its reach."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from hp_explore.graph.program import Program, Value
from hp_explore.graph.repeats import repeats_of
from hp_explore.inference.analysis.pins import Pin
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import tidy
from hp_explore.plan import Plan
from hp_explore.plan.compress import compress
from hp_explore.plan.patterns import resolve
from hp_explore.plan.plan import pinned_layouts

LayoutMap = Callable[[Layout], Layout | str | None]


class PlanEdit(NamedTuple):
    description: str
    make: Callable[[], Plan]  # It may raise the errors of a plan that cannot be.


def without_axes(layout: Layout, names: Iterable[str]) -> Layout:
    gone = set(names)
    dims = (
        tidy(t for t in split if not (isinstance(t, Axis) and t.name in gone))
        for split in layout.dims
    )
    return Layout(
        layout.mesh, tuple(dims), tuple(p for p in layout.partials if p[0].name not in gone)
    )


def repinned(plan: Plan, program: Program, changes: Mapping[Pin, Layout | None]) -> Plan:
    """Each of these pins with another layout; with None, taken out."""
    for pin, layout in changes.items():
        pins = getattr(plan, pin.section)
        if isinstance(pins, tuple):
            names = getattr(program, pin.section)
            changed: Any = [
                layout if n == pin.key else at for n, at in zip(names, pins, strict=True)
            ]
        else:
            own = _mapped(pins.get(pin.key), functools.partial(_swapped, pin.layout, layout))
            changed = {key: own if key == pin.key else at for key, at in pins.items()}
            changed = {key: at for key, at in changed.items() if at}
        plan = plan.replace(**{pin.section: changed})
    return plan


def _swapped(old: Layout, new: Layout | None, layout: Layout) -> Layout | None:
    return new if layout == old else layout


def with_layouts(plan: Plan, change: LayoutMap, mesh: Mesh | None = None) -> Plan:
    """Every pinned layout changed, perhaps for another mesh."""
    sections = dict.fromkeys(str(keys[0]) for keys, _ in pinned_layouts(plan))
    changed = {section: _mapped(getattr(plan, section), change) for section in sections}
    return plan.replace(mesh=mesh or plan.mesh, **changed)


def _mapped(pins: Any, change: LayoutMap) -> Any:
    if isinstance(pins, Mapping):
        return {key: new for key, pin in pins.items() if (new := _mapped(pin, change))}
    if isinstance(pins, tuple):
        return [_mapped(pin, change) for pin in pins]
    return pins and change(pins)


def with_weights(plan: Plan, program: Program, **sections: Mapping[Value, Layout]) -> Plan:
    """These weights pinned last, and so are those of repeated layers that were stored alike."""
    stored = {
        name: value
        for value in program.sources
        if value.kind != "input"
        for name in (value.name, *value.other_names)
    }
    was = {name: plan.params[key] for name, key in resolve(plan.params, stored, "params").items()}
    changed = {}
    for section, pins in sections.items():
        named = {name: pins[value] for name, value in stored.items() if value in pins}
        for repeat in reversed(repeats_of(program)):
            done: set[str] = set()
            for name in (name for name in list(named) if name not in done):
                done.update(others := repeat.counterparts(name))
                alike = [n for n in others if n in stored and was.get(n) == was.get(name)]
                named = dict.fromkeys(alike, named[name]) | named
        changed[section] = getattr(plan, section) | compress(named, stored)
    return plan.replace(**changed)
