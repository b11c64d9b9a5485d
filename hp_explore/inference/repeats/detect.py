"""Finds consecutive layers that are the same in all that inference reads, but for their tensors."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby

from hp_explore.graph.program import Call, Region, Value
from hp_explore.graph.repeats import container_of
from hp_explore.inference.analysis.program_facts import ProgramFacts

Part = Value | Call | Region

# Two layers of a run are inferred, and copying pays only if there are others.
SHORTEST_RUN = 3


@dataclass(eq=False, slots=True)
class Layer:
    """One of a row of like layers, whose `parts` correspond place by place."""

    region: Region
    before: Region  # The module that runs just before it.
    parts: tuple[Part, ...]
    own: list[int]  # Places of what it makes, calls or alone stores.
    carried: list[int]  # Places of the values that it takes from `before`.


class RepeatedLayers:
    """A program's rows of like layers. Only a layer and the next module read its own values."""

    def __init__(self, facts: ProgramFacts) -> None:
        self.rows: list[list[Layer]] = []
        self.places: dict[Part, tuple[Layer, int]] = {}
        candidates = list(_siblings(facts.program.root))
        if not candidates:
            return
        everywhere = Counter(_mentions(facts.program.root, []))
        everywhere.update([*facts.program.updates, *facts.program.updates.values()])
        for siblings in candidates:
            described = _describe(siblings, facts, everywhere)
            for structure, group in groupby(described, key=lambda each: each[0]):
                row = [layer for _, layer in group]
                if structure is not None and len(row) >= SHORTEST_RUN:
                    self.rows.append(row)
        for layer in (layer for row in self.rows for layer in row):
            self.places.update({layer.parts[place]: (layer, place) for place in layer.own})


def _siblings(region: Region) -> Iterator[list[Region]]:
    """The outermost layers of one container that are called one straight after another."""
    containers = groupby(region.nodes, lambda n: container_of(n) if isinstance(n, Region) else None)
    for container, group in containers:
        regions = [node for node in group if isinstance(node, Region)]
        if container is not None and len(regions) >= SHORTEST_RUN + 2:
            yield regions
        else:
            for inner in regions:
                yield from _siblings(inner)


def _mentions(node: Call | Region, found: list[Part]) -> list[Part]:
    """Each call and module in order, with the values that it names."""
    found.append(node)
    if isinstance(node, Call):
        found += node.operands
        found += node.results
        for body in node.bodies:
            found += body.results
            for inner in body.nodes:
                _mentions(inner, found)
    else:
        found += node.inputs.values()
        for inner in node.nodes:
            _mentions(inner, found)
        found += node.outputs.values()
        found.append(node)
    return found


def _describe(
    siblings: list[Region], facts: ProgramFacts, everywhere: Counter[Part]
) -> Iterator[tuple[Hashable, Layer]]:
    """The inner layers, each after what must be equal in a row, or None if it cannot be in one."""
    mentions = [_mentions(region, []) for region in siblings]
    counts = [Counter(each) for each in mentions]
    made = [_made(count) for count in counts]
    for index in range(1, len(siblings) - 1):
        region, count, after = siblings[index], counts[index], counts[index + 1]
        layer = Layer(region, siblings[index - 1], (*count, region.parent or region), [], [])
        labels: list[Hashable] = []
        is_plain = True
        for place, part in enumerate(count):
            if isinstance(part, Call):
                # Branches, loops, guards and routings are not copied.
                is_plain &= bool(part.results) and not part.bodies and part not in facts.routings
                labels.append((part.op, facts.context(part), part in facts.unused))
            elif isinstance(part, Region):
                labels.append((tuple(part.inputs), tuple(part.outputs)))
            elif part in made[index]:
                is_plain &= everywhere[part] == count[part] + after[part]
                labels.append(None)
            elif part in made[index - 1]:
                layer.carried.append(place)
                labels.append(("carried", made[index - 1][part]))
                continue
            elif part.is_stored and everywhere[part] == count[part]:
                labels.append(part.kind)
            else:
                labels.append(part)
                continue
            layer.own.append(place)
        numbers = dict(zip(count, range(len(count)), strict=True))
        wiring = tuple(map(numbers.__getitem__, mentions[index]))
        yield ((tuple(labels), wiring) if is_plain else None), layer


def _made(parts: Counter[Part]) -> dict[Part, int]:
    """The values that a module makes, numbered in order."""
    results = [value for part in parts if isinstance(part, Call) for value in part.results]
    return dict(zip(results, range(len(results)), strict=True))
