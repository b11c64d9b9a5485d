"""Operators that work along some dimensions and treat the others as a batch."""

from collections.abc import Sequence

from hp_explore.rules import expansions, kernels
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast, is_tensor, letters, pick, positions, swapped
from hp_explore.rules.per_rank import LocalCall, Positions
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Rule, Sections, Splits, product

_BECAUSE = "each slice along the dimensions that it works on lies on one rank"


def along(call: Bound, worked: Sequence[int], because: str, *others: object) -> Rule:
    """The first tensor, and `others` that broadcast against it, keep every dimension."""
    dims = letters(call.result.ndim)
    operands = {}
    for operand in filter(is_tensor, (call.first, *others)):
        operands[operand] = broadcast(operand.shape, call.result.shape, dims)
    # The worked dimension keeps its name even where its size changes, so that errors can say why.
    for position in worked if call.first.ndim == len(dims) else ():
        operands[call.first][position] = dims[position]
    return call.rule(operands, dims, because=_BECAUSE).whole(pick(dims, worked), because)


def _worked(call: Bound, name: str = "dim") -> list[int]:
    return positions(call.get(name), call.result)


@rule("sort argsort msort topk cummax cummin")
def ordering(call: Bound) -> Rule:
    """Any dimension but the ordered one may be split."""
    dim = call.get("dim", default=0) if call.op.name == "msort" else call.dim
    return along(call, positions(dim, call.first), "every element along it affects the order")


@rule("cumsum cumprod logcumsumexp diff")
def scan(call: Bound) -> Rule:
    """Any dimension but the scanned one may be split."""
    ends = [call.get("prepend"), call.get("append")]
    made = along(
        call, positions(call.dim, call.first), "each result depends on those before it", *ends
    )
    if call.op.name == "cumprod":
        return made.linear(call.first, reductions=frozenset({"prod"}))
    return made if call.op.name == "logcumsumexp" else made.linear(call.first, *ends)


@rule("softmin _safe_softmax gumbel_softmax")
def normalising(call: Bound) -> Rule:
    """Any dimension but the normalised one may be split."""
    dim = call.dim
    if dim is None and call.op.name != "normalize":
        dim = 0 if call.first.ndim in (0, 1, 3) else 1  # torch's old, implicit choice
    return along(call, positions(dim, call.first), "each element is scaled by a total along it")


@rule("normalize")
def unit_length(call: Bound) -> Rule:
    """Along a split dimension, the ranks agree on each slice's norm."""
    made, tensor = normalising(call), call.first
    is_plain = len(call.op.operands) == 1 and tensor.dtype.is_floating_point and call.p in (1, 2)
    if not is_plain or not tensor.numel or not (worked := positions(call.dim, tensor)):
        return made
    calls = LocalCall(expansions.normalize, (tensor, list(worked), call.p, call.eps))
    because = "The ranks agree on the norm, and each scales its own part."
    return made.expanded(pick(letters(tensor.ndim), worked), calls, because)


@rule("softmax _softmax special_softmax log_softmax _log_softmax special_log_softmax")
def softmax(call: Bound) -> Rule:
    """Along a split dimension, such as a vocabulary, the ranks exchange two numbers a slice."""
    made = normalising(call)
    dims = letters(call.first.ndim)
    worked = [position for position, dim in enumerate(dims) if dim in made.whole_because]
    if not worked or not call.first.numel:
        return made
    steps = expansions.log_softmax if "log" in call.op.name else expansions.softmax
    calls = LocalCall(steps, (call.first, worked[0], call.result.dtype))
    because = "The ranks agree on the maximum, and then add up their exponentials."
    return made.expanded(pick(dims, worked), calls, because)


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_gradient(call: Bound) -> Rule:
    """Any dimension but the normalised one may be split."""
    return along(call, _worked(call), "each element is scaled by a total along it", call.output)


@rule("renorm")
def renorm(call: Bound) -> Rule:
    """Only the dimension that numbers the slices may be split."""
    others = [dim for dim in range(call.first.ndim) if dim not in _worked(call)]
    return along(call, others, "each slice is scaled by its own norm")


@rule("flip fliplr flipud roll fft_fftshift fft_ifftshift")
def reordering(call: Bound) -> Rule:
    """Dimensions that are not reordered may be split."""
    fixed = {"fliplr": [1], "flipud": [0]}.get(call.op.name)
    moved = fixed or positions(call.get("dims", "dim"), call.first)
    return along(call, moved, "elements move along it").selects(call.first)


