"""Small edits to a plan. An edited pattern still matches the same names."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from hp_explore.graph.program import Program, Value
from hp_explore.graph.repeats import repeats_of
from hp_explore.inference.analysis.pins import Pin, input_pins
from hp_explore.inference.analysis.step_check import microbatch_counts
from hp_explore.layout import Blocks, Layout, Mesh
from hp_explore.layout.split import tidy
from hp_explore.plan import Plan
from hp_explore.plan.compress import compress
from hp_explore.plan.patterns import resolve
from hp_explore.plan.plan import pinned_layouts

LayoutMap = Callable[[Layout], Layout | str | None]


class PlanEdit(NamedTuple):
    description: str
    make: Callable[[], Plan]  # It raises if the changed plan is invalid.


def without_axes(layout: Layout, names: Collection[str]) -> Layout:
    dims = (tidy(t for t in d if isinstance(t, Blocks) or t.name not in names) for d in layout.dims)
    partials = tuple(entry for entry in layout.partials if entry[0].name not in names)
    return Layout(layout.mesh, tuple(dims), partials)


def repinned(plan: Plan, program: Program, changes: Mapping[Pin, Layout | None]) -> Plan:
    """Give each of these pins another layout, or remove it for None."""
    for pin, layout in changes.items():
        pins = getattr(plan, pin.section)
        if isinstance(pins, tuple):
            names = getattr(program, pin.section)
            changed: Any = [*(dict(zip(names, pins, strict=True)) | {pin.key: layout}).values()]
        else:
            own = _mapped(pins.get(pin.key), functools.partial(_swapped, pin.layout, layout))
            changed = {key: own if key == pin.key else at for key, at in pins.items()}
            changed = {key: at for key, at in changed.items() if at}
        plan = plan.replace(**{pin.section: changed})
    return plan


def _swapped(old: Layout, new: Layout | None, layout: Layout) -> Layout | None:
    return new if layout == old else layout


def with_layouts(plan: Plan, change: LayoutMap, mesh: Mesh | None = None) -> Plan:
    """Apply `change` to every pinned layout, and perhaps put the plan on another mesh."""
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
    """Add pins for these weights, and for their like in repeated layers that were stored alike."""
    stored = {name: v for v in program.sources if v.is_stored for name in (v.name, *v.other_names)}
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


def microbatch_choices(plan: Plan, program: Program) -> list[int]:
    """List the counts of microbatches that the plan's inputs and stages allow, smallest first."""
    ranks = plan.mesh.shape[plan.pipeline.axis] if plan.pipeline else 1
    is_virtual = plan.pipeline is not None and len(plan.pipeline.starts) >= ranks
    layouts = {value: pin.layout for value, pin in input_pins(program, plan).items()}
    return microbatch_counts(program, layouts, ranks if is_virtual else 1)


def with_microbatches(plan: Plan, program: Program, most: int) -> Plan:
    """Give the plan as many microbatches as divide its batch, up to `most`."""
    counts = microbatch_choices(plan, program) if most > 1 else [1]
    return plan.replace(microbatches=max(count for count in counts if count <= most))
