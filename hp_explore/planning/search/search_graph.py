"""The graph that is searched: one copy of each repeated layer, with the user's pins."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.graph.repeats import repeats_of
from hp_explore.graph.walk import calls_in, regions_in
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.layout import Layout

# Layers with fewer calls may need to alternate, as column- and row-parallel linear layers do.
_CALLS_IN_A_FULL_LAYER = 8


@dataclass(eq=False)
class SearchNode:
    """One decision, made for all of its `calls` or `values` together."""

    kind: str  # "call", "source", "pin" or "output".
    layout: Layout | None = None  # If the user pinned it.
    calls: list[Call] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)


class Port(NamedTuple):
    node: SearchNode
    position: int  # Among its operands, or among its results.


@dataclass(eq=False)
class UseChain:
    """One value, the port that makes or pins it, and the ports that read it."""

    value: Value
    origin: Port | None
    readers: list[tuple[Port, Call | None]] = field(default_factory=list)


@dataclass(eq=False)
class Edge:
    """The values that join the same ports. Readers that need one layout share the reshard to it."""

    origin: Port
    readers: tuple[Port, ...]
    chains: list[UseChain]

    @property
    def value(self) -> Value:
        return self.chains[0].value


class SearchGraph:
    def __init__(self, program: Program, pins: ResolvedPins, fold: bool) -> None:
        self.program, self.pins = program, pins
        self.node_of: dict[Call, SearchNode] = {}
        self.outputs: dict[str, SearchNode] = {}
        self._first = _first_copies(program, pins) if fold else {}
        self._nodes: dict[Hashable, SearchNode] = {}
        self._chain_of = {value: UseChain(value, None) for value in program.sources}
        self._chains = list(self._chain_of.values())
        self._walk(program.root.nodes)
        for name, value in program.outputs.items():
            chain, pin = self._chain_of[value], pins.outputs.get(name)
            node = self._node("output", chain.origin or value, layout=pin and pin.layout)
            node.values.append(value)
            chain.readers.append((Port(node, 0), None))
            self.outputs[name] = node
        joining: dict[tuple[Port, tuple[Port, ...]], list[UseChain]] = defaultdict(list)
        for chain in self._chains:
            chain.origin = chain.origin or self._source(chain)
            readers = tuple(dict.fromkeys(port for port, _ in chain.readers))
            joining[chain.origin, readers].append(chain)
        self.edges = [Edge(*ports, chains) for ports, chains in joining.items()]
        self.nodes = list(self._nodes.values())

    def _node(self, kind: str, key: Hashable, layout: Layout | None = None) -> SearchNode:
        return self._nodes.setdefault((kind, key, layout), SearchNode(kind, layout))

    def _made(self, value: Value, port: Port) -> None:
        self._chain_of[value] = chain = UseChain(value, port)
        self._chains.append(chain)

    def _walk(self, nodes: Sequence[Call | Region]) -> None:
        pins = self.pins
        for each in nodes:
            if isinstance(each, Region):
                entering = pins.entering.get(each, {})
                outside = {value: self._chain_of[value] for value in entering}
                for value, pin in entering.items():
                    self._pin(value, pin.layout)
                self._walk(each.nodes)
                self._chain_of.update(outside)
                for value, pin in pins.leaving.get(each, {}).items():
                    self._pin(value, pin.layout)
                continue
            self.node_of[each] = node = self._node("call", self._first.get(each, each))
            node.calls.append(each)
            for index, value in enumerate(each.operands):
                self._chain_of[value].readers.append((Port(node, index), each))
            for index, value in enumerate(each.results):
                self._made(value, Port(node, index))
                if value in pins.values:
                    self._pin(value, pins.values[value].layout)

    def _pin(self, value: Value, layout: Layout) -> None:
        chain = self._chain_of[value]
        node = self._node("pin", chain.origin or value, layout)
        node.values.append(value)
        chain.readers.append((Port(node, 0), None))
        self._made(value, Port(node, 0))

    def _source(self, chain: UseChain) -> Port:
        value, stored = chain.value, self.pins.stored.get(chain.value)
        alike = (value.kind, value.type, *(port for port, _ in chain.readers))
        key = value if value.kind == "input" else (alike, _pinned(value, self.pins))
        node = self._node("source", key, stored and stored.layout)
        node.values.append(value)
        return Port(node, 0)


def _pinned(value: Value, pins: ResolvedPins) -> Hashable:
    sections = (pins.stored, pins.used, pins.grads, pins.optimizer, pins.values)
    return tuple([section[value].layout if value in section else None for section in sections])


def _first_copies(program: Program, pins: ResolvedPins) -> dict[Call, Call]:
    """Map each call in a repeated layer to the same call in the first layer pinned alike."""
    first: dict[Call, Call] = {}
    for repeat in reversed(repeats_of(program)):
        models: dict[Hashable, list[Call]] = {}
        for number, region in enumerate(repeat.regions):
            calls = list(calls_in(region))
            turn = number % 2 if len(calls) < _CALLS_IN_A_FULL_LAYER else 0
            key = (turn, _pins_in(region, calls, pins))
            model = models.setdefault(key, [first.get(call, call) for call in calls])
            first.update(zip(calls, model, strict=True))
    return first


def _pins_in(region: Region, calls: list[Call], pins: ResolvedPins) -> Hashable:
    if pins == ResolvedPins():
        return ()
    values = [v for call in calls for v in (*call.operands, *call.results) if v.kind != "result"]
    values += [value for call in calls for value in call.results]
    boundaries = [
        tuple(pin.layout for pin in section.get(inner, {}).values())
        for inner in regions_in(region)
        for section in (pins.entering, pins.leaving)
    ]
    return (*(_pinned(value, pins) for value in values), *boundaries)
