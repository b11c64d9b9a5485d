"""Normalisation layers."""

import torch

from hp_explore.rules import expansions
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import is_tensor, letters
from hp_explore.rules.per_rank import LocalCall, extent
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, Splits, product

_BECAUSE = "each group of elements that is normalised together lies on one rank"
_AGREE = "The ranks agree on the statistics, and each normalises its own part."
_STATISTICS = "its statistics run over all of it"


@rule("layer_norm native_layer_norm rms_norm")
def layer_norm(call: Bound) -> Rule:
    """Leading dimensions are free; ranks that split a normalised one agree on the statistics."""
    dims, shape = letters(call.first.ndim), call.normalized_shape
    start = len(dims) - (1 if isinstance(shape, int) else len(shape))
    operands = {call.first: dims, call.get("weight"): dims[start:], call.get("bias"): dims[start:]}
    statistics = [[*dims[:start], *[None] * len(dims[start:])]] * (len(call.op.results) - 1)
    made = call.rule(operands, dims, *statistics, because=_BECAUSE)
    made = made.whole(dims[start:], _STATISTICS)
    if statistics or not call.first.numel or not call.first.dtype.is_floating_point:
        return made
    # torch's default for `rms_norm` is that of the dtype in which it computes.
    eps = call.get(
        "eps", default=torch.finfo(torch.promote_types(call.first.dtype, torch.float32)).eps
    )
    tensors = (call.first, list(range(start, len(dims))), call.get("weight"), call.get("bias"))
    options = {"eps": eps, "centred": call.op.name != "rms_norm"}
    return made.expanded(dims[start:], LocalCall(expansions.layer_norm, tensors, options), _AGREE)


@rule("group_norm native_group_norm")
def group_norm(call: Bound) -> Rule:
    """The batch and entire groups are free; ranks that split positions agree on the statistics."""
    tensor, groups = call.first, call.get("num_groups", "group")
    if not tensor.numel or tensor.numel == tensor.shape[0] * groups:
        raise NoRule("torch rejects a shard with a single value per group")
    channels = product(("group", groups), ("member", tensor.shape[1] // groups))
    dims: list[Dim] = ["batch", channels, *letters(tensor.ndim - 2)]

    def adapt(splits: Splits) -> LocalCall | None:
        split = splits.of.get("group")
        if call.has("HxW"):
            samples, width = splits.result_shape()[:2]
            return call.replace(N=samples, C=width, group=extent(groups, split or ()))
        return call.replace(num_groups=extent(groups, split)) if split else None

    operands = {tensor: dims, call.weight: [channels], call.bias: [channels]}
    statistics = [["batch", product(("group", groups))]] * (len(call.op.results) - 1)
    made = call.rule(operands, dims, *statistics, because=_BECAUSE)
    made = made.whole(["member", *dims[2:]], _STATISTICS).adapted(adapt)
    calls = LocalCall(expansions.group_norm, (tensor, groups, call.weight, call.bias, call.eps))
    return made if statistics else made.expanded(dims[2:], calls, _AGREE)


def _by_channel(call: Bound) -> tuple[Rule, list[Dim]]:
    """Every operand and result but the first has one entry per channel."""
    dims = letters(call.first.ndim)
    operands = dict.fromkeys(call.op.operands, dims[1:2]) | {call.first: dims}
    extra = [
        dims[1:2] if each.shape == call.first.shape[1:2] else [None] * each.ndim
        for each in call.op.results[1:]
    ]
    return call.rule(operands, dims, *extra, because=_BECAUSE), dims


@rule("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def batch_norm(call: Bound) -> Rule:
    """Channels are free. In training, ranks that split anything else agree on the statistics."""
    made, dims = _by_channel(call)
    if not call.get("training"):
        return made
    averaged = [dims[0], *dims[2:]]
    made = made.whole(averaged, _STATISTICS)
    running = list(filter(is_tensor, (call.get("running_mean"), call.get("running_var"))))
    written = tuple(operand.index for operand in running)
    if call.op.name != "batch_norm" or written != call.op.mutates or len(running) == 1:
        return made
    arguments = (call.first, running, call.weight, call.bias, call.momentum, call.eps)
    because = "The ranks agree on each channel's mean and variance over the full batch."
    return made.expanded(averaged, LocalCall(expansions.batch_norm, arguments), because)


@rule("instance_norm")
def instance_norm(call: Bound) -> Rule:
    """Channels are free, and so is the batch unless running statistics are updated."""
    made, dims = _by_channel(call)
    if not call.use_input_stats:
        return made
    made, tensor = made.whole(dims[2:], _STATISTICS), call.first
    if call.running_mean is not None or call.running_var is not None or not tensor.numel:
        return made
    arguments = (tensor, tensor.shape[1], call.weight, call.bias, call.eps)
    return made.expanded(dims[2:], LocalCall(expansions.group_norm, arguments), _AGREE)


@rule("local_response_norm")
def local_response_norm(call: Bound) -> Rule:
    """Any dimension but the channels may be split."""
    dims = letters(call.first.ndim)
    made = call.rule({call.first: dims}, dims, because=_BECAUSE)
    return made.whole(dims[1:2], "each channel is scaled by its neighbours")
