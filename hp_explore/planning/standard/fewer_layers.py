"""A program without most of its repeated layers, on which presets and estimates are quick."""

import dataclasses
from collections import Counter
from typing import NamedTuple

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.graph.pytree import substitute
from hp_explore.graph.repeats import relative_name, repeats_of
from hp_explore.graph.walk import calls_in, regions_in


class FewerLayers(NamedTuple):
    program: Program
    stand_ins: dict[str, str]  # For each layer that is left out, the name of one like it.


@cached_analysis
def with_fewer_layers(program: Program) -> FewerLayers:
    """Keep the first and the last of each set of like layers. The result is for estimates alone."""
    if program.updates or program.kv_cache.after or any(call.bodies for call in program.calls):
        return FewerLayers(program, {})
    mentions = _mentions(program.root)
    stand_ins: dict[str, str] = {}
    passed_on: dict[Value, Value] = {}
    containers: list[str] = []
    for repeat in repeats_of(program):
        if any(relative_name(repeat.container, outer) for outer in containers):
            continue
        containers.append(repeat.container)
        for layer in repeat.regions[1:-1]:
            if (links := _links(layer, mentions)) is not None:
                stand_ins[layer.name] = repeat.regions[-1].name
                passed_on |= links
    if not stand_ins:
        return FewerLayers(program, {})
    return FewerLayers(_without(program, stand_ins, passed_on), stand_ins)


def _mentions(region: Region) -> Counter[Value]:
    found = Counter(value for call in calls_in(region) for value in call.operands)
    for inner in regions_in(region):
        found.update((*inner.inputs.values(), *inner.outputs.values()))
    return found


def _links(layer: Region, everywhere: Counter[Value]) -> dict[Value, Value] | None:
    """Map what the layer passes on to the input that it updates; None if more is seen outside."""
    inside, outputs = _mentions(layer), set(layer.outputs.values())
    links = {}
    for value in (value for call in calls_in(layer) for value in call.results):
        if everywhere[value] > inside[value]:
            like = [each for each in layer.inputs.values() if each.type == value.type]
            if value not in outputs or not like:
                return None
            links[value] = like[0]
    return links


def _without(program: Program, left_out: dict[str, str], passed_on: dict[Value, Value]) -> Program:
    copies: dict[Value, Value] = {}
    calls: list[Call] = []

    def value(old: object) -> object:
        while isinstance(old, Value) and old in passed_on:
            old = passed_on[old]
        return copies.get(old, old) if isinstance(old, Value) else old

    def call(old: Call, region: Region) -> Call:
        calls.append(dataclasses.replace(old, operands=substitute(old.operands, value)))
        new = calls[-1]
        copies.update({each: dataclasses.replace(each, producer=new) for each in old.results})
        new.results, new.region = substitute(old.results, value), region
        return new

    def region(old: Region, parent: Region | None) -> Region:
        new = dataclasses.replace(old, parent=parent, nodes=[])
        for node in old.nodes:
            if isinstance(node, Call):
                new.nodes.append(call(node, new))
            elif node.name not in left_out:
                new.nodes.append(region(node, new))
        for field in ("inputs", "outputs", "args", "kwargs", "result"):
            setattr(new, field, substitute(getattr(old, field), value))
        return new

    root = region(program.root, None)
    read, gone = _mentions(root), tuple(f"{name}." for name in left_out)
    fields = {f.name: getattr(program, f.name) for f in dataclasses.fields(Program) if f.init}
    for kind in ("params", "buffers", "constants"):
        fields[kind] = {
            name: each
            for name, each in fields[kind].items()
            if each in read or not name.startswith(gone)
        }
    fields.update(root=root, calls=calls)
    return Program(**fields)
