"""A plain tensor with its place in the unsharded one, for `torch.distributed.checkpoint`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from hp_explore.codegen.runtime.install import FIRST_NAMES, STORED
from hp_explore.codegen.runtime.mesh import MESH, held


class LocalShard(torch.Tensor):
    """It has the unsharded shape. `blocks` has views of this rank's data, by their offsets."""

    shard: torch.Tensor
    blocks: dict[torch.Size, torch.Tensor]

    @staticmethod
    def __new__(cls, shard: torch.Tensor, shape: Any, splits: Any) -> Any:
        made = shard.detach().new_empty(()).expand(shape).as_subclass(cls)
        made.shard, made.blocks = shard.detach(), {}
        runs = [held(size, split, MESH.here) for size, split in zip(shape, splits, strict=True)]
        starts = [itertools.accumulate(map(len, each), initial=0) for each in runs]
        for block in itertools.product(*map(zip, runs, starts)):
            place = tuple(slice(start, start + len(run)) for run, start in block)
            made.blocks[torch.Size(run.start for run, _ in block)] = made.shard[place]
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__get__", "size", "dim", "numel", "element_size", "is_pinned"):
            raise TypeError(
                f"{func.__name__} cannot take a rank's shard for the whole tensor. Pass the state "
                "to dcp.save or dcp.load, or take this rank's data with to_local()."
            )
        return super().__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a shard of {list(self.shard.shape)}, of a tensor of {list(self.shape)}>"

    def to_local(self) -> torch.Tensor:
        return self.shard

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(at, block.shape) for at, block in self.blocks.items()]

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        kind = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, kind, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self.blocks[index.offset]


def described_shard(name: str, tensor: Any, splits: Sequence[str] = ()) -> Any:
    """What `Engine.described` gives for a plain tensor. `splits` replace the stored ones."""
    name = FIRST_NAMES.get(name, name)
    if name not in STORED or not isinstance(tensor, torch.Tensor):
        return tensor
    if (stored := STORED[name]).is_partial:
        raise ValueError(f"{name} is stored as a partial sum, which no checkpoint can hold.")
    if not stored.is_here:
        return None
    splits = splits or stored.splits
    return LocalShard(tensor, stored.whole, splits) if {*splits} - {"_"} else tensor
