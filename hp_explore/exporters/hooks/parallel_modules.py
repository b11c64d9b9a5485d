"""Finds the modules that a library's parallel styles run, such as a column-parallel Linear."""

import enum
from collections.abc import Collection, Container, Iterator

from torch import nn

from hp_explore.graph.program import Call, Region, Value
from hp_explore.graph.walk import regions_in
from hp_explore.importers.placements import on_axes
from hp_explore.inference import RankProgram
from hp_explore.layout import Layout
from hp_explore.plan.patterns import matching


class ModuleKind(enum.Enum):
    COLUMNS = "a column-parallel Linear"
    ROWS = "a row-parallel Linear"
    VOCABULARY = "an Embedding sharded by its entries"
    FEATURES = "an Embedding sharded by its features"
    SHARED = "replicated weights on sharded data, as in a norm"
    INJECTED = "a body that a source rule replaces"


_BY_SPLIT_DIMENSION = {
    (nn.Linear, "linear"): (ModuleKind.COLUMNS, ModuleKind.ROWS),
    (nn.Embedding, "embedding"): (ModuleKind.VOCABULARY, ModuleKind.FEATURES),
}


def parallel_modules(rank_program: RankProgram, axes: Collection[str]) -> dict[Region, ModuleKind]:
    """The module calls that a parallel style takes over, with what each does on `axes`."""
    found: dict[Region, ModuleKind] = {}
    for region in regions_in(rank_program.program.root):
        if region.parent in found or _is_injected(rank_program, region):
            found[region] = ModuleKind.INJECTED
        elif kind := _kind(rank_program, region, axes):
            found[region] = kind
    return {region: kind for region, kind in found.items() if region.parent not in found}


def own_calls(region: Region) -> list[Call]:
    return [node for node in region.nodes if isinstance(node, Call)]


def own_parameters(region: Region) -> list[Value]:
    """The parameters that the module's own calls read, in order."""
    operands = (value for call in own_calls(region) for value in call.operands)
    return list(dict.fromkeys(value for value in operands if value.kind == "param"))


def stored(rank_program: RankProgram, value: Value, axes: Collection[str]) -> Layout:
    return on_axes(rank_program.sources[value].local.layout, axes)


def is_within(region: Region | None, outer: Container[Region]) -> bool:
    """Whether a module call is one of `outer`, or lies inside one."""
    return region is not None and (region in outer or is_within(region.parent, outer))


def unsupported_shards(
    rank_program: RankProgram, axes: Collection[str], parallel: dict[Region, ModuleKind]
) -> Iterator[str]:
    """A reason for each sharded weight that no parallel style would shard."""
    read = {value for call in rank_program.program.calls for value in call.operands}
    for value in rank_program.program.params.values():
        if value not in read and (layout := stored(rank_program, value, axes)).axes:
            yield f"{value.name} is {layout} and never used, so no style follows from it."
    for call in rank_program.program.calls:
        for value in () if is_within(call.region, parallel) else call.operands:
            if value.is_stored and (layout := stored(rank_program, value, axes)).axes:
                yield (
                    f"{value.name} is {layout} in a {type(call.region.callee).__name__}. Only the "
                    "weights of a plain nn.Linear or nn.Embedding can be sharded, on one dimension."
                )


def _is_injected(rank_program: RankProgram, region: Region) -> bool:
    return any(
        rule.applies_to(type(region.callee)) and matching(pattern, [region.name])
        for rule in rank_program.plan.injections
        for pattern in rule.match
    )


def _kind(rank_program: RankProgram, region: Region, axes: Collection[str]) -> ModuleKind | None:
    parameters, calls = own_parameters(region), region.nodes
    one_to_one = len(region.inputs) == 1 and isinstance(region.result, Value)
    if not (parameters and one_to_one and region.args and isinstance(region.args[0], Value)):
        return None
    if not isinstance(region.callee, nn.Module) or next(region.callee.children(), None):
        return None
    layouts = [stored(rank_program, value, axes) for value in parameters]
    if not any(layout.axes for layout in layouts):
        return ModuleKind.SHARED if _is_shared(rank_program, region, axes) else None
    call, weight = calls[0], layouts[0]
    if not isinstance(call, Call) or not _only_scales(call, region):
        return None
    is_sharded_once = not weight.partials and sum(map(bool, weight.dims)) == 1
    if not is_sharded_once or call.operands[0] is not region.args[0]:
        return None
    for (module_class, operator), kinds in _BY_SPLIT_DIMENSION.items():
        if isinstance(region.callee, module_class) and call.op.name == operator:
            biases_follow = all(bias.dims == weight.dims[:1] for bias in layouts[1:])
            return kinds[bool(weight.dims[1])] if biases_follow else None
    return None


def _only_scales(first: Call, region: Region) -> bool:
    """Whether the module returns its first call's result: as it is, or an embedding's scaled."""
    (value, *_), later = first.results or (None,), region.nodes[1:]
    for node in later:
        if not isinstance(node, Call) or first.op.name != "embedding":
            return False
        others = [operand for operand in node.operands if operand is not value]
        if any(operand.type.ndim or operand.type.requires_grad for operand in others):
            return False
        if value in node.operands:
            if node.op.name != "mul" or node.operands.count(value) > 1:
                return False
            value = node.results[0]
    return value is region.result


def _is_shared(rank_program: RankProgram, region: Region, axes: Collection[str]) -> bool:
    """Whether the weights' gradients are partial sums, in a module that reads nothing else."""
    calls, parameters = own_calls(region), own_parameters(region)
    known = {*region.inputs.values(), *parameters, *(v for call in calls for v in call.results)}
    if not all(call.operands and known.issuperset(call.operands) for call in calls):
        return False
    arriving = (rank_program.sources[value].local.grad for value in parameters)
    partial = {axis.name for grad in arriving if grad for axis, _ in grad.partials}
    return len(calls) == len(region.nodes) and not partial.isdisjoint(axes)
