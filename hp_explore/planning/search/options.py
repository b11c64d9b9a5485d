"""Each node's options, with the time and memory that the estimate would give them."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hp_explore.cost.result import Cost
from hp_explore.cost.roofline import Work, shard_bytes, work_of
from hp_explore.cost.saved_tensors import saved_by_call
from hp_explore.cost.step_costs import StepCosts, WeightLayouts, unbatched_values, weight_costs
from hp_explore.graph.program import Call, Program, Value
from hp_explore.inference import partition
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.passes.backward import (
    differentiable_operands,
    gradient_partials,
    passes_partials,
)
from hp_explore.inference.solver.localise import expansion_of
from hp_explore.inference.steps import Compute, steps_of_kind
from hp_explore.layout import Axis, Layout
from hp_explore.layout.layout import Partials, shard_further
from hp_explore.layout.split import ways, without
from hp_explore.plan import Plan
from hp_explore.planning.search.call_layouts import (
    CallLayouts,
    layouts_of,
    plain_layouts,
    possible_layouts,
)
from hp_explore.planning.search.problem import LayoutPair, SearchProblem
from hp_explore.planning.search.search_graph import Port, SearchNode
from hp_explore.rules import rule_for

# Below this, sharding a buffer saves nothing worth a line in the plan.
_SMALL_BUFFER = 1 << 20


class Option(NamedTuple):
    uses: tuple[LayoutPair, ...]  # Of its operands.
    offers: tuple[LayoutPair, ...]  # Of its results.
    seconds: float = 0
    memory: float = 0
    temporary: float = 0  # Bytes held briefly: only the largest among the nodes counts.
    gathered_weight: float = 0  # The same.
    used_as: Layout | None = None  # Of a weight: the layout that this option was made for.


class NodeOptions(dict[SearchNode, list[Option]]):
    def __init__(self, problem: SearchProblem) -> None:
        self.problem, graph = problem, problem.graph
        self._facts, self._saved = facts_of(graph.program), saved_by_call(graph.program)
        self._layouts: dict[object, list[CallLayouts]] = {}
        self._expansions: dict[object, Program] = {}
        self._seen: dict[SearchNode, list[Compute]] = defaultdict(list)
        for step in (s for ranks in problem.examples for s in steps_of_kind(Compute, ranks.steps)):
            node = graph.node_of.get(step.call)
            if node and step.call in (node.calls[0], node.calls[-1]):
                self._seen[node].append(step)
        readers: dict[SearchNode, list[Port]] = defaultdict(list)
        origins: dict[SearchNode, Port] = {}
        for edge in graph.edges:
            readers[edge.origin.node] += edge.readers
            origins.update({port.node: edge.origin for port in edge.readers})
        for node in graph.nodes:
            if node.kind == "call":
                self[node] = list(self._of_call(node))
            elif node.layout and node.kind != "source":
                self[node] = list(self._of_pin(node, node.layout))
        for node in graph.nodes:
            if node.kind == "source":
                uses = (
                    o.uses[at].layout for reader, at in readers[node] for o in self.get(reader, ())
                )
                self[node] = list(self._of_source(node, uses))
        for node in graph.nodes:
            if node not in self:
                maker, at = origins[node]
                self[node] = self._of_output(node, [o.offers[at].layout for o in self[maker]])

    def _pair(self, value: Value, layout: Layout, partials: Partials = ()) -> LayoutPair:
        has_gradient = value in self.problem.needs.with_gradient
        return LayoutPair(layout, layout.with_partials(partials) if has_gradient else None)

    def _of_call(self, node: SearchNode) -> Iterator[Option]:
        problem, call = self.problem, node.calls[0]
        op, rule = call.op, rule_for(call.op)
        if call.bodies or not call.results:
            replicated = (LayoutPair(problem.replicated(value), None) for value in call.operands)
            made = (self._pair(value, problem.replicated(value)) for value in call.results)
            yield Option(tuple(replicated), tuple(made))
            return
        seen = tuple(dict.fromkeys(map(layouts_of, self._seen[node])))
        if (op, seen) not in self._layouts:
            self._layouts[op, seen] = possible_layouts(rule, seen, problem)
        backward = not problem.needs.with_gradient.isdisjoint(call.results)
        given = differentiable_operands(op) if backward else []
        forwards = sum(
            1 + (each.region in problem.settings.recomputation.modules) for each in node.calls
        )
        counts, unbatched = self._saved_counts(node), unbatched_values(self._facts)
        fixed = tuple(at for at, v in enumerate(call.operands + call.results) if v in unbatched)
        device, microbatches = problem.settings.device, problem.microbatches
        for choice in self._layouts[op, seen]:
            layouts, shards = choice.operands + choice.results, ways(choice.split)
            if not problem.leaves_microbatches(call, layouts):
                continue
            if not choice.results:
                yield self._expanded(node, choice, sum(counts.values()) / max(1, len(counts)))
                continue
            saved = self._saved[call]
            work = work_of(rule, saved, layouts, shards, device, microbatches, fixed)
            seconds = forwards * work.forward + backward * len(node.calls) * work.backward
            sizes, internal = work.sizes, work.internal
            memory = sum(n * (internal if i is None else sizes[i]) for i, n in counts.items())
            seconds, memory = seconds * microbatches, memory * microbatches
            temporary = backward * work.gradients
            if problem.exhaustive and not problem.settings.training:
                # Which call sets the peak depends on the layouts; each needs at least this.
                memory, temporary = 0, self._live_bytes(call, work)
            for partials in self._gradient_partials(node, choice) if backward else [()]:
                uses = tuple(
                    LayoutPair(at, _gradient(at, choice, partials) if index in given else None)
                    for index, at in enumerate(choice.operands)
                )
                offers = map(self._pair, call.results, choice.results, itertools.repeat(partials))
                yield Option(uses, tuple(offers), seconds * problem.pass_share, memory, temporary)

    def _live_bytes(self, call: Call, work: Work) -> float:
        sizes = dict(zip(call.operands + call.results, work.sizes, strict=True))
        made = {value: value.producer for value in sizes if value.producer}
        return sum(sizes[value] for value, maker in made.items() if maker.op.aliases is None)

    def _saved_counts(self, node: SearchNode) -> dict[int | None, float]:
        """Count how many copies of each tensor the node's calls save on a device."""
        problem, saved = self.problem, Counter[int | None]()
        for call in node.calls:
            for tensor, times, recomputed in problem.needs.saved_bytes.get(call, ()):
                share = 1 / problem.microbatches if recomputed else problem.activation_share
                saved[tensor] += times * share  # type: ignore[assignment]
        return dict(saved)

    def _gradient_partials(self, node: SearchNode, choice: CallLayouts) -> Iterable[Partials]:
        """List the partial sums that the gradient of the call's result may be."""
        call = node.calls[0]
        on_weights = self._facts.from_inputs.isdisjoint(call.operands)
        if not passes_partials(call.op, on_weights):
            return [()]
        if on_weights or self.problem.exhaustive:
            return self._partials(choice.results[0])
        seen = (step.results[0] for step in self._seen[node])
        partials = (at.grad.partials for at in seen if at.grad and at.layout == choice.results[0])
        return dict.fromkeys([(), *partials])

    def _partials(self, layout: Layout) -> Iterable[Partials]:
        subsets = _subsets(self.problem.axes)
        return dict.fromkeys(gradient_partials(layout, axes, ()) for axes in subsets)

    def _expanded(self, node: SearchNode, choice: CallLayouts, copies: float) -> Option:
        """Estimate a call that inference expands into simpler ones, by inferring those."""
        problem, call = self.problem, node.calls[0]
        if call.op not in self._expansions:
            self._expansions[call.op] = expansion_of(rule_for(call.op))
        ranks = partition(self._expansions[call.op], Plan(problem.mesh, list(choice.operands)))
        cost = Cost(StepCosts(ranks, dataclasses.replace(problem.settings, recompute=())))
        return Option(
            tuple(map(self._pair, call.operands, choice.operands)),
            tuple(map(self._pair, call.results, (local.layout for local in ranks.outputs))),
            cost.seconds * len(node.calls) * problem.pass_share,
            cost.memory["activations"] * copies,
            cost.memory["temporary"] / problem.microbatches,
        )

    def _of_pin(self, node: SearchNode, layout: Layout) -> Iterator[Option]:
        partials = self._partials(layout) if node.kind == "pin" else [()]
        for state in dict.fromkeys(self._pair(node.values[0], layout, p) for p in partials):
            yield Option((state,), (state,))

    def _of_output(self, node: SearchNode, arriving: list[Layout]) -> list[Option]:
        """List an output's options: each layout in which it may arrive, with partials reduced."""
        layouts = dict.fromkeys(layout.with_partials() for layout in arriving)
        if self.problem.exhaustive:
            layouts |= plain_layouts(node.values[0], self.problem.base)
        return [Option((self._pair(node.values[0], layout),), ()) for layout in layouts]

    def _of_source(self, node: SearchNode, uses: Iterable[Layout]) -> Iterator[Option]:
        problem, value = self.problem, node.values[0]
        replicated = problem.replicated(value)
        layouts = dict.fromkeys([replicated, *(layout.with_partials() for layout in uses)])
        if problem.exhaustive:
            layouts |= plain_layouts(value, problem.base)
        small = shard_bytes(value.type, replicated) < _SMALL_BUFFER and not problem.exhaustive
        if node.layout or (small and value.kind in ("buffer", "constant")):
            layouts = {node.layout or replicated: None}
        for layout in layouts:
            if value.kind == "input":
                held = 0 if problem.settings.training else shard_bytes(value.type, layout)
                yield Option((), (self._pair(value, layout),), memory=held)
                continue
            yield self._stored(node, layout, layout, None if len(layouts) == 1 else layout)
            for smaller in self._smaller(value, layout) if value.kind == "param" else ():
                if value in problem.needs.with_gradient:
                    yield self._stored(node, layout, smaller, None if node.layout else layout)
                if not node.layout:
                    yield self._stored(node, smaller, smaller, layout)

    def _smaller(self, value: Value, layout: Layout) -> Iterator[Layout]:
        """Shard a weight further as ZeRO does, over each set of the axes that replicate it."""
        spare = without(self.problem.axes, layout.axes) if value.type.ndim else ()
        for axes in list(_subsets(spare))[1:]:
            smaller = layout
            for axis in axes:
                smaller = shard_further(smaller, value.type.shape, axis)
            yield smaller

    def _stored(
        self, node: SearchNode, layout: Layout, grad: Layout, used_as: Layout | None
    ) -> Option:
        problem, value, pins = self.problem, node.values[0], self.problem.graph.pins
        tensor, copies = value.type, len(node.values) / problem.stages
        if value not in problem.needs.with_gradient:
            size = shard_bytes(tensor, layout)
            return Option((), (LayoutPair(layout, None),), 0, size * copies, used_as=used_as)
        grad = pins.grads[value].layout if value in pins.grads else grad.with_partials()
        updated = pins.optimizer[value].layout if value in pins.optimizer else grad
        layouts = WeightLayouts(layout, layout, grad, updated)
        size, grads, state, *_, seconds = weight_costs(problem.settings, tensor, layouts, False)
        seconds += problem.weight_time(grad, updated, tensor)
        seconds += problem.weight_time(updated, layout.with_partials(), tensor)
        memory, full = (size + grads + state) * copies, size * (grads < size)
        return Option((), (LayoutPair(layout, grad),), seconds * copies, memory, 0, full, used_as)


def _gradient(operand: Layout, choice: CallLayouts, partials: Partials) -> Layout:
    return operand.with_partials(gradient_partials(operand, choice.split, choice.passed + partials))


def _subsets(axes: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    for count in range(len(axes) + 1):
        yield from itertools.combinations(axes, count)
