"""Tensor parallelism: pair projections as columns and rows, and split the vocabulary."""

from hp_explore.errors import PlanError
from hp_explore.graph.program import Call, Value
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import Blocks
from hp_explore.planning.presets.dataflow import Dataflow, Projection, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.propagate_back import NeedsReshard, Subgraph, sharded_for
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound

# Features this many times fewer than a projection's output are an adapter's, not worth a sum.
_LOW_RANK = 8


def shard_weights(draft: DraftPlan, axis: Axis) -> list[Call]:
    """Pin the weights, and return the projections whose output features are split."""
    flow = dataflow_of(draft.program)
    stored: dict[Value, Layout] = {}
    columns: dict[Call, None] = {}
    unpaired: list[Projection] = []

    def take(subgraph: Subgraph | None) -> bool:
        if subgraph is None or any(stored.get(v, at) != at for v, at in subgraph.stored.items()):
            return False
        # Experts that already lie along this axis are not cut along it again.
        if any(axis in draft.params[v].axes for v in subgraph.stored if v in draft.params):
            return False
        stored.update(subgraph.stored)
        columns.update(dict.fromkeys(subgraph.columns))
        return True

    # From the end, so that a block's last projection claims those that feed it.
    for projection in reversed(flow.projections.values()):
        if projection.call not in columns and not take(_as_row(flow, projection, axis, draft)):
            unpaired.append(projection)
    for call in draft.facts.calls:
        if call.op.name == "multi_head_attention_forward":
            take(_by_heads(call, axis, draft))
    nothing_paired = not stored
    stored |= {
        table: draft.replicated(table).with_dim(0, (axis,)) for table in _tables(draft, axis)
    }
    for projection in unpaired:
        wanted = nothing_paired or _is_head(flow, projection, stored)
        if wanted and take(_as_column(flow, projection, axis, draft)):
            columns[projection.call] = None
    if not stored:
        raise PlanError(
            f"{draft.program.name} multiplies by no weight that {axis.name}={axis.size} could "
            "split, so there is nothing for tensor= to do. Leave it out, or pin layouts by hand."
        )
    for value, layout in stored.items():
        before = draft.params.get(value, draft.replicated(value))
        dims = tuple(old + new for old, new in zip(before.dims, layout.dims, strict=True))
        if layout.split_axes:
            draft.params[value] = Layout(draft.mesh, dims)
    return list(columns)


def _as_row(
    flow: Dataflow, projection: Projection, axis: Axis, draft: DraftPlan
) -> Subgraph | None:
    call = projection.call
    sizes_of = rule_for(call.op).sizes
    features = sizes_of[projection.inner]
    if features * _LOW_RANK <= sizes_of.get(projection.outer or "", 0):
        return None
    try:
        subgraph = sharded_for(flow, draft.mesh, call, {projection.inner: (axis,)})
    except NeedsReshard as error:
        if error.call is None:
            return None
        sizes = [size for size in divisors(features) if _pairs_at(flow, projection, size)]
        if sizes:
            what = _indivisible(error.call, axis, features)
            raise does_not_divide(error.call, what, axis, sizes) from None
        return None
    return subgraph if subgraph.columns and features >= axis.size else None


def _pairs_at(flow: Dataflow, projection: Projection, size: int) -> bool:
    mesh = Mesh(probe=size)
    try:
        subgraph = sharded_for(
            flow, mesh, projection.call, {projection.inner: (mesh.axis("probe"),)}
        )
    except NeedsReshard:
        return False
    return bool(subgraph.columns)


def _indivisible(call: Call, axis: Axis, features: int) -> str:
    sizes = rule_for(call.op).sizes
    if "kv_head" in sizes and sizes["kv_head"] * sizes.get("head", 1) % axis.size == 0:
        return f"{sizes['kv_head']} KV heads"
    # Heads are the slower part of the features, on whichever side of the call they stand alone.
    for value in (*call.results, *call.operands):
        shape = value.type.shape
        for heads in shape[1:-1]:
            if heads > 1 and heads * shape[-1] == features:
                return f"{heads} heads"
    return f"the {features} features that {call.op.name} reads in groups"


def _by_heads(call: Call, axis: Axis, draft: DraftPlan) -> Subgraph | None:
    """torch's attention layer is one call, with its columns and its row inside."""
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


def _as_column(
    flow: Dataflow, projection: Projection, axis: Axis, draft: DraftPlan
) -> Subgraph | None:
    outer = projection.outer
    if outer is None or rule_for(projection.call.op).sizes[outer] < axis.size:
        return None
    try:
        return sharded_for(flow, draft.mesh, projection.call, {outer: (axis,)})
    except NeedsReshard:
        return None


def _tables(draft: DraftPlan, axis: Axis) -> list[Value]:
    """The embeddings of tokens. Small ones, as of positions or segments, are not worth a sum."""
    tables = [
        table
        for call in draft.facts.calls
        if call.op.name == "embedding" and rule_for(call.op).known
        for table in call.operands
        if table.kind == "param" and not draft.facts.from_inputs.isdisjoint(call.operands)
    ]
    most = max((table.type.shape[0] for table in tables), default=0)
    return [table for table in tables if table.type.shape[0] >= max(axis.size, most / 2)]


def _is_head(flow: Dataflow, projection: Projection, stored: dict[Value, Layout]) -> bool:
    """Whether it is tied to a split embedding, or widens the features with no projection after."""
    call = projection.call
    sizes = rule_for(call.op).sizes
    if call.operands[projection.weight] in stored:
        return True
    if call.operands[projection.activation].producer in flow.projections:
        return False
    if projection.outer is None or sizes[projection.outer] <= sizes[projection.inner]:
        return False
    stack, seen = [call], {call}
    while stack:
        later = {user for value in stack.pop().results for user in flow.users[value]} - seen
        if not later.isdisjoint(flow.projections):
            return False
        seen |= later
        stack += later
    return True
