"""Communication inside a local pass: timed, checked, and differentiated as the plan says."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from hp_explore.graph.program import Value
from hp_explore.graph.wording import value_words
from hp_explore.inference import list_collectives
from hp_explore.inference.steps import Compute, RankProgram, Reshard, Send, Source
from hp_explore.layout import Axis, Hop, Route
from hp_explore.layout.split import ways
from hp_explore.targets.common.clock import Clock
from hp_explore.targets.common.compare import wrong_shape
from hp_explore.targets.common.reductions import combine
from hp_explore.targets.job import Fault, Mismatch, Timing
from hp_explore.targets.local.collectives import BrokenHop, perform
from hp_explore.targets.local.moe_dispatch import dispatch
from hp_explore.targets.ranks import Shards, groups

Pairs = Sequence[tuple[int, int]]  # The places of a sender and its receiver.
Communication = Callable[[Shards, str], Shards]  # It takes the phase: "forward" or "backward".


class Communicator:
    """Runs collectives and keeps all timings. It holds no tensor, so autograd may hold it."""

    def __init__(self, devices: Sequence[torch.device], reduce: torch.dtype | None) -> None:
        self.reduce = reduce  # The dtype in which weights' gradients are added up.
        self.devices, self.clock = devices, Clock(devices)
        self._spans: list[tuple[Any, ...]] = []

    def add(self, kind: str, step: Any, hop: Any, phase: str, start: Any, ranks: int) -> None:
        self._spans.append((kind, step, hop, phase, start, self.clock.mark(), ranks))

    def along(self, route: Route, shards: Shards, step: Reshard | Source, phase: str) -> Shards:
        value = (step.source if isinstance(step, Reshard) else step.local).value
        for hop in route:
            start = self.clock.mark()
            shards = _performed(hop, shards, value, phase)
            if hop.communicates:
                ranks = sum(shard is not None for shard in shards)
                self.add(hop.kind, step, hop, phase, start, ranks)
        return shards

    def reshard(self, step: Reshard, stored: Shards | None, shards: Shards, phase: str) -> Shards:
        """Reshard a value or its gradient. FSDP gathers the `stored` shards again for backward."""
        if phase == "forward":
            return self.along(step.forward, shards, step, phase)
        if stored:  # Autograd has kept the gathered tensor here, but a real rank has freed it.
            self.along(step.forward, stored, step, phase)
        return self.reducing(
            step.source.value, shards, lambda wide: self.along(step.backward, wide, step, phase)
        )

    def reducing(self, value: Value, shards: Shards, reduce: Callable[[Shards], Shards]) -> Shards:
        """Apply `reduce` to the gradient of `value`, in the reduce dtype if that is a weight."""
        if self.reduce is None or value.kind != "param":
            return reduce(shards)
        return cast(reduce(cast(shards, self.reduce)), value.type.dtype)

    def dispatch(self, step: Reshard, offsets: Shards, shards: Shards, phase: str) -> Shards:
        """Send rows to their experts or back. A gradient then takes the rest of its route."""
        start, hop = self.clock.mark(), step.forward[0]
        shards = dispatch(hop, shards, offsets, step.target.ragged == (phase == "forward"))
        self.add(hop.kind, step, hop, phase, start, sum(shard is not None for shard in shards))
        return shards if phase == "forward" else self.along(step.backward[1:], shards, step, phase)

    def send(self, step: Send, pairs: Pairs, shards: Shards, phase: str) -> Shards:
        """Send each shard to its rank's peer in the next stage, or its gradient back."""
        received: Shards = [None] * len(shards)
        start = self.clock.mark()
        for sender, receiver in pairs if phase == "forward" else map(reversed, pairs):
            if (shard := shards[sender]) is not None:
                received[receiver] = shard.to(self.devices[receiver], copy=True)
        self.add("send", step, None, phase, start, len(pairs))
        return received

    def among_stages(self, pipeline: Axis, shards: Shards, source: Source) -> Shards:
        """Add up the gradients of a source that several stages use."""
        totals, start = list(shards), self.clock.mark()
        for group in groups(source.local.layout.mesh, (pipeline,)):
            held = {place: shard for place in group if (shard := shards[place]) is not None}
            total = combine(list(held.values()), "sum")
            for place, shard in held.items():
                totals[place] = total.to(shard.device)
        self.add("all_reduce", source, None, "backward", start, sum(x is not None for x in shards))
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
            elif isinstance(step, Compute) and hop is None:
                name, module = step.call.op.name, step.region.name
                timings.append(Timing(kind, name, module, phase, seconds, step=step))
            else:
                timings.append(Timing.of(listed[step, hop, phase], seconds))
        return timings


class Communicate(torch.autograd.Function):
    """Communication among all ranks. Its gradient takes the plan's route, not autograd's own."""

    @staticmethod
    def forward(ctx: Any, communication: Communication, *shards: torch.Tensor | None) -> Any:
        ctx.communication = communication
        return tuple(communication(detached(shards), "forward"))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, *ctx.communication(list(gradients), "backward")


def _performed(hop: Hop, shards: Shards, value: Value, phase: str) -> Shards:
    """Routed rows go by their number, which differs between ranks with other tokens."""
    alike: dict[tuple[int, ...], Shards] = {}
    for place, shard in enumerate(shards):
        if shard is not None:
            sizes = zip(shard.shape, hop.source.dims, strict=False)
            shape = value.shape_like([size * ways(split) for size, split in sizes])
            alike.setdefault(shape, [None] * len(shards))[place] = shard
    received: Shards = [None] * len(shards)
    for shape, held in alike.items():
        if wrong := wrong_shape(held, hop.source, shape):
            raise _fault(value, phase, wrong.why, wrong.rank)
        try:
            made = perform(hop, held, shape)
        except BrokenHop as error:
            raise _fault(value, phase, f"is lost: {error}") from None
        received = [old if new is None else new for old, new in zip(received, made, strict=True)]
    return received


def detached(shards: Iterable[torch.Tensor | None]) -> Shards:
    return [None if shard is None else shard.detach() for shard in shards]


def cast(shards: Shards, dtype: torch.dtype) -> Shards:
    return [None if shard is None else shard.to(dtype) for shard in shards]


def _fault(value: Value, phase: str, why: str, rank: int | None = None) -> Fault:
    what = value_words(value) if phase == "forward" else f"the gradient of {value_words(value)}"
    return Fault(Mismatch(what, why, rank, value.producer))
