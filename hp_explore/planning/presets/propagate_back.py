"""Propagates a sharding backwards from one call to the weights that give it with no reshard."""

import heapq
import itertools
from collections.abc import Container
from dataclasses import dataclass, field

from hp_explore.graph.program import Call, Value
from hp_explore.graph.walk import preorder
from hp_explore.inference.solver.projection import compose
from hp_explore.inference.solver.strategy import Strategy, factor_splits, realise
from hp_explore.layout import Axis, Layout, Mesh, Split
from hp_explore.layout.split import (
    Blocks,
    axes_of,
    blocks_of,
    cut_axes,
    join_axes,
    piece_lengths,
    tidy,
)
from hp_explore.planning.presets.dataflow import Dataflow
from hp_explore.rules import rule_for
from hp_explore.rules.rule import ANY_REDUCTION, Sections

_NORMS = ("layer_norm", "rms_norm", "normalize")


class NeedsReshard(Exception):
    """The sharding cannot be had without communication. `call` is the obstacle, if one is."""

    def __init__(self, call: Call | None = None, instead: Split = ()) -> None:
        self.call = call
        self.instead = instead  # Blocks in which `call` could give that dimension.


@dataclass
class Subgraph:
    """The weights to shard for a call, and the column-parallel projections that feed it."""

    last: Call
    stored: dict[Value, Layout] = field(default_factory=dict)
    columns: list[Call] = field(default_factory=list)
    layouts: dict[Value, Layout] = field(default_factory=dict)  # Of every value inside.
    # Fused blocks that come out sharded with the others and are needed whole, as one KV head is.
    shared: list[Value] = field(default_factory=list)
    has_attention: bool = False

    @property
    def is_attention_or_gated_mlp(self) -> bool:
        splits = (split for layout in self.stored.values() for split in layout.dims)
        is_fused = any(isinstance(term, Blocks) for split in splits for term in split)
        return self.has_attention or len(self.columns) > 1 or is_fused


def sharded_for(
    flow: Dataflow,
    mesh: Mesh,
    call: Call,
    splits: dict[str, Split],
    columns: Container[Call] = (),
    slices: bool = False,
) -> Subgraph:
    """Find what to shard so that `call` gets these splits, or raise `NeedsReshard`.

    `columns` already read their input unsharded. With `slices`, what cannot be made in shards is
    made whole and sliced.
    """
    try:
        return _BackwardWalk(flow, mesh, call, columns, slices).run(splits)
    except NeedsReshard as error:
        if not error.instead or len(splits) > 1:
            raise
        ((factor, split),) = splits.items()
        if piece_lengths(rule_for(call.op).sizes[factor], error.instead) is None:
            raise
        in_blocks = {factor: (*error.instead[:1], *split)}
        subgraph = _BackwardWalk(flow, mesh, call, columns, slices).run(in_blocks)
        if error.call is None or error.call.results[0] not in subgraph.layouts:
            raise  # The blocks are too small to shard, as one KV head is.
        return subgraph


class _BackwardWalk:
    def __init__(
        self, flow: Dataflow, mesh: Mesh, last: Call, columns: Container[Call], slices: bool
    ) -> None:
        self.flow, self.mesh, self.subgraph = flow, mesh, Subgraph(last)
        self.columns, self.slices = columns, slices
        self.wanted = self.subgraph.layouts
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
            strategy = self._producing(call)
            if strategy is None and not (self.slices and self.subgraph.has_attention):
                raise NeedsReshard(call, self._blocks_from(call))
            if strategy is not None:
                self._want_operands(call, strategy)
                self._note_start(call, strategy)
                self._note_shared(call, strategy)
        return self.subgraph

    def _strategy(self, call: Call, splits: dict[str, Split]) -> Strategy | None:
        rule = rule_for(call.op)
        if rule.expansion and not rule.expansion.factors.isdisjoint(splits):
            # Inside a block, a norm over sharded features exchanges only its statistics.
            if call.op.name not in _NORMS or not self._is_inside_block(call):
                return None
        elif any(factor not in rule.splittable for factor in splits):
            return None
        replicated = [Layout.replicated(self.mesh, value.type.ndim) for value in call.operands]
        return realise(
            rule, self.mesh, splits, {}, replicated, [*map(self.wanted.get, call.results)]
        )

    def _is_inside_block(self, norm: Call) -> bool:
        """Not so a norm of the residual stream, or one before a head, which widens its input."""
        if self.subgraph.has_attention:
            return True
        maker = norm.operands[0].producer
        while maker and len(maker.operands) == 1:
            maker = maker.operands[0].producer
        last = self.flow.projections[self.subgraph.last]
        sizes = rule_for(last.call.op).sizes
        is_residual = maker is None or maker.op.name == "add"
        return not is_residual and sizes.get(last.outer or "", 0) <= sizes[last.inner]

    def _blocks_from(self, call: Call) -> Split:
        """The split of a concatenation that was wanted without its blocks."""
        (dims, *_), wanted = rule_for(call.op).results, self.wanted.get(call.results[0])
        for dim, size, split in zip(
            dims, call.results[0].type.shape, wanted.dims if wanted else (), strict=False
        ):
            if isinstance(dim, Sections) and split and split == axes_of(split):
                return compose(dim, size, {dim.factor: split}) or ()
        return ()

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
            if not layout.split_axes or index in strategy.rule.shape_only or not value.type.numel:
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
        self.subgraph.has_attention |= call in self.flow.attention
        if self.flow.activations.isdisjoint(split):
            if call in self.flow.projections:
                self.subgraph.columns.append(call)
            elif call.op.name == "embedding" and not self.subgraph.has_attention:
                raise NeedsReshard

    def _note_shared(self, call: Call, strategy: Strategy) -> None:
        for value, layout in zip(call.results, strategy.results, strict=True):
            if layout.split_axes and value not in self.wanted and value.type.numel:
                self.subgraph.shared += [value] if self.flow.users[value] else []

    def _escapes(self, value: Value) -> bool:
        """Whether a path outside the subgraph leads from `value` to a projection, as a residual's.

        Another projection that reads it, or a part or a dropout of it, can be sharded alike: an
        adapter, or that of a second sequence. So can another attention, as with shared keys.
        """
        flow, inside = self.flow, self.inside

        def users(call: Call) -> list[Call]:
            return [] if call in flow.attention else flow.consumers(call)

        def outside(call: Call) -> list[Call]:
            return [user for user in users(call) if user not in inside]

        direct = [call for call in flow.users[value] if call not in inside and _has_elements(call)]
        near = list(preorder(direct, lambda call: outside(call) if _passes_on(call) else ()))
        if any(call in self.columns for call in near):
            return True
        starts = [call for call in near if not _passes_on(call) and call not in flow.projections]
        reached = (user for call in preorder(starts, outside) for user in users(call))
        return any(user in flow.projections and user is not self.subgraph.last for user in reached)


def _has_elements(call: Call) -> bool:
    return any(value.type.numel for value in call.results)


def _passes_on(call: Call) -> bool:
    """Whether it only picks, rearranges, casts or drops the elements of one tensor."""
    groups = rule_for(call.op).linear_in
    selects = any(group.reductions == ANY_REDUCTION for group in groups)
    is_alone = len(call.operands) == 1 or all(v.ragged is not None for v in call.operands[1:])
    return is_alone and (selects or call.op.name == "dropout")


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
