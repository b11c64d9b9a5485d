"""Reshards in autograd: the forward route and the gradient's route are given separately."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp_explore.codegen.runtime.mesh import MESH

Hop = Callable[[torch.Tensor], torch.Tensor]


def along(hops: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    """Applies each hop of a route in turn, to a tensor or to a list of them."""
    for hop in hops:
        x = hop(x)
    return x


class Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, hops: Sequence[Hop], back: Sequence[Hop]) -> Any:
        ctx.back = back
        # Autograd forbids writing in place to a view that was made in here.
        return along(hops, x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("The plan has no second derivatives: drop create_graph=True.")
        return along(ctx.back, grads[0]), None, None


def redistribute(x: torch.Tensor, *hops: Hop, backward: Sequence[Hop] = ()) -> torch.Tensor:
    """Sends `x` along `hops`, and its gradient along `backward`."""
    if x.requires_grad and torch.is_grad_enabled():
        return Redistribute.apply(x, hops, backward)
    return along(hops, x)


def no_gradient(grad: torch.Tensor, **options: Any) -> None:
    """The backward hop of a tensor that no gradient reaches."""


def differentiable(hop: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Adds `backward=`, the gradient's hop, called with the same options. Default: identity."""

    @functools.wraps(hop)
    def call(x: torch.Tensor, *, backward: Any = None, **options: Any) -> torch.Tensor:
        back = [functools.partial(backward, **options)] if backward else []
        return redistribute(x, functools.partial(hop, **options), backward=back)

    return call


class NoWork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Sequence[Any], *operands: torch.Tensor) -> Any:
        ctx.save_for_backward(*operands)
        made = [torch.full(s, fill, dtype=t, device=MESH.device) for s, t, fill, _ in results]
        ctx.mark_non_differentiable(*(x for x, r in zip(made, results, strict=True) if not r[3]))
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return None, *map(torch.zeros_like, ctx.saved_tensors)


def no_work(results: Sequence[Any], *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Neutral results for a rank with empty shards, each as (shape, dtype, value, has a gradient).

    They depend on `operands`, so that this rank joins the same backward collectives as the rest.
    """
    return NoWork.apply(results, *operands)
