"""Propagates a sharding backwards from one call to the weights that give it with no reshard."""

import heapq
import itertools
from dataclasses import dataclass, field

from hp_explore.graph.program import Call, Value
from hp_explore.graph.walk import preorder
from hp_explore.inference.solver.strategy import Strategy, factor_splits, realise
from hp_explore.layout import Axis, Layout, Mesh, Split
from hp_explore.layout.split import Blocks, axes_of, blocks_of, cut_axes, join_axes, tidy
from hp_explore.planning.presets.dataflow import Dataflow
from hp_explore.rules import rule_for


class NeedsReshard(Exception):
    """The sharding cannot be had without communication. `call` is the obstacle, if one is."""

    def __init__(self, call: Call | None = None) -> None:
        self.call = call


@dataclass
class Subgraph:
    """The weights to shard for a call, and the column-parallel projections that feed it."""

    last: Call
    stored: dict[Value, Layout] = field(default_factory=dict)
    columns: list[Call] = field(default_factory=list)


def sharded_for(flow: Dataflow, mesh: Mesh, call: Call, splits: dict[str, Split]) -> Subgraph:
    """Find what to shard so that `call` gets these splits, or raise `NeedsReshard`."""
    return _BackwardWalk(flow, mesh, call).run(splits)


class _BackwardWalk:
    def __init__(self, flow: Dataflow, mesh: Mesh, last: Call) -> None:
        self.flow, self.mesh, self.subgraph = flow, mesh, Subgraph(last)
        self.wanted: dict[Value, Layout] = {}
        self.inside = {last}
        self.queue: list[tuple[int, Call]] = []

    def run(self, splits: dict[str, Split]) -> Subgraph:
        last = self.subgraph.last
        if (strategy := self._strategy(last, splits)) is None:
            raise NeedsReshard(last)
        self._want_operands(last, strategy)
        while self.queue:
            call = heapq.heappop(self.queue)[1]
            if self.flow.activations.isdisjoint(call.results):
                # What does not depend on the inputs can be computed replicated, and sliced.
                if strategy := self._producing(call):
                    self._want_operands(call, strategy)
                continue
            if any(value in self.wanted and self._escapes(value) for value in call.results):
                raise NeedsReshard
            if (strategy := self._producing(call)) is None:
                raise NeedsReshard(call)
            self._want_operands(call, strategy)
            self._note_start(call, strategy)
        return self.subgraph

    def _strategy(self, call: Call, splits: dict[str, Split]) -> Strategy | None:
        rule = rule_for(call.op)
        costly = rule.expansion.factors if rule.expansion else ()
        if any(factor not in rule.splittable or factor in costly for factor in splits):
            return None
        replicated = [Layout.replicated(self.mesh, value.type.ndim) for value in call.operands]
        return realise(rule, self.mesh, splits, {}, replicated)

    def _producing(self, call: Call) -> Strategy | None:
        """Find the strategy that shards `call`'s results as wanted, or on a part of those axes."""
        rule, splits = rule_for(call.op), dict[str, Split]()
        shapes = [value.type.shape for value in call.operands + call.results]
        if not rule.known and len(call.operands) == len(call.results) == 1:
            # Likely a custom activation. The weights are split; inference gathers around it.
            wanted = (self.wanted[call.results[0]],)
            return Strategy(rule, {}, {}, wanted, wanted) if shapes[0] == shapes[1] else None
        asked = [index for index, value in enumerate(call.results) if value in self.wanted]
        for index in asked:
            value = call.results[index]
            found = factor_splits(rule.results[index], value.type, self.wanted[value])
            for factor, split in found.items():
                size = rule.sizes.get(factor, 0)
                splits[factor] = _shared(splits.get(factor, split), split, size)
        strategy = self._strategy(call, splits) if splits and all(splits.values()) else None
        if strategy is None or len(asked) > 1:
            return strategy
        is_exact = strategy.results[asked[0]] == self.wanted[call.results[asked[0]]]
        return strategy if is_exact else None

    def _want_operands(self, call: Call, strategy: Strategy) -> None:
        for index, (value, layout) in enumerate(zip(call.operands, strategy.operands, strict=True)):
            if not layout.split_axes or index in strategy.rule.shape_only:
                continue
            before = self.wanted.get(value, layout)
            dims = tuple(map(_shared, before.dims, layout.dims, value.type.shape))
            self.wanted[value] = layout = Layout(self.mesh, dims)
            if value.is_stored:
                self.subgraph.stored[value] = layout
            elif value.producer is None:
                raise NeedsReshard
            elif value.producer not in self.inside:
                self.inside.add(value.producer)
                heapq.heappush(self.queue, (-self.flow.order[value.producer], value.producer))

    def _note_start(self, call: Call, strategy: Strategy) -> None:
        """Record a projection at which the sharding starts. Refuse an embedding."""
        split = [v for v, at in zip(call.operands, strategy.operands, strict=True) if at.split_axes]
        if self.flow.activations.isdisjoint(split):
            if call in self.flow.projections:
                self.subgraph.columns.append(call)
            elif call.op.name == "embedding":
                raise NeedsReshard

    def _escapes(self, value: Value) -> bool:
        """Whether a path outside the subgraph leads from `value` to a projection, as a residual's.

        A second projection that reads it directly, such as an adapter, can be sharded alike.
        """
        flow, inside = self.flow, self.inside
        starts = [c for c in flow.users[value] if c not in inside and c not in flow.projections]
        outside = preorder(starts, lambda call: set(flow.consumers(call)) - inside)
        reached = (user for call in outside for user in flow.consumers(call))
        return any(user in flow.projections and user is not self.subgraph.last for user in reached)


def _shared(one: Split, other: Split, size: int) -> Split:
    """Find a split from which both can be sliced: the blocks of both, and their common axes."""
    if one == other or not one or not other:
        return one if one == other else ()
    edges = {0, size}
    rests = []
    for split in (one, other):
        if isinstance(split[0], Blocks):
            edges.update(itertools.accumulate(split[0].lengths(size)))
            split = split[1:]
        rests.append(cut_axes(split, axes_of(one + other)))
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*rests, strict=False))
    common = [term for term, _ in pairs]
    if not any(isinstance(term, Axis) for term in common):
        return ()
    blocks = blocks_of(stop - start for start, stop in itertools.pairwise(sorted(edges)))
    return join_axes(tidy((blocks, *common)))
