"""The list of collectives in a per-rank program."""

import functools
import math
from collections.abc import Iterator

from hp_explore.graph.program import Value
from hp_explore.inference.reasons import listed
from hp_explore.inference.steps import Collective, Move, RankProgram, Send, Source, all_steps
from hp_explore.layout import Hop, Layout, Route
from hp_explore.layout.layout import Pending

_MOVING = (Move, Send)


def list_collectives(ranks: RankProgram) -> list[Collective]:
    """Those of the forward pass in order, then those of the backward pass."""
    steps = [step for step in all_steps(ranks.steps) if isinstance(step, _MOVING)]
    found = [each for step in steps for each in _forward(step, ranks)]
    found += [each for step in reversed(steps) for each in _backward(step, ranks)]
    sources = reversed(ranks.sources.values())
    return found + [each for source in sources for each in _gradient(source, ranks)]


def _along(
    hops: Route, value: Value, phase: str, step: Move | Source, why: str, remedy: str = ""
) -> Iterator[Collective]:
    module = step.region.name if isinstance(step, Move) else value.name.rpartition(".")[0]
    for hop in hops:
        if hop.communicates:
            axes, elements = _traffic(hop, value.type.shape)
            sent = math.ceil(elements * value.type.dtype.itemsize)
            yield Collective(hop.kind, axes, sent, phase, module, why, remedy, step, hop)


@functools.lru_cache(maxsize=4096)
def _traffic(hop: Hop, shape: tuple[int, ...]) -> tuple[tuple[str, ...], float]:
    return tuple(map(str, hop.axes)), hop.elements(shape)


@functools.lru_cache(maxsize=256)
def _summand_axes(pending: Pending) -> str:
    return listed(axis for axis, _ in pending)


def _shard_bytes(value: Value, layout: Layout) -> int:
    return math.prod(layout.local_shape(value.type.shape)) * value.type.dtype.itemsize


def _send(step: Send, ranks: RankProgram, phase: str, why: str) -> Collective:
    sent = _shard_bytes(step.source.value, step.source.layout)
    remedy = "Start the stage where less crosses the border."
    return Collective(
        "send", (str(ranks.pipeline),), sent, phase, step.region.name, why, remedy, step
    )


def _forward(step: Move | Send, ranks: RankProgram) -> Iterator[Collective]:
    value = step.source.value
    if isinstance(step, Send):
        why = f"{value.name} is needed in stage {step.target.stage} or later."
        yield _send(step, ranks, "forward", why)
    else:
        yield from _along(step.forward, value, "forward", step, step.cause.why, step.cause.remedy)


def _backward(step: Move | Send, ranks: RankProgram) -> Iterator[Collective]:
    value = step.source.value
    if isinstance(step, Send):
        if step.target.grad is not None:
            why = f"The gradient of {value.name} goes back to stage {step.source.stage}."
            yield _send(step, ranks, "backward", why)
        return
    if step.regather:
        why = f"The gathered {value.name} was let go to save memory, and backward needs it."
        yield from _along(step.forward, value, "backward", step, why, "Store it as it is used.")
    if step.backward:
        why = step.cause.why
        if step.forward and not step.offsets:
            why = (
                f"{value.name} went from {step.source.layout} to {step.target.layout}, so its "
                f"gradient comes as {step.target.grad} and is needed as {step.source.grad}."
            )
        yield from _along(step.backward, value, "backward", step, why, step.cause.remedy)


def _gradient(source: Source, ranks: RankProgram) -> Iterator[Collective]:
    value, arrives = source.local.value, source.local.grad
    if source.grad is None or arrives is None:
        return
    if source.reduction:
        why = f"The plan keeps the gradient of {value.name} as {source.grad}."
        if arrives.pending:
            why = (
                f"The ranks along {_summand_axes(arrives.pending)} use the same {value.name} on "
                "different data, so each has only a summand of its gradient."
            )
        yield from _along(source.reduction, value, "backward", source, why)
    if (count := len(source.stages)) > 1:
        sent = math.ceil(2 * _shard_bytes(value, source.grad) * (count - 1) / count)
        why = f"Stages {listed(source.stages)} all use {value.name}, so they add up its gradient."
        module = value.name.rpartition(".")[0]
        yield Collective(
            "all_reduce", (str(ranks.pipeline),), sent, "backward", module, why, "", source
        )
    if source.update:
        why = f"Each rank updates only its part of {value.name}; the parts are then put together."
        yield from _along(source.update, value, "backward", source, why)
