"""From a solution to plans: the fewest pins under which inference arrives at it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.inference import RankProgram
from hp_explore.inference.steps import Compute
from hp_explore.layout import Axis, Layout
from hp_explore.plan import Plan
from hp_explore.plan.patterns import escape
from hp_explore.planning.presets.draft import Draft
from hp_explore.planning.search.choices import plain_layouts
from hp_explore.planning.search.integer_program import Solution
from hp_explore.planning.search.network import Net, Node, Port, Wire
from hp_explore.planning.search.problem import Problem
from hp_explore.planning.search.reshards import only_slices

_BY_NAME = ("params", "params_used", "grads", "optimizer", "values")


def overlaid(plan: Plan, pins: Plan, program: Program) -> Plan:
    """`plan` with the user's `pins` after its own, where they win."""
    sections: dict[str, Any] = {n: getattr(plan, n) | getattr(pins, n) for n in _BY_NAME}
    for name, values in (("inputs", program.inputs), ("outputs", program.outputs)):
        theirs = getattr(pins, name)
        if not isinstance(theirs, Mapping):
            theirs = {escape(key): at for key, at in zip(values, theirs, strict=True) if at}
        sections[name] = getattr(plan, name) | theirs
    for name in ("module_inputs", "module_outputs"):
        ours, theirs = getattr(plan, name), getattr(pins, name)
        sections[name] = ours | {k: ours[k] | at if k in ours else at for k, at in theirs.items()}
    return pins.replace(**sections, pipeline=pins.pipeline or plan.pipeline)


def each_split(base: Plan, program: Program, source: Value, axis: Axis) -> Iterator[Plan]:
    """`base`, with one dimension of `source` after another split over `axis`."""
    draft = Draft(program, base.mesh)
    section = draft.inputs if source.kind == "input" else draft.params
    for dim in range(source.type.ndim):
        section[source] = draft.whole(source).with_dim(dim, (axis,))
        yield overlaid(draft.plan(short=False), base, program)


def every_plan(base: Plan, program: Program, most: int) -> Iterator[Plan]:
    """`base` with every plain layout of the sources and outputs, and of the values between them.

    What would make more than `most` plans is left out: first those values, then everything.
    """
    ends = [*program.inputs.values(), *program.params.values(), *program.outputs.values()]
    between = [value for call in program.calls for value in call.results if value not in ends]
    layouts: list[list[Layout | None]] = [[*plain_layouts(value, base)] for value in ends]
    further: list[list[Layout | None]] = [[None, *plain_layouts(at, base)] for at in between]
    affordable = (
        each for each in (layouts + further, layouts) if math.prod(map(len, each)) <= most
    )
    for chosen in itertools.product(*next(affordable, [[]])):
        draft, given = Draft(program, base.mesh), iter(chosen)
        sections: list[tuple[dict[Any, Layout], Iterable[object]]] = [
            (draft.inputs, program.inputs.values()),
            (draft.params, program.params.values()),
            (draft.outputs, program.outputs),
            (draft.values, between),
        ]
        for pins, keys in sections:
            pins.update({key: at for key, at in zip(keys, given, strict=False) if at})
        yield overlaid(draft.plan(short=False), base, program)


