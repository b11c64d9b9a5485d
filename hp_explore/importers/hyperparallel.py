"""Imports HyperParallel's `plan_overrides`. What they leave to its templates is left open."""

import dataclasses
import fnmatch
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

from hp_explore.errors import LayoutError, PlanError, suggest
from hp_explore.graph.program import Program, Region, Value
from hp_explore.importers.model_axis_pins import ModelAxisPins, parameters_by_name
from hp_explore.layout import Layout, Mesh
from hp_explore.plan import Plan, SourceRule
from hp_explore.plan.compress import compress
from hp_explore.plan.fields import as_list, at, bulleted, count, mapping, record, short, text
from hp_explore.plan.source_rules import TARGETS, read_rules

# Its overrides describe one data-parallel replica, on axes with these names.
MODEL_AXES = ("tp", "cp", "ep")
CONTRACT = ("params", "in_src", "in_dst", "out_src", "out_dst")
_WITHOUT_EFFECT = ("region_dispatch", "inner_target", "inner_out_src", "tp_divide_attrs")
_SWAPS = ("replace", "replace_module")
_OF_A_SWAP = ("module_type", "exact_type", "low_precision_dtype_scheme")
_KEYS = (
    *("match", "when", "out_names", *CONTRACT, *TARGETS["injections"]),
    *(*_SWAPS, *_OF_A_SWAP, *_WITHOUT_EFFECT),
)
_SIZES = {f"{axis}_size": axis for axis in (*MODEL_AXES, "pp")}

# A field of an entry, and which entry gave it.
Fields = dict[str, tuple[int, Any]]


def from_recipe(program: Program, recipe: Mapping[str, Any], mesh: Mesh | None) -> Plan:
    """Import a training YAML. Its `accelerator` gives the mesh of one replica, if none is given."""
    with at("accelerator"):
        accelerator = mapping(recipe.get("accelerator"), "{tp_size: 8}")
        sizes: dict[str, Any] = {}
        for key in (key for key in _SIZES if key in accelerator):
            with at(key):
                size = sizes[_SIZES[key]] = count(accelerator[key], least=1)
                if mesh and size != mesh.shape.get(_SIZES[key], 1):
                    raise PlanError(f"It is {size}, but the mesh is {mesh}.")
                if key == "pp_size" and size > 1:
                    raise PlanError("Pipelines are not read. Leave it out.")
    if not (mesh or sizes):
        raise PlanError("This source does not say how many devices there are. Give a mesh.")
    mesh = mesh or Mesh(**{axis: size for axis, size in sizes.items() if size > 1} or {"tp": 1})
    unread = [str(key) for key in recipe if key not in ("plan_overrides", "accelerator")]
    unread += [f"accelerator.{key}" for key, x in accelerator.items() if x and key not in _SIZES]
    notes = [f"The plan has nothing from {', '.join(unread)}."] * bool(unread)
    known = {"sequence_parallel": bool(accelerator.get("sequence_parallel"))} if accelerator else {}
    with at("plan_overrides"):
        return from_plan_overrides(program, recipe.get("plan_overrides") or [], mesh, known, notes)


