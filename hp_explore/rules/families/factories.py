"""Operators that make a tensor from a shape."""

from hp_explore.rules.binding import Bound
from hp_explore.rules.dims import is_tensor, letters
from hp_explore.rules.families.elementwise import copied
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Rule

_BECAUSE = "each rank can make its own part"


@rule("zeros_like ones_like full_like empty_like rand_like randn_like randint_like")
def like(call: Bound) -> Rule:
    """Reads only the operand's shape, so the result is split like it."""
    dims = letters(call.first.ndim)
    made = call.rule({call.first: dims}, dims, because=_BECAUSE)
    return made.reading_only_shape_of(call.first).with_empty_shards()


@rule("zeros ones full empty new_zeros new_ones new_full new_empty")
def filled(call: Bound) -> Rule:
    """The same value everywhere: replicated, or sharded where only shards are used."""
    dims = letters(call.result.ndim)
    made = call.rule({}, dims, because=_BECAUSE).with_empty_shards()
    if call.op.name.startswith("new_"):
        made = made.reading_only_shape_of(call.first)
    if not call.has("size"):
        return made
    return made.generating(dims).adapted(lambda splits: call.replace(size=splits.result_shape()))


@rule(
    """arange linspace logspace eye tensor as_tensor asarray scalar_tensor rand randn randint
    randperm tril_indices triu_indices new_tensor new_empty_strided bartlett_window blackman_window
    hamming_window hann_window kaiser_window fft_fftfreq fft_rfftfreq"""
)
def from_nothing(call: Bound) -> Rule:
    """Every rank makes the full tensor; random ones draw the same numbers."""
    name, args = call.op.name, call.op.args
    data = args[name == "new_tensor" :][:1]
    if name in ("tensor", "as_tensor", "asarray", "new_tensor") and data and is_tensor(data[0]):
        return copied(call, data[0])
    made = call.rule({}, [None] * call.result.ndim, because=_BECAUSE)
    return made.reading_only_shape_of(call.first) if name.startswith("new_") else made
