"""Imports a transformers `tp_plan`, as a plan with the collectives that transformers issues."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from hp_explore.errors import PlanError, suggest
from hp_explore.graph.program import Program, Region, Value
from hp_explore.graph.wording import module_words
from hp_explore.importers.model_axis_pins import ModelAxisPins, parameters_by_name
from hp_explore.importers.placements import nested, transfers
from hp_explore.importers.styles import (
    STYLES,
    Style,
    heads_in,
    installed_styles,
    placed,
    rule_key,
    transformers_model,
)
from hp_explore.inference import list_collectives
from hp_explore.inference.steps import Reshard
from hp_explore.layout import Axis, Layout, Mesh, Route, Split, route
from hp_explore.plan import Plan
from hp_explore.plan.fields import at, bulleted, count, mapping, record, short, text

# The sizes of a `DistributedConfig`, outermost first, and our names for their axes.
SIZES = {"dp_replicate_size": "dp", "fsdp_size": "fsdp", "tp_size": "tp"}
_EXPERTS = "enable_expert_parallel"
_OTHER_SIZES = ("pp_size", "ep_size")
# transformers does not act on the first, and the others need an ep_size.
_WITHOUT_EFFECT = ("enable_sequence_parallel", "ep_plan", "ep_implementation")
_OF_FSDP = ("fsdp_plan", "fsdp_cpu_offload", "fsdp_mixed_precision")


def from_distributed_config(
    program: Program, config: Mapping[str, Any], mesh: Mesh | None, tensor: str
) -> Plan:
    record(config, (*SIZES, *_OTHER_SIZES, "tp_plan", _EXPERTS, *_OF_FSDP, *_WITHOUT_EFFECT))
    if config.get(_EXPERTS) and config.get("ep_size") is None:
        with at(_EXPERTS):
            raise PlanError("Only tensor and data parallelism are read. Leave it out.")
    sizes: dict[str, Any] = {}
    for key in (*SIZES, *_OTHER_SIZES):
        with at(key):
            size = 1 if config.get(key) is None else count(config[key], least=1)
            if size > 1 and key not in SIZES:
                raise PlanError("Only tensor and data parallelism are read. Leave it out.")
            if size > 1 or (key == "tp_size" and config.get(key) is not None):
                sizes[SIZES[key]] = size
    if mesh is not None:
        _require_same_sizes(sizes, mesh, tensor)
    elif "tp" in sizes:
        mesh, tensor = Mesh(**sizes), "tp"
    else:
        raise PlanError("Without tp_size it does not say how many devices there are. Give a mesh.")
    if unread := [key for key in _OF_FSDP if config.get(key) and sizes.keys() - {"tp"}]:
        warnings.warn(f"The plan and its estimate leave out {', '.join(unread)}.", stacklevel=4)
    rules = None if config.get("tp_plan") == "auto" else config.get("tp_plan")
    with at("tp_plan"):
        return from_tp_plan(program, rules, mesh, tensor, fsdp="fsdp" in sizes)


def _require_same_sizes(sizes: dict[str, Any], mesh: Mesh, tensor: str) -> None:
    given = [size for name, size in mesh.shape.items() if name != tensor and size > 1]
    stated = [size for name, size in sizes.items() if name != "tp"]
    width = mesh.axis(tensor).size
    if sizes.get("tp", width) != width or stated not in ([], given):
        raise PlanError(f"Its sizes make {Mesh(**sizes)}, not {mesh}. Leave the mesh out.")


def from_tp_plan(program: Program, rules: Any, mesh: Mesh, tensor: str, fsdp: bool = False) -> Plan:
    """Import a `tp_plan`. With `fsdp`, weights are also sharded over the innermost data axis."""
    model, axis = transformers_model(program), mesh.axis(tensor)
    styles = _merged(model, rules) if axis.size > 1 else {}
    pins = ModelAxisPins(program, mesh, [tensor])
    splits = _pin_parameters(pins, styles, axis)
    routes: list[tuple[Route, Value]] = []
    for name, regions in pins.facts.modules.items():
        for region in regions if rule_key(name) in styles else ():
            split = splits.get(f"{name}.weight", (axis,))
            routes += _pin_module(pins, region, styles[rule_key(name)], split)
    _require_no_other_reshards(pins, axis, routes)
    for value in program.params.values() if fsdp else ():
        used = pins.params_used[value] = pins.stored(value)
        pins.params[value] = nested(used, pins.replicated(value).with_dim(0, (pins.data_axes[-1],)))
    return pins.plan()


def _merged(model: Any, rules: Any) -> dict[str, Style]:
    """Merge the rules over the stock ones as transformers does: an empty plan turns all off."""
    stock, given = model.tp_plan or {}, mapping(rules, "{'model.layers.*.mlp.up_proj': colwise}")
    if rules is None and not stock:
        raise PlanError(
            f"{type(model).__name__} has no stock tp_plan. Give one, or start from "
            "hp.preset(program, mesh, tensor=...)."
        )
    named = (*model.named_modules(), *model.named_parameters(remove_duplicate=False))
    keys = dict.fromkeys(rule_key(name) for name, _ in named)
    styles, installed = {}, installed_styles()
    for key, name in ({} if rules == {} else stock | dict(given)).items():
        with at(key):
            if key not in keys and key not in stock:
                longer = [full for full in keys if full.endswith(f".{rule_key(str(key))}")]
                hint = suggest(longer[0], longer[:1]) if longer else suggest(str(key), keys)
                raise PlanError(
                    f"It names nothing in {type(model).__name__}. A key has its full prefix, and * "
                    f"for each layer's number.{hint}"
                )
            if text(name, "a style such as colwise") not in installed:
                raise PlanError(
                    f"transformers has no style {short(name)}.{suggest(name, installed)}"
                )
            if name not in STYLES:
                raise PlanError(f"The style {name} cannot be read; these can: {', '.join(STYLES)}.")
            styles[key] = STYLES[name]
    return styles


def _pin_parameters(pins: ModelAxisPins, styles: dict[str, Style], axis: Axis) -> dict[str, Split]:
    """Pin each parameter that has a style, and return its split."""
    named, splits = parameters_by_name(pins.program), {}
    for name, value in named.items():
        module = name.rpartition(".")[0]
        if (style := styles.get(rule_key(name)) or styles.get(rule_key(module))) is None:
            continue
        weight = named.get(f"{module}.weight", value).type.shape
        splits[name] = style.split(axis, heads_in(pins.program.root.callee, style, weight))
        layout = style.parameter(pins.mesh, splits[name], value.type.ndim)
        if layout.axes and pins.params.setdefault(value, layout) != layout:
            raise PlanError(
                f"{value.name} and {name} are one tied weight, but their styles shard it as "
                f"{pins.params[value]} and {layout}."
            )
    return splits


def _pin_module(
    pins: ModelAxisPins, region: Region, style: Style, split: Split
) -> Iterator[tuple[Route, Value]]:
    """Pin a module's input and output, and yield the route of the output's reshard."""
    if style.takes is not None and region.inputs:
        name, value = next(iter(region.inputs.items()))
        pins.enters(region, name, placed(pins.mesh, style.takes, split, value.type.ndim))
    if style.makes is not None and style.gives is not None and region.outputs:
        name, value = next(iter(region.outputs.items()))
        ends = (placed(pins.mesh, at, split, value.type.ndim) for at in (style.makes, style.gives))
        made, given = pins.leaves(region, name, *ends)
        yield route(made, given, value.type.shape), value


def _require_no_other_reshards(
    pins: ModelAxisPins, axis: Axis, routes: list[tuple[Route, Value]]
) -> None:
    """Refuse a broken plan. Inference would add collectives, but transformers would just run it."""
    allowed, faults = transfers(routes), []
    rank_program = pins.infer()
    for each in list_collectives(rank_program):
        if each.phase == "forward" and each.hop and isinstance(each.step, Reshard):
            sent = transfers([((each.hop,), each.step.source.value)])
            if sent - allowed and any(other.name == axis.name for other in each.hop.axes):
                faults.append(f"{module_words(each.module)}: {each.why}")
            allowed -= sent
    for step in rank_program.steps:
        if isinstance(step, Reshard) and step.source.value.kind == "param" and _shards(step, axis):
            faults.append(f"{step.source.value.name} is replicated, but meets sharded data.")
    if faults:
        raise PlanError(
            f"With {axis.name}={axis.size}, transformers would fail or compute something else "
            "under this tp_plan. It needs reshards that no style makes:\n" + bulleted(faults)
        )


def _shards(reshard: Reshard, axis: Axis) -> bool:
    def on_axis(layout: Layout) -> bool:
        return any(each.name == axis.name for each in layout.split_axes)

    return on_axis(reshard.target.layout) and not on_axis(reshard.source.layout)
