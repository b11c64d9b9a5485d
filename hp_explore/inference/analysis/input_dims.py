"""Which dimension of each input is the batch, and which the sequence."""

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Program, Value
from hp_explore.inference.analysis.dimension_names import Dim, Names, dim_classes, dimension_names
from hp_explore.inference.analysis.program_facts import ProgramFacts, facts_of
from hp_explore.rules import rule_for


def input_sizes(program: Program) -> tuple[int | None, int | None]:
    """The batch size and the sequence length; None for one that the inputs do not show."""
    named = dimension_names(program)
    sizes: dict[str | None, int] = {}
    for value in program.inputs.values():
        for name, size in zip(named.get(value, ()), value.type.shape, strict=False):
            sizes.setdefault(name, size)
    return sizes.get("batch"), sizes.get("sequence")


def input_names(program: Program) -> dict[Value, Names]:
    """Names for the dimensions of every input. Masks and labels often show theirs by size alone."""
    batch, tokens = input_sizes(program)
    found = {}
    for value in program.inputs.values():
        shape = value.type.shape
        names = list(dimension_names(program).get(value, (None,) * len(shape)))
        is_unnamed = not any(names)
        if shape[:1] == (batch,) and not names[0] and "batch" not in names:
            names[0] = "batch" if len(shape) > 1 or batch != tokens else None
        if is_unnamed or "sequence" not in names:
            for dim, size in enumerate(shape):
                is_features = value.type.dtype.is_floating_point and dim == 2 == len(shape) - 1
                if size == tokens and not names[dim] and not is_features:
                    names[dim] = "sequence"
        found[value] = tuple(names)
    return found


def microbatch_dims(program: Program) -> dict[Value, int]:
    """The dimension along which each input is split into microbatches. The first shows the batch.

    An input without the batch is left out: each microbatch gets all of it.
    """
    return dict(_microbatch_dims(facts_of(program)))


@cached_analysis
def _microbatch_dims(facts: ProgramFacts) -> dict[Value, int]:
    inputs = [value for value in facts.program.inputs.values() if value.type.ndim]
    if not inputs:
        return {}
    first = max(inputs, key=lambda value: value.type.ndim > 1)
    dims = {first: _batch_dim(facts, first)}
    find, size = dim_classes(facts).find, first.type.shape[dims[first]]
    batch = find((first, dims[first]))
    for value in inputs:
        names = _names(facts, value)
        sized = [dim for dim, length in enumerate(value.type.shape) if length == size]
        shown = [dim for dim in sized if find((value, dim)) == batch or names[dim] == "batch"]
        # Labels often show their batch by size alone, which another input may have by chance.
        likely = (
            dim
            for dim in sized
            if dim in (0, dims[first]) and not names[dim]
            if not _is_other_than(facts, find((value, dim)), batch)
        )
        if (found := shown[0] if shown else next(likely, None)) is not None:
            dims.setdefault(value, found)
    return dims


def _names(facts: ProgramFacts, value: Value) -> Names:
    return dimension_names(facts.program).get(value, (None,) * value.type.ndim)


def _batch_dim(facts: ProgramFacts, first: Value) -> int:
    """Choose the named batch or else dimension 0, unless only the next one has separate samples."""
    names = _names(facts, first)
    dim = names.index("batch") if "batch" in names else 0
    if dim or first.type.ndim < 3 or names[1] or first.type.shape[1] == 1:
        return dim
    find = dim_classes(facts).find
    return int(_is_mixed(facts, find((first, 0))) and not _is_mixed(facts, find((first, 1))))


def _is_mixed(facts: ProgramFacts, root: Dim) -> bool:
    """Whether the program mixes the entries of this dimension, as of a sequence or of features."""
    find = dim_classes(facts).find
    for call in facts.calls:
        rule = rule_for(call.op)
        for value, factors in zip(call.operands, rule.operands, strict=False):
            found = [factor for dim, factor in enumerate(factors) if find((value, dim)) == root]
            is_whole = any(each is None or each in rule.whole_because for each in found)
            if found[1:] or (found and value.kind == "param") or (is_whole and rule.known):
                return True
    return False


def _is_other_than(facts: ProgramFacts, root: Dim, batch: Dim) -> bool:
    """Whether a weight has this dimension, or some tensor has it beside the batch."""
    find = dim_classes(facts).find
    for value in (*facts.program.sources, *facts.values.values()):
        if root[0].type.shape[root[1]] in value.type.shape:
            roots = [find((value, dim)) for dim in range(value.type.ndim)]
            if root in roots and (value.kind == "param" or batch in roots):
                return True
    return False
