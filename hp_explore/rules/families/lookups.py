"""Operators that read or write at positions held in a tensor."""

from hp_explore.graph.program import Operand
from hp_explore.rules import kernels
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import is_tensor, letters, positions, swapped
from hp_explore.rules.per_rank import LocalCall, Positions
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, Splits

_BECAUSE = "each position is looked up on its own"
_ANYWHERE = "a position may point to any element along it"


@rule("embedding")
def embedding(call: Bound) -> Rule:
    """Ids and features are free; with split rows each rank looks up its own: a partial sum."""
    ids, table = call.get("input", "indices"), call.weight
    if call.get("max_norm") is not None or call.scale_grad_by_freq or call.sparse:
        raise NoRule("an option that depends on all the ids")
    dims, rows = letters(ids.ndim), table.shape[0]

    def adapt(splits: Splits) -> LocalCall | None:
        if "row" not in splits.of:
            return None
        padding = call.padding_idx
        if padding is not None and padding < 0:
            # For torch's own operator, -1 means that there is none.
            padding = None if call.has("indices") else padding + rows
        held = Positions(rows, splits.of["row"])
        return LocalCall(kernels.masked_embedding, (ids, table, held, rows, padding))

    made = call.rule({ids: dims, table: ["row", "feature"]}, [*dims, "feature"], because=_BECAUSE)
    return made.reduces(["row"]).selects(table).adapted(adapt)


@rule("embedding_bag")
def embedding_bag(call: Bound) -> Rule:
    """Rows of ids and features are free; with split rows, a sum or a mean is a partial sum."""
    ids, table = call.get("input"), call.weight
    if ids is None or call.max_norm is not None or call.scale_grad_by_freq or call.sparse:
        raise NoRule("an option that depends on all the ids")
    bags: list[Dim] = ["bag", None] if ids.ndim == 2 else [None]
    rows: list[Dim] = ["row", "feature"]
    operands = {ids: bags, table: rows, call.per_sample_weights: bags}
    made = call.rule(operands, [bags[0], "feature"], because=_BECAUSE)
    if call.mode not in ("sum", "mean") or call.padding_idx is not None:
        return made.whole(["row"], _ANYWHERE)

    def adapt(splits: Splits) -> LocalCall | None:
        if "row" not in splits.of:
            return None
        held = Positions(table.shape[0], splits.of["row"])
        given = (ids, table, call.offsets, call.per_sample_weights, held, table.shape[0])
        options = {"mean": call.mode == "mean", "include_last_offset": call.include_last_offset}
        return LocalCall(kernels.masked_embedding_bag, given, options)

    return made.reduces(["row"]).adapted(adapt)


def _shared(position: int, *tensors: Operand) -> list[Dim]:
    """Names for the dimensions other than `position` in which all the tensors have one size."""
    if not tensors[0].ndim or len({tensor.ndim for tensor in tensors}) > 1:
        raise NoRule("an unusual number of dimensions")
    sizes = zip(*(tensor.shape for tensor in tensors), strict=True)
    names = zip(letters(tensors[0].ndim), sizes, strict=True)
    return swapped([dim if len(set(size)) == 1 else None for dim, size in names], position, None)


@rule("gather take_along_dim")
def gather(call: Bound) -> Rule:
    """The index is free; along the gathered dimension each rank picks its own: a partial sum."""
    source, index = call.first, call.get("index", "indices")
    if call.dim is None or not source.ndim or not index.numel or call.get("sparse_grad"):
        raise NoRule("a flattened or empty tensor")
    (position,) = positions(call.dim, source)
    dims, size = _shared(position, source, index), source.shape[position]
    picked = swapped(dims, position, "pick")
    operands = {source: swapped(dims, position, "row"), index: picked}
    made = call.rule(operands, picked, because=_BECAUSE).selects(source)
    others = [each.shape[:position] + each.shape[position + 1 :] for each in (source, index)]
    if call.op.name != "gather" and others[0] != others[1]:  # It broadcasts.
        return made.whole(["row"], _ANYWHERE)

    def adapt(splits: Splits) -> LocalCall | None:
        if "row" not in splits.of:
            return None
        held = Positions(size, splits.of["row"])
        return LocalCall(kernels.masked_gather, (source, position, index, held, size))

    return made.reduces(["row"]).adapted(adapt)


