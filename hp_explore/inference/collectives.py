"""The list of collectives in a per-rank program."""

import functools
import math

from hp_explore.display import listed
from hp_explore.graph.program import Value
from hp_explore.inference.steps import Collective, RankProgram, Reshard, Send, Source, all_steps
from hp_explore.layout import Hop, Layout, Route
from hp_explore.layout.layout import Partials

Traffic = list[tuple[str, tuple[str, ...], int, Hop]]  # Kind, axes and bytes of each hop.


def list_collectives(ranks: RankProgram) -> list[Collective]:
    """Those of the forward pass in order, then those of the backward pass."""
    listing = CollectiveList(ranks)
    steps = [step for step in all_steps(ranks.steps) if type(step) is Reshard or type(step) is Send]
    for step in steps:
        listing.forward(step)
    for step in reversed(steps):
        listing.backward(step)
    for source in reversed(ranks.sources.values()):
        listing.gradient(source)
    return listing.found


def _traffic(hops: Route, value: Value) -> Traffic:
    shape, itemsize = value.type.shape, value.type.dtype.itemsize
    return [
        (hop.kind, tuple(map(str, hop.axes)), math.ceil(hop.elements(shape) * itemsize), hop)
        for hop in hops
        if hop.communicates
    ]


@functools.lru_cache(maxsize=256)
def _summand_axes(pending: Partials) -> str:
    return listed(axis for axis, _ in pending)


@functools.lru_cache(maxsize=1024)
def _way_back(source: Layout, target: Layout, comes: Layout, needed: Layout) -> str:
    return (
        f"went from {source} to {target}, so its gradient comes as {comes} and is needed as "
        f"{needed}."
    )


def _shard_bytes(value: Value, layout: Layout) -> int:
    return math.prod(layout.local_shape(value.type.shape)) * value.type.dtype.itemsize


class CollectiveList:
    def __init__(self, ranks: RankProgram) -> None:
        self.pipeline = str(ranks.pipeline)
        self.found: list[Collective] = []
        self._traffic: dict[object, Traffic] = {}

    def of(self, step: Reshard | Send | Source) -> list[Collective]:
        """One step's collectives alone."""
        self.found = []
        if isinstance(step, Source):
            self.gradient(step)
        else:
            self.forward(step)
            self.backward(step)
        return self.found

    def _along(
        self,
        hops: Route,
        value: Value,
        phase: str,
        step: Reshard | Source,
        why: str,
        remedy: str = "",
        of_gradient: bool = False,
    ) -> None:
        # Repeated layers share their routes, and the steps keep those alive.
        key = (id(hops), value.type.shape, value.type.dtype)
        if (traffic := self._traffic.get(key)) is None:
            traffic = self._traffic[key] = _traffic(hops, value)
        module = step.region.name if type(step) is Reshard else value.name.rpartition(".")[0]
        for kind, axes, sent, hop in traffic:
            self.found.append(
                Collective(kind, axes, sent, phase, module, why, remedy, step, hop, of_gradient)
            )

    def _send(self, step: Send, phase: str, why: str) -> None:
        sent = _shard_bytes(step.source.value, step.source.layout)
        remedy = "Start the stage where less crosses the border."
        facts = ("send", (self.pipeline,), sent, phase, step.region.name, why, remedy, step)
        self.found.append(Collective(*facts, of_gradient=phase == "backward"))

    def forward(self, step: Reshard | Send) -> None:
        value = step.source.value
        if isinstance(step, Send):
            why = f"{value.name} is needed in stage {step.target.stage} or later."
            self._send(step, "forward", why)
        elif step.forward:
            self._along(step.forward, value, "forward", step, step.cause.why, step.cause.remedy)

    def backward(self, step: Reshard | Send) -> None:
        source, target, value = step.source, step.target, step.source.value
        if isinstance(step, Send):
            if target.grad is not None:
                why = f"The gradient of {value.name} goes back to stage {source.stage}."
                self._send(step, "backward", why)
            return
        if step.regather:
            why = f"The gathered {value.name} was let go to save memory, and backward needs it."
            self._along(step.forward, value, "backward", step, why, "Store it as it is used.")
        if step.backward:
            if step.forward and not step.offsets:
                way = _way_back(source.layout, target.layout, target.grad, source.grad)
                why = f"{value.name} {way}"
            else:
                why = step.cause.why
            remedy = step.cause.remedy
            self._along(step.backward, value, "backward", step, why, remedy, of_gradient=True)

    def gradient(self, source: Source) -> None:
        value, arrives = source.local.value, source.local.grad
        if source.grad is None or arrives is None:
            return
        if source.reduction:
            if arrives.partials:
                why = (
                    f"The ranks along {_summand_axes(arrives.partials)} use the same {value.name} "
                    "on different data, so each has only a summand of its gradient."
                )
            else:
                why = f"The plan keeps the gradient of {value.name} as {source.grad}."
            self._along(source.reduction, value, "backward", source, why, of_gradient=True)
        if (count := len(source.stages)) > 1:
            sent = math.ceil(2 * _shard_bytes(value, source.grad) * (count - 1) / count)
            stages, module = listed(source.stages), value.name.rpartition(".")[0]
            why = f"Stages {stages} all use {value.name}, so they add up its gradient."
            facts = ("all_reduce", (self.pipeline,), sent, "backward", module, why, "", source)
            self.found.append(Collective(*facts, of_gradient=True))
        if source.to_optimizer or source.cut or source.uncut:
            self._update(source)

    def _update(self, source: Source) -> None:
        value = source.local.value
        updates = f"The optimizer updates {value.name} as {source.optimizer}"
        remedy = "Split its gradient and optimizer state like the parameter, or further."
        why = f"{updates}, which is not a part of what each rank stores."
        self._along(source.cut, value, "backward", source, why, remedy)
        why = f"{updates}, but its gradient is kept as {source.grad}."
        self._along(source.to_optimizer, value, "backward", source, why, remedy, of_gradient=True)
        why = f"Each rank updates only its part of {value.name}; the parts are then put together."
        self._along(source.uncut, value, "backward", source, why)
