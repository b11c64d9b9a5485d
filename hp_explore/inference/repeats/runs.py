"""Finds runs of repeated layers that a plan treats alike. Only a run's ends are inferred."""

from collections import defaultdict
from itertools import groupby
from typing import Any

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Region, Value
from hp_explore.inference.analysis.pins import Pin, ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.repeats.detect import SHORTEST_RUN, Layer, RepeatedLayers
from hp_explore.layout import Layout

LayerRun = list[Layer]
# Each skipped layer, with pairs of values: one that stands in for the other from there on.
Skips = dict[Region, list[tuple[Value, Value]]]


@cached_analysis
def _repeated_layers(facts: ProgramFacts) -> RepeatedLayers:
    return RepeatedLayers(facts)


def uniform_runs(
    facts: ProgramFacts, pins: ResolvedPins, wanted: dict[Value, Layout]
) -> list[LayerRun]:
    rows = _repeated_layers(facts)
    if not rows.rows:
        return []
    pinned_in = _pins_by_layer(rows, pins, wanted)
    runs = []
    for row in rows.rows:
        for _, group in groupby(row, key=lambda layer: pinned_in[layer]):
            alike = list(group)
            # Next to a layer that differs, layouts and gradients may still differ.
            run = alike[alike[0] is not row[0] : len(alike) - (alike[-1] is not row[-1])]
            if len(run) >= SHORTEST_RUN:
                runs.append(run)
    return runs


def _pins_by_layer(
    rows: RepeatedLayers, pins: ResolvedPins, wanted: dict[Value, Layout]
) -> dict[Layer, Any]:
    def by_position(regions: dict[Region, Any], side: str) -> dict[Region, Any]:
        return {
            region: [*map(pinned.get, getattr(region, side).values())]
            for region, pinned in regions.items()
        }

    def layouts(section: dict[Value, Pin]) -> dict[Value, Layout]:
        """Only the layouts: no reshard names these pins as its cause, so their keys may differ."""
        return {value: pin.layout for value, pin in section.items()}

    sections: list[dict[Any, Any]] = [
        *map(layouts, (pins.stored, pins.grads, pins.optimizer)),
        *(pins.used, pins.values, wanted),
        *(by_position(pins.entering, "inputs"), by_position(pins.leaving, "outputs")),
        pins.stage_starts,
    ]
    pinned_in: dict[Layer, dict[tuple[int, int], Any]] = defaultdict(dict)
    for number, section in enumerate(sections):
        for part, what in section.items():
            if found := rows.places.get(part):
                pinned_in[found[0]][number, found[1]] = what
    return pinned_in


def skips_in(runs: list[LayerRun]) -> Skips:
    """Skips each run's inner layers, so that its last layer reads what its first one makes."""
    skips: Skips = {}
    for _, second, *rest in runs:
        last = rest[-1]
        skips |= {layer.region: [] for layer in (second, *rest[:-1])}
        pairs: Any = [(second.parts[place], last.parts[place]) for place in last.carried]
        skips[second.region] = pairs
    return skips
