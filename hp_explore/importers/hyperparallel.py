"""Imports HyperParallel's `plan_overrides`. What they leave to its templates is left open."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

from hp_explore.errors import LayoutError, PlanError, suggest
from hp_explore.graph.program import Program, Region, Value
from hp_explore.importers.model_axis_pins import ModelAxisPins, parameters_by_name
from hp_explore.layout import Layout, Mesh
from hp_explore.plan import Plan, SourceRule
from hp_explore.plan.compress import compress
from hp_explore.plan.fields import as_list, at, mapping, record, short, text
from hp_explore.plan.source_rules import TARGETS, read_rules

# Its overrides describe one data-parallel replica, on axes with these names.
MODEL_AXES = ("tp", "cp", "ep")
CONTRACT = ("params", "in_src", "in_dst", "out_src", "out_dst")
_WITHOUT_EFFECT = ("region_dispatch", "inner_target", "inner_out_src", "tp_divide_attrs")
_KEYS = ("match", "when", "out_names", *CONTRACT, *TARGETS["injections"], *_WITHOUT_EFFECT)

# A field of an entry, and which entry gave it.
Fields = dict[str, tuple[int, Any]]


def from_plan_overrides(program: Program, entries: Any, mesh: Mesh) -> Plan:
    model = program.root.callee
    if not isinstance(model, nn.Module):
        raise PlanError(f"plan_overrides name modules, and {program.name} is a function.")
    if not isinstance(entries, list | tuple):
        raise PlanError(f"Expected a list of entries, each with a match; got {short(entries)}.")
    names = [name for name, _ in model.named_modules() if name]
    merged: dict[str, Fields] = {}
    injections: list[SourceRule] = []
    for index, entry in enumerate(entries):
        with at(index):
            given = record(entry, _KEYS, required=("match",))
            if not _is_active(given.get("when"), mesh):
                continue
            matched = _matched(given["match"], names)
            # A later entry replaces entire fields, and "auto" leaves one as it was.
            fields = {key: (index, spec) for key, spec in given.items() if spec != "auto"}
            for name in matched:
                merged.setdefault(name, {}).update(fields)
            if targets := {key: given[key] for key in TARGETS["injections"] if key in given}:
                patterns = list(compress(dict.fromkeys(matched, True), names))
                injections += _injection({"match": patterns, **targets})
    pins = ModelAxisPins(program, mesh, MODEL_AXES)
    parameters = parameters_by_name(program)
    for name, fields in merged.items():
        own = [key for key in parameters if key.startswith(f"{name}.")]
        inside = {key.removeprefix(f"{name}."): parameters[key] for key in own}
        for key, layout in _layouts(mesh, fields, "params", inside, name):
            pins.params[inside[key]] = layout
        for region in pins.facts.modules.get(name, ()):
            _pin_border(pins, region, fields)
    pins.params = {value: layout for value, layout in pins.params.items() if layout.axes}
    return pins.plan().replace(injections=injections)


def _injection(rule: dict[str, Any]) -> tuple[SourceRule, ...]:
    try:
        return read_rules("injections", rule)
    except PlanError as error:
        raise PlanError(f"Its injection cannot be read. {error}") from None


def _is_active(when: Any, mesh: Mesh) -> bool:
    if when not in (None, "cp", "ep"):
        with at("when"):
            raise PlanError(
                f"Only cp and ep can be told from a mesh, not {short(when)}. Remove the condition "
                "or the entry."
            )
    return when is None or mesh.shape.get(when, 1) > 1


def _matched(spec: Any, names: list[str]) -> list[str]:
    found = []
    with at("match"):
        for glob in as_list(spec):
            glob = text(glob, "a module's name or a glob such as '*.mlp'")
            if not (matches := [name for name in names if fnmatch.fnmatchcase(name, glob)]):
                near = dict.fromkeys([*names, *(f"*.{name.rpartition('.')[2]}" for name in names)])
                raise PlanError(f"{short(glob)} matches no module.{suggest(glob, near)}")
            found += matches
    return found


def _pin_border(pins: ModelAxisPins, region: Region, fields: Fields) -> None:
    def read(key: str, values: Mapping[str, Value]) -> dict[str, Layout]:
        return dict(_layouts(pins.mesh, fields, key, values, region.name))

    for name, layout in (read("in_src", region.inputs) | read("in_dst", region.inputs)).items():
        pins.enters(region, name, layout)
    ours = list(region.outputs)
    theirs = as_list(fields["out_names"][1]) if "out_names" in fields else ["output"]
    keys = {name: name for name in ours} | dict(zip(map(str, theirs), ours, strict=False))
    outputs = {name: region.outputs[key] for name, key in keys.items()}
    made, given = read("out_src", outputs), read("out_dst", outputs)
    for name, layout in (made | given).items():
        pins.leaves(region, keys[name], made.get(name, layout), layout)


def _layouts(
    mesh: Mesh, fields: Fields, key: str, values: Mapping[str, Value], module: str
) -> Iterator[tuple[str, Layout]]:
    index, spec = fields.get(key, (0, None))
    with at(index, key):
        named = mapping(None if spec == "none" else spec, "{weight: {tp: shard(0)}}")
        if key.startswith("out") and any(isinstance(entry, str) for entry in named.values()):
            named = {"output": named}
        for name, placements in named.items():
            with at(name):
                if name not in values:
                    hint = suggest(str(name), values) or f" It has {', '.join(values) or 'none'}."
                    raise PlanError(f"{module} has no such tensor.{hint}")
                layout = _layout(mesh, placements, values[name].type.ndim)
            yield name, layout


def _layout(mesh: Mesh, spec: Any, ndim: int) -> Layout:
    given: dict[str, Any] = dict.fromkeys(mesh.shape, Replicate())
    for name, placement in mapping(spec, "{tp: shard(0)}").items():
        with at(name):
            word = "".join(text(placement, "replicate, partial or shard(N)").lower().split())
            if word == "replicate":
                continue
            if not re.fullmatch(r"partial|shard\(-?[0-9]{1,3}\)", word):
                raise PlanError(f"Expected replicate, partial or shard(N); got {short(placement)}.")
            if mesh.axis(name).name not in MODEL_AXES:
                raise PlanError(f"Placements are for the axes {', '.join(MODEL_AXES)} alone.")
            if word != "partial" and not -ndim <= int(word[6:-1]) < ndim:
                raise LayoutError(f"{placement} is out of range for {ndim} dimensions.")
            given[name] = Partial() if word == "partial" else Shard(int(word[6:-1]))
    return mesh.from_placements(list(given.values()), ndim)
