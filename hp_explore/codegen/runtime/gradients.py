"""Parameter gradients: each is reduced once, in buckets, when a backward pass ends."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp_explore.codegen.runtime.mesh import MESH

Many = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def singly(hop: Callable[..., torch.Tensor], **options: Any) -> Many:
    return lambda tensors: [hop(x, **options) for x in tensors]


def merged(collective: Callable[..., torch.Tensor], **options: Any) -> Many:
    """One collective for many tensors. Each gives a row to every rank that gets a piece of it."""

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if "dim" not in options:
            flat = collective(torch.cat([x.reshape(-1) for x in tensors]), **options)
            parts = flat.split([x.numel() for x in tensors])
            return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]
        dim, scatters = options["dim"], "scatter" in collective.__name__
        count = len(MESH.groups[options["group"]].ranks) if scatters else 1
        turned = [x.movedim(dim, 0) for x in tensors]
        rows = [x.reshape(count, x.numel() // count) for x in turned]
        out = collective(torch.cat(rows, 1), **options | {"dim": 0})
        parts = out.split([row.shape[1] for row in rows], 1)
        return [
            part.reshape(len(x) * len(out) // count, *x.shape[1:]).movedim(0, dim).contiguous()
            for part, x in zip(parts, turned, strict=True)
        ]

    return run


def through(hops: Sequence[Many], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    for hop in hops:
        tensors = hop(tensors)
    return tensors


class Reduction(NamedTuple):
    """What becomes of some parameters' gradients. Routes after `reduce` are for ZeRO 1 and 2."""

    params: list[torch.Tensor]
    reduce: Sequence[Many]
    to_param: Sequence[Many] = ()  # Of a reduced gradient, to the parameter's layout.
    to_optimizer: Sequence[Many] = ()  # The same, to the layout of the optimizer's state.
    cut: Sequence[Many] = ()  # Of the parameter, to that layout.
    uncut: Sequence[Many] = ()


class Gradients:
    """Keeps what a backward pass adds apart from the `.grad` that was reduced before it."""

    def watch(self, reductions: list[Reduction], bucket_bytes: int, *others: torch.Tensor) -> None:
        self.reductions, self.bucket_bytes = reductions, bucket_bytes
        self.earlier: dict[torch.Tensor, torch.Tensor | None] = {}
        self.stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self.deferred = self.ending = False
        params = [p for reduction in reductions for p in reduction.params if p.requires_grad]
        watched = [*params, *others]
        torch.autograd.graph.register_multi_grad_hook(watched, self._last_has_come)
        for param in params:
            param.register_hook(functools.partial(self._before_adding, param))
        for tensor in watched:
            tensor.register_post_accumulate_grad_hook(self._after_adding)

    def _last_has_come(self, grads: Any) -> None:
        self.ending = not self.deferred

    def _before_adding(self, param: torch.Tensor, grad: torch.Tensor | None) -> Any:
        if param.grad is None or param not in self.earlier:
            self.earlier[param], param.grad = param.grad, None
        # A tensor that nothing else refers to becomes `.grad` without being copied.
        return grad if grad is None or self.deferred else grad.detach()

    def _after_adding(self, param: torch.Tensor) -> None:
        if self.ending:
            self.reduce()

    def buckets(self, params: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        # Shards may differ in size, and all members of a group must fill the same buckets.
        bucket: list[torch.Tensor] = []
        size = 0
        for param in params:
            if bucket and (size >= self.bucket_bytes or param.dtype != bucket[0].dtype):
                yield bucket
                bucket, size = [], 0
            bucket.append(param)
            size += math.prod(getattr(param, "largest_shard", param.shape)) * param.itemsize
        if bucket:
            yield bucket

    @torch.no_grad()
    def reduce(self) -> None:
        earlier, self.earlier, self.ending = self.earlier, {}, False
        for reduction in self.reductions:
            onward = reduction.to_optimizer if self.stand_ins else reduction.to_param
            for params in self.buckets([p for p in reduction.params if p in earlier]):
                fresh = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
                grads = through([*reduction.reduce, *onward], fresh)
                for param, grad, unreduced in zip(params, grads, fresh, strict=True):
                    param.grad = earlier[param]
                    owner = self.stand_ins.get(param, param)
                    if owner.grad is not None:
                        owner.grad += grad
                    else:  # Autograd may have given the same memory to two parameters.
                        owner.grad = grad.clone() if grad is unreduced else grad


GRADIENTS = Gradients()


@contextlib.contextmanager
def accumulating() -> Iterator[None]:
    """Reduce the gradients once, on leaving, and not after each backward pass inside."""
    GRADIENTS.deferred = True
    try:
        yield
    finally:
        GRADIENTS.deferred = False
    GRADIENTS.reduce()


def sharded_optimizer(
    model: torch.nn.Module, optimizer: Callable[..., torch.optim.Optimizer], **options: Any
) -> torch.optim.Optimizer:
    """`optimizer(params, **options)` with its state and gradients split as the plan says.

    It steps this rank's piece of each such parameter, and then gathers the pieces. Those
    parameters no longer get a `.grad`; the pieces in `param_groups` do.
    """
    split = [reduction for reduction in GRADIENTS.reductions if reduction.cut]
    for reduction in split:
        params = [param for param in reduction.params if param.requires_grad]
        pieces = through(reduction.cut, [param.detach() for param in params])
        GRADIENTS.stand_ins |= zip(params, map(torch.nn.Parameter, pieces), strict=True)

    @torch.no_grad()
    def gather(*_: Any) -> None:
        for reduction in split:
            stepped = [param for param in reduction.params if param in GRADIENTS.stand_ins]
            for params in GRADIENTS.buckets(stepped):
                pieces = [GRADIENTS.stand_ins[param] for param in params]
                for param, whole in zip(params, through(reduction.uncut, pieces), strict=True):
                    param.copy_(whole)

    made = optimizer([GRADIENTS.stand_ins.get(p, p) for p in model.parameters()], **options)
    made.register_step_post_hook(gather)
    return made
