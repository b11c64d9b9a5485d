"""Splitting an unsharded tensor into shards, and assembling shards into one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from hp_explore.layout import Layout
from hp_explore.layout.layout import reduction_runs
from hp_explore.targets.common.reductions import combine, random_partials
from hp_explore.targets.ranks import Box, Shards, boxes, coordinates, groups, put, take


def shard_tensor(
    tensor: torch.Tensor, layout: Layout, places: Sequence[int], generator: torch.Generator
) -> Shards:
    """The shards of `tensor` for `places`, cloned on the CPU. Equal shards share memory."""
    operands: dict[tuple[int, ...], torch.Tensor] = {(): tensor.detach().cpu()}
    # Reductions of one kind are split together, so that they come out exact in any order.
    for reduction, axes in reversed(reduction_runs(layout.partials)):
        positions = list(itertools.product(*(range(axis.size) for axis in axes)))
        operands = {
            (*inner, *outer): operand
            for outer, part in operands.items()
            for inner, operand in zip(
                positions, random_partials(part, reduction, len(positions), generator), strict=True
            )
        }
    held, at = boxes(layout, tuple(tensor.shape)), coordinates(layout.mesh)
    shards: Shards = [None] * layout.mesh.size
    made: dict[tuple[tuple[int, ...], Box], torch.Tensor] = {}
    for place in places:
        operand = tuple([axis.position(at[place]) for axis, _ in layout.partials])
        key = (operand, held[place])
        if key not in made:
            made[key] = take(operands[operand], held[place]).clone()
        shards[place] = made[key].detach()
    return shards


def on_devices(shards: Shards, devices: Sequence[torch.device]) -> Shards:
    """Each shard on its rank's device, where equal ones still share memory."""
    moved: dict[tuple[int, torch.Size, torch.device], torch.Tensor] = {}

    def move(shard: torch.Tensor, device: torch.device) -> torch.Tensor:
        key = (shard.data_ptr(), shard.shape, device)
        if key not in moved:
            moved[key] = shard.to(device)
        return moved[key].detach()

    pairs = zip(shards, devices, strict=True)
    return [None if shard is None else move(shard, device) for shard, device in pairs]


def reduced_parts(shards: Shards, layout: Layout) -> Iterator[tuple[int, torch.Tensor]]:
    """Each rank's part of the unsharded tensor, once its partial reductions are carried out.

    Ranks that reduce together give one part, under the place of the first.
    """
    # The reduction that applies first goes last, so that its operands stand side by side.
    axes = tuple(axis for axis, _ in reversed(layout.partials))
    for group in groups(layout.mesh, axes):
        parts = [shard.detach() for place in group if (shard := shards[place]) is not None]
        if not parts:
            continue
        for axis, reduction in layout.partials:
            starts = range(0, len(parts), axis.size)
            parts = [combine(parts[start : start + axis.size], reduction) for start in starts]
        yield group[0], parts[0]


def assemble(shards: Shards, layout: Layout, shape: tuple[int, ...]) -> torch.Tensor:
    """The unsharded tensor, on the CPU. Of several replicas, it takes the first."""
    parts = list(reduced_parts(shards, layout))
    tensor = torch.zeros(shape, dtype=parts[0][1].dtype)
    for place, part in reversed(parts):
        put(tensor, boxes(layout, shape)[place], part)
    return tensor


def roots_and_seeds(pairs: Iterable[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    """The arguments for autograd, from pairs of an output and its gradient. Either may be None."""
    given = [(x, seed) for x, seed in pairs if x is not None and seed is not None]
    kept = [(x, seed) for x, seed in given if x.requires_grad]
    return [x for x, _ in kept], [seed.to(x.device) for x, seed in kept]
