"""One local call on each rank, held to the shape and dtype that its layouts promise."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from hp_explore.graph.arguments import call_op, guard_holds, observe
from hp_explore.graph.pytree import flat, substitute
from hp_explore.inference.steps import Compute, ShardedValue
from hp_explore.layout.split import Coordinates
from hp_explore.rules.per_rank import Extent, Positions
from hp_explore.targets.common.gpu import is_device_error
from hp_explore.targets.common.reductions import neutral
from hp_explore.targets.common.rng_replay import RngRecorder, seeded
from hp_explore.targets.job import Draw, Fault, Job, Mismatch
from hp_explore.targets.ranks import Shards, coordinates, local_shapes


def compute(
    step: Compute, operands: Sequence[Shards], places: Sequence[int], job: Job
) -> list[Shards]:
    """The shards of each result. What the ranks draw at random is added to the job."""
    if not step.results:
        if not job.in_float64:  # There Python would read other last places.
            _guard(step, operands, places)
        return []
    mesh = step.results[0].layout.mesh
    at, varies = coordinates(mesh), _varies(step)
    results: list[Shards] = [[None] * mesh.size for _ in step.results]
    sizes = [local_shapes(local.layout, local.value.type.shape) for local in step.results]
    drawn: list[list[torch.Tensor]] = [[] for _ in range(mesh.size)] if step.call.op.random else []
    for place in places:
        device, rank = job.devices[place], mesh.ranks[place]
        if step.idle and not all(extent.at(at[place]) for extent in step.idle):
            for shards, local, size in zip(results, step.results, sizes, strict=True):
                shards[place] = _nothing(step, local, size[place], device)
            continue
        tensors = [shards[place] for shards in operands]
        args, kwargs = step.local.args, step.local.kwargs
        if varies:
            own = functools.partial(_for_rank, at=at[place], device=device)
            args, kwargs = substitute((args, dict(kwargs)), own)
        try:
            if drawn:
                stream = (
                    job.seed,
                    len(job.draws),
                    *(axis.position(at[place]) for axis in step.split),
                )
                made, drawn[place] = _call_on_stream(step, tensors, device, args, kwargs, stream)
            else:
                made = _call(step, tensors, device, args, kwargs)
        except Exception as error:
            if is_device_error(error):
                raise
            why = f"raised {type(error).__name__}: {str(error).strip().rstrip('.'):.300}"
            raise _fault(step, f"the local {step.call.op.name}", why, rank) from error
        if len(made) != len(results):
            why = f"gave {len(made)} tensors, not {len(results)}"
            raise _fault(step, f"the local {step.call.op.name}", why, rank)
        for shards, local, size, tensor in zip(results, step.results, sizes, made, strict=True):
            fixed = int(local.ragged)  # A rank's number of routed rows is not promised.
            if tensor.shape[fixed:] != size[place][fixed:] or (
                tensor.dtype != local.value.type.dtype and not job.in_float64
            ):
                raise _malformed(step, local, tensor, size[place], rank)
            shards[place] = tensor
    job.draws.extend(Draw(step, list(shards)) for shards in itertools.zip_longest(*drawn))
    return results


def _call(
    step: Compute, tensors: list[Any], device: torch.device, args: Any, kwargs: Any
) -> list[torch.Tensor]:
    return call_op(step.call.op, tensors, device, fn=step.local.fn, args=args, kwargs=kwargs)


def _call_on_stream(
    step: Compute,
    tensors: list[Any],
    device: torch.device,
    args: Any,
    kwargs: Any,
    stream: tuple[int, ...],
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    seed = hash(stream) % (1 << 63)
    recorder = RngRecorder(device, seed)
    with seeded(device, seed + 1), recorder.watching():
        return _call(step, tensors, device, args, kwargs), recorder.drawn


def _varies(step: Compute) -> bool:
    leaves = flat((step.local.args, dict(step.local.kwargs)))
    return any(isinstance(leaf, Extent | Positions) for leaf in leaves)


def _for_rank(leaf: Any, at: Coordinates, device: torch.device) -> Any:
    if isinstance(leaf, Positions):
        return torch.tensor(leaf.at(at), dtype=torch.long, device=device)
    return leaf.at(at) if isinstance(leaf, Extent) else leaf


def _nothing(
    step: Compute, local: ShardedValue, size: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """An idle rank's result."""
    reductions = (kind for axis, kind in local.layout.partials if (axis, kind) not in step.passed)
    dtype = local.value.type.dtype
    return torch.full(size, neutral(next(reductions, None), dtype), dtype=dtype, device=device)


def _guard(step: Compute, operands: Sequence[Shards], places: Sequence[int]) -> None:
    for place in places:
        tensors: list[Any] = [shards[place] for shards in operands]
        if not guard_holds(step.call, tensors):
            seen, traced = observe(step.call.op, tensors), step.call.observed
            why = f"is {seen!r:.80}, and was {traced!r:.80} when traced"
            rank = step.operands[0].layout.mesh.ranks[place]
            raise _fault(step, "what Python reads", why, rank)


def _malformed(
    step: Compute, local: ShardedValue, tensor: torch.Tensor, size: tuple[int, ...], rank: int
) -> Fault:
    why = f"has shape {list(tensor.shape)} where {local.layout} gives {list(size)}"
    if tensor.shape == size:
        why = f"is {tensor.dtype}, not {local.value.type.dtype}"
    return _fault(step, local.value.name, why, rank)


def _fault(step: Compute, what: str, why: str, rank: int) -> Fault:
    return Fault(Mismatch(what, why, rank, step.recorded_call))
