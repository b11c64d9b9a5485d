"""Stretches of repeated layers that a plan treats alike. Only their ends need to be inferred."""

from collections import defaultdict
from itertools import groupby
from typing import Any

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Region, Value
from hp_explore.inference.analysis.pins import Pin, ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.repeats.detect import SHORTEST_STRETCH, Layer, RepeatedLayers
from hp_explore.layout import Layout

Stretch = list[Layer]
# A layer that is passed over, and pairs of values: one that stands in for the other from there on.
Skips = dict[Region, list[tuple[Value, Value]]]


@cached_analysis
def _repeated_layers(survey: ProgramFacts) -> RepeatedLayers:
    return RepeatedLayers(survey)


def uniform_runs(
    survey: ProgramFacts, pins: ResolvedPins, wanted: dict[Value, Layout]
) -> list[Stretch]:
    rows = _repeated_layers(survey)
    if not rows.rows:
        return []
    said = _said_of_each(rows, pins, wanted)
    stretches = []
    for row in rows.rows:
        for _, group in groupby(row, key=lambda layer: said[layer]):
            alike = list(group)
            # Next to a layer that differs, layouts and gradients have not settled yet.
            stretch = alike[alike[0] is not row[0] : len(alike) - (alike[-1] is not row[-1])]
            if len(stretch) >= SHORTEST_STRETCH:
                stretches.append(stretch)
    return stretches


def _said_of_each(
    rows: RepeatedLayers, pins: ResolvedPins, wanted: dict[Value, Layout]
) -> dict[Layer, Any]:
    def by_position(regions: dict[Region, Any], side: str) -> dict[Region, Any]:
        return {
            region: [*map(pinned.get, getattr(region, side).values())]
            for region, pinned in regions.items()
        }

    def layouts(section: dict[Value, Pin]) -> dict[Value, Layout]:
        """For pins that no move names as its cause, so that their keys may differ."""
        return {value: pin.layout for value, pin in section.items()}

    sections: list[dict[Any, Any]] = [
        *map(layouts, (pins.stored, pins.grads, pins.optimizer)),
        *(pins.used, pins.values, wanted),
        *(by_position(pins.entering, "inputs"), by_position(pins.leaving, "outputs")),
        pins.stage_starts,
    ]
    said: dict[Layer, dict[tuple[int, int], Any]] = defaultdict(dict)
    for number, section in enumerate(sections):
        for part, what in section.items():
            if found := rows.places.get(part):
                said[found[0]][number, found[1]] = what
    return said


def skips_in(stretches: list[Stretch]) -> Skips:
    """The last layer of each stretch is to read what the first one makes."""
    skips: Skips = {}
    for _, second, *rest in stretches:
        last = rest[-1]
        skips |= {layer.region: [] for layer in (second, *rest[:-1])}
        pairs: Any = [(second.parts[place], last.parts[place]) for place in last.carried]
        skips[second.region] = pairs
    return skips
