"""The moves that a value may make between its origin and one reader, and what they cost."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hp_explore.cost.roofline import shard_bytes
from hp_explore.cost.saved_tensors import saved_by_call
from hp_explore.graph.program import Call
from hp_explore.inference.passes.backward import gradient_partials
from hp_explore.inference.steps import Compute, Reshard
from hp_explore.layout import Layout
from hp_explore.planning.search.network import Net, Node, Port
from hp_explore.planning.search.options import Options
from hp_explore.planning.search.problem import LayoutPair, Problem
from hp_explore.rules import rule_for


class Passage(NamedTuple):
    offer: LayoutPair
    use: LayoutPair
    forward: float  # Seconds, for all the wires of the net.
    backward: float
    whole_weight: float = 0


class Reshards:
    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.options = problem, options
        self._moved: set[Port] = set()  # The readers before which some example moves its value.
        node_of = problem.network.node_of
        for ranks in problem.examples:
            moved = set()
            for step in ranks.steps:
                if isinstance(step, Reshard):
                    if step.source in moved or step.communicates:
                        moved.add(step.target)
                elif isinstance(step, Compute) and step.call in node_of:
                    at = (i for i, local in enumerate(step.operands) if local in moved)
                    self._moved.update(Port(node_of[step.call], index) for index in at)

    def passages(self, net: Net, reader: Port) -> Iterator[Passage]:
        price = self._of_weight if net.value.kind == "param" else self._of_value
        calls = [call for wire in net.wires for port, call in wire.readers if port == reader]
        again = sum(call.region in self.problem.settings.recomputed for call in calls if call)
        addend = any(call and reader.position in rule_for(call.op).addends for call in calls[:1])
        for offer, use in self._pairs(net, reader):
            # Padding a shard into a summand only hides its gather in a later reduction.
            if addend or not (use.layout.partials and _pads(offer.layout, use.layout)):
                yield price(net, reader, offer, use, min(1, again / len(net.wires)))

    def _pairs(self, net: Net, reader: Port) -> list[tuple[LayoutPair, LayoutPair]]:
        made = self.options[net.origin.node]
        offers = dict.fromkeys(option.offers[net.origin.position] for option in made)
        uses = list(dict.fromkeys(o.uses[reader.position] for o in self.options[reader.node]))
        if pin := self.problem.network.pins.used.get(net.value):
            uses = [use for use in uses if use.layout.with_partials() == pin.layout] or uses
        if self.problem.exhaustive:
            return [(offer, use) for offer in offers for use in uses]
        if reader.node.kind == "output" and not reader.node.layout:
            return [
                (a, b) for a in offers for b in uses if a.layout.partials or a.layout == b.layout
            ]
        by_layout: dict[Layout, list[LayoutPair]] = defaultdict(list)
        if len(net.readers) == 1 and all(option.used_as for option in made):
            for use in uses:
                by_layout[use.layout.with_partials()].append(use)
            found = ((o.offers[0], use) for o in made if o.used_as for use in by_layout[o.used_as])
            return list(dict.fromkeys(found))
        if reader in self._moved or is_landmark(net.origin.node) or is_landmark(reader.node):
            return [(offer, use) for offer in offers for use in uses]
        # Between two light calls, a move does no better than at the next landmark.
        call, tensor = reader.node.calls[0], net.value.type
        if not tensor.dtype.is_floating_point or tensor.numel < call.results[0].type.numel:
            return [(a, b) for a in offers for b in uses if only_slices(a.layout, b.layout)]
        for use in uses:
            by_layout[use.layout].append(use)
        return [(offer, use) for offer in offers for use in by_layout[offer.layout]]

    def _of_value(
        self, net: Net, reader: Port, offer: LayoutPair, use: LayoutPair, again: float
    ) -> Passage:
        problem, tensor = self.problem, net.value.type
        forward = backward = 0.0
        if offer.layout != use.layout:
            start, sending = problem.move(offer.layout, use.layout, tensor)
            forward = (start * problem.microbatches + sending) * (1 + again)
        if offer.grad and use.grad and offer.grad != use.grad:
            start, sending = problem.move(use.grad, offer.grad, tensor)
            backward = start * problem.microbatches + sending
        times = len(net.wires) * problem.pass_share
        return Passage(offer, use, forward * times, backward * times)

    def _of_weight(
        self, net: Net, reader: Port, offer: LayoutPair, use: LayoutPair, again: float
    ) -> Passage:
        """A weight moves for every microbatch, and its finished gradient once a step."""
        problem, tensor = self.problem, net.value.type
        each = len(net.wires) * problem.pass_share * problem.microbatches
        gather = sum(problem.move(offer.layout, use.layout, tensor))
        trained = bool(offer.grad and use.grad)
        regathers = bool(reader.node.calls) and self._is_read_again(reader.node.calls[0], reader)
        forward, backward = gather * each * (1 + max(again, regathers)), 0.0
        if offer.grad and use.grad:
            arrives = offer.layout.with_partials(
                gradient_partials(offer.layout, (), use.grad.partials)
            )
            backward = sum(problem.move(use.grad, arrives, tensor)) * each
            backward += (
                sum(problem.move(arrives, offer.grad, tensor)) * len(net.wires) / problem.stages
            )
        whole = bool(gather) * (1 + trained) * shard_bytes(tensor, use.layout)
        return Passage(offer, use, forward, backward, whole)

    def _is_read_again(self, call: Call, reader: Port) -> bool:
        if self.problem.needs.with_gradient.isdisjoint(call.results) or call.bodies:
            return False
        behaviour = saved_by_call(self.problem.network.program)[call]
        return reader.position in behaviour.kept or reader.position in behaviour.views


def is_landmark(node: Node) -> bool:
    """Whether layouts have reason to change here: at a product, a reduction, a pin or an end."""
    if node.kind != "call":
        return True
    rule = rule_for(node.calls[0].op)
    return bool(rule.flops or rule.reductions or rule.expansion or not rule.known)


def _pads(source: Layout, target: Layout) -> bool:
    return any(axis.overlaps(other) for axis, _ in target.partials for other in source.split_axes)


def only_slices(source: Layout, target: Layout) -> bool:
    return source.partials == target.partials and all(
        then[: len(now)] == now for now, then in zip(source.dims, target.dims, strict=True)
    )
