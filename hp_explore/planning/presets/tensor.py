"""Tensor parallelism: Megatron's column- and row-parallel pairs, and a sharded vocabulary."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Container, Iterator

from hp_explore.errors import LayoutError, PlanError
from hp_explore.graph.program import Call, Value
from hp_explore.graph.walk import preorder
from hp_explore.layout import Axis, Layout, Mesh, Split
from hp_explore.layout.split import Blocks
from hp_explore.planning.presets.dataflow import Dataflow, Projection, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.propagate_back import NeedsReshard, Subgraph, sharded_for
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound

# Features this many times fewer than a projection's output are an adapter's: no all-reduce.
_LOW_RANK = 8
_LARGE_TABLE = 16384  # Rows.
_SMALL_RESULT = 4  # Times smaller than a usual projection's, as of a modulation or a latent.
_REPLICATED_AT_MOST = 0.08  # Of the weights. Below this, no more collectives are worth it.


def shard_weights(draft: DraftPlan, axis: Axis) -> list[Call]:
    """Pin the weights, and return the column-parallel projections."""
    flow = dataflow_of(draft.facts)
    stored: dict[Value, Layout] = {}
    columns: dict[Call, None] = {}
    unpaired: list[Projection] = []
    inside: set[Value] = set()

    def take(subgraph: Subgraph | None) -> bool:
        if subgraph is None or any(stored.get(v, at) != at for v, at in subgraph.stored.items()):
            return False
        # Experts that are already sharded over this axis cannot use it again.
        if any(axis in draft.stored(value).axes for value in subgraph.stored):
            return False
        stored.update(subgraph.stored)
        columns.update(dict.fromkeys(subgraph.columns))
        draft.shared.extend(subgraph.shared)
        inside.update(subgraph.layouts)
        return True

    # From the end, so that a block's last projection claims those that feed it.
    for projection in reversed(flow.projections.values()):
        if projection.call not in columns:
            row = _as_row(flow, projection, axis, draft.mesh, columns)
            is_paired = not _splits_a_block(flow, row, axis, draft.mesh) and take(row)
            unpaired += [] if is_paired else [projection]
    for call in draft.facts.calls:
        if call.op.name == "multi_head_attention_forward":
            take(_by_heads(call, axis, draft))
    nothing_paired = not stored
    for table in _tables(draft, axis):
        stored[table] = draft.replicated(table).with_dim(0, (axis,))
    for projection in unpaired:
        wanted = nothing_paired or _is_head(flow, projection, stored)
        call, outer = projection.call, projection.outer
        if wanted and outer is not None and rule_for(call.op).sizes[outer] >= axis.size:
            with contextlib.suppress(NeedsReshard):
                if take(sharded_for(flow, draft.mesh, call, {outer: (axis,)})):
                    columns[call] = None
    if stored:
        _shard_the_rest(draft, axis, stored, [x for x in unpaired if x.call not in columns], take)
    else:
        raise PlanError(
            f"{draft.program.name} multiplies by no weight that {axis.name}={axis.size} could "
            "shard, so there is nothing for tensor= to do. Leave it out, or pin layouts by hand."
        )
    for value, layout in stored.items():
        dims = tuple(a + b for a, b in zip(draft.stored(value).dims, layout.dims, strict=True))
        if layout.split_axes:
            draft.params[value] = Layout(draft.mesh, dims)
    draft.shared = [value for value in draft.shared if value not in inside]
    return list(columns)


def _as_row(
    flow: Dataflow, projection: Projection, axis: Axis, mesh: Mesh, columns: Container[Call]
) -> Subgraph | None:
    """Try the projection as row-parallel, fed by column-parallel ones."""
    call = projection.call
    sizes_of = rule_for(call.op).sizes
    features = math.prod(
        sizes_of[factor] for factor in rule_for(call.op).reductions if factor in sizes_of
    )
    if features * _LOW_RANK <= sizes_of.get(projection.outer or "", 0):
        return None
    walk = functools.partial(sharded_for, flow, mesh, call, {projection.inner: (axis,)}, columns)
    try:
        subgraph = walk()
    except NeedsReshard as error:
        if error.call and (sizes := list(_sizes_that_pair(flow, projection, features))):
            what = _indivisible(error.call, axis, features)
            raise does_not_divide(error.call, what, axis, sizes) from None
        try:
            return walk(slices=True) if error.call else None  # As for one fused KV head.
        except NeedsReshard:
            return None
    return subgraph if subgraph.columns and sizes_of[projection.inner] >= axis.size else None


def _splits_a_block(flow: Dataflow, row: Subgraph | None, axis: Axis, mesh: Mesh) -> bool:
    """Whether the row's only column ends attention or a gated MLP that has no residual after it."""
    if row is None or row.is_attention_or_gated_mlp:
        return False
    with contextlib.suppress(LayoutError):
        block = _as_row(flow, flow.projections[row.columns[0]], axis, mesh, ())
        return block is not None and block.is_attention_or_gated_mlp
    return False


