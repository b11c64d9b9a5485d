"""A global batch as this rank's shard of it, and that as microbatches."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hp_explore.codegen.runtime.autograd import redistribute
from hp_explore.codegen.runtime.mesh import MESH, own_positions
from hp_explore.codegen.runtime.training.engine import reduced
from hp_explore.codegen.runtime.training.settings import (
    BATCH_DIMS,
    BATCH_SPLIT,
    DROPS_FULL_MASK,
    INPUT_SPLITS,
    PAD_TO,
)


def axes_in(*splits: str) -> list[str]:
    terms = [term for split in splits for term in re.split("[*()]", split)]
    if parts := [term for term in terms if re.search("[/%]", term)]:
        raise ValueError(f"train_step needs whole axes here, and the plan has {parts[0]}.")
    return [term for term in terms if term in MESH.shape]


def each_tensor(value: Any, change: Callable[[str, torch.Tensor], Any], name: str = "") -> Any:
    """`value` with `change(name, tensor)` for each tensor. A name is a path, as in `pair.0`."""
    if isinstance(value, Mapping):
        return {k: each_tensor(v, change, f"{name}.{k}".lstrip(".")) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [each_tensor(v, change, f"{name}.{k}") for k, v in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return change(name, value) if isinstance(value, torch.Tensor) else value


def rows_of(batch: Mapping[str, Any]) -> int:
    sizes: dict[str, int] = {}
    each_tensor(batch, lambda n, x: n in BATCH_DIMS and sizes.setdefault(n, x.size(BATCH_DIMS[n])))
    if BATCH_DIMS and not sizes:
        raise ValueError(f"A batch is a dict of the model's arguments, such as {[*BATCH_DIMS]}.")
    return max(sizes.values(), default=1)


def batch_dim(name: str, x: torch.Tensor, rows: int) -> int | None:
    """The dimension with the batch. A tensor that was not traced has it first, or not at all."""
    dim = BATCH_DIMS.get(name) if name in INPUT_SPLITS else 0
    return dim if dim is not None and x.shape[dim : dim + 1] == (rows,) else None


def splits_of(name: str, x: torch.Tensor, rows: int) -> dict[int, str]:
    splits = dict(enumerate(INPUT_SPLITS.get(name, (BATCH_SPLIT,))))
    if batch_dim(name, x, rows) is None and (name in BATCH_DIMS or name not in INPUT_SPLITS):
        del splits[BATCH_DIMS.get(name, 0)]  # It is broadcast along the batch.
    return {dim: split for dim, split in splits.items() if split != "_"}


def with_padding(batch: dict[str, Any]) -> dict[str, Any]:
    """A language model's batch in sizes that the plan can shard. No label is added."""
    rows, tokens = batch["labels"].shape
    more_rows, more_tokens = (
        max(-rows % PAD_TO[0], PAD_TO[1] - rows),
        max(-tokens % PAD_TO[2], PAD_TO[3] - tokens),
    )

    def pad(name: str, x: torch.Tensor) -> torch.Tensor:
        if more_tokens and x.shape[1:] == (tokens,):
            fill = -100 if name.endswith("labels") else 0
            x = torch.nn.functional.pad(x, (0, more_tokens), value=fill)
        if more_rows and x.shape[:1] == (rows,):
            extra = x[:1].expand(more_rows, *x.shape[1:])
            x = torch.cat([x, torch.full_like(extra, -100) if name.endswith("labels") else extra])
        return x

    return each_tensor(batch, pad)


def shard_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """This rank's shards of a global batch, which is a dict of the model's arguments."""
    batch = dict(batch)
    mask = batch.get("attention_mask") if DROPS_FULL_MASK and "position_ids" not in batch else None
    if mask is not None and mask.dim() == 2 and mask.all():
        del batch["attention_mask"]
    batch = with_padding(batch) if PAD_TO and "labels" in batch else batch
    rows = rows_of(batch)

    def own(name: str, x: torch.Tensor) -> torch.Tensor:
        for dim, split in splits_of(name, x, rows).items():
            x = x.index_select(dim, own_positions(x.size(dim), split).to(x.device))
        return x.to(MESH.device)

    return each_tensor(batch, own)


def microbatch(batch: Mapping[str, Any], index: int, count: int) -> dict[str, Any]:
    rows = rows_of(batch)

    def part(name: str, x: torch.Tensor) -> torch.Tensor:
        dim = batch_dim(name, x, rows)
        return x if dim is None else x.tensor_split(count, dim)[index]

    return each_tensor(batch, part)


def gathered(x: torch.Tensor, splits: Mapping[int, str]) -> torch.Tensor:
    """`x` with these dimensions unsharded. Its gradient is the same on all of their ranks."""
    for dim, split in splits.items():
        if axes := axes_in(split):
            shape = list(x.shape)
            shape[dim] = size = int(reduced(torch.tensor(shape[dim]), axes))
            x = x.new_zeros(shape).index_copy(dim, own_positions(size, split), x)
            x = summed(x, axes)
    return x


def summed(x: torch.Tensor, axes: list[str]) -> torch.Tensor:
    """The sum over these axes, for a result that all of their ranks go on to use alike."""
    return redistribute(x, lambda part: reduced(part, axes)) if axes else x
