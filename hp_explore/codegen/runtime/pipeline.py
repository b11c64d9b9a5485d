"""Pipeline stages: one microbatch by plain sends, or many on `torch.distributed.pipelining`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.autograd import redistribute
from hp_explore.codegen.runtime.forward_helpers import tensors_in
from hp_explore.codegen.runtime.gradients import Many
from hp_explore.codegen.runtime.install import STORED, found, stored_as
from hp_explore.codegen.runtime.mesh import MESH, Group, issue
from hp_explore.codegen.runtime.transport import as_bytes
from hp_explore.codegen.runtime.value_checks import require

TensorMeta = tuple[tuple[int, ...], torch.dtype, bool]  # The last: whether a gradient returns.
SCHEDULED: contextvars.ContextVar[Any] = contextvars.ContextVar("received", default=None)


@contextlib.contextmanager
def scheduled(stage: int | None, received: Sequence[torch.Tensor] = ()) -> Iterator[None]:
    """A call of the model runs this stage alone. For None, it gives what crosses each border."""
    token = SCHEDULED.set((stage, received))
    try:
        yield
    finally:
        SCHEDULED.reset(token)


def send_all(tensors: Sequence[torch.Tensor], axis: str, step: int) -> None:
    group = MESH.groups[axis]
    for x in tensors:
        issue("send", group, dist.send, as_bytes(x), group_dst=group.ranks[group.position + step])


def receive_all(metas: Sequence[TensorMeta], axis: str, step: int) -> list[torch.Tensor]:
    group = MESH.groups[axis]
    got = [torch.empty(shape, dtype=dtype, device=MESH.device) for shape, dtype, _ in metas]
    for x in got:
        source = group.ranks[group.position + step]
        issue("recv", group, dist.recv, as_bytes(x.detach()), group_src=source)
    return got


class ToNextStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: str, metas: Sequence[TensorMeta], *tensors: torch.Tensor) -> Any:
        ctx.axis, ctx.metas, ctx.anchors = axis, metas, len(tensors) - len(metas)
        send_all(tensors[: len(metas)], axis, 1)
        return torch.zeros((), device=MESH.device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        got = iter(receive_all([each for each in ctx.metas if each[2]], ctx.axis, 1))
        grads = [next(got) if each[2] else None for each in ctx.metas]
        return None, None, *grads, *[None] * ctx.anchors


class FromPreviousStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: str, metas: Sequence[TensorMeta], *anchors: torch.Tensor) -> Any:
        ctx.axis, ctx.metas, ctx.anchors = axis, metas, len(anchors)
        got = receive_all(metas, axis, -1)
        ctx.mark_non_differentiable(*(x for x, p in zip(got, metas, strict=True) if not p[2]))
        return tuple(got)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        send_all([g for g, each in zip(grads, ctx.metas, strict=True) if each[2]], ctx.axis, -1)
        return None, None, *[None] * ctx.anchors


class Anchored(torch.autograd.Function):
    """Leads backward on to `anchors`, for which other stages may wait, whichever branch ran."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *anchors: torch.Tensor) -> torch.Tensor:
        ctx.anchors = len(anchors)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return *grads, *[None] * ctx.anchors


def shared_weights(model: Any = None) -> list[torch.Tensor]:
    """The parameters whose gradients this stage sums with others."""
    buckets = getattr(model.parallel_plan.engine, "buckets", []) if model is not None else []
    return [param for bucket in buckets if bucket.joins_stages for param in bucket.params]


