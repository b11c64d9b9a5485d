"""The reshards that a value may make between its origin and one reader, and what they cost."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hp_explore.cost.roofline import shard_bytes
from hp_explore.cost.saved_tensors import saved_by_call
from hp_explore.graph.program import Call
from hp_explore.inference.passes.backward import gradient_partials
from hp_explore.inference.steps import Compute, Reshard
from hp_explore.layout import Layout
from hp_explore.planning.search.options import NodeOptions
from hp_explore.planning.search.problem import LayoutPair, SearchProblem
from hp_explore.planning.search.search_graph import Edge, Port
from hp_explore.rules import rule_for


class Transition(NamedTuple):
    offer: LayoutPair
    use: LayoutPair
    forward: float  # Seconds, for all the values of the edge.
    backward: float
    gathered_weight: float = 0


class Reshards:
    def __init__(self, problem: SearchProblem, options: NodeOptions) -> None:
        self.problem, self.options = problem, options
        self._resharded: set[Port] = set()  # Readers whose value some example reshards.
        node_of = problem.graph.node_of
        for ranks in problem.examples:
            resharded = set()
            for step in ranks.steps:
                if isinstance(step, Reshard):
                    if step.source in resharded or step.communicates:
                        resharded.add(step.target)
                elif isinstance(step, Compute) and step.call in node_of:
                    at = (i for i, local in enumerate(step.operands) if local in resharded)
                    self._resharded.update(Port(node_of[step.call], index) for index in at)

    def transitions(self, edge: Edge, reader: Port) -> Iterator[Transition]:
        price = self._of_weight if edge.value.kind == "param" else self._of_value
        calls = [call for chain in edge.chains for port, call in chain.readers if port == reader]
        again = sum(
            call.region in self.problem.settings.recomputation.modules for call in calls if call
        )
        addend = any(call and reader.position in rule_for(call.op).addends for call in calls[:1])
        for offer, use in self._pairs(edge, reader):
            # Padding a shard into a partial sum only hides its gather in a later reduction.
            if addend or not (use.layout.partials and _pads(offer.layout, use.layout)):
                yield price(edge, reader, offer, use, min(1, again / len(edge.chains)))

    def _pairs(self, edge: Edge, reader: Port) -> list[tuple[LayoutPair, LayoutPair]]:
        made = self.options[edge.origin.node]
        offers = dict.fromkeys(option.offers[edge.origin.position] for option in made)
        uses = list(dict.fromkeys(o.uses[reader.position] for o in self.options[reader.node]))
        if pin := self.problem.graph.pins.used.get(edge.value):
            uses = [use for use in uses if use.layout.with_partials() == pin.layout] or uses
        pairs = itertools.product(offers, uses)
        if self.problem.exhaustive:
            return list(pairs)
        if reader.node.kind == "output" and not reader.node.layout:
            return [(a, b) for a, b in pairs if a.layout.partials or a.layout == b.layout]
        by_layout: dict[Layout, list[LayoutPair]] = defaultdict(list)
        if len(edge.readers) == 1 and all(option.used_as for option in made):
            for use in uses:
                by_layout[use.layout.with_partials()].append(use)
            found = ((o.offers[0], use) for o in made if o.used_as for use in by_layout[o.used_as])
            return list(dict.fromkeys(found))
        if reader in self._resharded or may_reshard(edge, reader):
            return list(pairs)
        # Between two cheap calls, a reshard does no better than beside the next matmul.
        call, tensor = reader.node.calls[0], edge.value.type
        if not tensor.dtype.is_floating_point or tensor.numel < call.results[0].type.numel:
            return [(a, b) for a, b in pairs if only_slices(a.layout, b.layout)]
        for use in uses:
            by_layout[use.layout].append(use)
        return [(offer, use) for offer in offers for use in by_layout[offer.layout]]

    def _of_value(
        self, edge: Edge, reader: Port, offer: LayoutPair, use: LayoutPair, again: float
    ) -> Transition:
        problem, tensor, parts = self.problem, edge.value.type, self.problem.microbatches
        forward = problem.reshard_time(offer.layout, use.layout, tensor, parts) * (1 + again)
        backward = 0.0
        if offer.grad and use.grad:
            backward = problem.reshard_time(use.grad, offer.grad, tensor, parts)
        times = len(edge.chains) * problem.pass_share
        return Transition(offer, use, forward * times, backward * times)

    def _of_weight(
        self, edge: Edge, reader: Port, offer: LayoutPair, use: LayoutPair, again: float
    ) -> Transition:
        """Price a weight: it is resharded for each microbatch, and its gradient reduced once."""
        problem, tensor = self.problem, edge.value.type
        each = len(edge.chains) * problem.pass_share * problem.microbatches
        gather = problem.weight_time(offer.layout, use.layout, tensor)
        regathers = bool(reader.node.calls) and self._is_read_again(reader.node.calls[0], reader)
        forward, backward = gather * each * (1 + max(again, regathers)), 0.0
        gathered = bool(gather) * shard_bytes(tensor, use.layout)
        if offer.grad and use.grad:
            partials = gradient_partials(offer.layout, (), use.grad.partials)
            arrives = offer.layout.with_partials(partials)
            once = problem.weight_time(arrives, offer.grad, tensor) * len(edge.chains)
            backward = problem.weight_time(use.grad, arrives, tensor) * each
            backward += once / problem.stages
            gathered *= 2
        return Transition(
            offer, use, forward * problem.exposed, backward * problem.exposed, gathered
        )

    def _is_read_again(self, call: Call, reader: Port) -> bool:
        if self.problem.needs.with_gradient.isdisjoint(call.results) or call.bodies:
            return False
        saved = saved_by_call(self.problem.graph.program)[call]
        return reader.position in saved.indices or reader.position in saved.views


def may_reshard(edge: Edge, reader: Port) -> bool:
    """Whether either end is a matmul, a reduction, a pin, a source or an output."""
    ends = (edge.origin.node, reader.node)
    if any(node.kind != "call" for node in ends):
        return True
    rules = (rule_for(node.calls[0].op) for node in ends)
    return any(rule.flops or rule.reductions or rule.expansion or not rule.known for rule in rules)


def _pads(source: Layout, target: Layout) -> bool:
    return any(axis.overlaps(other) for axis, _ in target.partials for other in source.split_axes)


def only_slices(source: Layout, target: Layout) -> bool:
    return source.partials == target.partials and all(
        then[: len(now)] == now for now, then in zip(source.dims, target.dims, strict=True)
    )
