"""Turns a solution into a plan: the fewest pins under which inference arrives at it."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.inference import RankProgram
from hp_explore.inference.steps import Compute, steps_of_kind
from hp_explore.layout import Axis, Layout
from hp_explore.plan import Plan
from hp_explore.plan.patterns import escape
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.search.call_layouts import plain_layouts
from hp_explore.planning.search.integer_program import Solution
from hp_explore.planning.search.problem import SearchProblem
from hp_explore.planning.search.reshards import only_slices
from hp_explore.planning.search.search_graph import Edge, Port, SearchNode, UseChain

_BY_NAME = ("params", "params_used", "grads", "optimizer", "values")


def overlaid(plan: Plan, pins: Plan, program: Program) -> Plan:
    """Return `plan` with the user's `pins` after its own, where they win."""
    sections: dict[str, Any] = {n: getattr(plan, n) | getattr(pins, n) for n in _BY_NAME}
    for name, values in (("inputs", program.inputs), ("outputs", program.outputs)):
        theirs = getattr(pins, name)
        if not isinstance(theirs, Mapping):
            theirs = {escape(key): at for key, at in zip(values, theirs, strict=True) if at}
        sections[name] = getattr(plan, name) | theirs
    for name in ("module_inputs", "module_outputs"):
        ours, theirs = getattr(plan, name), getattr(pins, name)
        sections[name] = ours | {k: ours[k] | at if k in ours else at for k, at in theirs.items()}
    if plan.pipeline and not pins.pipeline:
        own = plan.microbatches if pins.microbatches == 1 else pins.microbatches
        sections["pipeline"] = dataclasses.replace(plan.pipeline, microbatches=own)
    return pins.replace(**sections)


def each_split(base: Plan, program: Program, source: Value, axis: Axis) -> Iterator[Plan]:
    """Yield `base` with each dimension of `source` in turn sharded over `axis`."""
    draft = DraftPlan(program, base.mesh)
    section = draft.inputs if source.kind == "input" else draft.params
    for dim in range(source.type.ndim):
        section[source] = draft.replicated(source).with_dim(dim, (axis,))
        yield overlaid(draft.plan(short=False), base, program)


def every_plan(base: Plan, program: Program, most: int) -> Iterator[Plan]:
    """Yield `base` with every plain layout of the sources, outputs and intermediate values.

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
        draft, given = DraftPlan(program, base.mesh), iter(chosen)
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
    """Pins the sources and outputs of a solution, then more as inference is seen to need them."""

    def __init__(self, problem: SearchProblem, solution: Solution) -> None:
        self.problem, self.chosen = problem, solution.chosen
        self.graph = graph = problem.graph
        self.draft = DraftPlan(graph.program, problem.mesh)
        self._tried: set[object] = set()
        self._edges: dict[SearchNode, list[Edge]] = {node: [] for node in graph.nodes}
        for edge in graph.edges:
            for node in dict.fromkeys(port.node for port in edge.readers):
                self._edges[node].append(edge)
            if edge.origin.node.kind == "source":
                self._pin_source(edge)
        for name, node in graph.outputs.items():
            if not node.layout:
                self.draft.outputs[name] = self._needed(Port(node, 0))

    def plan(self) -> Plan:
        return overlaid(self.draft.plan(), self.problem.base, self.graph.program)

    def _made(self, edge: Edge) -> Layout:
        return self.chosen[edge.origin.node].offers[edge.origin.position].layout

    def _needed(self, port: Port) -> Layout:
        return self.chosen[port.node].uses[port.position].layout

    def _pin_source(self, edge: Edge) -> None:
        draft, pins = self.draft, self.graph.pins
        stored, grad = self.chosen[edge.origin.node].offers[0]
        needs = {self._needed(port).with_partials() for port in edge.readers}
        only = needs.pop() if len(needs) == 1 else None
        for value in (chain.value for chain in edge.chains):
            if value.kind == "input" and only and not grad and only_slices(stored, only):
                stored = only
            if stored.axes and value not in pins.stored:
                (draft.inputs if value.kind == "input" else draft.params)[value] = stored
            if value.kind != "input" and only and self._sends(edge) and value not in pins.used:
                draft.params_used[value] = only
            if value.kind == "param" and grad and grad != stored and value not in pins.grads:
                draft.grads[value] = grad

    def pin_reshards(self) -> bool:
        """Pin each value that the solution communicates. Return whether that adds a pin."""
        sending = [edge for edge in self.graph.edges if self._sends(edge)]
        return sum(map(self._pin_edge, sending)) > 0

    def _sends(self, edge: Edge) -> bool:
        made, tensor = self._made(edge), edge.value.type
        return any(self.problem.reshard_time(made, self._needed(at), tensor) for at in edge.readers)

    def pin_first_difference(self, ranks: RankProgram) -> bool:
        """Pin around the first call whose layouts differ in `ranks`. Return whether it could."""
        for step in steps_of_kind(Compute, ranks.steps):
            if node := self.graph.node_of.get(step.call):
                option = self.chosen[node]
                wanted = [state.layout for state in option.uses + option.offers]
                if wanted == [local.layout for local in step.operands + step.results]:
                    continue
                if sum(map(self._pin_edge, self._edges[node])) or self._pin_results(node):
                    return True
        return False

    def _first_time(self, what: object, value: Value) -> bool:
        # A pin among the sorted tokens of a mixture of experts would stop their routing.
        if what in self._tried or value.producer in self.draft.facts.routings:
            return False
        self._tried.add(what)
        return True

    def _pin_edge(self, edge: Edge) -> bool:
        made, needs = self._made(edge), {port: self._needed(port) for port in edge.readers}
        if set(needs.values()) <= {made} or not self._first_time(edge, edge.value):
            return False
        return sum(self._pin_chain(chain, made, needs) for chain in edge.chains) > 0

    def _pin_chain(self, chain: UseChain, made: Layout, needs: dict[Port, Layout]) -> bool:
        value, draft = chain.value, self.draft
        if all(call is None for _, call in chain.readers):
            return False
        layouts = set(needs.values())
        if len(layouts) == 1 and value.is_stored:
            return draft.params_used.setdefault(value, *layouts) in layouts
        if len(layouts) == 1 and chain.origin and chain.origin.node.kind == "call":
            draft.pin_result(value, *layouts)
            return True
        pinned = False
        for port, call in chain.readers:
            if call and needs[port] != made and (region := self._entered(value, call)):
                draft.pin_input(region, value, needs[port])
                pinned = True
        return pinned

    def _entered(self, value: Value, call: Call) -> Region | None:
        """Return the module of `call`, if `value` is one of its inputs."""
        region = call.region
        given = region.parent is not None and value in region.inputs.values()
        return region if given and self.draft.can_pin(region) else None

    def _pin_results(self, node: SearchNode) -> bool:
        results = node.calls[0].results
        if not results or not self._first_time(node, results[0]):
            return False
        for call in node.calls:
            for value, state in zip(call.results, self.chosen[node].offers, strict=True):
                self.draft.values.setdefault(value, state.layout)
        return True
