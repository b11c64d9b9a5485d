"""Random streams: the replicas of a tensor draw the same numbers, and its shards their own."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hp_explore.codegen.runtime.mesh import MESH


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    devices = [] if MESH.device.type == "cpu" else [MESH.device]
    with torch.random.fork_rng(devices, device_type=MESH.device.type if devices else "cuda"):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.get_device_module(MESH.device).manual_seed(seed)
        yield


def next_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))


def with_common_stream(forward: Callable[..., Any], device_mesh: DeviceMesh, stage: int = 0) -> Any:
    """`forward` with the same random stream on all ranks, which the first rank's seed decides."""
    seed = torch.tensor(next_seed(), device=MESH.device)
    for name in MESH.shape:
        group = device_mesh.get_group(name)
        dist.broadcast(seed, dist.get_global_rank(group, 0), group=group)
    seeds = torch.Generator().manual_seed(int(seed) + stage)

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with seeded(next_seed(seeds)):
            return forward(*args, **kwargs)

    return call


def own_stream(axes: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with one random stream for each position on `axes`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        # Drawn from the common stream, so that recomputing a checkpoint repeats it.
        with seeded(next_seed() + MESH.position(axes, MESH.here)):
            return function(*args, **kwargs)

    return call
