"""One training step: each microbatch's loss, weighed by its share of the global batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.current_call import in_call
from hp_explore.codegen.runtime.forward_helpers import changed_at, tensors_in
from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.training.batches import (
    axes_in,
    batch_dim,
    each_tensor,
    gathered,
    microbatch,
    rows_of,
    splits_of,
    summed,
)
from hp_explore.codegen.runtime.training.engine import engine_of, reduced
from hp_explore.codegen.runtime.training.settings import (
    BATCH_SPLIT,
    DEFAULTS,
    INPUT_SPLITS,
    MICROBATCHES,
    OUTPUT_SPLITS,
    loss_counts,
)


class TrainingStep:
    """This rank's microbatches. Their weighed losses add up to the loss of the global batch."""

    def __init__(
        self, batch: Mapping[str, Any], loss_fn: Any, count: Any, scaler: Any = None
    ) -> None:
        if loss_fn is None and loss_counts is None:
            raise ValueError("The model returned no loss when it was traced. Pass a loss_fn.")
        self.loss_fn, self.axes = loss_fn, axes_in(BATCH_SPLIT)
        rows = rows_of(batch)
        most, least = reduced(torch.tensor([rows, -rows]), self.axes, dist.ReduceOp.MAX).tolist()
        if not least:
            raise ValueError(f"Some rank along {BATCH_SPLIT} has no rows. Pass a larger batch.")
        self.is_even = most == -least and not most % MICROBATCHES
        parts = min(MICROBATCHES, -least)
        self.inputs = [DEFAULTS | microbatch(batch, index, parts) for index in range(parts)]
        has_target = loss_fn and "target" in batch and "target" not in INPUT_SPLITS
        self.targets = [(each.pop("target"),) if has_target else () for each in self.inputs]
        weights = self._weights_of_loss_fn(count) if loss_fn else self._weights_of_model()
        # A mean of nothing is NaN, so another microbatch stands in for it, with no weight.
        other = int(weights.argmax())
        for index in (weights == 0).nonzero().flatten().tolist() if not loss_fn else ():
            self.inputs[index] = self.inputs[other]
        self.weights, self.total = weights.tolist(), torch.zeros((), device=MESH.device)
        self.scale = scaler.scale(torch.ones((), device=MESH.device)) if scaler else 1.0

    def _weights_of_model(self) -> torch.Tensor:
        assert loss_counts is not None
        if len(self.inputs) == 1:
            return torch.ones(1)
        terms = zip(*(loss_counts(whole_rows(each)) for each in self.inputs), strict=True)
        shares = []
        for term in terms:
            own = torch.tensor([1.0 if n is None else float(n) for n in term], dtype=torch.float64)
            counts = reduced(own, self.axes)
            is_sum = term[0] is None or self.inputs[0].get("num_items_in_batch") is not None
            shares.append((counts > 0).double() if is_sum else counts / counts.sum())
        if not all(torch.allclose(each, shares[0], equal_nan=True) for each in shares):
            raise ValueError(
                "The terms of the loss count different things in this batch, so no weight for a "
                "microbatch is right for all. Export the plan with microbatches=1."
            )
        return shares[0]

    def _weights_of_loss_fn(self, count: Any) -> torch.Tensor:
        tensors = tensors_in([self.targets, [each.get("labels") for each in self.inputs]])
        if not count and any(not x.is_floating_point() and (x == -100).any() for x in tensors):
            raise ValueError(
                "Some labels are -100, so loss_fn is no mean over rows. Pass what it is a mean "
                "over, as in count=lambda batch: (batch['target'] != -100).sum()."
            )
        pairs = zip(self.inputs, self.targets, strict=True)
        parts = [each | {"target": target[0]} if target else each for each, target in pairs]
        own = torch.tensor([float((count or rows_of)(each)) for each in parts], dtype=torch.float64)
        if not count and self.is_even:  # Then the total is known without asking.
            return own / (own.sum() * math.prod(MESH.shape[axis] for axis in self.axes))
        return own / reduced(own.sum(), self.axes).cpu()

    def loss(self, output: Any, index: int) -> torch.Tensor:
        """What this microbatch's backward pass starts from."""
        if self.loss_fn:
            loss = self.loss_fn(whole_outputs(output), *self.targets[index])
            if not self.weights[index]:  # Its NaN must not reach the gradients.
                loss = sum(x.flatten()[:0].sum() for x in tensors_in(output) if x.requires_grad)
        else:
            scalars = [x for x in tensors_in(whole_outputs(output, ())) if not x.dim()]
            if not scalars:
                raise ValueError("The model returned no loss. Put labels in the batch.")
            loss = scalars[0]
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.weights[index]
        self.total = self.total + loss.detach()
        return loss * self.scale

    def result(self) -> torch.Tensor:
        return reduced(self.total, self.axes) if self.loss_fn else self.total


def whole_rows(batch: dict[str, Any]) -> dict[str, Any]:
    """This rank's rows of each input, with no other dimension sharded."""
    rows = rows_of(batch)

    def whole(name: str, x: torch.Tensor) -> torch.Tensor:
        splits = splits_of(name, x, rows)
        return gathered(x, {d: s for d, s in splits.items() if d != batch_dim(name, x, rows)})

    return each_tensor(batch, whole)


def whole_outputs(output: Any, only: tuple[str, ...] | None = None) -> Any:
    """This rank's rows of each output, or of those with the splits in `only`."""
    for path, (splits, pending) in OUTPUT_SPLITS.items():
        if only is None and splits and BATCH_SPLIT not in ("_", *splits):
            raise ValueError(f"loss_fn needs the outputs' batch sharded over {BATCH_SPLIT}.")

        def whole(x: Any, splits: Any = splits, pending: Any = pending) -> Any:
            if not {*pending.values()} <= {"sum", "avg"}:
                raise ValueError(f"An output is left as a partial {pending}. Pin it in the plan.")
            x = summed(x, axes_in(*pending))
            for axis in (axis for axis in pending if pending[axis] == "avg"):
                x = x - x.detach() + x.detach() / MESH.shape[axis]
            return gathered(x, {d: s for d, s in enumerate(splits) if s != BATCH_SPLIT})

        if only in (None, splits):
            output = changed_at(output, path, whole)
    return output


def accumulate(model: Any, step: TrainingStep) -> torch.Tensor:
    before_last: Callable[[], None]
    with engine_of(model).microbatches(model, False) as before_last:
        for index, inputs in enumerate(step.inputs):
            if index == len(step.inputs) - 1:
                before_last()
            with in_call(sizes_agree=step.is_even and index > 0):
                step.loss(model(**inputs), index).backward()
    return step.result()
