"""Each gradient's layout and backward collectives, held against unsharded autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from tests.support.shards import assert_holds, seen_and_listed

TP, DP = hp.Mesh(tp=2), hp.Mesh(dp=2)


def randn(*shape, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_(grad)


def checked(callee, args, plan):
    """The backward collectives as (kind, module), once a run has shown them to be right."""
    sharded = hp.infer(hp.trace(callee, args), plan)
    run = sharded.run(backward=True)
    assert run.ok, run
    seen, listed = seen_and_listed(sharded, run)
    assert seen == listed
    return [(each.kind, each.module) for each in sharded.collectives if each.phase == "backward"]


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(4, 4, dtype=torch.float64) for _ in range(3))

    def forward(self, x):
        return self.q(x) * self.k(x) * self.v(x)


def test_a_column_parallel_input_has_its_gradient_reduced_once_for_all_its_users():
    plan = hp.Plan(TP, params={"*.weight": "[tp, _]", "*.bias": "[tp]"})
    assert checked(Projections(), (randn(3, 4),), plan) == [("all_reduce", "")]


def test_a_row_parallel_product_needs_no_backward_collective():
    plan = hp.Plan(TP, inputs=["[_, tp]", "[tp, _]"], outputs=["[_, _]"])
    assert checked(torch.matmul, (randn(3, 4), randn(4, 5)), plan) == []


def test_the_backward_of_a_gather_before_split_work_is_a_reduce_scatter():
    plan = hp.Plan(TP, inputs=["[tp, _]", "[_, tp]"], outputs=["[_, tp]"])
    assert checked(torch.matmul, (randn(4, 4), randn(4, 64)), plan) == [("reduce_scatter", "")]


def test_the_backward_of_a_gather_before_copied_work_is_a_slice():
    plan = hp.Plan(TP, inputs=["[tp, _]"], outputs=["[_, _]"])
    assert checked(torch.sin, (randn(4, 4),), plan) == []


def test_data_parallel_weights_have_their_gradients_summed_once_however_often_they_are_used():
    layer = nn.Linear(4, 4, bias=False, dtype=torch.float64)
    twice = nn.Sequential(layer, nn.Tanh(), layer)
    assert checked(twice, (randn(6, 4),), hp.Plan(DP, inputs=["[dp, _]"])) == [("all_reduce", "0")]


def test_a_replicated_norm_weight_on_split_heads_has_its_gradient_reduced():
    norm = nn.RMSNorm(4, dtype=torch.float64)
    assert checked(norm, (randn(3, 2, 4),), hp.Plan(TP, inputs=["[_, tp, _]"])) == [
        ("all_reduce", "")
    ]


def test_a_weight_stored_in_pieces_is_gathered_again_and_its_gradient_scattered():
    plan = hp.Plan(
        DP, inputs=["[dp, _]"], params={"weight": "[dp, _]"}, params_used={"weight": "[_, _]"}
    )
    layer = nn.Linear(4, 4, bias=False, dtype=torch.float64)
    assert checked(layer, (randn(6, 4),), plan) == [("all_gather", ""), ("reduce_scatter", "")]


@pytest.mark.parametrize("reduction", ["sum", "avg"])
def test_a_factor_of_a_partial_value_gets_a_gradient_with_the_same_partial_reduction(reduction):
    plan = hp.Plan(TP, inputs=[f"[_] {reduction}(tp)", "[_]"])
    assert checked(torch.mul, (randn(5), randn(5)), plan) == [("all_reduce", "")]


def test_a_finished_gradient_is_each_ranks_shard_of_the_unsharded_one():
    x, w = randn(5, 3), randn(3, 4)
    plan = hp.Plan(hp.Mesh(dp=2, tp=2), inputs=["[dp, _]", "[_, tp]"])
    sharded = hp.infer(hp.trace(lambda x, w: (x @ w).tanh().sum(), (x, w)), plan)
    run = sharded.run(backward=True)
    want = torch.autograd.grad((x @ w).tanh().sum(), (x, w))
    scale = run.fetch_grad("x")[0][0, 0] / want[0][0, 0]  # The loss gets a random gradient.
    for name, layout, gradient in zip("xw", sharded.inputs, want, strict=True):
        assert run.grad_layout(name) == layout
        assert_holds(run.fetch_grad(name), layout, gradient * scale)


def test_a_rank_with_an_empty_shard_adds_nothing_to_a_gradient():
    plan = hp.Plan(hp.Mesh(dp=4), inputs=["[dp, _]", None, None])
    args = randn(2, 3), randn(3), randn(3)
    assert checked(lambda x, w, b: F.layer_norm(x, (3,), w, b), args, plan)


class ClipsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


def test_partial_sums_are_added_up_before_a_users_backward_which_need_not_be_linear():
    plan = hp.Plan(TP, inputs=["[_, _]", "[_, tp]"])
    assert checked(lambda x, w: ClipsItsGradient.apply(x) @ w, (randn(3, 4), randn(4, 6)), plan)


def test_no_collective_is_listed_for_a_gradient_that_reaches_nothing():
    plan = hp.Plan(TP, outputs=["[tp]", None])

    def zeroed_and_unsharded(x):
        zeros = (x * 2).zero_()
        return zeros, zeros

    assert checked(zeroed_and_unsharded, (randn(4),), plan) == []


def test_a_value_that_all_users_slice_is_made_in_pieces():
    def add_positions(x):
        return x + torch.arange(6.0).expand(4, 6).cos()

    sharded = hp.infer(hp.trace(add_positions, (randn(4, 6),)), hp.Plan(DP, inputs=["[dp, _]"]))
    run = sharded.run(backward=True)
    assert run.ok and not sharded.collectives
    assert [shard.shape for shard in run.fetch(":cos")] == [(2, 6), (2, 6)]


def two_stages(*modules):
    plan = hp.Plan(hp.Mesh(pp=2), pipeline={"axis": "pp", "starts": ["1"]})
    return nn.Sequential(*modules).double(), (randn(6, 4),), plan


def test_stages_that_share_a_weight_add_up_its_gradient():
    first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    second.weight = first.weight
    assert checked(*two_stages(first, second)) == [("send", ""), ("all_reduce", "0")]


def test_running_statistics_stay_in_the_stage_that_keeps_them():
    model, args, plan = two_stages(nn.BatchNorm1d(4), nn.Linear(4, 4))
    sharded = hp.infer(hp.trace(model, args), plan)
    assert [each.phase for each in sharded.collectives] == ["forward", "backward"]
    assert sharded.run(backward=True).ok


def test_a_buffer_that_two_stages_write_is_refused():
    norm = nn.BatchNorm1d(4)
    model, args, plan = two_stages(norm, nn.Linear(4, 4), norm)
    with pytest.raises(hp.PlanError, match=r"stage 1 writes to 0\.\w+, which stages 0 and 1"):
        hp.infer(hp.trace(model, args), plan)


def test_an_input_that_a_pipeline_returns_gets_its_gradient_once():
    class Both(nn.Sequential):
        def forward(self, x):
            return super().forward(x), x

    model, args, plan = two_stages(nn.Linear(4, 4), nn.Linear(4, 4))
    assert checked(Both(*model), args, plan)