def from_plan_overrides(
    program: Program,
    entries: Any,
    mesh: Mesh,
    conditions: Mapping[str, bool] | None = None,
    earlier_notes: Sequence[str] = (),
) -> Plan:
    notes = [*earlier_notes]
    conditions = {axis: mesh.shape.get(axis, 1) > 1 for axis in ("cp", "ep")} | {
        **(conditions or {})
    }
    model = program.root.callee
    if not isinstance(model, nn.Module):
        raise PlanError(f"plan_overrides name modules, and {program.name} is a function.")
    if not isinstance(entries, list | tuple):
        raise PlanError(f"Expected a list of entries, each with a match; got {short(entries)}.")
    names = [name for name, _ in model.named_modules() if name]
    merged: dict[str, Fields] = {}
    injected: dict[
        SourceRule, list[str]
    ] = {}  # Entries that differ only in their match are one rule.
    for index, entry in enumerate(entries):
        with at(index):
            given = record(entry, _KEYS, required=("match",))
            if swaps := [key for key in _SWAPS if given.get(key)]:
                notes.append(
                    f"The {swaps[0]} of {short(given['match'])} is left out, since its code is "
                    "written for HyperParallel. The plan has the traced modules."
                )
                if not given.keys() & {*CONTRACT, *TARGETS["injections"]}:
                    continue
                given = {**given, "match": _without_method(given)}
            if not _is_active(given.get("when"), conditions):
                continue
            if not (matched := _matched(given["match"], names, notes)):
                continue
            # A later entry replaces entire fields, and "auto" leaves one as it was.
            fields = {key: (index, spec) for key, spec in given.items() if spec != "auto"}
            for name in matched:
                merged.setdefault(name, {}).update(fields)
            if targets := {key: given[key] for key in TARGETS["injections"] if key in given}:
                (rule,) = _injection({"match": "*", **targets})
                injected.setdefault(rule, []).extend(matched)
    pins = ModelAxisPins(program, mesh, MODEL_AXES)
    parameters = parameters_by_name(program)
    for name, fields in merged.items():
        own = [key for key in parameters if key.startswith(f"{name}.")]
        inside = {key.removeprefix(f"{name}."): parameters[key] for key in own}
        for key, layout in _layouts(mesh, fields, "params", inside, name):
            pins.params[inside[key]] = layout
        for region in pins.facts.modules.get(name, ()):
            _pin_border(pins, region, fields)
    notes += _left_to_templates(pins)
    pins.params = {value: layout for value, layout in pins.params.items() if layout.axes}
    if notes:
        warnings.warn(
            f"HyperParallel's job may differ from this plan:\n{bulleted(notes)}", stacklevel=4
        )
    injections = [
        dataclasses.replace(rule, match=tuple(compress(dict.fromkeys(matched, True), names)))
        for rule, matched in injected.items()
    ]
    return pins.plan().replace(injections=injections)


def _injection(rule: dict[str, Any]) -> tuple[SourceRule, ...]:
    try:
        return read_rules("injections", rule)
    except PlanError as error:
        raise PlanError(f"Its injection cannot be read. {error}") from None


def _left_to_templates(pins: ModelAxisPins) -> Iterator[str]:
    weights = [value for value in pins.program.params.values() if value.type.ndim > 1]
    left = [value.name for value in weights if value not in pins.params and "." in value.name]
    if left and any(pins.mesh.shape.get(axis, 1) > 1 for axis in MODEL_AXES):
        yield (
            f"No entry declares {len(left)} of {len(weights)} weights, such as {left[0]}. Its "
            "templates may shard them, and here they have no pin. hp.preset has the usual ones."
        )


def _without_method(entry: Mapping[str, Any]) -> Any:
    """A method's replacement names the method last."""
    is_method = (
        isinstance(entry.get("replace"), Mapping) and entry["replace"].get("kind") == "method"
    )
    return str(entry["match"]).rpartition(".")[0] if is_method else entry["match"]


def _is_active(when: Any, conditions: Mapping[str, bool]) -> bool:
    if when not in (None, *conditions):
        with at("when"):
            raise PlanError(
                f"Only cp and ep can be told from a mesh, and sequence_parallel from accelerator, "
                f"not {short(when)}. Remove the condition or the entry."
            )
    return when is None or conditions[when]


def _matched(spec: Any, names: list[str], notes: list[str]) -> list[str]:
    """As in HyperParallel, a name that misses is a mistake, and a glob that misses is not."""
    found = []
    with at("match"):
        for glob in as_list(spec):
            glob = text(glob, "a module's name or a glob such as '*.mlp'")
            if not (matches := [name for name in names if fnmatch.fnmatchcase(name, glob)]):
                near = dict.fromkeys([*names, *(f"*.{name.rpartition('.')[2]}" for name in names)])
                notes.append(f"{short(glob)} matches no module.{suggest(glob, near)}")
                if not {*"*?["} & {*glob}:
                    raise PlanError(notes[-1])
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