def _shard_the_rest(
    draft: DraftPlan,
    axis: Axis,
    stored: dict[Value, Layout],
    unpaired: list[Projection],
    take: Callable[[Subgraph], bool],
) -> None:
    """While much is still replicated, shard what costs little: the largest weights first."""
    flow, params = dataflow_of(draft.facts), draft.program.params.values()
    total = sum(value.type.numel for value in params)
    left = sum(v.type.numel for v in params if v not in stored and axis not in draft.stored(v).axes)
    rows = [
        x.call.results[0] for x in flow.projections.values() if x.call.operands[x.weight] in stored
    ]
    hidden = statistics.mean([value.type.numel for value in rows] or [0])
    found: list[dict[Value, Layout]] = []
    # The lookups of small tables are added to the large one's, and share its all-reduce.
    for table in (
        _tables(draft, axis, small=True)
        if not stored.keys().isdisjoint(_tables(draft, axis))
        else ()
    ):
        found.append({table: draft.replicated(table).with_dim(0, (axis,))})
    # A row-parallel layer on a slice of its input, where the all-reduce is small.
    for each in unpaired:
        call, rule = each.call, rule_for(each.call.op)
        weight, dims = call.operands[each.weight], rule.operands[each.weight]
        is_small = call.results[0].type.numel * _SMALL_RESULT <= hidden
        is_even = each.inner in dims and rule.sizes[each.inner] % axis.size == 0
        if is_small and is_even and weight.kind == "param":
            layout = draft.replicated(weight).with_dim(dims.index(each.inner), (axis,))
            found.append({weight: layout})
    for layouts in sorted(found, key=lambda each: -next(iter(each)).type.numel):
        (value,) = layouts
        is_open = value not in stored and left > _REPLICATED_AT_MOST * total
        if is_open and take(Subgraph(flow.users[value][0], layouts)):
            left -= value.type.numel


def _sizes_that_pair(flow: Dataflow, projection: Projection, features: int) -> Iterator[int]:
    for size in divisors(features):
        mesh = Mesh(tp=size)
        with contextlib.suppress(NeedsReshard):
            splits: dict[str, Split] = {projection.inner: (mesh.axis("tp"),)}
            if sharded_for(flow, mesh, projection.call, splits).columns:
                yield size


def _indivisible(call: Call, axis: Axis, features: int) -> str:
    sizes = rule_for(call.op).sizes
    if "kv_head" in sizes and sizes["kv_head"] * sizes.get("head", 1) % axis.size == 0:
        return f"{sizes['kv_head']} KV heads"
    # Look for an operand or result that has the features as heads times a head size.
    for value in (*call.results, *call.operands):
        shape = value.type.shape
        for heads in shape[1:-1]:
            if heads > 1 and heads * shape[-1] == features:
                return f"{heads} heads"
    return f"the {features} features that {call.op.name} reads in groups"


def _by_heads(call: Call, axis: Axis, draft: DraftPlan) -> Subgraph | None:
    """Shard `nn.MultiheadAttention` by heads. It is one call, with its projections inside."""
    bound, subgraph = Bound(call.op), Subgraph(call)
    if rule_for(call.op).expansion is None:
        return None
    if bound.num_heads % axis.size:
        raise does_not_divide(call, f"{bound.num_heads} heads", axis, divisors(bound.num_heads))
    fused = (Blocks(3), axis)
    splits = {
        "in_proj_weight": (0, fused),
        "in_proj_bias": (0, fused),
        "out_proj_weight": (1, (axis,)),
    }
    for name, (dim, split) in (splits | {f"{x}_proj_weight": (0, (axis,)) for x in "qkv"}).items():
        if (operand := bound.get(name)) is not None:
            value = call.operands[operand.index]
            subgraph.stored[value] = draft.replicated(value).with_dim(dim, split)
    return subgraph if all(value.kind == "param" for value in subgraph.stored) else None


def _tables(draft: DraftPlan, axis: Axis, small: bool = False) -> list[Value]:
    """List the large embedding tables, as of tokens; or the others, as of positions."""
    lookups = [
        (table, not draft.facts.from_inputs.isdisjoint(call.operands))
        for call in draft.facts.calls
        if call.op.name in ("embedding", "embedding_bag") and "row" in rule_for(call.op).splittable
        for table, dims in zip(call.operands, rule_for(call.op).operands, strict=True)
        if table.kind == "param" and dims[0] == "row" and table.type.shape[0] >= axis.size
    ]
    most = max((table.type.shape[0] for table, of_inputs in lookups if of_inputs), default=0)
    # A recommender has tables of all sizes, and those that make up most of it count as large.
    least = min(most / 2, _LARGE_TABLE)
    return [x for x, of_inputs in lookups if small != (of_inputs and x.type.shape[0] >= least)]


def _is_head(flow: Dataflow, projection: Projection, stored: dict[Value, Layout]) -> bool:
    """Whether it is the output head: tied to a sharded embedding, or a last, widening layer."""
    call = projection.call
    sizes = rule_for(call.op).sizes
    if call.operands[projection.weight] in stored:
        return True
    if call.operands[projection.activation].producer in flow.projections:
        return False
    if projection.outer is None or sizes[projection.outer] <= sizes[projection.inner]:
        return False
    return flow.projections.keys().isdisjoint(preorder(flow.consumers(call), flow.consumers))