class SolutionPins:
    """It starts with the sources and outputs, and adds pins as inference is seen to need them."""

    def __init__(self, problem: Problem, solution: Solution) -> None:
        self.problem, self.chosen = problem, solution.chosen
        self.network = network = problem.network
        self.draft = Draft(network.program, problem.mesh)
        self._tried: set[object] = set()
        self._nets: dict[Node, list[Net]] = {node: [] for node in network.nodes}
        for net in network.nets:
            for node in dict.fromkeys(port.node for port in net.readers):
                self._nets[node].append(net)
            if net.origin.node.kind == "source":
                self._pin_source(net)
        for name, node in network.outputs.items():
            if not node.layout:
                self.draft.outputs[name] = self._needed(Port(node, 0))

    def plan(self) -> Plan:
        return overlaid(self.draft.plan(), self.problem.base, self.network.program)

    def _needed(self, port: Port) -> Layout:
        return self.chosen[port.node].uses[port.position].layout

    def _pin_source(self, net: Net) -> None:
        draft, pins = self.draft, self.network.pins
        stored, grad = self.chosen[net.origin.node].offers[0]
        needs = {self._needed(port).with_partials() for port in net.readers}
        only = needs.pop() if len(needs) == 1 else None
        for value in (wire.value for wire in net.wires):
            if value.kind == "input" and only and not grad and only_slices(stored, only):
                stored = only
            if stored.axes and value not in pins.stored:
                (draft.inputs if value.kind == "input" else draft.params)[value] = stored
            if value.kind != "input" and only and self._sends(net) and value not in pins.used:
                draft.params_used[value] = only
            if value.kind == "param" and grad and grad != stored and value not in pins.grads:
                draft.grads[value] = grad

    def pin_moves(self) -> bool:
        """Pin each value that the solution sends. Says whether that adds anything."""
        sending = [net for net in self.network.nets if self._sends(net)]
        return sum(map(self._pin_net, sending)) > 0

    def _sends(self, net: Net) -> bool:
        made = self.chosen[net.origin.node].offers[net.origin.position].layout
        moves = (self.problem.move(made, self._needed(at), net.value.type) for at in net.readers)
        return any(start or sending for start, sending in moves)

    def pin_first_difference(self, ranks: RankProgram) -> bool:
        """Pin around the first call that `ranks` runs another way. Says whether it could."""
        for step in ranks.steps:
            if isinstance(step, Compute) and (node := self.network.node_of.get(step.call)):
                option = self.chosen[node]
                wanted = [state.layout for state in option.uses + option.offers]
                differs = wanted != [local.layout for local in step.operands + step.results]
                if differs and (
                    sum(map(self._pin_net, self._nets[node])) or self._pin_results(node)
                ):
                    return True
        return False

    def _first_time(self, what: object, value: Value) -> bool:
        # A pin among the sorted tokens of a mixture of experts would stop their routing.
        if what in self._tried or value.producer in self.draft.survey.routings:
            return False
        self._tried.add(what)
        return True

    def _pin_net(self, net: Net) -> bool:
        made = self.chosen[net.origin.node].offers[net.origin.position].layout
        needs = {port: self._needed(port) for port in net.readers}
        if set(needs.values()) <= {made} or not self._first_time(net, net.value):
            return False
        return sum(self._pin_wire(wire, made, needs) for wire in net.wires) > 0

    def _pin_wire(self, wire: Wire, made: Layout, needs: dict[Port, Layout]) -> bool:
        value, draft = wire.value, self.draft
        if all(call is None for _, call in wire.readers):
            return False
        layouts = set(needs.values())
        if len(layouts) == 1 and value.kind in ("param", "buffer", "constant"):
            return draft.params_used.setdefault(value, *layouts) in layouts
        if len(layouts) == 1 and value.producer and wire.origin and wire.origin.node.kind == "call":
            draft.pin_result(value, *layouts)
            return True
        pinned = False
        for port, call in wire.readers:
            if call and needs[port] != made and (region := self._entered(value, call)):
                draft.pin_input(region, value, needs[port])
                pinned = True
        return pinned

    def _entered(self, value: Value, call: Call) -> Region | None:
        """The module of `call`, if it is given `value`."""
        region = call.region
        given = region.parent is not None and value in region.inputs.values()
        return region if given and self.draft.alone(region) else None

    def _pin_results(self, node: Node) -> bool:
        results = node.calls[0].results
        if not results or not self._first_time(node, results[0]):
            return False
        for call in node.calls:
            for value, state in zip(call.results, self.chosen[node].offers, strict=True):
                self.draft.values.setdefault(value, state.layout)
        return True
