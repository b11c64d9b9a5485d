"""Lists the collectives of a per-rank program, each with its bytes and its reason."""

import math
from collections.abc import Iterator

from hp_explore.display import listed
from hp_explore.graph.program import Value
from hp_explore.graph.wording import sentence, value_words
from hp_explore.inference.steps import (
    Collective,
    Exchange,
    RankProgram,
    Reshard,
    Send,
    Source,
    all_steps,
)
from hp_explore.layout import Hop, Layout, Route
from hp_explore.layout.wording import axes_words, parts_note
from hp_explore.plan import Plan
from hp_explore.plan.precision import ITEMSIZES


def list_collectives(ranks: RankProgram) -> list[Collective]:
    """The collectives of the forward pass in order, then those of the backward pass."""
    steps = [step for step in all_steps(ranks.steps) if isinstance(step, Reshard | Send | Exchange)]
    return [
        *(each for step in steps for each in _forward(ranks, step)),
        *(each for step in reversed(steps) for each in _backward(ranks, step)),
        *(each for source in reversed(ranks.sources.values()) for each in _gradient(ranks, source)),
    ]


def collectives_of(
    ranks: RankProgram, step: Reshard | Send | Exchange | Source
) -> list[Collective]:
    """The collectives of one step or source, forward and backward."""
    if isinstance(step, Source):
        return list(_gradient(ranks, step))
    return [*_forward(ranks, step), *_backward(ranks, step)]


def sent_itemsize(plan: Plan, value: Value, of_gradient: bool) -> int:
    """The bytes that are sent for an element. Weights' gradients may have a dtype of their own."""
    if of_gradient and value.kind == "param" and plan.precision and value.type.dtype.itemsize == 2:
        return ITEMSIZES[plan.precision.reduce]
    return value.type.dtype.itemsize


def _forward(ranks: RankProgram, step: Reshard | Send | Exchange) -> Iterator[Collective]:
    if isinstance(step, Send):
        why = f"{value_words(step.source.value)} is needed in stage {step.target.stage} or later."
        yield _send(ranks, step, "forward", sentence(why))
    elif isinstance(step, Exchange):
        yield from _shifts(step, "forward")
    elif step.communicates:
        yield from _along(
            ranks, step, step.forward, step.cause.why, step.cause.remedy, phase="forward"
        )


def _backward(ranks: RankProgram, step: Reshard | Send | Exchange) -> Iterator[Collective]:
    if isinstance(step, Exchange):
        given = [step.operands[each.index] for each in step.communication.call.args]
        if step.results[0].grad and any(local.grad for local in given):
            yield from _shifts(step, "backward")
        return
    source, target, name = step.source, step.target, value_words(step.source.value)
    if isinstance(step, Send):
        if target.grad is not None:
            why = f"The gradient of {name} goes back to stage {source.stage}."
            yield _send(ranks, step, "backward", why)
        return
    if step.regather:
        why = f"FSDP: {name} was freed after use to save memory, and is all-gathered again."
        yield from _along(ranks, step, step.forward, why, "Store it as it is used.")
    kinds = [hop.kind for hop in step.forward + step.backward]
    if source.value.kind == "param" and kinds == ["all_gather", "reduce_scatter"]:
        why = (
            f"FSDP: each rank along {axes_words(step.backward[0].axes)} has a partial sum of the "
            f"gradient of {name}, which is reduce-scattered to the stored shards."
        )
    elif step.forward and not step.offsets:
        why = sentence(
            f"{name} was resharded from {source.layout} to {target.layout}, so its gradient "
            f"arrives as {target.grad} and is needed as {source.grad}."
        ) + parts_note(source.layout, target.layout)
    else:
        why = step.cause.why
    yield from _along(ranks, step, step.backward, why, step.cause.remedy, of_gradient=True)


def _gradient(ranks: RankProgram, source: Source) -> Iterator[Collective]:
    """What follows the backward pass for one source: its reduction, and the optimizer's step."""
    value, arrives, name = source.local.value, source.local.grad, source.local.value.name
    if source.reduced is None or arrives is None:
        return
    why = f"The plan keeps the gradient of {name} as {source.grad}."
    if arrives.partials:
        why = (
            f"The ranks along {axes_words(axis for axis, _ in arrives.partials)} use the same "
            f"{name} on different data, so each has only a partial sum of its gradient."
        )
    if source.reduced != source.grad:
        why += " ZeRO 1: a rank needs only the shard of the sum that it updates."
    yield from _along(ranks, source, source.reduction, why, of_gradient=True)
    # A rank's virtual stages share its weights, and their gradients.
    if ranks.pipeline and (count := len({s % ranks.pipeline.size for s in source.stages})) > 1:
        elements = math.prod(source.reduced.local_shape(value.type.shape))
        sent = math.ceil(
            2 * elements * sent_itemsize(ranks.plan, value, True) * (count - 1) / count
        )
        why = f"Stages {listed(source.stages)} all use {name}, so they add up its gradient."
        axes, module = (str(ranks.pipeline),), name.rpartition(".")[0]
        yield Collective("all_reduce", axes, sent, "backward", module, why, "", source, None, True)
    if source.cut or source.to_optimizer or source.uncut:
        updates = f"The optimizer updates {name} as {source.optimizer}"
        remedy = "Shard its gradient and optimizer state like the parameter, or further."
        why = f"{updates}, which is not a part of what each rank stores."
        yield from _along(ranks, source, source.cut, why, remedy)
        why = f"{updates}, but its gradient is kept as {source.grad}."
        yield from _along(ranks, source, source.to_optimizer, why, remedy, of_gradient=True)
        why = f"Each rank updates only its shard of {name}, and then gets the others' shards."
        yield from _along(ranks, source, source.uncut, why)


def _along(
    ranks: RankProgram,
    step: Reshard | Source,
    hops: Route,
    why: str,
    remedy: str = "",
    phase: str = "backward",
    of_gradient: bool = False,
) -> Iterator[Collective]:
    value = step.source.value if isinstance(step, Reshard) else step.local.value
    module = step.region.name if isinstance(step, Reshard) else value.name.rpartition(".")[0]
    itemsize = sent_itemsize(ranks.plan, value, of_gradient)
    for hop in hops:
        if hop.communicates:
            sent = math.ceil(hop.elements(value.type.shape) * itemsize)
            axes = tuple(map(str, hop.axes))
            yield Collective(
                hop.kind, axes, sent, phase, module, why, remedy, step, hop, of_gradient
            )


def _shifts(step: Exchange, phase: str) -> Iterator[Collective]:
    together, layout = step.communication, step.source.layout
    hop, axes = Hop("permute", together.axes, layout, layout), tuple(map(str, together.axes))
    remedy = f"Shard another dimension over {listed(axes)}."
    for shift in together.forward if phase == "forward" else together.backward:
        facts = (shift.bytes, phase, step.region.name, shift.why, remedy, step, hop)
        yield Collective("permute", axes, *facts, shift.of_gradient)


def _send(ranks: RankProgram, step: Send, phase: str, why: str) -> Collective:
    sent, axes = _shard_bytes(step.source.value, step.source.layout), (str(ranks.pipeline),)
    remedy = "Start the stage where less crosses the border."
    facts = ("send", axes, sent, phase, step.region.name, why, remedy, step)
    return Collective(*facts, of_gradient=phase == "backward")


def _shard_bytes(value: Value, layout: Layout) -> int:
    return math.prod(layout.local_shape(value.type.shape)) * value.type.dtype.itemsize
