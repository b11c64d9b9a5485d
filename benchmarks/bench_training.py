"""A training step of each exported file, beside hand-written code.

All ways train the same transformer from the same weights, in the same processes, in turns of
every order. Figures are medians.
"""

import copy
import datetime
import itertools
import json
import math
import os
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import Row, show
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hp_explore as hp

RANKS, LAYERS, HEAD, TOKENS = 2, 4, 32, 64
COLUMNS = ("attention.query", "attention.key", "attention.value", "up")
ROWS = ("attention.out", "down")


class Size(NamedTuple):
    width: int
    batch: int  # On a rank.
    rounds: int


# In the first, the host's time for each call is most of a step. The last has GPT-2's width.
SIZES = (Size(256, 4, 60), Size(256, 64, 20), Size(768, 16, 20))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def attend(self, x: torch.Tensor) -> torch.Tensor:
        projected = (layer(x) for layer in (self.query, self.key, self.value))
        q, k, v = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in projected)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(self.attend(x))


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.first_norm(x))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class CopyToRanks(torch.autograd.Function):
    """Megatron-LM's f."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        dist.all_reduce(total := grads[0].contiguous(), group=ctx.group)
        return total, None


class SumOverRanks(torch.autograd.Function):
    """Megatron-LM's g, in place."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grads[0], None


class MegatronLayer(Layer):
    group: dist.ProcessGroup

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attention.attend(CopyToRanks.apply(self.first_norm(x), self.group))
        x = x + self.summed(self.attention.out, heads)
        hidden = F.gelu(self.up(CopyToRanks.apply(self.second_norm(x), self.group)))
        return x + self.summed(self.down, hidden)

    def summed(self, layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        return SumOverRanks.apply(F.linear(x, layer.weight), self.group) + layer.bias


def build(size: Size) -> tuple[nn.Sequential, torch.Tensor]:
    torch.manual_seed(0)
    model = nn.Sequential(*(Layer(size.width) for _ in range(LAYERS)))
    return model, torch.randn(size.batch, TOKENS, size.width)


def by_hand(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    for layer in model:
        layer.__class__, layer.group = MegatronLayer, mesh.get_group("tp")
        sharded = [(f"{name}.{kind}", 0) for name in COLUMNS for kind in ("weight", "bias")]
        for name, dim in sharded + [(f"{name}.weight", 1) for name in ROWS]:
            param = layer.get_parameter(name)
            param.data = param.data.chunk(RANKS, dim)[mesh.get_local_rank("tp")].contiguous()
    for module in (*model, model) if "dp" in (mesh.mesh_dim_names or ()) else ():
        fully_shard(module, mesh=mesh["dp"])
    return model


def by_dtensor(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    styles = {name: ColwiseParallel() for name in COLUMNS} | {n: RowwiseParallel() for n in ROWS}
    for layer in model:
        parallelize_module(layer, mesh, styles)
    return model


def stepper(model: nn.Module, x: torch.Tensor, mesh: DeviceMesh) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        if "dp" in (mesh.mesh_dim_names or ()):  # The global loss, as `train_step` gives it.
            dist.all_reduce(loss := loss.detach() / mesh["dp"].size(), group=mesh.get_group("dp"))
        optimizer.step()
        return loss.item()

    return step


def by_train_step(file: dict[str, Any], model: nn.Module, x: torch.Tensor) -> Callable[[], float]:
    optimizer = file["sharded_optimizer"](model, torch.optim.SGD, lr=1e-3, foreach=False)

    def step() -> float:
        optimizer.zero_grad()
        loss = file["train_step"](model, {"input": x}, lambda y: y.square().mean())
        optimizer.step()
        return loss.item()

    return step


def work(rank: int, folder: Path, device: str, axes: dict[str, int], size: Size) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(minutes=5)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store, timeout, math.prod(axes.values()), rank)
    mesh = init_device_mesh(device, tuple(axes.values()), mesh_dim_names=tuple(axes))
    model, x = (each.to(device) for each in build(size))  # Each replica gets the same rows.
    file = runpy.run_path(str(folder / "parallel.py"))
    ours = file["parallelize"](copy.deepcopy(model), mesh)
    peers = [by_hand] if "dp" in axes else [by_hand, by_dtensor]
    steps = [by_train_step(file, ours, x) if "dp" in axes else stepper(ours, x, mesh)]
    steps += [stepper(way(copy.deepcopy(model), mesh), x, mesh) for way in peers]
    seconds: list[list[float]] = [[] for _ in steps]
    orders = itertools.cycle(itertools.permutations(zip(steps, seconds, strict=True)))
    for order in itertools.islice(orders, size.rounds):
        losses = []
        for step, taken in order:
            dist.barrier()
            start = time.perf_counter()
            losses.append(step())
            taken.append(time.perf_counter() - start)
        assert max(losses) - min(losses) < 1e-3 * max(losses), f"the ways differ: {losses}"
    if rank == 0:
        (folder / "seconds").write_text(json.dumps(list(map(statistics.median, seconds))))
    dist.destroy_process_group()


def timed(format: str, axes: dict[str, int], size: Size, **roles: Any) -> tuple[str, list[float]]:
    """The row's title, and the seconds of our step and of each peer's."""
    (model, x), mesh = build(size), hp.Mesh(**axes)
    program = hp.trace(model, (x.repeat(axes.get("dp", 1), 1, 1),))
    sharded = hp.infer(program, hp.preset(program, mesh, tensor="tp", **roles))
    device = "cuda" if torch.cuda.device_count() >= mesh.size else "cpu"
    with tempfile.TemporaryDirectory() as name:
        sharded.export((folder := Path(name)) / "parallel.py", format)
        torch.multiprocessing.spawn(work, (folder, device, axes, size), mesh.size)
        seconds = json.loads((folder / "seconds").read_text())
    sizes = ", ".join(f"{axis}={count}" for axis, count in axes.items())
    tokens = f"width {size.width}, {size.batch * TOKENS:,} tokens a rank"
    return f"A step of the `{format}` export, `{sizes}` on {device}, {tokens}", seconds


def rows() -> list[Row]:
    on_torch = [timed("torch", {"dp": 2, "tp": RANKS}, n, data="dp", zero=3) for n in SIZES]
    peer = "hand-written `fully_shard` and Megatron-style code"
    plain, (plain_ours, megatron, dtensor) = timed("python", {"tp": RANKS}, SIZES[0])
    return [
        *(Row(title, peer, *seconds, 1.05) for title, seconds in on_torch),
        Row(plain, "hand-written Megatron-style code", plain_ours, megatron, 1.05),
        Row("The same", "`parallelize_module`", plain_ours, dtensor, 1.0),
    ]


if __name__ == "__main__":
    show(rows())
