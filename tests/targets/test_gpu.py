"""Runs on GPUs: on fake ones everywhere, and on real ones where there are any."""

import gc
import os

import pytest
import torch

import hp_explore as hp
from hp_explore.targets.common import limits
from hp_explore.targets.ranks import assign_devices
from tests.support import fuzz
from tests.support.fake_cuda import FakeCuda
from tests.support.models import tiny, tiny_program
from tests.support.random_plans import plan_of
from tests.support.runs import MLP, megatron

GPU = torch.device("cuda", 0)


def test_the_fake_gpus_refuse_to_mix_devices(cuda):
    with cuda:
        x = torch.ones(2).to(GPU)
        for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
            with pytest.raises(RuntimeError, match="on one device"):
                x + other


def test_ranks_are_dealt_over_the_gpus_and_the_run_says_so(cuda):
    sharded = megatron(MLP(), torch.randn(6, 8), hp.Mesh(tp=4))
    with cuda:
        run = sharded.run(backward=True)
        for shards in (run.fetch(0), run.fetch("act:silu"), run.fetch_grad("up.weight")):
            assert [shard.device.index for shard in shards] == [0, 1, 2, 0]
        assert run.ok and run.device == "cuda:0, cuda:1, cuda:2"
        assert sharded.run(device="cuda:1").device == "cuda:1"
    assert run.peak_memory >= 2 * (8 * 8 * 4 * 2)  # Two ranks' shards of two weights.
    assert all(timing.seconds > 0 for timing in run.timings)


@pytest.mark.parametrize(
    ("family", "mesh", "roles"),
    [
        ("llama", {"dp": 2, "tp": 2}, {"data": "dp", "tensor": "tp", "zero": 3, "sequence": True}),
        ("gpt2", {"pp": 2, "cp": 2}, {"pipeline": "pp", "context": "cp"}),
        ("mixtral", {"ep": 2}, {"expert": "ep"}),
    ],
)
def test_a_model_leaves_nothing_on_the_wrong_device(family, mesh, roles, monkeypatch):
    program = tiny_program(family)
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(**mesh), **roles))
    with FakeCuda(monkeypatch, 3):
        run = sharded.run(backward=True)
    assert run.ok, run


def test_random_programs_leave_nothing_on_the_wrong_device(monkeypatch):
    ran = 0
    for seed in range(40):
        case = fuzz.random_case(seed, 6)
        if fuzz.check(case) == "right":
            program = fuzz.traced(case.source)
            sharded = hp.infer(program, plan_of(program, case.mesh, case.pins))
            with monkeypatch.context() as patch, FakeCuda(patch, 3):
                run = sharded.run(backward=True)
            assert run.ok, f"seed {seed}: {run}"
            ran += 1
    assert ran > 30


def test_a_model_that_is_on_a_gpu_has_its_unsharded_answer_computed_there(cuda):
    sharded = megatron(MLP(dropout=0.5), torch.randn(6, 8), hp.Mesh(tp=2))
    cuda.put([value.data for value in sharded.program.sources], torch.device("cuda", 2))
    with cuda:
        assert sharded.run(backward=True).ok
    assert cuda.calls["linear"] == {"cuda:0", "cuda:1", "cuda:2"}


def test_weights_on_meta_get_their_values_beside_inputs_on_a_gpu(cuda):
    with torch.device("meta"):
        model = MLP()
    sharded = megatron(model, torch.randn(6, 8), hp.Mesh(tp=2))
    with cuda:
        assert sharded.run((torch.randn(6, 8).to(GPU),), backward=True).ok


def test_a_busy_gpu_is_left_out_and_does_not_shrink_the_limit_for_all(cuda):
    sharded = megatron(MLP(), torch.randn(6, 8), hp.Mesh(tp=4))
    for free in (100, None):
        cuda.free[torch.device("cuda", 1)] = free
        with cuda:
            run = sharded.run()
        assert run.ok and not run.is_twin and run.device == "cuda:0, cuda:2"
    with cuda, pytest.raises(hp.RunError, match="busy or unavailable"):
        sharded.run(device="cuda:1")


def test_sizing_a_run_on_workers_counts_their_contexts_and_makes_none(cuda):
    _, alone = limits.room_for(1, None, [GPU], on_workers=True)
    assert alone.bytes > 1e6 and not cuda.contexts
    with cuda:
        held = torch.ones(2).to(GPU)
    cuda.free[cuda.device_of(held)] = 1e9
    assert limits.room_for(1, None, [GPU] * 4, on_workers=False)[1].bytes >= 0.8e9
    assert limits.room_for(1, None, [GPU] * 4, on_workers=True)[1].bytes == 0


@pytest.mark.parametrize(
    ("chosen", "variables", "index"),
    [(2, {}, 2), (2, {"LOCAL_RANK": "1"}, 2), (0, {"SLURM_LOCALID": "1"}, 1), (0, {}, 0)],
)
def test_in_a_job_a_process_keeps_to_its_own_gpu(cuda, monkeypatch, chosen, variables, index):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(os, "environ", variables)
    cuda.current = chosen
    assert assign_devices(hp.Mesh(dp=2), None) == [torch.device("cuda", index)] * 2


def test_out_of_memory_is_a_message_and_frees_what_the_run_took(cuda, mlp):
    cuda.capacity = 2500
    with cuda, pytest.raises(hp.RunError, match=r"ran out of memory \(CUDA out of memory\)"):
        mlp.run(backward=True, device="cuda:0")
    assert cuda.peaks[GPU] > 2500 and cuda.allocated(GPU) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["local", "distributed", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_target_runs_on_real_gpus(target, dtype):
    sharded = megatron(MLP(64).to(dtype), torch.randn(6, 64, dtype=dtype), hp.Mesh(tp=2))
    run = sharded.run(target=target, backward=True)
    assert run.ok and "cuda:0" in run.device and run.peak_memory > 0
    assert all(timing.seconds >= 0 for timing in run.timings)
    if target != "local":
        assert ("nccl" if torch.cuda.device_count() >= 2 else "gloo") in run.device


@pytest.mark.gpu
def test_a_model_on_a_real_gpu_runs_with_dropout():
    model, inputs = tiny("gpt2")
    program = hp.trace(
        model.cuda().train(), (), {k: v.cuda() for k, v in inputs.items() if torch.is_tensor(v)}
    )
    plan = hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp")
    assert hp.infer(program, plan).run(backward=True).ok


@pytest.mark.gpu
def test_running_out_of_real_gpu_memory_frees_what_the_run_took():
    side = int(torch.cuda.mem_get_info(GPU)[1] ** 0.5)
    vector = torch.empty(side, device="meta")
    sharded = hp.infer(
        hp.trace(torch.outer, (vector, vector)), hp.Plan(hp.Mesh(a=2), ["[a]", "[_]"])
    )
    gc.collect()
    before = torch.cuda.memory_allocated(GPU)
    with pytest.raises(hp.RunError, match="ran out of memory"):
        sharded.run(device=GPU, memory_limit=1e18)
    assert torch.cuda.memory_allocated(GPU) == before
