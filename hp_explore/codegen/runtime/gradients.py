"""Parameter gradients: each is reduced once for each backward pass, in buckets."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch

from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.graph.torch_private import after_backward

Many = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def singly(hop: Callable[..., torch.Tensor], **options: Any) -> Many:
    return lambda tensors: [hop(x, **options) for x in tensors]


def merged(collective: Callable[..., torch.Tensor], **options: Any) -> Many:
    """One collective for many tensors. Each gives a row to every rank that gets a piece of it."""

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if "dim" not in options:
            flat = torch.cat([x.reshape(-1) for x in tensors])
            flat = collective(flat, in_place=True, **options)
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
    """What becomes of some parameters' gradients. Routes from `to_param` on serve ZeRO 1 and 2."""

    params: list[torch.Tensor]
    reduce: Sequence[Many] = ()
    to_param: Sequence[Many] = ()  # Of a reduced gradient, to the parameter's layout.
    to_optimizer: Sequence[Many] = ()  # The same, to the layout of the optimizer's state.
    cut: Sequence[Many] = ()  # Of the parameter, to that layout.
    uncut: Sequence[Many] = ()
    joins_stages: bool = False  # Then it waits until the earlier stages have their gradients.

    def buckets(self, bucket_bytes: int) -> Iterator[Self]:
        bucket: list[torch.Tensor] = []
        size = 0
        for param in reversed(self.params):
            if bucket and (size >= bucket_bytes or param.dtype != bucket[0].dtype):
                yield self._replace(params=bucket)
                bucket, size = [], 0
            if param.requires_grad:
                bucket.append(param)
                # Shards may differ in size, and all members of a group must fill the same buckets.
                size += math.prod(getattr(param, "largest_shard", param.shape)) * param.itemsize
        if bucket:
            yield self._replace(params=bucket)


class Gradients:
    """Keeps what a backward pass adds apart from the `.grad` that was reduced before it."""

    def __init__(self, buckets: list[Reduction]) -> None:
        self.buckets, self.done, self.deferred = buckets, 0, False
        self.earlier: dict[torch.Tensor, torch.Tensor | None] = {}
        self.pieces: dict[torch.Tensor, torch.Tensor] = {}  # What the optimizer steps instead.
        for param in (param for bucket in buckets for param in bucket.params):
            param.register_hook(functools.partial(self._before_adding, param))
            param.register_post_accumulate_grad_hook(self._after_adding)

    def _before_adding(self, param: torch.Tensor, grad: torch.Tensor) -> None:
        if param not in self.earlier:
            self.earlier[param], param.grad = param.grad, None
        if not self.deferred:
            after_backward(self.finish)

    def _after_adding(self, param: torch.Tensor) -> None:
        """Reduce the buckets that are full, always in one order, so that all ranks agree."""
        while not self.deferred and self.done < len(self.buckets):
            bucket = self.buckets[self.done]
            if bucket.joins_stages or any(p not in self.earlier for p in reversed(bucket.params)):
                return
            self._reduce(bucket)
            self.done += 1

    def finish(self) -> None:
        self.done = 0
        for bucket in self.buckets if self.earlier else ():
            self._reduce(bucket)

    @torch.no_grad()
    def _reduce(self, bucket: Reduction) -> None:
        params = [param for param in bucket.params if param in self.earlier]
        if not params:
            return
        onward = bucket.to_optimizer if params[0] in self.pieces else bucket.to_param
        fresh = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        for param, grad in zip(params, through([*bucket.reduce, *onward], fresh), strict=True):
            param.grad = self.earlier.pop(param)
            owner = self.pieces.get(param, param)
            owner.grad = grad if owner.grad is None else owner.grad.add_(grad)


GRADIENTS: weakref.WeakKeyDictionary[Any, Gradients] = weakref.WeakKeyDictionary()


def reduce_gradients(model: Any, reductions: list[Reduction], bucket_bytes: int) -> None:
    params = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    order: dict[torch.Tensor, int] = {param: index for index, param in enumerate(params)}
    buckets = [bucket for reduction in reductions for bucket in reduction.buckets(bucket_bytes)]
    # Gradients tend to come in the reverse order of the parameters.
    buckets.sort(key=lambda bucket: (bucket.joins_stages, -order.get(bucket.params[-1], 0)))
    GRADIENTS[model] = Gradients(buckets)


@contextlib.contextmanager
def accumulating(model: Any) -> Iterator[None]:
    """Reduce the gradients once, on leaving, and not after each backward pass inside."""
    gradients = GRADIENTS[model]
    outer, gradients.deferred = gradients.deferred, True
    try:
        yield
    finally:
        gradients.deferred = outer
    if not outer:
        gradients.finish()


def sharded_optimizer(
    model: torch.nn.Module, optimizer: Callable[..., torch.optim.Optimizer], **options: Any
) -> torch.optim.Optimizer:
    """`optimizer(params, **options)` with its state and gradients split as the plan says.

    It steps this rank's piece of each such parameter, and then gathers the pieces. Those
    parameters no longer get a `.grad`; the pieces in `param_groups` do.
    """
    pieces = GRADIENTS[model].pieces
    buckets = [bucket for bucket in GRADIENTS[model].buckets if bucket.cut or bucket.uncut]
    for param in (param for bucket in buckets for param in bucket.params):
        pieces[param] = torch.nn.Parameter(param.new_empty(0))

    @torch.no_grad()
    def cut(*_: Any) -> None:
        """Before each step, so that weights which were loaded in between count."""
        for bucket in buckets:
            for param, piece in zip(bucket.params, through(bucket.cut, bucket.params), strict=True):
                pieces[param].data = piece

    @torch.no_grad()
    def gather(*_: Any) -> None:
        for bucket in buckets:
            wholes = through(bucket.uncut, [pieces[param] for param in bucket.params])
            for param, whole in zip(bucket.params, wholes, strict=True):
                param.copy_(whole)

    cut()
    made = optimizer([pieces.get(p, p) for p in model.parameters()], **options)
    made.register_step_pre_hook(cut)
    made.register_step_post_hook(gather)
    return made
