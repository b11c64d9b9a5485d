"""Other inputs, fetching values, and models that are too large to run."""

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.targets import runner
from hp_explore.targets.common import limits
from tests.support.models import llama3_program
from tests.support.runs import MLP, megatron
from tests.support.shards import assert_holds


def test_a_run_takes_other_inputs_by_position_or_name(mlp):
    x = torch.randn(6, 8)
    want = mlp.program.root.callee(x)
    for run in (mlp.run((x,)), mlp.run(x), mlp.run(kwargs={"x": x}, backward=True)):
        assert run.ok
        assert_holds(run.fetch(0), mlp.outputs[0], want)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(5, 2), 1), r"shape of x differs"),
        ((torch.ones(4, 2).double(), 1), r"dtype of x differs"),
        ((torch.ones(4, 2), 0), r"dim is 0, and was 1"),
        (([torch.ones(4, 2)], 1), r"x is a list of 1"),
        ((torch.ones(4, 2),), r"dim is missing"),
    ],
)
def test_other_inputs_must_be_like_the_traced_ones(args, message):
    program = hp.trace(lambda x, dim: x.sum(dim), (torch.ones(4, 2), 1))
    with pytest.raises(hp.TraceError, match=message):
        hp.infer(program, hp.Plan(hp.Mesh(a=2), ["[a, _]"])).run(args)


@pytest.mark.parametrize(
    ("function", "other", "message"),
    [
        (lambda x: x * 2 if x.sum() > 0 else x, -torch.ones(4), "Python read True"),
        (torch.nonzero, torch.zeros(4), "shapes"),
        (lambda x: torch.arange(9)[x.long()], torch.full((4,), 99.0), "fails on these inputs"),
    ],
)
def test_inputs_on_which_the_trace_does_not_hold_are_no_fault_of_the_plan(function, other, message):
    sharded = hp.infer(hp.trace(function, (torch.ones(4),)), hp.Plan(hp.Mesh(a=2), ["[a]"]))
    with pytest.raises(hp.TraceError, match=message):
        sharded.run((other,))


@pytest.mark.parametrize("bytes_kept", [0, 1 << 20])
def test_fetch_gives_any_intermediate_value_whether_or_not_it_was_kept(
    mlp, bytes_kept, monkeypatch
):
    monkeypatch.setattr(runner, "_MOST_BYTES_KEPT", bytes_kept)
    model, (x,) = mlp.program.root.callee, mlp.program.example[0]
    run = mlp.run()
    assert str(run.layout("act:silu")) == "[_, tp]"
    assert_holds(run.fetch("act:silu"), run.layout("act:silu"), model.act(model.up(x)))
    assert_holds(run.fetch("down.weight"), mlp.params["down.weight"], model.down.weight)


def test_fetch_gives_none_on_the_ranks_of_other_stages():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(6, 4)
    plan = hp.Plan(hp.Mesh(pp=2, dp=2), ["[dp, _]"], pipeline={"axis": "pp", "starts": ["1"]})
    run = hp.infer(hp.trace(model, (x,)), plan).run(backward=True, device="cpu")
    torch.testing.assert_close(run.fetch("0:linear"), [*model[0](x).chunk(2), None, None])
    torch.testing.assert_close(run.fetch(0), [None, None, *model(x).chunk(2)])
    assert [shard is None for shard in run.fetch_grad("1.bias")] == [True, True, False, False]


def test_what_is_fetched_is_a_copy(mlp):
    run = mlp.run()
    first, second = run.fetch(0)
    first.zero_()
    assert second.any() and run.fetch(0)[0].any()


def test_fetch_refuses_what_this_run_does_not_have(mlp):
    run, other = mlp.run(), megatron(MLP(), torch.randn(6, 8), hp.Mesh(tp=2))
    for key, message in [
        (other.program.calls[0].results[0], "belongs to another program"),
        ("act:sliu", "Did you mean 'act:silu'"),
        (1, "There is no output 1"),
        (None, "Fetch an output's index"),
    ]:
        with pytest.raises(hp.RunError, match=message):
            run.fetch(key)
    with pytest.raises(hp.RunError, match="backward=True"):
        run.fetch_grad("up.weight")
    with pytest.raises(hp.RunError, match="x has no gradient"):
        mlp.run(backward=True).fetch_grad("x")


def test_a_model_too_large_to_run_is_checked_scaled_down_and_the_result_says_so():
    program = llama3_program("8b", layers=4)
    plan = hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp")
    run = hp.infer(program, plan).run(backward=True)
    assert run.ok and run.is_twin
    assert run.summary.startswith("On a scaled-down model") and "At full size" in run.notes[0]
    assert str(run.layout("model.layers.0.mlp.up_proj.weight")) == "[tp, _]"


def test_a_run_past_the_memory_limit_is_refused_before_anything_is_allocated():
    huge = torch.empty(1 << 22, 1 << 22, device="meta")
    sharded = hp.infer(hp.trace(torch.sin, (huge,)), hp.Plan(hp.Mesh(a=2), ["[a, _]"]))
    with pytest.raises(
        hp.RunError, match=r"would take about [\d.]+ TB.*could not take your inputs"
    ):
        sharded.run((huge,))
    with pytest.raises(hp.RunError, match=r"the limit is 1 B\. Even its scaled-down model"):
        sharded.run(memory_limit=1)


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job_1/step_0", "slurm/job_1/memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job_1", "memory/slurm/job_1/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_a_container_or_a_job_counts(mlp, tmp_path, monkeypatch, own, file):
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "cgroup")
    limits.OWN_CGROUPS.write_text(f"{own}\n")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("max\n")
    assert mlp.run().ok
    (tmp_path / file).write_text("1000000\n")
    with pytest.raises(hp.RunError, match="the limit is 0 B"):
        mlp.run()


@pytest.mark.parametrize(("ranks", "target"), [(2048, "local"), (65, "distributed")])
def test_too_many_ranks_are_refused(ranks, target):
    sharded = hp.infer(hp.trace(torch.sin, (torch.ones(4),)), hp.Plan(hp.Mesh(a=ranks)))
    with pytest.raises(hp.RunError, match="the limit is"):
        sharded.run(target=target)
