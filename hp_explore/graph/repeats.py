"""Repeated layers: numbered sibling modules that make the same calls on the same data flow."""

import collections
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.graph.walk import children, preorder, regions_in


@dataclass(frozen=True, eq=False)
class Repeat:
    """Two or more calls of `container.N`, in the order in which they run."""

    container: str
    regions: tuple[Region, ...]

    def counterparts(self, name: str) -> list[str]:
        """A module's, parameter's or value's name in each repeat; `[name]` if it is in none."""
        for region in self.regions:
            if (rest := relative_name(name, region.name)) is not None:
                return [other.name + rest for other in self.regions]
        return [name]


def relative_name(name: str, module: str) -> str | None:
    """What follows `module` in a name that lies inside it: `.mlp`, `:add`, or nothing."""
    rest = name[len(module) :]
    return rest if name.startswith(module) and rest[:1] in ".:" else None


def container_of(module: Region) -> str | None:
    """The list that holds a layer. A layer is a numbered module: `layers` holds `layers.3`."""
    container, _, number = module.name.rpartition(".")
    return container if number.isdigit() else None


def numbered_modules(program: Program) -> dict[str, list[Region]]:
    """The calls of layers by container, outer containers first."""
    found = collections.defaultdict(list)
    for region in regions_in(program.root):
        if (container := container_of(region)) is not None:
            found[container].append(region)
    return dict(found)


@cached_analysis
def repeats_of(program: Program) -> tuple[Repeat, ...]:
    """Every set of repeats, each before those that lie inside it."""
    repeats = []
    for container, regions in numbered_modules(program).items():
        uses = collections.Counter(region.name for region in regions)
        alike = collections.defaultdict(list)
        for region in regions:
            if uses[region.name] == 1 < len(regions):
                alike[_structure(region)].append(region)
        repeats += [Repeat(container, tuple(same)) for same in alike.values() if len(same) > 1]
    return tuple(repeats)


def _structure(region: Region) -> Hashable:
    """A key that is equal for two regions whose calls correspond one to one."""
    numbers: dict[Value, int] = {}

    def label(value: Value) -> Hashable:
        if value.is_stored:
            return relative_name(value.name, region.name) or value
        return numbers.setdefault(value, len(numbers))

    def entry(node: Call | Region) -> tuple[Any, ...]:
        if isinstance(node, Region):
            name = relative_name(node.name, region.name)
            ports = (*node.inputs.values(), *node.outputs.values())
            return node.name if name is None else name, type(node.callee), *map(label, ports)
        inside = [value for body in node.bodies for value in (*body.arguments, *body.results)]
        values = map(label, (*node.operands, *node.results, *inside))
        if node.bodies or not node.results:  # These do not share their `Op`.
            kinds = tuple(value.type for value in (*node.operands, *node.results))
            sizes = tuple(len(body.nodes) for body in node.bodies)
            return node.op.name, kinds, sizes, repr(node.observed), *values
        return node.op, *values

    start: list[Call | Region] = [region]
    return tuple(map(entry, preorder(start, children)))
