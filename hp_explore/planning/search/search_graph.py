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

# Layers with fewer calls may need to alternate, as column and row splits of one product each do.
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
class Flow:
    """One value on its way from where it is made, or pinned, to its readers."""

    value: Value
    origin: Port | None
    readers: list[tuple[Port, Call | None]] = field(default_factory=list)


@dataclass(eq=False)
class Edge:
    """The wires that join the same ports. Readers that need one layout share the move to it."""

    origin: Port
    readers: tuple[Port, ...]
    flows: list[Flow]

    @property
    def value(self) -> Value:
        return self.flows[0].value


class SearchGraph:
    def __init__(self, program: Program, pins: ResolvedPins, fold: bool) -> None:
        self.program, self.pins = program, pins
        self.node_of: dict[Call, SearchNode] = {}
        self.outputs: dict[str, SearchNode] = {}
        self._first = _first_copies(program, pins) if fold else {}
        self._nodes: dict[Hashable, SearchNode] = {}
        self._flow_of = {value: Flow(value, None) for value in program.sources}
        self._flows = list(self._flow_of.values())
        self._walk(program.root.nodes)
        for name, value in program.outputs.items():
            flow, pin = self._flow_of[value], pins.outputs.get(name)
            node = self._node("output", flow.origin or value, layout=pin and pin.layout)
            node.values.append(value)
            flow.readers.append((Port(node, 0), None))
            self.outputs[name] = node
        joining: dict[tuple[Port, tuple[Port, ...]], list[Flow]] = defaultdict(list)
        for flow in self._flows:
            flow.origin = flow.origin or self._source(flow)
            joining[flow.origin, tuple(dict.fromkeys(port for port, _ in flow.readers))].append(
                flow
            )
        self.edges = [Edge(origin, readers, flows) for (origin, readers), flows in joining.items()]
        self.nodes = list(self._nodes.values())

    def _node(self, kind: str, key: Hashable, layout: Layout | None = None) -> SearchNode:
        if (kind, key, layout) not in self._nodes:
            self._nodes[kind, key, layout] = SearchNode(kind, layout)
        return self._nodes[kind, key, layout]

    def _made(self, value: Value, port: Port) -> None:
        self._flow_of[value] = flow = Flow(value, port)
        self._flows.append(flow)

    def _walk(self, nodes: Sequence[Call | Region]) -> None:
        pins = self.pins
        for each in nodes:
            if isinstance(each, Region):
                entering = pins.entering.get(each, {})
                outside = {value: self._flow_of[value] for value in entering}
                for value, pin in entering.items():
                    self._pin(value, pin.layout)
                self._walk(each.nodes)
                self._flow_of.update(outside)
                for value, pin in pins.leaving.get(each, {}).items():
                    self._pin(value, pin.layout)
                continue
            self.node_of[each] = node = self._node("call", self._first.get(each, each))
            node.calls.append(each)
            for index, value in enumerate(each.operands):
                self._flow_of[value].readers.append((Port(node, index), each))
            for index, value in enumerate(each.results):
                self._made(value, Port(node, index))
                if value in pins.values:
                    self._pin(value, pins.values[value].layout)

    def _pin(self, value: Value, layout: Layout) -> None:
        flow = self._flow_of[value]
        node = self._node("pin", flow.origin or value, layout)
        node.values.append(value)
        flow.readers.append((Port(node, 0), None))
        self._made(value, Port(node, 0))

    def _source(self, flow: Flow) -> Port:
        value, stored = flow.value, self.pins.stored.get(flow.value)
        alike = (value.kind, value.type, *(port for port, _ in flow.readers))
        key = value if value.kind == "input" else (alike, _pinned(value, self.pins))
        node = self._node("source", key, stored and stored.layout)
        node.values.append(value)
        return Port(node, 0)


def _pinned(value: Value, pins: ResolvedPins) -> Hashable:
    sections = (pins.stored, pins.used, pins.grads, pins.optimizer, pins.values)
    return tuple([section[value].layout if value in section else None for section in sections])


def _first_copies(program: Program, pins: ResolvedPins) -> dict[Call, Call]:
    """For each call in a repeated layer, the same call in the first layer that is pinned alike."""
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
