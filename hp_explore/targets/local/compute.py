"""One local call on each rank, checked against the shapes and dtypes that the plan gives."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hp_explore.graph.arguments import call_op, guard_holds, observe
from hp_explore.graph.pytree import flat, substitute
from hp_explore.graph.wording import value_words
from hp_explore.inference.steps import Compute, ShardedValue
from hp_explore.layout.split import Coordinates
from hp_explore.rules.per_rank import Extent, Pieces, Positions
from hp_explore.targets.common.compare import shape_words
from hp_explore.targets.common.gpu import is_device_error
from hp_explore.targets.common.reductions import neutral
from hp_explore.targets.common.rng_replay import RngRecorder, seeded
from hp_explore.targets.job import Draw, Fault, Job, Mismatch
from hp_explore.targets.ranks import Shards, coordinates, local_shapes


def compute(
    step: Compute, operands: Sequence[Shards], places: Sequence[int], job: Job
) -> list[Shards]:
    """The shards of each result. The ranks' random numbers are added to the job."""
    if not step.results:
        if not job.in_float64:  # In float64 Python would read slightly different numbers.
            _guard(step, operands, places)
        return []
    op, mesh = step.call.op, step.results[0].layout.mesh
    at, given = coordinates(mesh), (step.local.args, dict(step.local.kwargs))
    varies = any(isinstance(leaf, Extent | Pieces | Positions) for leaf in flat(given))
    results: list[Shards] = [[None] * mesh.size for _ in step.results]
    sizes = [local_shapes(local.layout, local.value.type.shape) for local in step.results]
    drawn: list[list[torch.Tensor]] = [[] for _ in range(mesh.size)] if op.random else []
    for place in places:
        device, rank = job.devices[place], mesh.ranks[place]
        if step.idle and not all(extent.at(at[place]) for extent in step.idle):
            for shards, local, size in zip(results, step.results, sizes, strict=True):
                shards[place] = _neutral(step, local, size[place], device)
            continue
        tensors: list[Any] = [shards[place] for shards in operands]
        own = functools.partial(_for_rank, at=at[place], device=device)
        args, kwargs = substitute(given, own) if varies else given
        rng = _own_stream(step, job, place, drawn) if drawn else contextlib.nullcontext()
        try:
            with rng:
                made = call_op(op, tensors, device, fn=step.local.fn, args=args, kwargs=kwargs)
        except Exception as error:
            if is_device_error(error):
                raise
            why = f"raised {type(error).__name__}: {str(error).strip().rstrip('.'):.300}"
            raise _fault(step, f"the local {op.name}", why, rank) from error
        if len(made) != len(results):
            why = f"gave {len(made)} tensors, not {len(results)}"
            raise _fault(step, f"the local {op.name}", why, rank)
        for shards, local, size, tensor in zip(results, step.results, sizes, made, strict=True):
            fixed = int(local.ragged)  # A rank's number of routed rows depends on the data.
            if tensor.shape[fixed:] != local.value.shape_like(tensor.shape, size[place])[fixed:]:
                why = shape_words(tensor, local.layout, size[place])
                raise _fault(step, value_words(local.value), why, rank)
            if tensor.dtype != local.value.type.dtype and not job.in_float64:
                why = f"is {tensor.dtype}, not {local.value.type.dtype}"
                raise _fault(step, value_words(local.value), why, rank)
            shards[place] = tensor
    job.draws.extend(Draw(step, list(shards)) for shards in itertools.zip_longest(*drawn))
    return results


@contextlib.contextmanager
def _own_stream(step: Compute, job: Job, place: int, drawn: list[Any]) -> Iterator[None]:
    """Seed the random numbers by shard, so that replicas agree, and record them in `drawn`."""
    at, device = coordinates(step.results[0].layout.mesh)[place], job.devices[place]
    seed = hash((job.seed, len(job.draws), *(axis.position(at) for axis in step.split))) % (1 << 63)
    recorder = RngRecorder(device, seed)
    drawn[place] = recorder.drawn
    with seeded(device, seed + 1), recorder.watching():
        yield


def _for_rank(leaf: Any, at: Coordinates, device: torch.device) -> Any:
    if isinstance(leaf, Positions):
        return torch.tensor(leaf.at(at), dtype=torch.long, device=device)
    return leaf.at(at) if isinstance(leaf, Extent | Pieces) else leaf


def _neutral(
    step: Compute, local: ShardedValue, size: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """The result of a rank that has no work: the neutral element of its partial reduction."""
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
            raise _fault(step, "the value that Python reads", why, rank)


def _fault(step: Compute, what: str, why: str, rank: int) -> Fault:
    return Fault(Mismatch(what, why, rank, step.recorded_call))