def run_stage(
    stages: Sequence[Callable[..., Any]],
    borders: Sequence[Sequence[TensorMeta]],
    axis: str,
    traced: dict[str, Any],
    /,
    *model: torch.nn.Module,
    **inputs: Any,
) -> Any:
    """Runs this rank's stage. All but the last return a scalar to call `backward()` on."""
    if SCHEDULED.get() is not None:
        stage, received = SCHEDULED.get()
        if stage is None:
            return borders, torch.zeros((), requires_grad=True, device=MESH.device).clone()
        return stages[stage](*model, received, **inputs)
    if len(stages) > MESH.shape[axis]:
        raise ValueError("A rank has several stages, which only train_step can run.")
    stage = MESH.here[axis]
    for name, want in traced.items():  # The sent tensors have the traced sizes.
        require(name, inputs[name], want, {})
    metas = borders[stage - 1] if stage else ()
    # Sends hang on these in the autograd graph, so that backward has them, and has them first.
    anchors = [torch.zeros((), requires_grad=True), *tensors_in(inputs), *shared_weights(*model)]
    received = FromPreviousStage.apply(axis, metas, *anchors) if metas else ()
    made = stages[stage](*model, received, **inputs)
    if stage == len(borders):
        return made
    return ToNextStage.apply(axis, borders[stage], *made, *anchors)


class Stage(torch.nn.Module):
    """A stage as `PipelineStage` calls it: received tensors by position, inputs by keyword."""

    def __init__(self, model: Any, number: int, last: int) -> None:
        super().__init__()
        self.model, self.number, self.last = model, number, last

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """With ZeRO's pieces, whose gradients a schedule must scale too."""
        yield from super().parameters(recurse)
        yield from self.model.parallel_plan.engine.pieces.values()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_deferred = self.model.parallel_plan.engine.deferred or not torch.is_grad_enabled()
        if shared_weights(self.model) and not is_deferred:
            raise RuntimeError(
                "Stages share a weight, so its gradient can be summed only after all "
                "microbatches. Put schedule.step(...) inside `with accumulating(model):`."
            )
        with scheduled(self.number, args if self.number else ()):
            made = tensors_in(self.model(*() if self.number else args, **kwargs))
        if self.number == self.last:  # A schedule concatenates its microbatches' results.
            made = [torch.atleast_1d(x) for x in made]
        return made[0].contiguous() if len(made) == 1 else tuple(x.contiguous() for x in made)


def stage_process_group(axis: str) -> Any:
    if (group := MESH.groups[axis]).ranks != sorted(group.ranks):
        raise ValueError(f"torch.distributed.pipelining needs ranks that ascend along {axis}.")
    return group.process_group


def torch_stage(model: torch.nn.Module, axis: str) -> Any:
    from torch.distributed.pipelining import PipelineStage

    number, count = MESH.here[axis], MESH.shape[axis]
    stage = Stage(model, number, count - 1)
    return PipelineStage(stage, number, count, MESH.device, group=stage_process_group(axis))


def stage_group(axis: str, stages: tuple[int, ...]) -> Group:
    """The group of some pipeline stages. Every rank first asks for it in `parallelize`."""
    name = axis if len(stages) == MESH.shape[axis] else f"{axis}{list(stages)}"
    if name not in MESH.groups:
        MESH.groups[name] = MESH.join(axis, only=stages)
    return MESH.groups[name]


def among_stages(axis: str, stages: tuple[int, ...]) -> Many:
    """A hop that sums the gradients of a weight that several stages use."""
    group = stage_group(axis, stages)

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        totals = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        for total in totals:
            issue("all_reduce", group, dist.all_reduce, total)
        return totals

    return run


def sum_gradient_of_stages(x: torch.Tensor, axis: str, stages: tuple[int, ...]) -> torch.Tensor:
    """Sums an input's gradient over stages. Under a schedule, each keeps its own part."""
    if MESH.here[axis] not in stages or SCHEDULED.get() is not None:
        return x
    total = among_stages(axis, stages)
    return redistribute(x, backward=[lambda grad: total([grad])[0]])


def on_stages(model: Any, names: list[str], axis: str, stages: tuple[int, ...]) -> None:
    """Frees these parameters and buffers on the ranks of other stages. Their names stay."""
    is_here, share = MESH.here[axis] in stages, len(stages) / MESH.shape[axis]
    for name, tensor in zip(names, found(model, names), strict=True):
        STORED[name] = stored_as(name, tensor)._replace(is_here=is_here, share_of_stages=share)
        if not is_here:
            tensor.requires_grad_(False).data = tensor.new_empty(0)
