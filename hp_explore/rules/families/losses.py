"""Losses: one number per element or sample, which may then be summed or averaged."""

from collections.abc import Mapping, Sequence

import torch

from hp_explore.graph.program import Operand
from hp_explore.rules import expansions
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast, letters, swapped
from hp_explore.rules.means import mean_over
from hp_explore.rules.per_rank import LocalCall
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule

_BECAUSE = "each sample's loss is computed on its own"
_IN_PARTS = (
    "The loss is computed from each rank's own samples and classes, so the ranks exchange "
    "only a few numbers for each sample."
)


def _reduction(call: Bound) -> str:
    if call.get("size_average", "reduce") is not None:
        raise NoRule("the deprecated way to choose a reduction")
    chosen = call.reduction
    return ("none", "mean", "sum")[chosen] if isinstance(chosen, int) else chosen


def _per_sample(call: Bound, operands: Mapping[Operand, Sequence[Dim]], samples: list[Dim]) -> Rule:
    reduction = _reduction(call)
    if reduction == "none":
        return call.rule(operands, samples, because=_BECAUSE)
    made = call.rule(operands, [], because=_BECAUSE)
    if reduction == "batchmean":
        return mean_over(call, made.reduces(samples), samples[:1])
    return mean_over(call, made, samples) if reduction == "mean" else made.reduces(samples)


def _lined_up(call: Bound) -> tuple[dict[Operand, list[Dim]], list[Dim]]:
    try:
        shape = torch.broadcast_shapes(*(operand.shape for operand in call.op.operands))
    except RuntimeError:
        raise NoRule("operands that do not broadcast") from None
    dims = letters(len(shape))
    return {each: broadcast(each.shape, shape, dims) for each in call.op.operands}, dims


@rule(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div soft_margin_loss
    binary_cross_entropy_with_logits hinge_embedding_loss margin_ranking_loss poisson_nll_loss
    gaussian_nll_loss"""
)
def elementwise_loss(call: Bound) -> Rule:
    """Any dimension may be split; a mean leaves a partial sum, weighted by each rank's share."""
    name, operands = call.op.name, call.op.operands
    weighted_mean = name in ("mse_loss", "l1_loss") and call.get("weight") is not None
    if weighted_mean and _reduction(call) == "mean":
        raise NoRule("a mean that divides by the sum of all weights")
    # These give their operands' shapes a meaning beyond broadcasting.
    if (
        name in ("gaussian_nll_loss", "kl_div", "soft_margin_loss")
        and len({each.shape for each in operands}) > 1
    ):
        raise NoRule("operands of several shapes")
    return _per_sample(call, *_lined_up(call))


@rule("cross_entropy cross_entropy_loss nll_loss nll_loss_nd")
def classification(call: Bound) -> Rule:
    """Samples and classes may be split; ranks exchange a few numbers a sample, never logits."""
    scores, target, weight, reduction = call.first, call.target, call.weight, _reduction(call)
    if not scores.numel:
        raise NoRule("an empty tensor")
    axis = min(1, scores.ndim - 1)
    dims = swapped(letters(scores.ndim), axis, "class")
    samples = swapped(dims, axis)
    probabilities = target.dtype.is_floating_point
    operands = {scores: dims, target: dims if probabilities else samples, weight: [dims[axis]]}
    made = _per_sample(call, operands, samples)
    # With labels, a mean divides by how many count, which depends on the labels of all ranks.
    counted = samples if reduction == "mean" and not probabilities else []
    options = {
        "from_logits": call.op.name.startswith("cross"),
        "ignore_index": call.ignore_index,
        "smoothing": call.get("label_smoothing", default=0.0),
        "reduction": reduction,
    }
    calls = LocalCall(expansions.classification_loss, (scores, target, weight), options)
    made = made.whole(["class", *counted], "the loss depends on all of it")
    return made.expanded(["class", *counted], calls, _IN_PARTS)


@rule("linear_cross_entropy")
def projected_classification(call: Bound) -> Rule:
    """When anything is split it runs as `linear` and `cross_entropy`, which gathers no logits."""
    if call.linear_weight.ndim != 2:
        raise NoRule("several positions for each sample")
    tensors = (call.first, call.linear_weight, call.get("linear_bias"), call.target, call.weight)
    options = {
        "reduction": call.reduction,
        "ignore_index": call.get("ignore_index", default=-100),
        "label_smoothing": call.label_smoothing,
    }
    made = call.gathered("the loss depends on all of it")
    calls = LocalCall(expansions.projected_loss, tensors, options)
    return made.expanded(made.whole_because, calls, _IN_PARTS)


@rule(
    """cosine_embedding_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss triplet_margin_with_distance_loss"""
)
def loss_of_rows(call: Bound) -> Rule:
    """The samples of a batch may be split."""
    first = call.first
    if first.ndim != 2 or call.get("distance_function") is not None:
        raise NoRule("no batch, or a function that may mix the samples")
    operands: dict[Operand, list[Dim]] = {}
    for each in call.op.operands:
        if each.ndim == 2:
            operands[each] = ["sample" if each.shape[0] == first.shape[0] else None, None]
        elif each == call.get("target") and each.shape == first.shape[:1]:
            operands[each] = ["sample"]
        if each.ndim > 2 or (each != call.get("weight") and "sample" not in operands.get(each, ())):
            raise NoRule("operands that broadcast")
    return _per_sample(call, operands, ["sample"])
