"""Which dimension of each input is the batch, and which the sequence."""

from hp_explore.graph.program import Program, Value
from hp_explore.inference.analysis.dimension_names import Names, dimension_names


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
