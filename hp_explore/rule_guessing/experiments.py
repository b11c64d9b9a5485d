"""One experiment on the real operator: call it on shards, combine the results, and compare."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hp_explore.graph.arguments import call_op
from hp_explore.graph.program import Op
from hp_explore.rule_guessing.samples import Sample
from hp_explore.targets.common.reductions import combine

Tensors = list[torch.Tensor]


class Factor(NamedTuple):
    """Dimensions that are split together: at most one of each operand and result."""

    operands: tuple[int | None, ...]
    results: tuple[int, ...] = ()  # Empty if the shards' results are reduced.
    reduction: str | None = None
    once: int | None = None  # The operand that only one shard gets.

    def size_in(self, sample: Sample) -> int:
        pairs = zip(sample.operands, self.operands, strict=True)
        return next(tensor.shape[dim] for tensor, dim in pairs if dim is not None)


class Experiments:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.count = 0

    def changed_dimensions(self, factor: Factor, sample: Sample) -> list[list[int]] | None:
        """Per result, the dimensions that shrink with `factor`; None if the call fails."""
        try:
            results = self._on(factor, sample, torch.arange(factor.size_in(sample) - 1), True)
            return [
                [d for d, (a, b) in enumerate(zip(part.shape, full.shape, strict=True)) if a != b]
                for part, full in zip(results, sample.results, strict=True)
            ]
        except Exception:  # The operator does not take such shards.
            return None

    def splits(self, factor: Factor, sample: Sample) -> bool:
        """Whether results agree on uneven shards, on a lone element, and on interleaved shards."""
        places = torch.arange(factor.size_in(sample))
        splits = (places.chunk(3), (places[:-1], places[-1:]), (places[::2], places[1::2]))
        # The solver does not split a maximum or a product that has a gradient.
        gradients = factor.reduction in (None, "sum")
        return all(
            self._agrees(sample, functools.partial(self._joined, factor, sample, split), gradients)
            for split in splits
        )

    def is_linear(self, group: Sequence[int], sample: Sample) -> bool:
        def summed() -> tuple[Tensors, Tensors]:
            one, other = list(sample.operands), list(sample.operands)
            for index in group:
                weight = 3 * torch.randn_like(one[index])
                one[index], other[index] = one[index] * weight, one[index] * (1 - weight)
            first, second = (call_op(self.op, tensors, "cpu") for tensors in (one, other))
            return list(map(torch.add, first, second)), first

        return not _is_finite(sample.operands) or self._agrees(sample, summed, True)

    def _on(self, factor: Factor, sample: Sample, places: torch.Tensor, first: bool) -> Tensors:
        pairs = zip(sample.operands, factor.operands, strict=True)
        tensors = [t if dim is None else t.index_select(dim, places) for t, dim in pairs]
        if factor.once is not None and not first:
            tensors[factor.once] = torch.zeros_like(tensors[factor.once])
        return call_op(self.op, tensors, "cpu")

    def _joined(
        self, factor: Factor, sample: Sample, split: Sequence[torch.Tensor]
    ) -> tuple[Tensors, Tensors]:
        shards = [self._on(factor, sample, places, places is split[0]) for places in split]
        each_result = list(zip(*shards, strict=True))
        if factor.reduction:
            return [combine(parts, factor.reduction) for parts in each_result], shards[0]
        order = torch.cat(list(split)).argsort()
        pairs = zip(each_result, factor.results, strict=True)
        return [torch.cat(parts, dim).index_select(dim, order) for parts, dim in pairs], shards[0]

    def _agrees(
        self, sample: Sample, work: Callable[[], tuple[Tensors, Tensors]], gradients: bool
    ) -> bool:
        """Whether `work` gives the sample's results. It also gives a shard of each, as a scale."""
        self.count += 1
        try:
            results, parts = work()
            if not all(map(_close, results, sample.results, parts)):
                return False
            if not gradients or not sample.is_tame or not _is_finite(sample.results):
                return True
            seeds = [torch.randn_like(r) if r.requires_grad else None for r in sample.results]
            wanted = _gradients(sample.results, seeds, sample.operands)
            got = _gradients(results, seeds, sample.operands) if wanted else []
            return all(map(_close, got, wanted, wanted))
        except Exception:  # The operator does not take such shards.
            return False


def _gradients(
    results: Tensors, seeds: Sequence[torch.Tensor | None], operands: Tensors
) -> Tensors:
    pairs = [(r, seed) for r, seed in zip(results, seeds, strict=True) if seed is not None]
    if not pairs:
        return []
    outputs, weights = zip(*pairs, strict=True)
    leaves = [operand for operand in operands if operand.requires_grad]
    try:
        found = torch.autograd.grad(
            outputs, leaves, weights, retain_graph=True, materialize_grads=True
        )
    except RuntimeError:  # It has no backward.
        return []
    return list(found)


def _is_finite(tensors: Tensors) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _close(got: torch.Tensor, want: torch.Tensor, part: torch.Tensor) -> bool:
    if got.shape != want.shape or not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    sizes = torch.cat([t.detach().abs().nan_to_num(0, 0, 0).flatten() for t in (want, part)])
    scale = float(sizes.max()) if sizes.numel() else 0.0
    # An operator may round to float32 inside, whatever it is given.
    tolerance = min(100 * max(torch.finfo(want.dtype).eps, 1e-7), 0.05)
    return torch.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)
