"""Tensor parallelism: pair projections as columns and rows, and split the vocabulary."""

from hp_explore.errors import PlanError
from hp_explore.graph.program import Call, Value
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import Blocks
from hp_explore.planning.presets.draft import Draft
from hp_explore.planning.presets.projections import Projection, Projections, anatomy_of
from hp_explore.planning.presets.propagate_back import Blocked, Cone, cone_of
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound

# Features this many times fewer than a projection's output are an adapter's, not worth a sum.
_LOW_RANK = 8


def split_weights(draft: Draft, axis: Axis) -> list[Call]:
    """Pin the weights, and return the projections whose output features are split."""
    anatomy = anatomy_of(draft.program)
    stored: dict[Value, Layout] = {}
    columns: dict[Call, None] = {}
    unpaired: list[Projection] = []

    def take(cone: Cone | None) -> bool:
        if cone is None or any(stored.get(v, at) != at for v, at in cone.stored.items()):
            return False
        # Experts that already lie along this axis are not cut along it again.
        if any(axis in draft.params[v].axes for v in cone.stored if v in draft.params):
            return False
        stored.update(cone.stored)
        columns.update(dict.fromkeys(cone.columns))
        return True

    # From the end, so that a block's last projection claims those that feed it.
    for projection in reversed(anatomy.projections.values()):
        if projection.call not in columns and not take(_as_row(anatomy, projection, axis, draft)):
            unpaired.append(projection)
    for call in draft.survey.calls:
        if call.op.name == "multi_head_attention_forward":
            take(_by_heads(call, axis, draft))
    nothing_paired = not stored
    stored |= {table: draft.whole(table).with_dim(0, (axis,)) for table in _tables(draft, axis)}
    for projection in unpaired:
        wanted = nothing_paired or _is_head(anatomy, projection, stored)
        if wanted and take(_as_column(anatomy, projection, axis, draft)):
            columns[projection.call] = None
    if not stored:
        raise PlanError(
            f"{draft.program.name} multiplies by no weight that {axis.name}={axis.size} could "
            "split, so there is nothing for tensor= to do. Leave it out, or pin layouts by hand."
        )
    for value, layout in stored.items():
        before = draft.params.get(value, draft.whole(value))
        dims = tuple(old + new for old, new in zip(before.dims, layout.dims, strict=True))
        if layout.split_axes:
            draft.params[value] = Layout(draft.mesh, dims)
    return list(columns)


def _as_row(anatomy: Projections, projection: Projection, axis: Axis, draft: Draft) -> Cone | None:
    call = projection.call
    sizes_of = rule_for(call.op).sizes
    features = sizes_of[projection.inner]
    if features * _LOW_RANK <= sizes_of.get(projection.outer or "", 0):
        return None
    try:
        cone = cone_of(anatomy, draft.mesh, call, {projection.inner: (axis,)})
    except Blocked as blocked:
        if blocked.call is None:
            return None
        sizes = [size for size in divisors(features) if _pairs_at(anatomy, projection, size)]
        if sizes:
            what = _what_resists(blocked.call, axis, features)
            raise does_not_divide(blocked.call, what, axis, sizes) from None
        return None
    return cone if cone.columns and features >= axis.size else None


def _pairs_at(anatomy: Projections, projection: Projection, size: int) -> bool:
    mesh = Mesh(probe=size)
    try:
        cone = cone_of(anatomy, mesh, projection.call, {projection.inner: (mesh.axis("probe"),)})
    except Blocked:
        return False
    return bool(cone.columns)


def _what_resists(call: Call, axis: Axis, features: int) -> str:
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


def _by_heads(call: Call, axis: Axis, draft: Draft) -> Cone | None:
    """torch's attention layer is one call, with its columns and its row inside."""
    bound, cone = Bound(call.op), Cone(call)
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
            cone.stored[value] = draft.whole(value).with_dim(dim, split)
    return cone if all(value.kind == "param" for value in cone.stored) else None


def _as_column(
    anatomy: Projections, projection: Projection, axis: Axis, draft: Draft
) -> Cone | None:
    outer = projection.outer
    if outer is None or rule_for(projection.call.op).sizes[outer] < axis.size:
        return None
    try:
        return cone_of(anatomy, draft.mesh, projection.call, {outer: (axis,)})
    except Blocked:
        return None


def _tables(draft: Draft, axis: Axis) -> list[Value]:
    """The embeddings of tokens. Small ones, as of positions or segments, are not worth a sum."""
    tables = [
        table
        for call in draft.survey.calls
        if call.op.name == "embedding" and rule_for(call.op).known
        for table in call.operands
        if table.kind == "param" and not draft.survey.from_inputs.isdisjoint(call.operands)
    ]
    most = max((table.type.shape[0] for table in tables), default=0)
    return [table for table in tables if table.type.shape[0] >= max(axis.size, most / 2)]


def _is_head(anatomy: Projections, projection: Projection, stored: dict[Value, Layout]) -> bool:
    """Whether it is tied to a split embedding, or widens the features with no projection after."""
    call = projection.call
    sizes = rule_for(call.op).sizes
    if call.operands[projection.weight] in stored:
        return True
    if call.operands[projection.activation].producer in anatomy.projections:
        return False
    if projection.outer is None or sizes[projection.outer] <= sizes[projection.inner]:
        return False
    stack, seen = [call], {call}
    while stack:
        later = {user for value in stack.pop().results for user in anatomy.users[value]} - seen
        if not later.isdisjoint(anatomy.projections):
            return False
        seen |= later
        stack += later
    return True
