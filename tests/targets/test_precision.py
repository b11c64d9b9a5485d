"""A plan's precision: inference and runs on casts of the parameters and inputs."""

import copy

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.targets.local import autograd


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def sharded(model, x, precision="bf16", **options):
    program = hp.trace(model, (x,))
    plan = hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp", **options)
    return hp.infer(program, plan.replace(precision=precision))


@pytest.mark.parametrize("zero", [1, 3])
def test_a_run_computes_what_the_cast_model_does(zero):
    model, x = mlp(), torch.randn(4, 8)
    made = sharded(model, torch.zeros(4, 8), zero=zero, microbatches=2)
    run = made.run((x,), backward=True)
    assert run.ok, run
    want = copy.deepcopy(model).bfloat16()(x.bfloat16())
    assert {shard.dtype for shard in run.fetch(0)} == {want.dtype}
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert made.program.params["0.weight"].type.dtype == torch.float32


def test_a_lost_reduction_fails_in_16_bits_too(monkeypatch):
    perform = autograd.perform
    monkeypatch.setattr(
        autograd, "perform", lambda hop, x, shape: x if hop.reduction else perform(hop, x, shape)
    )
    assert not sharded(mlp(), torch.randn(4, 8)).run(backward=True).ok


def test_weights_gradients_are_reduced_in_the_reduce_dtype(monkeypatch):
    perform, seen = autograd.perform, set()

    def noting(hop, shards, shape):
        seen.add((str(hop.axes[0]) if hop.axes else "", hop.kind, shards[0].dtype))
        return perform(hop, shards, shape)

    monkeypatch.setattr(autograd, "perform", noting)
    sharded(mlp(), torch.randn(4, 8), zero=3).run(backward=True)
    assert {("dp", "reduce_scatter", torch.float32), ("dp", "all_gather", torch.bfloat16)} <= seen


def test_buffers_keep_their_dtype_and_the_traced_mode_holds():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.drop = nn.Linear(8, 8), nn.Dropout()
            self.register_buffer("shift", torch.ones(8))

        def forward(self, x):
            return self.drop(self.linear(x)) + self.shift

    model = Shifted().eval()
    program = hp.trace(model, (torch.randn(4, 8),))
    model.train()
    made = hp.infer(program, hp.Plan(hp.Mesh(dp=2), ["[dp, _]"], precision="bf16"))
    assert model.training
    model.eval()
    run = made.run()
    assert run.ok and not any("random" in note for note in run.notes), run
    assert (run.fetch("linear.weight")[0].dtype, run.fetch(0)[0].dtype) == (
        torch.bfloat16,
        torch.float32,
    )


def test_a_model_that_changed_since_its_trace_is_refused():
    model = mlp()
    program = hp.trace(model, (torch.randn(4, 8),))
    model[0].requires_grad_(False)
    with pytest.raises(hp.PlanError, match="has changed since"):
        hp.infer(program, hp.Plan(hp.Mesh(dp=2), precision="bf16"))


def test_a_scaled_down_model_keeps_the_precision_and_fp8_gets_a_note():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
    run = sharded(model, torch.randn(4, 512), "fp8").run(backward=True, memory_limit=2e6)
    assert run.ok and run.is_twin, run
    assert run.fetch(0)[0].dtype == torch.bfloat16 and model[0].weight.is_meta
    assert any("fp8 is for estimates only" in note for note in run.notes)


def test_zero_1_sends_what_data_parallelism_does_and_keeps_the_entire_gradient():
    program, mesh = hp.trace(mlp(), (torch.randn(4, 8),)), hp.Mesh(dp=4)
    plain, zero = (hp.infer(program, hp.preset(program, mesh, data="dp", zero=z)) for z in (0, 1))
    assert {(c.kind, c.of_gradient) for c in zero.collectives} == {
        ("reduce_scatter", True),
        ("all_gather", False),
    }
    assert sum(c.bytes for c in zero.collectives) == sum(c.bytes for c in plain.collectives)
    runs = [each.run(backward=True) for each in (plain, zero)]
    assert runs[1].ok
    torch.testing.assert_close(*(run.fetch_grad("0.weight") for run in runs))
