"""Inference of a model, beside DTensor's forward on meta tensors and a fake process group.

DTensor's first forward runs the model's Python, so our figure beside it includes the trace. Neither
includes building the model.
"""

import gc
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import torch
from measure import Row, in_new_process, show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing._internal.distributed.fake_pg import FakeStore

import hp_explore as hp

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.models import llama3

COLUMNS, ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj")
BATCH, TOKENS = 8, 128


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def megatron(dp: int, tp: int) -> hp.Plan:
    params = {f"*.{name}.weight": "[tp, _]" for name in COLUMNS}
    params |= {f"*.{name}.weight": "[_, tp]" for name in ROWS}
    return hp.Plan(hp.Mesh(dp=dp, tp=tp), inputs=["[dp, _]"], params=params)


def traced(layers: int | None = None, batch: int = BATCH) -> hp.Program:
    """A new program, of which the engine has nothing cached."""
    return hp.trace(llama3("8b", layers), batch=batch, tokens=TOKENS)


def first(program: hp.Program, plan: hp.Plan) -> float:
    return seconds(lambda: hp.infer(program, plan).collectives)


def dtensor() -> Callable[[], object]:
    """Its forward, with the same weights split in the same way."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=32)
    mesh = init_device_mesh("cpu", (4, 8), mesh_dim_names=("dp", "tp"))
    model = llama3("8b")
    for name, weight in list(model.named_parameters()):
        owner, _, leaf = name.rpartition(".")
        on_tp = Shard(0) if owner.endswith(COLUMNS) else Shard(1)
        on_tp = on_tp if owner.endswith(COLUMNS + ROWS) else Replicate()
        shard = distribute_tensor(weight.detach(), mesh, [Replicate(), on_tp], src_data_rank=None)
        setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(shard))
    ids = torch.zeros(BATCH // 4, TOKENS, dtype=torch.long, device="meta")
    ids = DTensor.from_local(ids, mesh, [Shard(0), Replicate()], run_check=False)
    # Given a mask, the model reads no value of a meta tensor to make its own.
    mask = torch.zeros(1, 1, TOKENS, TOKENS, dtype=torch.bfloat16, device="meta")

    def forward() -> None:
        with implicit_replication():
            model(input_ids=ids, attention_mask=mask, use_cache=False)

    return forward


def peak_megabytes(program: hp.Program, plan: hp.Plan) -> float:
    tracemalloc.start()
    hp.infer(program, plan).cost()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def warm_up() -> None:
    hp.infer(hp.trace(torch.neg, (torch.ones(1),)), hp.Plan(hp.Mesh(x=1))).cost()  # The imports.
    hp.trace(llama3("8b", 1), batch=1, tokens=2)  # What transformers imports late, for both.


def first_calls() -> tuple[float, float]:
    """Ours and DTensor's. Each is first only once in a process."""
    warm_up()
    model, plan, forward = llama3("8b"), megatron(4, 8), dtensor()
    ours = seconds(lambda: hp.infer(hp.trace(model, batch=BATCH, tokens=TOKENS), plan).collectives)
    return ours, seconds(forward)


def rows() -> list[Row]:
    pairs = [in_new_process(first_calls) for _ in range(5)]
    cold, their_first = map(statistics.median, zip(*pairs, strict=True))
    warm_up()

    def new(layers: int, mesh: tuple[int, int], batch: int) -> float:
        # Another batch each time gives shapes that no cache has seen.
        return min(first(traced(layers, batch * n), megatron(*mesh)) for n in (3, 5, 7))

    few, many = new(32, (2, 4), 4096), new(32, (2048, 8), 2048)
    short, long = new(8, (4, 8), 16), new(80, (4, 8), 32)
    small, large = (peak_megabytes(traced(layers), megatron(4, 8)) for layers in (8, 80))
    work = "Trace and first inference of Llama 3 8B, `dp=4, tp=8`, with backward"
    return [
        Row(work, "DTensor's first forward", cold, their_first, 1 / 15),
        Row("First inference on 16,384 devices", "ours on 8", many, few, 1.5),
        Row("First inference of 80 layers", "ours of 8", long, short, 10),
        Row("Its peak memory, with cost", "ours of 8", large, small, 10, "MB"),
    ]


if __name__ == "__main__":
    show(rows())
