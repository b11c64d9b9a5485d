"""Resolves a plan's patterns against one program, and checks each pin against its tensor."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from hp_explore.errors import LayoutError, PlanError, suggest
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Program, Region, Value
from hp_explore.graph.wording import module_words
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.solver.strategy import can_be_partial
from hp_explore.layout import Layout
from hp_explore.plan import Plan
from hp_explore.plan.patterns import escape, resolve
from hp_explore.plan.plan import Boundary
from hp_explore.rules.registry import rule_for


class Pin(NamedTuple):
    """A layout that the plan fixes, and where in the plan it stands."""

    layout: Layout
    section: str
    key: str


@dataclass
class ResolvedPins:
    stored: dict[Value, Pin] = field(default_factory=dict)  # Inputs, parameters and buffers.
    used: dict[Value, Pin] = field(default_factory=dict)
    grads: dict[Value, Pin] = field(default_factory=dict)
    optimizer: dict[Value, Pin] = field(default_factory=dict)
    values: dict[Value, Pin] = field(default_factory=dict)
    outputs: dict[str, Pin] = field(default_factory=dict)
    entering: dict[Region, dict[Value, Pin]] = field(default_factory=dict)
    leaving: dict[Region, dict[Value, Pin]] = field(default_factory=dict)
    stage_starts: dict[Region, int] = field(default_factory=dict)


@cached_analysis
def resolve_pins(facts: ProgramFacts, plan: Plan) -> ResolvedPins:
    program, pins = facts.program, ResolvedPins()
    pins.stored = input_pins(program, plan)
    for name, pin in _named(plan.values, facts.values, "values").items():
        pins.values[facts.values[name]] = pin
    held = [*program.params.values(), *program.buffers.values(), *program.constants.values()]
    pins.stored |= _tied(plan.params, held, "params")
    pins.used = _tied(plan.params_used, held, "params_used")
    pins.grads = _tied(plan.grads, program.params.values(), "grads")
    pins.optimizer = _tied(plan.optimizer, program.params.values(), "optimizer")
    pins.outputs = _boundary(plan.outputs, program.outputs, "outputs")
    pins.entering = _modules(plan.module_inputs, facts, "module_inputs")
    pins.leaving = _modules(plan.module_outputs, facts, "module_outputs")
    pins.stage_starts = _stage_starts(plan, facts)
    _check_implementations(plan, facts)
    return pins


def input_pins(program: Program, plan: Plan) -> dict[Value, Pin]:
    named = _boundary(plan.inputs, program.inputs, "inputs")
    return {program.inputs[name]: pin for name, pin in named.items()}


def _check_implementations(plan: Plan, facts: ProgramFacts) -> None:
    for operator, name in plan.implementations.items():
        ops = {call.op for call in facts.calls if call.op.name == operator}
        if not ops:
            called = {call.op.name for call in facts.calls}
            raise PlanError(
                f"implementations: {facts.program.name} calls no operator {operator!r}."
                + suggest(operator, called)
            )
        offered = sorted({each.name for op in ops for each in rule_for(op).implementations})
        if name not in offered:
            raise PlanError(
                f"implementations: {operator} has no implementation {name!r} for the calls of "
                f"{facts.program.name}; it has {', '.join(offered) or 'none'}."
            )


@functools.lru_cache(maxsize=1024)  # Every layer has the same few.
def _check_fits(layout: Layout, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    layout.check(shape)
    for axis, reduction in layout.partials:
        if not can_be_partial(reduction, dtype):
            raise LayoutError(f"A {dtype} tensor cannot be {reduction}({axis}).")


def _checked(layout: Layout, section: str, key: str, name: str, value: Value) -> Pin:
    try:
        _check_fits(layout, value.type.shape, value.type.dtype)
    except LayoutError as error:
        matched = "" if key == name else f" (pinned by {key!r})"
        raise LayoutError(f"{section}: {name}{matched}: {error}") from None
    return Pin(layout, section, key)


def _named(
    patterns: Mapping[str, Layout], values: Mapping[str, Value], section: str
) -> dict[str, Pin]:
    return {
        name: _checked(patterns[pattern], section, pattern, name, values[name])
        for name, pattern in resolve(patterns, values, section).items()
    }


def _boundary(given: Boundary, values: Mapping[str, Value], section: str) -> dict[str, Pin]:
    if not isinstance(given, tuple):
        return _named(given, values, section)
    if len(given) != len(values):
        raise PlanError(
            f"{section} lists {len(given)} layouts, but the program has {len(values)} "
            f"({', '.join(values) or 'none'}). Give one for each, None to leave it open, or pin "
            "them by name."
        )
    return {
        name: _checked(layout, section, name, name, value)
        for layout, (name, value) in zip(given, values.items(), strict=True)
        if layout is not None
    }


def _tied(
    patterns: Mapping[str, Layout], values: Iterable[Value], section: str
) -> dict[Value, Pin]:
    """Pins on parameters. The last pattern that matches any name of a tied weight wins."""
    if not patterns:
        return {}
    named = {name: value for value in values for name in (value.name, *value.other_names)}
    order = {pattern: index for index, pattern in enumerate(patterns)}
    winners: dict[Value, tuple[str, str]] = {}
    for name, pattern in resolve(patterns, named, section).items():
        rival, rivals_pattern = winners.setdefault(named[name], (name, pattern))
        if rival is name:
            continue
        spelt_out = pattern == escape(name) and rivals_pattern == escape(rival)
        if spelt_out and patterns[pattern] != patterns[rivals_pattern]:
            raise PlanError(
                f"{section}: {rival} and {name} are one tied weight, so they have one layout, but "
                f"the plan gives {patterns[rivals_pattern]} and {patterns[pattern]}. Pin only one."
            )
        if order[pattern] > order[rivals_pattern]:
            winners[named[name]] = (name, pattern)
    return {
        value: _checked(patterns[pattern], section, pattern, name, value)
        for value, (name, pattern) in winners.items()
    }


def _modules(
    patterns: Mapping[str, Mapping[str | int, Layout]], facts: ProgramFacts, section: str
) -> dict[Region, dict[Value, Pin]]:
    pins: dict[Region, dict[Value, Pin]] = {}
    # One pattern at a time: a later one overrides only the tensors that it names.
    for pattern, layouts in patterns.items():
        names = resolve([pattern], facts.modules, section)
        regions = [region for name in names for region in facts.modules[name]]
        for key, layout in layouts.items():
            found = [(region, _boundary_value(region, key, section)) for region in regions]
            if not any(value for _, value in found):
                known = list(_boundary_of(regions[0], section))
                raise PlanError(
                    f"{section}: {pattern!r} has no tensor {key!r}; those of "
                    f"{module_words(regions[0].name)} are {', '.join(known) or 'none'}."
                    + suggest(str(key), known)
                )
            for region, value in found:
                if value is not None:
                    what = f"tensor {key} of {module_words(region.name)}"
                    pin = _checked(layout, section, pattern, what, value)
                    pins.setdefault(region, {})[value] = pin
    return pins


def _boundary_of(region: Region, section: str) -> dict[str, Value]:
    return region.inputs if section == "module_inputs" else region.outputs


def _boundary_value(region: Region, key: str | int, section: str) -> Value | None:
    values = _boundary_of(region, section)
    if isinstance(key, str) or str(key) in values:
        return values.get(str(key))
    if section == "module_outputs" and all(name.split(".")[0].isdigit() for name in values):
        return None
    # A position counts the module's tensors, however the caller passed or named them.
    return list(values.values())[key] if -len(values) <= key < len(values) else None


def _stage_starts(plan: Plan, facts: ProgramFacts) -> dict[Region, int]:
    if plan.pipeline is None:
        return {}
    for name in plan.pipeline.starts:
        if name not in facts.modules:
            raise PlanError(f"pipeline: no module is {name!r}.{suggest(name, facts.modules)}")
    order = [name for name in facts.modules if name in plan.pipeline.starts]
    if order != list(plan.pipeline.starts):
        raise PlanError(
            f"pipeline: stages must start in the order in which modules run: {', '.join(order)}."
        )
    starts = {facts.modules[name][0]: stage for stage, name in enumerate(order, 1)}
    for region in starts.keys() & facts.conditional:
        raise PlanError(
            f"pipeline: {region.name} is in a branch or loop, so no stage starts there."
        )
    return starts
