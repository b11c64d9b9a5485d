"""Routes inside a local pass: timed, checked, and differentiated as the plan says."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from hp_explore.graph.program import Value
from hp_explore.inference import list_collectives
from hp_explore.inference.steps import Compute, RankProgram, Reshard, Send, Source
from hp_explore.layout import Axis, Layout, Route
from hp_explore.targets.common.clock import Clock
from hp_explore.targets.common.reductions import combine
from hp_explore.targets.job import Fault, Mismatch, Timing
from hp_explore.targets.local.collectives import BrokenHop, perform
from hp_explore.targets.local.moe_dispatch import dispatch
from hp_explore.targets.ranks import Shards, groups, local_shapes

Pairs = Sequence[tuple[int, int]]  # The places of a sender and its receiver.


class CollectiveLog:
    """Carries out routes and keeps the times. It holds no tensor, so autograd may hold it."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices, self.clock = devices, Clock(devices)
        self._spans: list[tuple[Any, ...]] = []

    def add(self, kind: str, step: Any, hop: Any, phase: str, start: Any, ranks: int) -> None:
        self._spans.append((kind, step, hop, phase, start, self.clock.mark(), ranks))

    def travel(self, route: Route, shards: Shards, step: Reshard | Source, phase: str) -> Shards:
        value = (step.source if isinstance(step, Reshard) else step.local).value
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

    def deal(self, move: Reshard, shards: Shards, offsets: Shards, phase: str) -> Shards:
        """Rows to their experts or back; a gradient then takes the rest of its route."""
        start, hop = self.clock.mark(), move.forward[0]
        shards = dispatch(hop, shards, offsets, move.target.ragged == (phase == "forward"))
        self.add(hop.kind, move, hop, phase, start, sum(shard is not None for shard in shards))
        return shards if phase == "forward" else self.travel(move.backward[1:], shards, move, phase)

    def hand_over(self, pairs: Pairs, shards: Shards, send: Send, phase: str) -> Shards:
        received: Shards = [None] * len(shards)
        start = self.clock.mark()
        for sender, receiver in pairs:
            if (shard := shards[sender]) is not None:
                received[receiver] = shard.to(self.devices[receiver], copy=True)
        self.add("send", send, None, phase, start, len(pairs))
        return received

    def among_stages(self, pipeline: Axis, shards: Shards, source: Source) -> Shards:
        """Add up the gradients of a source that several stages use."""
        totals, start = list(shards), self.clock.mark()
        for group in groups(source.local.layout.mesh, (pipeline,)):
            held = {place: shard for place in group if (shard := shards[place]) is not None}
            total = combine(list(held.values()), "sum")
            for place, shard in held.items():
                totals[place] = total.to(shard.device)
        self.add("all_reduce", source, None, "backward", start, len(shards))
        return totals

    def timings(self, rank_program: RankProgram) -> list[Timing]:
        listed = {
            (each.step, each.hop, each.phase): each for each in list_collectives(rank_program)
        }
        timings = []
        for kind, step, hop, phase, start, end, ranks in self._spans:
            seconds = self.clock.seconds(start, end) / max(ranks, 1)
            if step is None:
                timings.append(Timing(kind, phase, "", phase, seconds))
            elif isinstance(step, Compute):
                name, module = step.call.op.name, step.region.name
                timings.append(Timing(kind, name, module, phase, seconds, step=step))
            else:
                timings.append(Timing.of(listed[step, hop, phase], seconds))
        return timings


class ReshardFunction(torch.autograd.Function):
    """A move of all ranks' shards. Its gradient takes the derived route, not autograd's own."""

    @staticmethod
    def forward(ctx: Any, log: CollectiveLog, move: Reshard, *shards: torch.Tensor | None) -> Any:
        ctx.log, ctx.move = log, move
        ctx.parts = detached(shards) if move.regather else None
        return tuple(log.travel(move.forward, detached(shards), move, "forward"))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if ctx.parts:  # Autograd has kept the gathered tensor here, but a real rank must ask again.
            ctx.log.travel(ctx.move.forward, ctx.parts, ctx.move, "backward")
        shards = ctx.log.travel(ctx.move.backward, list(gradients), ctx.move, "backward")
        return None, None, *shards


class ExpertDispatch(torch.autograd.Function):
    """A move of rows to their experts or back. The gradient goes the other way."""

    @staticmethod
    def forward(ctx: Any, log: CollectiveLog, move: Reshard, offsets: Shards, *shards: Any) -> Any:
        ctx.log, ctx.move, ctx.offsets = log, move, offsets
        return tuple(log.deal(move, detached(shards), offsets, "forward"))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, None, *ctx.log.deal(ctx.move, list(gradients), ctx.offsets, "backward")


class StageSend(torch.autograd.Function):
    """A send from each rank of a stage to its peer in the next. The gradient goes back."""

    @staticmethod
    def forward(
        ctx: Any, log: CollectiveLog, send: Send, pairs: Pairs, *shards: torch.Tensor | None
    ) -> Any:
        ctx.log, ctx.send, ctx.pairs = log, send, [(to, sender) for sender, to in pairs]
        return tuple(log.hand_over(pairs, detached(shards), send, "forward"))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        shards = ctx.log.hand_over(ctx.pairs, list(gradients), ctx.send, "backward")
        return None, None, None, *shards


def detached(shards: Iterable[torch.Tensor | None]) -> Shards:
    return [None if shard is None else shard.detach() for shard in shards]


def _check_shapes(shards: Shards, layout: Layout, value: Value, what: str) -> None:
    sizes = local_shapes(layout, value.type.shape)
    for rank, shard, size in zip(layout.mesh.ranks, shards, sizes, strict=True):
        if shard is not None and shard.shape != size:
            why = f"has shape {list(shard.shape)} where {layout} gives {list(size)}"
            raise Fault(Mismatch(what, why, rank, value.producer))
