"""Pipeline stages: one microbatch by plain sends, or many on `torch.distributed.pipelining`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.gradients import Many
from hp_explore.codegen.runtime.install import tensors_in
from hp_explore.codegen.runtime.mesh import MESH, issue
from hp_explore.codegen.runtime.transport import as_bytes

Parcel = tuple[tuple[int, ...], torch.dtype, bool]  # Shape, dtype, and whether a gradient returns.

# Received tensors hang on this in the autograd graph, so that backward ends by answering them.
ANCHOR = torch.zeros((), requires_grad=True)


def send_all(tensors: Sequence[torch.Tensor], axis: str, step: int) -> None:
    group = MESH.groups[axis]
    for x in tensors:
        issue("send", group, dist.send, as_bytes(x), group_dst=group.ranks[group.position + step])


def receive_all(parcels: Sequence[Parcel], axis: str, step: int) -> list[torch.Tensor]:
    group, got = MESH.groups[axis], blanks(parcels)
    for x in got:
        source = group.ranks[group.position + step]
        issue("receive", group, dist.recv, as_bytes(x.detach()), group_src=source)
    return got


def blanks(parcels: Sequence[Parcel]) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device=MESH.device) for shape, dtype, _ in parcels]


class ToNextStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: str, parcels: Sequence[Parcel], *tensors: torch.Tensor) -> Any:
        ctx.axis, ctx.parcels = axis, parcels
        send_all(tensors[1:], axis, 1)
        return torch.zeros((), device=MESH.device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        grads = iter(receive_all([each for each in ctx.parcels if each[2]], ctx.axis, 1))
        return None, None, None, *(next(grads) if each[2] else None for each in ctx.parcels)


class FromLastStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: str, parcels: Sequence[Parcel], anchor: torch.Tensor) -> Any:
        ctx.axis, ctx.parcels = axis, parcels
        got = receive_all(parcels, axis, -1)
        ctx.mark_non_differentiable(*(x for x, p in zip(got, parcels, strict=True) if not p[2]))
        return tuple(got)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        send_all([g for g, each in zip(grads, ctx.parcels, strict=True) if each[2]], ctx.axis, -1)
        return None, None, torch.zeros(())


def run_stage(
    stages: Sequence[Callable[..., Any]], borders: Sequence[Sequence[Parcel]], axis: str, *args: Any
) -> Any:
    """This rank's stage. Before the last, it gives a scalar whose `backward()` joins in theirs."""
    stage = MESH.here[axis]
    parcels = borders[stage - 1] if stage else ()
    received = FromLastStage.apply(axis, parcels, ANCHOR) if parcels else ()
    made = stages[stage](*args, received)
    if stage == len(borders):
        return made
    return ToNextStage.apply(axis, borders[stage], torch.zeros((), requires_grad=True), *made)


class Stage(torch.nn.Module):
    """A stage as `PipelineStage` calls it: received tensors by position, inputs by keyword."""

    def __init__(self, model: torch.nn.Module, run: Callable[..., Any], first: bool) -> None:
        super().__init__()
        self.model, self.run, self.first = model, run, first

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.first:
            made = tensors_in(self.run(self.model, (), *args, **kwargs))
        else:
            made = tensors_in(self.run(self.model, args, **kwargs))
        made = [x.contiguous() for x in made]
        return made[0] if len(made) == 1 else tuple(made)


def torch_stage(
    model: torch.nn.Module, run: Callable[..., Any], ends: Sequence[Sequence[Parcel]], axis: str
) -> Any:
    """`ends` has what goes into each stage, and last what comes out of the last one."""
    from torch.distributed.pipelining import PipelineStage

    group = MESH.groups[axis]
    if group.ranks != sorted(group.ranks):
        raise ValueError(f"torch.distributed.pipelining needs ranks that ascend along {axis}.")
    given, made = (
        tuple(x.requires_grad_(p[2]) for x, p in zip(blanks(parcels), parcels, strict=True))
        for parcels in ends[group.position : group.position + 2]
    )
    stage = Stage(model, run, first=group.position == 0)
    count = len(ends) - 1
    return PipelineStage(
        stage, group.position, count, MESH.device, given, made, group=group.process_group
    )


def among_stages(axis: str) -> Many:
    """Sum the gradients of a weight that several stages use."""

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        totals = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        for total in totals:
            issue("all_reduce", MESH.groups[axis], dist.all_reduce, total)
        return totals

    return run


def drop(tensor: torch.Tensor) -> None:
    """Free a parameter or buffer that only other stages use. Its name stays."""
    tensor.data = tensor.new_empty(0)
