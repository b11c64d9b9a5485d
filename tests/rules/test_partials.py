"""A reduction stays partial exactly where the mathematics allows, and random draws respect it."""

import pytest
import torch
import torch.nn.functional as F

import hp_explore as hp
from tests.support.calls import free, leaf, moves, rand

ALL = "sum avg max min prod"
PASSES = {
    "transpose": (lambda x: x.T, ALL),
    "lookup": (lambda x: x[[2, 0, 0]], ALL),
    "widening cast": (lambda x: x.to(torch.complex128), "sum avg prod"),
    "narrowing cast": (lambda x: x.float(), "max min"),
    "cast to integers": (lambda x: x.long(), ""),
    "scaling": (lambda x: x * 3, "sum avg max min"),
    "negative scaling": (lambda x: x / -3, "sum avg"),
    "adding a number": (lambda x: x + 1, "avg max min"),
    "dividing a number": (lambda x: 1 / x, ""),
    "rounded division": (lambda x: x.div(2, rounding_mode="floor"), ""),
    "relu": (torch.relu, "max min"),
    "abs": (torch.abs, ""),
    "padding with 0": (lambda x: F.pad(x, (1, 1)), ALL),
    "padding with 1": (lambda x: F.pad(x, (1, 1), value=1), "avg max min prod"),
    "padding with a mask's number": (lambda x: F.pad(x, (1, 1), value=-1.7e308), "max min"),
    "sum": (lambda x: x.sum(0), "sum avg"),
    "amax": (lambda x: x.amax(0), "max"),
    "cumprod": (lambda x: x.cumprod(0), "prod"),
    "fft": (torch.fft.rfft, "sum avg"),
}


@pytest.mark.parametrize("reduction", ALL.split())
@pytest.mark.parametrize("name", PASSES)
def test_a_reduction_passes_exactly_where_it_commutes_with_the_call(name, reduction):
    fn, passing = PASSES[name]
    collectives = moves(fn, (rand(3, 4),), [f"[_, _] {reduction}(tp)"], tp=2)
    assert len(collectives) == (0 if reduction in passing.split() else 1)


def test_a_product_takes_one_partial_sum_for_each_axis():
    args = (leaf(3), leaf(3))
    assert moves(torch.mul, args, ["[_] sum(tp)"] * 2) == ["all_reduce"]
    assert free(torch.mul, args, ["[_] sum(dp)", "[_] sum(tp)"], dp=2, tp=2) == "[_] sum(dp, tp)"


def test_a_replicated_operand_is_added_to_a_partial_sum_once():
    assert free(torch.add, (leaf(3), leaf(3)), ["[_] sum(tp)", "[_]"]) == "[_] sum(tp)"


def test_a_maximum_is_finished_before_relu_if_a_gradient_is_needed():
    assert moves(torch.relu, (leaf(3),), ["[_] max(tp)"]) == ["all_reduce"]


def test_a_sum_of_maxima_is_not_a_maximum_of_sums():
    assert moves(torch.sum, (rand(8),), ["[dp] max(tp)"], dp=2, tp=2) == ["all_reduce"]


def test_an_average_of_integers_is_rounded_so_no_sum_passes():
    image = torch.randint(9, (1, 1, 4, 4))
    assert moves(F.avg_pool2d, (image, 2), ["[_, _, _, _] sum(tp)"]) == ["all_reduce"]


@pytest.mark.parametrize(("fn", "left"), [(torch.any, "max"), (torch.all, "min")])
def test_truth_values_reduce_by_max_and_min(fn, left):
    assert free(fn, (torch.tensor([True, False, True]),), ["[tp]"]) == f"[] {left}(tp)"


def run_dropout(layout, fn=F.dropout):
    program = hp.trace(fn, (torch.ones(4, 4, 64, requires_grad=True),))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(dp=2, tp=2), inputs=[layout]))
    run = sharded.run(backward=True)
    assert run.ok, run.summary
    return sharded, run


def test_under_dropout_copies_stay_equal_and_shards_draw_their_own_masks():
    _, run = run_dropout("[dp, _, _]")
    first, replica, second, _ = run.fetch(0)
    assert torch.equal(first, replica) and not torch.equal(first, second)
    assert any("random numbers" in note for note in run.notes)


def test_the_terms_of_a_partial_sum_are_dropped_by_one_mask():
    sharded, run = run_dropout("[dp, _, _] sum(tp)")
    assert str(sharded.outputs[0]) == "[dp, _, _] sum(tp)"
    assert torch.equal(run.fetch(0)[0] == 0, run.fetch(0)[1] == 0)


def test_a_channel_is_dropped_as_a_whole():
    sharded, run = run_dropout("[_, _, tp]", F.dropout1d)
    assert not sharded.outputs[0].dims[2]
    assert all(torch.equal(shard.amax(2), shard.amin(2)) for shard in run.fetch(0))
