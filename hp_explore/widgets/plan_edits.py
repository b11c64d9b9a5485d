"""The edits that clicks make to layouts and plans. Each returns a new value."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hp_explore.errors import LayoutError, PlanError
from hp_explore.graph.program import Program
from hp_explore.inference.analysis.pins import resolve_pins
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.layout import Axis, Layout, Mesh, Split
from hp_explore.layout.split import tidy
from hp_explore.plan import Pins, Plan
from hp_explore.plan.compress import compress
from hp_explore.plan.patterns import escape, matching
from hp_explore.plan.plan import pinned_layouts
from hp_explore.plan.step import RECOMPUTE_NAMES
from hp_explore.rules.from_plans import with_rules
from hp_explore.views.program.tensors import PARAMETER_SECTIONS, PinSite, names_of, port_keys

_RULE_SECTIONS = ("rules", "module_overrides", "injections")


def _without_axis(layout: Layout, name: str) -> Layout:
    def kept(split: Split) -> Split:
        return tidy(term for term in split if not (isinstance(term, Axis) and term.name == name))

    partials = tuple(entry for entry in layout.partials if entry[0].name != name)
    return Layout(layout.mesh, tuple(map(kept, layout.dims)), partials)


def toggled(layout: Layout, name: str | None, dim: int | None) -> Layout:
    """The layout with axis `name` put innermost on `dim`, or taken off it if it is there.

    A `name` of None takes every axis off. A `dim` of None stands for the partial sum.
    """
    if name is None:
        return layout.with_partials() if dim is None else layout.with_dim(dim, ())
    axis, free = layout.mesh.axis(name), _without_axis(layout, name)
    if dim is None:
        was_there = free.partials != layout.partials
        return free if was_there else free.with_partials((*free.partials, (axis, "sum")))
    was_there = free.dims[dim] != layout.dims[dim]
    return free if was_there else free.with_dim(dim, (*free.dims[dim], axis))


def pinned(
    plan: Plan, program: Program, site: PinSite, layout: Layout | None, names: Sequence[str] = ()
) -> Plan:
    """The plan with `layout` pinned at `site`, or at all of `names`. None removes the pin."""
    names, pins = list(names or [site.name]), getattr(plan, site.section)
    pinnable = _pinnable_names(program, site.section)
    if isinstance(pins, tuple):
        listed = dict.fromkeys(pinnable) | dict(zip(pinnable, pins, strict=False))
        return plan.replace(
            **{site.section: list((listed | dict.fromkeys(names, layout)).values())}
        )

    spellings = {other for name in names for other in names_of(program, site._replace(name=name))}
    ports = port_keys(program, site) if site.port else ()
    kept: dict[str, Any] = {}

    def add(matched: Sequence[str], pin: Any) -> None:
        one = len(matched) == 1
        for pattern in (
            [escape(matched[0])] if one else compress(dict.fromkeys(matched, True), pinnable)
        ):
            earlier = kept.pop(pattern, {})
            kept[pattern] = {**earlier, **pin} if ports else pin

    for pattern, pin in pins.items():
        hit = (
            matching(pattern, spellings) if not ports or any(port in pin for port in ports) else []
        )
        others = (
            [name for name in matching(pattern, pinnable) if name not in spellings] if hit else []
        )
        # A wider pattern can stay as its author wrote it, since the new pin comes later and wins.
        if not hit or (others and layout is not None and set(hit) <= set(names)):
            kept[pattern] = pin
            continue
        if others:
            add(others, pin)
        if ports and (rest := {port: old for port, old in pin.items() if port not in ports}):
            add(hit, rest)
    if layout is not None:
        add(names, {ports[0]: layout} if ports else layout)
    if kept.keys() == pins.keys() and sum(bool(matching(key, spellings)) for key in kept) == 1:
        kept = {key: kept[key] for key in pins}  # One pin has changed, and keeps its line.
    return plan.replace(**{site.section: kept})


def _pinnable_names(program: Program, section: str) -> list[str]:
    if section in ("inputs", "outputs"):
        return list(getattr(program, section))
    if section in PARAMETER_SECTIONS:
        stored = (*program.params.values(), *program.buffers.values())
        return [name for value in stored for name in (value.name, *value.other_names)]
    facts = facts_of(program)
    return list(facts.values if section == "values" else facts.modules)


def on_mesh(plan: Plan, mesh: Mesh, renamed: Mapping[str, str] | None = None) -> Plan:
    """The plan with its pins on another mesh. An axis that it lacks no longer splits anything."""
    names = {name: name for name in plan.mesh.shape} | dict(renamed or {})

    def respelt(layout: Layout) -> str:
        for old, new in names.items():
            if new not in mesh.shape:
                layout = _without_axis(layout, old)
        dims = tuple(
            tuple(t._replace(name=names[t.name]) if isinstance(t, Axis) else t for t in split)
            for split in layout.dims
        )
        partials = tuple((axis._replace(name=names[axis.name]), op) for axis, op in layout.partials)
        return str(Layout(mesh, dims, partials))

    sections = {str(keys[0]) for keys, _ in pinned_layouts(plan)}
    changes = {section: _mapped(getattr(plan, section), respelt) for section in sections}
    if plan.pipeline:
        axis = names[plan.pipeline.axis]
        changes["pipeline"] = (
            dataclasses.replace(plan.pipeline, axis=axis) if axis in mesh.shape else None
        )
    return plan.replace(mesh=mesh, **changes)


def _mapped(pins: Any, change: Callable[[Layout], str]) -> Any:
    if isinstance(pins, Pins):
        return {key: _mapped(pin, change) for key, pin in pins.items()}
    if isinstance(pins, tuple):
        return [_mapped(pin, change) for pin in pins]
    return None if pins is None else change(pins)


def with_rules_of(old: Plan, plan: Plan) -> Plan:
    """`plan` with the operator rules and source rules of `old`."""
    return plan.replace(**{name: getattr(old, name) for name in _RULE_SECTIONS})


def on_program(plan: Plan, old: Program, new: Program) -> tuple[Plan, list[str]]:
    """The part of a plan for `old` that fits `new`, and the reasons why the rest does not."""
    facts, reasons = facts_of(new), []

    def fits(**section: Any) -> bool:
        try:
            part = Plan(plan.mesh, **section)
            resolve_pins(facts_of(with_rules(new, part.rules)), part)
        except LayoutError as error:
            reasons.append(re.sub(r"^\w+: [^ ]+: ", "", str(error)))
        except PlanError:  # What it names is gone, which needs no explaining.
            pass
        else:
            return True
        return False

    kept: dict[str, Any] = {}
    for section in dict.fromkeys(["rules", *(str(keys[0]) for keys, _ in pinned_layouts(plan))]):
        pins = getattr(plan, section)
        if isinstance(pins, tuple):
            named = zip(getattr(old, section), pins, strict=True)
            pins = {escape(name): pin for name, pin in named if pin is not None}
        kept[section] = {key: pin for key, pin in pins.items() if fits(**{section: {key: pin}})}
    if plan.pipeline and not fits(pipeline=plan.pipeline):
        kept["pipeline"] = None
    kept["recompute"] = [
        each for each in plan.recompute if each in RECOMPUTE_NAMES or matching(each, facts.modules)
    ]
    for section in ("module_overrides", "injections"):
        kept[section] = [
            rule
            for rule in getattr(plan, section)
            if all(matching(pattern, facts.modules) for pattern in rule.match)
        ]
    return plan.replace(**kept, model=None), list(dict.fromkeys(reasons))