@rule("index_select take")
def index_select(call: Bound) -> Rule:
    """The index and all dimensions but the indexed one may be split."""
    source, index = call.first, call.index
    if call.op.name == "take":
        dims = letters(index.ndim)
        return call.rule({index: dims}, dims, because=_BECAUSE).selects(source)
    if not source.ndim:
        raise NoRule("a scalar")
    (position,) = positions(call.dim, source)
    dims = letters(source.ndim)
    result = swapped(dims, position, "pick" if index.ndim else None)
    made = call.rule({source: dims, index: ["pick"][: index.ndim]}, result, because=_BECAUSE)
    return made.whole([dims[position]], _ANYWHERE).selects(source)


def _written(call: Bound, tensors: list[Operand], values: object) -> Rule:
    """`values` are written into the first of `tensors`, at positions along `call.dim`."""
    name, target, index = call.op.name, call.first, call.index
    position = call.dim % max(target.ndim, 1)
    dims = _shared(position, *tensors)
    operands = dict.fromkeys(tensors, dims)
    if not name.endswith("_add"):
        made = call.rule(operands, dims, because=_BECAUSE)
        if "reduce" in name or call.get("reduce") is not None:
            return made
        return made.selects(target, values, fill=None if is_tensor(values) else values)
    assert is_tensor(values)
    along = position if name == "scatter_add" else 0
    if index.ndim and index.shape[along] == values.shape[position]:
        operands[values] = swapped(dims, position, "term")
        operands[index] = operands[values] if name == "scatter_add" else ["term"]
    made = call.rule(operands, dims, because=_BECAUSE).reduces(["term"])
    return made.multilinear(values, plus=target)


@rule("scatter scatter_add scatter_reduce")
def scatter(call: Bound) -> Rule:
    """Other dimensions may be split where all sizes agree; added terms leave a partial sum."""
    values = call.get("src", "value")
    return _written(call, list(filter(is_tensor, (call.first, call.index, values))), values)


@rule("index_add index_copy index_fill index_reduce")
def index_write(call: Bound) -> Rule:
    """Any dimension but the indexed one may be split; `index_add`'s terms leave a partial sum."""
    values = call.get("source", "value")
    return _written(call, [call.first, values] if call.has("source") else [call.first], values)


@rule("one_hot")
def one_hot(call: Bound) -> Rule:
    """The ids may be split if the number of classes is given."""
    if call.num_classes < 0:
        raise NoRule("the number of classes depends on all the ids")
    dims = letters(call.first.ndim)
    return call.rule({call.first: dims}, [*dims, None], because=_BECAUSE)


@rule("isin bucketize searchsorted")
def search(call: Bound) -> Rule:
    """The values that are looked for may be split; what they are looked for in may not."""
    values, dims = call.get("elements", "input"), letters(call.result.ndim)
    if not is_tensor(values):
        raise NoRule("a number")
    operands = {values: dims}
    rows = call.get("sorted_sequence")
    if rows is not None and rows.ndim > 1:
        operands[rows] = operands[call.sorter] = [*dims[:-1], None]
    return call.rule(operands, dims, because=_BECAUSE)


@rule("multinomial")
def multinomial(call: Bound) -> Rule:
    """The rows may be split; each shard has its own random stream."""
    dims: list[Dim] = ["row", None] if call.first.ndim == 2 else [None]
    return call.rule({call.first: dims}, dims, because="each row is drawn from on its own")


@rule("unravel_index")
def unravel_index(call: Bound) -> Rule:
    """The positions may be split."""
    dims = letters(call.result.ndim)
    return call.rule({call.indices: dims}, dims, because=_BECAUSE)
