"""What a run is about: the program as traced, on real tensors, or else its scaled-down twin."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.errors import RunError, TraceError
from hp_explore.graph.program import Value
from hp_explore.inference.steps import RankProgram
from hp_explore.targets import limits
from hp_explore.targets.reductions import is_inexact


@dataclass
class Subject:
    rank_program: RankProgram
    tensors: dict[Value, torch.Tensor]  # Every source, whole.
    notes: list[str] = field(default_factory=list)


def subject_of(
    rank_program: RankProgram,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    backward: bool,
    limit: int,
    seed: int,
) -> Subject:
    program = rank_program.program
    tensors = {value: _data(value) for value in program.sources}
    needed = limits.memory_needed(rank_program, backward)
    if needed > limit:
        raise RunError(
            f"Running {program.name} would take about {needed / 1e9:,.3g} GB, and the limit is "
            f"{limit / 1e9:,.3g} GB. Trace it with smaller sizes, or raise memory_limit."
        )
    return _with_values(Subject(rank_program, tensors), seed)


def _data(value: Value) -> torch.Tensor:
    data, kind = value.data, value.type
    assert data is not None
    if (tuple(data.shape), data.dtype) != (kind.shape, kind.dtype):
        raise TraceError(
            f"{value.name} is now {data.dtype}{list(data.shape)}, and was "
            f"{kind.dtype}{list(kind.shape)} when it was traced. Trace the model again."
        )
    return data


def _with_values(subject: Subject, seed: int) -> Subject:
    """Give random values to the sources on the meta device, which have none."""
    generator = torch.Generator().manual_seed(seed + 1)
    empty = [value for value, tensor in subject.tensors.items() if tensor.is_meta]
    for value in empty:
        shape, dtype = value.type.shape, value.type.dtype
        if not is_inexact(dtype):  # 0 and 1 are masks, and indices into nearly anything.
            data = torch.randint(2, shape, generator=generator).to(dtype)
        elif value.kind == "buffer":  # Such as a variance.
            data = torch.rand(shape, generator=generator, dtype=dtype) + 0.5
        else:
            data = torch.randn(shape, generator=generator, dtype=dtype)
            data *= max(shape[1:] or (1,)) ** -0.5 if value.kind == "param" and data.numel() else 1
        subject.tensors[value] = data
    if empty:
        names = ", ".join(value.name for value in empty[:3])
        more = f" and {len(empty) - 3} more" if len(empty) > 3 else ""
        subject.notes.append(
            f"Random values stand in for what is on the meta device: {names}{more}."
        )
    return subject
