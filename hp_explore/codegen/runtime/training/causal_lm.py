"""The loss of a transformers language model, over the ranks' rows and shards of the vocabulary."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.training.batches import axes_in, summed
from hp_explore.codegen.runtime.training.engine import reduced
from hp_explore.codegen.runtime.training.settings import BATCH_SPLIT, VOCABULARY_AXES, loss_counts
from hp_explore.codegen.runtime.training.step import whole_rows


def causal_lm_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    """The loss of the global batch, on every rank."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    logits, labels = logits.float().flatten(0, -2), shift_labels.flatten()
    counts = labels != ignore_index
    if VOCABULARY_AXES:
        (axis,), width = VOCABULARY_AXES, logits.size(1)
        own = labels - MESH.here[axis] * -(-vocab_size // MESH.shape[axis])
        picked = logits.gather(1, own.clamp(0, width - 1)[:, None])[:, 0]
        norm = logits.logsumexp(1)
        peak = reduced(norm, [axis], dist.ReduceOp.MAX)
        parts = torch.stack([(norm - peak).exp(), picked.where((own >= 0) & (own < width), 0)])
        total, picked = summed(parts, [axis])
        picked = picked.where((labels >= 0) & (labels < vocab_size), torch.nan)
        loss = (total.log() + peak - picked).where(counts, 0).sum()
    else:
        loss = torch.nn.functional.cross_entropy(
            logits, labels, ignore_index=ignore_index, reduction="sum"
        )
    loss, count = summed(torch.stack([loss, counts.sum()]), axes_in(BATCH_SPLIT))
    return loss / (count.detach() if num_items_in_batch is None else num_items_in_batch)


def with_num_items(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, whose loss is a mean, with transformers' argument that makes it another."""

    @functools.wraps(forward)
    def call(*args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if num_items_in_batch is not None and getattr(output, "loss", None) is not None:
            assert loss_counts is not None
            count = reduced(loss_counts(whole_rows(kwargs))[0], axes_in(BATCH_SPLIT))
            output.loss = output["loss"] = output.loss * (count / num_items_in_batch)
        return output

    return call
