"""Layers in a row that are the same in all that inference reads, but for their own tensors."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby

from hp_explore.graph.program import Call, Region, Value
from hp_explore.graph.repeats import container_of
from hp_explore.inference.analysis.program_facts import ProgramFacts

Part = Value | Call | Region

# Two layers of a stretch are inferred, and copying pays only if there are others.
SHORTEST_STRETCH = 3


@dataclass(eq=False, slots=True)
class Layer:
    """`parts` correspond, place by place, to those of the other layers in its row."""

    region: Region
    before: Region  # The module that runs just before it.
    parts: tuple[Part, ...]
    own: list[int]  # Places of what it makes, calls or alone stores.
    carried: list[int]  # Places of the values that it takes from `before`.


class RepeatedLayers:
    """Each layer's own values are read by itself and the next module alone."""

    def __init__(self, survey: ProgramFacts) -> None:
        self.rows: list[list[Layer]] = []
        self.places: dict[Part, tuple[Layer, int]] = {}
        candidates = list(_siblings(survey.program.root))
        if not candidates:
            return
        everywhere = Counter(_mentions(survey.program.root, []))
        everywhere.update([*survey.program.updates, *survey.program.updates.values()])
        for siblings in candidates:
            described = _describe(siblings, survey, everywhere)
            for structure, group in groupby(described, key=lambda each: each[0]):
                row = [layer for _, layer in group]
                if structure is not None and len(row) >= SHORTEST_STRETCH:
                    self.rows.append(row)
        for layer in (layer for row in self.rows for layer in row):
            self.places.update({layer.parts[place]: (layer, place) for place in layer.own})


def _siblings(region: Region) -> Iterator[list[Region]]:
    """The outermost layers of one container that are called one straight after another."""
    containers = groupby(region.nodes, lambda n: container_of(n) if type(n) is Region else None)
    for container, group in containers:
        regions = [node for node in group if type(node) is Region]
        if container is not None and len(regions) >= SHORTEST_STRETCH + 2:
            yield regions
        else:
            for inner in regions:
                yield from _siblings(inner)


def _mentions(node: Call | Region, found: list[Part]) -> list[Part]:
    """Each call and module in order, with the values that it names."""
    found.append(node)
    if type(node) is Call:
        found += node.operands
        found += node.results
        for body in node.bodies:
            found += body.results
            for inner in body.nodes:
                _mentions(inner, found)
    elif type(node) is Region:
        found += node.inputs.values()
        for inner in node.nodes:
            _mentions(inner, found)
        found += node.outputs.values()
        found.append(node)
    return found


def _describe(
    siblings: list[Region], survey: ProgramFacts, everywhere: Counter[Part]
) -> Iterator[tuple[Hashable, Layer]]:
    """All but the first and last, each with what must be equal in a row; None if it is in none."""
    mentions = [_mentions(region, []) for region in siblings]
    counts = [Counter(each) for each in mentions]
    made = [_made(count) for count in counts]
    for index in range(1, len(siblings) - 1):
        region, count, after = siblings[index], counts[index], counts[index + 1]
        layer = Layer(region, siblings[index - 1], (*count, region.parent or region), [], [])
        labels: list[Hashable] = []
        is_plain = True
        for place, part in enumerate(count):
            if type(part) is Call:
                # Calls without a situation are branches, loops, guards, routings or unread.
                label = survey.situations.get(part)
                if label is None:
                    is_plain &= part in survey.unused and not part.bodies
                    is_plain &= part not in survey.routings
                    labels.append((part.op, survey.outlook(part)))
                else:
                    labels.append(label)
            elif type(part) is Region:
                labels.append((tuple(part.inputs), tuple(part.outputs)))
            elif part in made[index]:
                is_plain &= everywhere[part] == count[part] + after[part]
                labels.append(None)
            elif part in made[index - 1]:
                layer.carried.append(place)
                labels.append(("carried", made[index - 1][part]))
                continue
            elif type(part) is Value and part.is_stored and everywhere[part] == count[part]:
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
    results = [value for part in parts if type(part) is Call for value in part.results]
    return dict(zip(results, range(len(results)), strict=True))
