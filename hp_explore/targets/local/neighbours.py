"""Runs an algorithm of `rules.algorithms` for all ranks of each group, in step with each other."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hp_explore.inference.steps import Exchange
from hp_explore.layout import Hop
from hp_explore.rules.algorithms.protocol import RingPlace, Shifting
from hp_explore.targets.local.autograd import Communicator
from hp_explore.targets.ranks import Shards, groups


def with_neighbours(
    step: Exchange, operands: Sequence[Shards], places: Sequence[int], comm: Communicator
) -> Shards:
    """The result of the step's algorithm on each of `places`."""
    mesh, together = step.source.layout.mesh, step.communication
    rings = [group for group in groups(mesh, together.axes) if group[0] in places]
    order = [place for ring in rings for place in ring]
    tensors = [operands[each.index][place] for place in order for each in together.call.args]
    with torch.set_grad_enabled(torch.is_grad_enabled() and step.call.op.grad_enabled):
        made = dict(zip(order, _InStep.apply(step, comm, order, *tensors), strict=True))
    return [made.get(place) for place in range(mesh.size)]


class _InStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Exchange, comm: Communicator, order: list[int], *flat: Any) -> Any:
        ctx.how = step, comm, order
        found = _run(step, comm, order, _by_rank(flat, len(order)), "forward")
        ctx.save_for_backward(*(tensor for _, saved in found for tensor in saved))
        return tuple(result for result, _ in found)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        step, comm, order = ctx.how
        saved = _by_rank(ctx.saved_tensors, len(order))
        given = [(gradient, *own) for gradient, own in zip(gradients, saved, strict=True)]
        count = len(step.communication.call.args)
        found = _run(step, comm, order, given, "backward")
        return None, None, None, *(gradient for own in found for gradient in own[:count])


def _by_rank(flat: Sequence[Any], ranks: int) -> list[Sequence[Any]]:
    each = len(flat) // ranks
    return [flat[rank * each : (rank + 1) * each] for rank in range(ranks)]


def _run(
    step: Exchange, comm: Communicator, order: list[int], given: Sequence[Any], phase: str
) -> list[Any]:
    together, layout = step.communication, step.source.layout
    size = len(groups(layout.mesh, together.axes)[0])
    start_rank = functools.partial(getattr(together.call.fn, phase), **together.call.kwargs)
    ranks: list[Shifting] = [start_rank(RingPlace(n % size, size), *x) for n, x in enumerate(given)]
    replies: list[Any] = [None] * len(ranks)
    while True:
        requests, results = [], []
        for rank, reply in zip(ranks, replies, strict=True):
            try:
                requests.append(rank.send(reply))
            except StopIteration as end:
                results.append(end.value)
        if results:
            assert not requests, "the ranks of an algorithm send equally often"
            return results
        start, replies = comm.clock.mark(), []
        for number, place in enumerate(order):
            first, offset = number - number % size, requests[number][1]
            sent, _ = requests[first + (number - offset) % size]
            replies.append([tensor.to(comm.devices[place], copy=True) for tensor in sent].copy)
        comm.add(
            "permute", step, Hop("permute", together.axes, layout, layout), phase, start, len(order)
        )
