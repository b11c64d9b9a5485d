"""Routes inside a local pass: timed, checked, and differentiated as the plan says."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from hp_explore.graph.program import Value
from hp_explore.inference.steps import Compute, Move, Source
from hp_explore.layout import Hop, Layout, Route
from hp_explore.targets.clock import Clock
from hp_explore.targets.job import Fault, Mismatch, Timing
from hp_explore.targets.movement import BrokenHop, perform
from hp_explore.targets.ranks import Shards, local_shapes


class Log:
    """Carries out routes and keeps the times. It holds no tensor, so autograd may hold it."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._spans: list[tuple[Any, ...]] = []

    def add(self, kind: str, step: Any, hop: Any, phase: str, start: Any, ranks: int) -> None:
        self._spans.append((kind, step, hop, phase, start, self.clock.mark(), ranks))

    def travel(self, route: Route, shards: Shards, step: Move | Source, phase: str) -> Shards:
        value = (step.source if isinstance(step, Move) else step.local).value
        what = value.name if phase == "forward" else f"the gradient of {value.name}"
        for hop in route:
            _check_shapes(shards, hop.source, value, what)
            start = self.clock.mark()
            try:
                shards = perform(hop, shards, value.type.shape)
            except BrokenHop as error:
                raise Fault(Mismatch(what, f"is lost: {error}", call=value.producer)) from None
            if hop.communicates:
                ranks = sum(shard is not None for shard in shards)
                self.add(hop.kind, step, hop, phase, start, ranks)
        return shards

    def timings(self) -> list[Timing]:
        return [
            _timing(kind, step, hop, phase, self.clock.seconds(start, end) / max(ranks, 1))
            for kind, step, hop, phase, start, end, ranks in self._spans
        ]


def _timing(kind: str, step: Any, hop: Hop | None, phase: str, seconds: float) -> Timing:
    if step is None:
        return Timing(kind, phase, "", phase, seconds)
    if isinstance(step, Compute):
        return Timing(kind, step.call.op.name, step.region.name, phase, seconds, step=step)
    local = step.local if isinstance(step, Source) else step.source
    name, shape = local.value.name, local.value.type.shape
    module = name.rpartition(".")[0] if isinstance(step, Source) else step.region.name
    elements = hop.elements(shape) if hop else math.prod(local.layout.local_shape(shape))
    sent = math.ceil(elements * local.value.type.dtype.itemsize)
    axes = tuple(map(str, hop.axes)) if hop else ()
    return Timing(kind, name, module, phase, seconds, axes, sent, step, hop)


class Travel(torch.autograd.Function):
    """A move of all ranks' shards. Its gradient takes the derived route, not autograd's own."""

    @staticmethod
    def forward(ctx: Any, log: Log, move: Move, *shards: torch.Tensor | None) -> Any:
        ctx.log, ctx.move = log, move
        return tuple(log.travel(move.forward, detached(shards), move, "forward"))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        shards = ctx.log.travel(ctx.move.backward, list(gradients), ctx.move, "backward")
        return None, None, *shards


def detached(shards: Iterable[torch.Tensor | None]) -> Shards:
    return [None if shard is None else shard.detach() for shard in shards]


def _check_shapes(shards: Shards, layout: Layout, value: Value, what: str) -> None:
    sizes = local_shapes(layout, value.type.shape)
    for rank, shard, size in zip(layout.mesh.ranks, shards, sizes, strict=True):
        if shard is not None and shard.shape != size:
            why = f"has shape {list(shard.shape)} where {layout} gives {list(size)}"
            raise Fault(Mismatch(what, why, rank, value.producer))
