"""The local target does each rank's own work, and leaves the user's things as they were."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.layout import REDUCTIONS
from hp_explore.targets.common.shards import shard_tensor
from tests.support.runs import MLP, megatron
from tests.support.shards import assert_holds, seen_and_listed, true_part


def test_each_rank_holds_the_product_of_its_own_shards():
    a, b = torch.randn(4, 6), torch.randn(6, 5)
    plan = hp.Plan(hp.Mesh(tp=2), inputs=["[_, tp]", "[tp, _]"])
    run = hp.infer(hp.trace(torch.matmul, (a, b)), plan).run(device="cpu")
    assert run.ok and run.device == "cpu" and run.peak_memory is None
    assert run.summary.startswith("2 ranks match the unsharded result on cpu")
    torch.testing.assert_close(run.fetch(0), [a[:, :3] @ b[:3], a[:, 3:] @ b[3:]])


def test_row_parallel_bias_is_added_once(mlp):
    model, (x,) = mlp.program.root.callee, mlp.program.example[0]
    torch.testing.assert_close(mlp.run(device="cpu").fetch(0), [model(x)] * 2)


def test_a_pending_input_is_dealt_as_unequal_summands_of_mixed_sign():
    x = torch.rand(50) + 1
    plan = hp.Plan(hp.Mesh(tp=3), inputs=["[_] sum(tp)"])
    parts = torch.stack(hp.infer(hp.trace(torch.neg, (x,)), plan).run().fetch("input"))
    assert torch.equal(parts.sum(0), x)
    assert (parts.amin(0) < 0).all() and (parts.amax(0) > 0).all()
    assert (parts != parts.roll(1, 0)).all()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int32])
def test_dealt_operands_reduce_to_exactly_the_tensor(reduction, dtype):
    whole, layout = (torch.randn(40) * 9).to(dtype), hp.Mesh(a=4).layout(f"[_] {reduction}(a)")
    shards = shard_tensor(whole, layout, range(4), torch.Generator().manual_seed(0))
    assert not all(torch.equal(shard, whole) for shard in shards)
    assert torch.equal(true_part([shard.double() for shard in shards], layout, 0), whole.double())


def test_a_sum_over_two_axes_is_exact_whichever_is_reduced_first():
    whole, layout = torch.randn(200), hp.Mesh(a=3, b=2).layout("[_] sum(a, b)")
    grid = torch.stack(shard_tensor(whole, layout, range(6), torch.Generator())).view(3, 2, -1)
    assert torch.equal(grid.sum(0).sum(0), whole) and torch.equal(grid.sum(1).sum(0), whole)


def test_a_run_changes_neither_the_model_nor_its_inputs_nor_the_random_state():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(6, 4)
    sharded = hp.infer(hp.trace(model, (x,)), hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"]))
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert sharded.run((x,), backward=True).ok
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_modes_do_not_reach_a_run(mlp, mode):
    want = mlp.run(backward=True).fetch_grad("up.weight")
    with mode():
        run = mlp.run(backward=True)
    assert run.ok
    torch.testing.assert_close(run.fetch_grad("up.weight"), want, rtol=0, atol=0)


def test_a_backward_run_says_when_there_is_no_gradient():
    sharded = hp.infer(hp.trace(torch.sin, (torch.randn(4),)), hp.Plan(hp.Mesh(a=2), ["[a]"]))
    run = sharded.run(backward=True)
    assert run.ok and "gradient" not in run.summary and "none was compared" in run.notes[0]


def test_every_listed_collective_is_performed_and_timed_beside_its_estimate():
    sharded = megatron(MLP(), torch.randn(6, 8, requires_grad=True), hp.Mesh(dp=2, tp=2))
    run = sharded.run(backward=True)
    seen, listed = seen_and_listed(sharded, run)
    assert seen == listed and len(listed) == 3
    profile, cost = run.profile("a100"), sharded.cost("a100")
    sent = [row for row in profile.rows if row.axes]
    assert all(row.seconds > 0 for row in profile.rows)
    assert sum(row.estimate for row in sent) == pytest.approx(
        sum(event.seconds for event in cost.timeline() if event.collective)
    )
    assert [row.module for row in profile.rows if row.name == "linear"] == ["up", "down"]
    assert "all_reduce over tp" in str(profile) and "estimated for a100" in str(profile)


def test_progress_rises_and_what_it_raises_cancels_the_run(mlp):
    fractions = []
    mlp.run(backward=True, progress=lambda fraction, text: fractions.append(fraction))
    assert fractions == sorted(fractions) and fractions[-1] == 1 and len(fractions) > 3

    def cancel(fraction, text):
        if text == "down":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mlp.run(progress=cancel)
    assert mlp.run().ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "A run's device is"),
        ({"device": "cuda:99"}, "Cannot run on cuda:99"),
        ({"seed": -1}, "seed is a whole number"),
        ({"memory_limit": "8GB"}, "memory_limit is a number of bytes"),
        ({"target": "distibuted"}, "Did you mean 'distributed'"),
        ({"timeout": 3}, "takes no options, but got timeout"),
        ({"target": "distributed", "timeot": 3}, "Did you mean 'timeout'"),
        ({"target": "distributed", "timeout": "long"}, "timeout is a number"),
    ],
)
def test_a_bad_option_is_named(mlp, options, message):
    with pytest.raises(hp.RunError, match=message):
        mlp.run(**options)


def dropped(layout, **options):
    plan = hp.Plan(hp.Mesh(dp=2, tp=2), inputs=[layout])
    x = torch.ones(2, 256, requires_grad=True)
    return hp.infer(hp.trace(F.dropout, (x,)), plan).run(backward=True, **options)


@pytest.mark.parametrize("target", ["local", "distributed"])
def test_under_dropout_copies_stay_equal_and_shards_get_different_streams(target):
    run = dropped("[dp, _]", target=target)
    first, its_copy, second, its_other_copy = run.fetch(0)
    assert run.ok and "given the random numbers that the ranks drew" in run.notes[0]
    assert torch.equal(first, its_copy) and torch.equal(second, its_other_copy)
    assert 0.3 < (first != second).float().mean() < 0.7


def test_the_seed_decides_the_random_numbers():
    masks = [dropped("[dp, tp]", seed=seed).fetch(0)[0] for seed in (1, 1, 2)]
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])


def test_dropout_inside_attention_is_replayed_with_its_gradients():
    q = torch.randn(2, 4, 6, 8, requires_grad=True)
    program = hp.trace(lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), (q,))
    run = hp.infer(program, hp.Plan(hp.Mesh(dp=2, tp=2), ["[dp, tp, _, _]"])).run(backward=True)
    assert run.ok and "given the random numbers" in run.notes[0]


def test_a_run_says_that_it_did_not_compare_draws_that_depend_on_data():
    program = hp.trace(torch.bernoulli, (torch.rand(4, 6),))
    run = hp.infer(program, hp.Plan(hp.Mesh(dp=2), ["[dp, _]"])).run()
    assert run.ok and "their distribution was not compared" in run.notes[-1]


def test_weights_on_meta_get_random_values_and_the_run_says_so():
    with torch.device("meta"):
        model = MLP()
    run = megatron(model, torch.randn(6, 8), hp.Mesh(tp=2)).run(backward=True)
    assert run.ok and not run.is_twin and "meta device: up.weight" in run.notes[0]
    assert model.up.weight.is_meta
    weights = [torch.cat(run.fetch(name)) for name in ("up.weight", "up.bias")]
    want = F.linear(run.fetch("x")[0], *weights)
    assert_holds(run.fetch("up:linear"), run.layout("up:linear"), want)