@rule(
    """fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft fft_fft2 fft_ifft2 fft_rfft2
    fft_irfft2 fft_hfft2 fft_ihfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_hfftn fft_ihfftn"""
)
def fourier(call: Bound) -> Rule:
    """Dimensions that are not transformed may be split."""
    dim = call.dim if call.dim is not None else range(-len(call.get("s", default=())), 0)
    made = along(call, positions(dim, call.first), "each frequency depends on every element")
    return made.linear(call.first)


@rule(
    """pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d"""
)
def pad(call: Bound) -> Rule:
    """Dimensions that are not padded may be split."""
    ndim, widths = call.first.ndim, call.get("pad", "padding")
    constant = call.has("pad") and call.get("mode", default="constant") == "constant"
    pairs = range(len(widths) // 2)
    padded = [ndim - 1 - n for n in pairs if not constant or any(widths[2 * n : 2 * n + 2])]
    made = along(call, padded, "only its two ends are padded")
    return made.selects(call.first, fill=call.get("value", default=0) if constant else None)


@rule("cross linalg_cross")
def cross(call: Bound) -> Rule:
    """Any dimension but that of the three coordinates may be split."""
    worked = [call.first.shape.index(3)] if call.dim is None else _worked(call)
    made = along(call, worked, "each coordinate needs the other two", call.other)
    made = made.multilinear(call.first, call.other)
    # Left to itself, torch would take the first dimension of the shard that has size 3.
    return made.adapted(lambda splits: call.replace(dim=worked[0])) if call.dim is None else made


@rule("glu")
def gated(call: Bound) -> Rule:
    """The halved dimension may be split if each half is split on its own."""
    (position,) = _worked(call)
    dims, half = letters(call.first.ndim), call.result.shape[position]
    halves = Sections(str(dims[position]), ((0, half), (half, 2 * half)))
    because = "each element lies on the same rank as its gate"
    return call.rule({call.first: swapped(dims, position, halves)}, dims, because=because)


@rule("tril triu")
def triangle(call: Bound) -> Rule:
    """Any dimension may be split; a rank masks by its rows' and columns' global positions."""
    matrix, dims = call.first, letters(call.first.ndim)

    def adapt(splits: Splits) -> LocalCall | None:
        terms = splits.results[0].dims[-2:]
        if not any(terms):
            return None
        places = map(Positions, matrix.shape[-2:], terms)
        options = {"lower": call.op.name == "tril", "in_place": bool(call.op.mutates)}
        return LocalCall(kernels.triangle, (matrix, *places, call.diagonal), options)

    because = "whether an element is kept depends only on its place"
    made = call.rule({matrix: dims}, dims, because=because).selects(matrix, fill=0)
    return made.adapted(adapt).with_empty_shards()


@rule("unfold unfold_copy im2col")
def windows(call: Bound) -> Rule:
    """Windows of a tensor or an image: dimensions that no window runs along may be split."""
    dims = letters(call.first.ndim)
    because = "windows reach across the shards' borders"
    if call.has("kernel_size"):
        channels = call.first.shape[-3]
        dims[-3] = product(("channel", channels))
        patch = product(("channel", channels), ("window", call.result.shape[-2] // channels))
        made = call.rule({call.first: dims}, [*dims[:-3], patch, None], because=_BECAUSE)
        return made.whole(dims[-2:], because).linear(call.first)
    made = call.rule({call.first: dims}, [*dims, None], because=_BECAUSE).selects(call.first)
    return made.whole(pick(dims, positions(call.dimension, call.first)), because)


@rule("trapezoid trapz cumulative_trapezoid cosine_similarity pairwise_distance")
def pairwise_along(call: Bound) -> Rule:
    """Any dimension but the one that is integrated or compared may be split."""
    operands = call.op.operands
    shape = max((operand.shape for operand in operands), key=len)
    samples = "trap" in call.op.name and len(operands) == 2 and operands[1].ndim == 1
    if not shape or ("trap" in call.op.name and not samples and operands[0].ndim < len(shape)):
        raise NoRule("an unusual number of dimensions")
    position, dims = call.get("dim", default=-1) % len(shape), letters(len(shape))
    keeps = call.result.ndim == len(shape)
    full = (
        call.result.shape
        if keeps
        else (*call.result.shape[:position], 1, *call.result.shape[position:])
    )
    dims[position] = None
    lined_up = {each: broadcast(each.shape, full, dims) for each in operands[: 1 if samples else 2]}
    made = call.rule(lined_up, dims if keeps else swapped(dims, position), because=_BECAUSE)
    return made.linear(call.y) if "trap" in call.op.name else made


@rule("gradient")
def gradient(call: Bound) -> Rule:
    """Dimensions that are not differentiated may be split."""
    return along(call, _worked(call), "each difference needs its neighbours").linear(call.first)
