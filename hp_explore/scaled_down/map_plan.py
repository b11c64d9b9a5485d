"""Mapping a plan onto a scaled-down model."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from hp_explore.errors import TraceError
from hp_explore.graph.program import Program, Value
from hp_explore.graph.walk import calls_in, regions_in
from hp_explore.layout import Layout
from hp_explore.layout.split import Blocks, Split, is_even, piece_lengths, split_text
from hp_explore.plan import Plan
from hp_explore.plan.patterns import matching

_BY_TENSOR = ("inputs", "outputs", "params", "params_used", "grads", "optimizer", "values")
_BY_MODULE = ("module_inputs", "module_outputs")


@dataclasses.dataclass(frozen=True)
class PinnedTensor:
    """One tensor that a pin reaches."""

    section: str
    key: str | int  # The pattern, or the place in a list.
    port: str | int | None  # Which tensor of a module.
    name: str
    layout: Layout
    value: Value = dataclasses.field(compare=False)


def pinned_tensors(program: Program, plan: Plan) -> Iterator[PinnedTensor]:
    """The tensors that the plan pins, in its order. Of several pins on one, the last holds."""
    for section in _BY_TENSOR:
        pins = getattr(plan, section)
        values = _values_of(program, section) if pins else {}
        if not isinstance(pins, Mapping):
            for place, (layout, name) in enumerate(zip(pins, values, strict=False)):
                if layout is not None:
                    yield PinnedTensor(section, place, None, name, layout, values[name])
            continue
        for pattern, layout in pins.items():
            for name in matching(pattern, values):
                yield PinnedTensor(section, pattern, None, name, layout, values[name])
    regions = {region.name: region for region in reversed(list(regions_in(program.root)))}
    for section in _BY_MODULE:
        for pattern, ports in getattr(plan, section).items():
            for name in matching(pattern, regions):
                values = getattr(regions[name], section.removeprefix("module_"))
                known = dict(enumerate(values.values())) | values
                for port, layout in ports.items():
                    if value := known.get(str(port)) or known.get(port):
                        yield PinnedTensor(section, pattern, port, name, layout, value)


def _values_of(program: Program, section: str) -> Mapping[str, Value]:
    if section in ("inputs", "outputs"):
        return getattr(program, section)
    values = [value for value in program.sources if section == "values" or value.kind != "input"]
    if section == "values":
        values += [v for call in calls_in(program.root, into_bodies=True) for v in call.results]
    return {name: value for value in values for name in (value.name, *value.other_names)}


def treatments(program: Program, plan: Plan) -> Callable[[str], Hashable]:
    """A function that is equal for two modules if the plan does the same to both."""
    facts: dict[str, dict[Hashable, Hashable]] = collections.defaultdict(dict)

    def note(name: str, what: Hashable, how: Hashable) -> None:
        for end in range(len(name) + 1):
            if name[end : end + 1] in ".:":
                facts[name[:end]][name[end:], what] = how

    for pin in pinned_tensors(program, plan):
        note(pin.name, (pin.section, pin.port), pin.layout)
    modules = [region.name for region in regions_in(program.root)]
    for number, rule in enumerate(plan.source_rules):
        for name in (name for pattern in rule.match for name in matching(pattern, modules)):
            note(name, number, None)
            facts[name]["is replaced"] = name  # So the layer must stay.
    for name in plan.pipeline.starts if plan.pipeline else ():
        note(name, "starts a stage", name)
    return lambda name: frozenset(facts[name].items())


def map_plan(plan: Plan, program: Program, small: Program, left_out: set[str]) -> tuple[Plan, bool]:
    """The plan for `small`, and whether each split that was even still is."""
    originals = {pin: pin.value for pin in pinned_tensors(program, plan)}
    sections: dict[str, Any] = {section: {} for section in (*_BY_TENSOR, *_BY_MODULE)}
    even = True
    for pin in pinned_tensors(small, plan):
        if pin.name in left_out or pin not in originals:
            continue
        layout = pin.layout
        dims = [*zip(layout.dims, originals[pin].type.shape, pin.value.type.shape, strict=False)]
        # A later pattern may override this one, and then it need not fit.
        if len(dims) == layout.ndim:
            splits = tuple(_scaled(split, old, new) for split, old, new in dims)
            even &= all(
                is_even(new, scaled) or not is_even(old, split)
                for scaled, (split, old, new) in zip(splits, dims, strict=True)
            )
            layout = Layout(plan.mesh, splits, layout.partials)
        pins = sections[pin.section]
        pins = pins if pin.port is None else pins.setdefault(pin.key, {})
        key = pin.key if pin.port is None else pin.port
        if layout != pin.layout or key not in pins:
            pins[key] = layout
    for section in ("inputs", "outputs"):
        if isinstance(given := getattr(plan, section), tuple):
            sections[section] = [sections[section].get(place) for place in range(len(given))]
    modules = [region.name for region in regions_in(small.root)]
    for section in ("module_overrides", "injections"):
        sections[section] = [
            dataclasses.replace(rule, match=match)
            for rule in getattr(plan, section)
            if (match := tuple(pattern for pattern in rule.match if matching(pattern, modules)))
        ]
    # A run recomputes nothing, and the modules that the plan names for it may be left out.
    return plan.replace(**sections, recompute=None, model=None), even


def _scaled(split: Split, old: int, new: int) -> Split:
    """The split for a dimension that shrinks from `old` to `new`. Fused blocks shrink with it."""
    if piece_lengths(old, split) is None:
        return split
    scaled = tuple(
        term._replace(sizes=tuple(size * new // old for size in term.sizes))
        if isinstance(term, Blocks)
        else term
        for term in split
    )
    if piece_lengths(new, scaled) is None:
        raise TraceError(f"the blocks of {split_text(split)} do not scale from {old} to {new}.")
    return scaled
