"""Training runs through exported files on gloo workers, and the same runs in one process."""

import contextlib
import random
import sys
import types
from dataclasses import dataclass, field

import torch
import torch._dynamo  # DTensor imports it on first use, which would be once on every rank.
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import hp_explore as hp
from hp_explore.exporters import export_text
from hp_explore.sharded import rank_program_of

VOCABULARY, WIDTH, HEAD, MAX_NORM = 23, 16, 4, 0.5


class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        sizes = [3 * WIDTH] if fused else [WIDTH] * 3
        self.qkv = nn.ModuleDict({f"to_{n}": nn.Linear(WIDTH, x) for n, x in enumerate(sizes)})
        self.out = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.first(x)
        parts = [layer(normed) for layer in self.qkv.values()]
        parts = parts if parts[1:] else parts[0].chunk(3, -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class TinyLm(nn.Module):
    def __init__(self, fused, tied):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(fused) for _ in range(4))
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x * self.scale).flatten(0, 1), labels.flatten())


def text_of(model, example, mesh, format, **roles):
    program = model if isinstance(model, hp.Program) else hp.trace(model, (), example)
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(**mesh), **roles))
    return export_text(rank_program_of(sharded), format)


@contextlib.contextmanager
def imported(text, mesh):
    """The exported file as a module, and its device mesh."""
    file = sys.modules["exported"] = types.ModuleType("exported")
    exec(compile(text, "exported.py", "exec"), vars(file))
    yield file, init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh))


def built_on_meta(file, device_mesh, build, init=None):
    with torch.device("meta"):
        model = build()
    model = file.parallelize(model, device_mesh)
    file.materialize(model, init)
    return model


def whole_state(file, model, like, folder):
    """The unsharded model's state, by way of a checkpoint."""
    dcp.save(file.state_dict(model), checkpoint_id=folder)
    state = {name: torch.empty_like(x) for name, x in like.state_dict().items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


OPTIMIZERS = {
    "adamw": (torch.optim.AdamW, {"lr": 1e-2, "eps": 1e-3}),
    "momentum": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 1e-3, "eps": 1e-3, "centered": True}),
    "nadam": (torch.optim.NAdam, {"lr": 1e-2, "eps": 1e-3}),
}
_MESHES = (
    {"data": 4},
    {"tensor": 4},
    {"data": 2, "tensor": 2},
    {"tensor": 2, "data": 2},
    {"replicate": 2, "data": 2},
    {"data": 2, "context": 2},
    {"pipeline": 2, "data": 2},
    {"pipeline": 2, "tensor": 2},
    {"data": 2, "pipeline": 2},
    {"pipeline": 4},
)


def random_plan(draw):
    mesh = draw.choice(_MESHES)
    roles = {name: name for name in mesh} | {"microbatches": draw.choice([1, 2, 4])}
    if "data" in mesh:
        roles["zero"] = 3 if "replicate" in mesh else draw.randrange(4)
    if "tensor" in mesh:
        roles["sequence"] = draw.random() < 0.5
    if "context" in mesh:
        roles["attention"] = draw.choice(["ulysses", "ring"])
    if "pipeline" in mesh:
        schedules = ["gpipe", "1f1b", "zero_bubble"] + ["interleaved"] * (mesh["pipeline"] == 2)
        roles |= {"schedule": draw.choice(schedules), "microbatches": draw.choice([2, 4])}
    return mesh, roles | {"recompute": draw.choice([None, "layers", "attention"])}


@dataclass
class RandomRun:
    """Two steps under one plan, a checkpoint, and two more under another, in either format."""

    seed: int
    legs: list = field(default_factory=list)

    def __post_init__(self):
        draw = random.Random(self.seed)
        self.model = {"fused": draw.random() < 0.5, "tied": draw.random() < 0.5}
        self.optimizer, self.accumulates = draw.choice([*OPTIMIZERS]), draw.choice([1, 1, 2])
        program = hp.trace(self.build(), (), self.batches(0)[0])
        for _ in range(2):
            (mesh, roles), format = random_plan(draw), draw.choice(["torch", "torch", "python"])
            self.legs.append((mesh, roles, format, text_of(program, None, mesh, format, **roles)))

    def __repr__(self):
        legs = [leg[:3] for leg in self.legs]
        return f"{self.seed}: {self.model}, {self.optimizer} × {self.accumulates}, {legs}"

    def build(self):
        torch.manual_seed(self.seed)
        return TinyLm(**self.model).double()

    def batches(self, step):
        """Sizes and label counts differ, and some rows have no label."""
        generator = torch.Generator().manual_seed(step)
        rows, tokens = [(16, 8), (32, 16), (16, 24), (16, 8)][step]
        ids = torch.randint(VOCABULARY, (self.accumulates, rows, tokens), generator=generator)
        kept = torch.arange(tokens) < torch.randint(tokens, (rows, 1), generator=generator)
        kept[::4] &= step != 3
        return [{"ids": x, "labels": x.roll(1, 1).where(kept, -100)} for x in ids]

    def alone(self):
        model, history = self.build(), []
        kind, options = OPTIMIZERS[self.optimizer]
        optimizer = kind(model.parameters(), **options)
        for step in range(4):
            for batch in self.batches(step):
                (loss := model(**batch)).backward()
                history.append(loss.item())
            history.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
            optimizer.step()
            optimizer.zero_grad()
        return history, model.state_dict()

    def on_rank(self, folder, rank):
        history, (kind, options) = [], OPTIMIZERS[self.optimizer]
        for leg, (mesh, _, _, text) in enumerate(self.legs):
            with imported(text, mesh) as (file, device_mesh):
                model = built_on_meta(file, device_mesh, self.build)
                optimizer = file.sharded_optimizer(model, kind, **options)
                if leg:
                    dcp.load(state := file.state_dict(model, optimizer), checkpoint_id=folder / "0")
                    file.load_state_dict(model, state, optimizer)
                else:
                    file.load_state_dict(model, self.build().state_dict())
                for step in (2 * leg, 2 * leg + 1):
                    for batch in self.batches(step):
                        history.append(float(file.train_step(model, file.shard_inputs(batch))))
                    history.append(float(file.clip_grad_norm_(model, MAX_NORM)))
                    optimizer.step()
                    (model if step % 2 else optimizer).zero_grad()
                dcp.save(file.state_dict(model, optimizer), checkpoint_id=folder / str(leg))
        return history, whole_state(file, model, self.build(), folder / "end")

    def judge(self, results):
        history, state = self.alone()
        for got in results:
            torch.testing.assert_close(
                got[0], history, rtol=1e-5, atol=0, msg=lambda x: f"{self}\n{x}"
            )
            torch.testing.assert_close(
                got[1], state, rtol=0, atol=1e-7, msg=lambda x: f"{self}\n{x}"
            )


if __name__ == "__main__":  # python -m tests.support.training FIRST LAST
    import functools
    import tempfile
    from pathlib import Path

    from tests.support.gloo import on_workers, succeeded
    from tests.support.training import RandomRun

    runs, failed = [RandomRun(seed) for seed in range(*map(int, sys.argv[1:]))], 0
    with tempfile.TemporaryDirectory() as name:
        jobs = {x.seed: functools.partial(x.on_rank, Path(name, str(x.seed))) for x in runs}
        results = on_workers(4, jobs)
    for run in runs:
        try:
            run.judge(succeeded(results[run.seed]))
        except AssertionError as error:
            failed += 1
            print(run, str(error)[-1200:], sep="\n")
    print(f"{len(runs) - failed} of {len(runs)} runs follow one process")
    sys.exit(bool(failed))
