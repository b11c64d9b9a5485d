"""Between a whole tensor and its shards, outside any run: dealing inputs, reading results."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from hp_explore.layout import Layout
from hp_explore.layout.layout import reduction_runs
from hp_explore.targets.common.reductions import combine, operands_of
from hp_explore.targets.ranks import Box, Shards, boxes, coordinates, groups, put, take


def deal(
    whole: torch.Tensor, layout: Layout, places: Sequence[int], generator: torch.Generator
) -> Shards:
    """Copies of the parts of `whole` for `places`, on the CPU. Equal shards share memory."""
    operands: dict[tuple[int, ...], torch.Tensor] = {(): whole.detach().cpu()}
    # Like reductions are dealt as one, so that they come out exact in any order.
    for reduction, axes in reversed(reduction_runs(layout.partials)):
        positions = list(itertools.product(*(range(axis.size) for axis in axes)))
        operands = {
            (*inner, *outer): operand
            for outer, tensor in operands.items()
            for inner, operand in zip(
                positions, operands_of(tensor, reduction, len(positions), generator), strict=True
            )
        }
    held, at = boxes(layout, tuple(whole.shape)), coordinates(layout.mesh)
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


def finished(shards: Shards, layout: Layout) -> Iterator[tuple[int, torch.Tensor]]:
    """Each rank's part of the true tensor: what it holds, once pending reductions are done.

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
    """The whole tensor, on the CPU. Of several copies, it takes the first."""
    parts = list(finished(shards, layout))
    whole = torch.zeros(shape, dtype=parts[0][1].dtype)
    for place, part in reversed(parts):
        put(whole, boxes(layout, shape)[place], part)
    return whole
