"""A right plan passes in every dtype; a wrong one is caught, at the call where it goes wrong."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.inference.steps import Move
from hp_explore.sharded import rank_program_of
from hp_explore.targets.compare import difference
from tests.support.models import tiny
from tests.support.runs import MLP, megatron

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def language_model(family, dtype):
    model, inputs = tiny(family)
    program = hp.trace(model.to(dtype), (), inputs)
    return hp.infer(program, hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp"))


def moves(sharded):
    return [step for step in rank_program_of(sharded).steps if isinstance(step, Move)]


def forget_a_backward_all_reduce(sharded):
    [move for move in moves(sharded) if move.backward and not move.forward][-1].backward = ()


def forget_a_weights_all_reduce(sharded):
    sources = rank_program_of(sharded).sources.values()
    next(s for s in sources if s.reduction and s.local.value.type.ndim == 1).reduction = ()


def add_a_bias_on_every_rank(sharded):
    next(
        move for move in moves(sharded) if move.forward[0:1] and move.target.layout.pending
    ).forward = ()


def average_where_a_sum_is_due(sharded):
    move = [move for move in moves(sharded) if move.source.layout.pending][-1]
    move.forward = tuple(dataclasses.replace(hop, reduction="avg") for hop in move.forward)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_right_plan_passes_in_every_dtype(family, dtype, device):
    run = language_model(family, dtype).run(backward=True, device=device)
    assert run.ok, run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    "fault",
    [
        forget_a_backward_all_reduce,
        forget_a_weights_all_reduce,
        add_a_bias_on_every_rank,
        average_where_a_sum_is_due,
    ],
)
def test_one_wrong_step_in_a_model_is_caught_in_every_dtype(fault, dtype, device):
    sharded = language_model("gpt2", dtype)
    fault(sharded)
    run = sharded.run(backward=True, device=device)
    assert not run.ok and not any("Rounding alone" in note for note in run.notes), run


def centred(x):
    return x - x.mean(-1, keepdim=True)


class Centre(nn.Module):
    def forward(self, x):
        return centred(x)


@pytest.fixture
def wrong_rule():
    hp.register_rule(centred, "i j -> i j")
    yield
    hp.register_rule(centred, None)


def test_a_mismatch_names_the_first_call_that_diverges(wrong_rule):
    model = MLP()
    model.act = Centre()
    run = megatron(model, torch.randn(6, 8), hp.Mesh(tp=2)).run()
    assert not run.ok and run.max_error > 0.01
    assert run.mismatch.call.op.name.endswith("centred") and run.mismatch.module == "act"
    assert run.mismatch.place == f"{__file__}:{Centre.forward.__code__.co_firstlineno + 1}"
    assert "The first call that diverges is" in run.summary
    assert run.fetch("up:linear")[0].shape == (6, 16)


def test_a_wrong_operator_is_reported_once(wrong_rule):
    plan = hp.Plan(hp.Mesh(a=2), ["[_, a]"])
    run = hp.infer(hp.trace(centred, (torch.randn(4, 6),)), plan).run()
    assert not run.ok and run.mismatch.call and not run.notes


def test_a_wrong_gradient_names_the_call_at_which_backward_diverges():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), MLP())
    params = {"2.up.weight": "[tp, _]", "2.up.bias": "[tp]", "2.down.weight": "[_, tp]"}
    plan = hp.Plan(hp.Mesh(tp=2), outputs=["[_, _]"], params=params)
    sharded = hp.infer(hp.trace(model, (torch.randn(6, 8),)), plan)
    forget_a_backward_all_reduce(sharded)
    assert sharded.run().ok
    run = sharded.run(backward=True)
    assert run.mismatch.what == "the gradient of 0.weight" and run.mismatch.module in ("1", "2.up")


def test_a_local_call_that_gives_the_wrong_shape_is_a_mismatch_and_no_crash():
    def first_two(x):
        return x[:2].repeat(2, 1)

    hp.register_rule(first_two, "i j -> i j")
    try:
        sharded = hp.infer(
            hp.trace(first_two, (torch.randn(4, 3),)), hp.Plan(hp.Mesh(a=2), ["[a, _]"])
        )
    finally:
        hp.register_rule(first_two, None)
    run = sharded.run()
    assert not run.ok and run.max_error == math.inf
    assert "has shape [4, 3] where [a, _] gives [2, 3]" in run.summary


def test_a_model_that_changed_since_it_was_traced_is_named_as_the_cause(mlp):
    mlp.program.root.callee.act = nn.ReLU()
    run = mlp.run()
    assert not run.ok and "trace it again" in run.notes[-1]


def test_a_value_that_is_all_rounding_error_passes():
    def gradient_is_zero(x, shift):
        return (x + shift).softmax(-1)

    args = torch.randn(8, 16), torch.randn((), requires_grad=True)
    plan = hp.Plan(hp.Mesh(a=4), ["[a, _]", "[]"])
    assert hp.infer(hp.trace(gradient_is_zero, args), plan).run(backward=True).ok


@pytest.mark.parametrize("seed", range(4))
def test_the_tiny_gradients_of_a_saturated_softmax_pass(seed):
    q, k, v = (9 * torch.randn(2, 2, 4, 8, dtype=torch.float64, requires_grad=True) for _ in "qkv")
    program = hp.trace(F.scaled_dot_product_attention, (q, k, v), {"is_causal": True})
    plan = hp.Plan(hp.Mesh(a=2), [None, None, "[_, _, _, _] sum(a)"])
    assert hp.infer(program, plan).run(backward=True, seed=seed).ok


@pytest.mark.parametrize("seed", range(4))
def test_the_norm_of_equal_elements_is_rounding_alone_and_passes(seed):
    x = torch.randn(2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    norm = torch.nn.BatchNorm1d(2, eps=0.1, dtype=torch.float64, affine=False)
    program = hp.trace(lambda x: norm(x.expand(6, 2)), (x,))
    plan = hp.Plan(hp.Mesh(a=6), values={":expand": "[a, _]"})
    assert hp.infer(program, plan).run().ok


def test_a_loss_that_is_exactly_zero_passes_with_the_rounding_of_its_terms():
    def loss(x, w, bias):
        return F.cross_entropy(F.linear(x, w, bias), torch.zeros(64).long(), reduction="sum")

    torch.manual_seed(0)
    program = hp.trace(loss, tuple(torch.randn(n).double() for n in ((64, 4), (1, 4), (1,))))
    plan = hp.Plan(hp.Mesh(a=4, b=2), [None, "[b, a/2] sum(a%2)", None])
    assert hp.infer(program, plan).run().ok


def test_a_mismatch_at_a_threshold_says_that_rounding_may_be_its_cause():
    x = torch.randn(32, 64)
    program = hp.trace(lambda x: (x - x.mean(1, keepdim=True)).sum(1).sign(), (x,))
    run = hp.infer(program, hp.Plan(hp.Mesh(a=4), ["[_, a]"])).run(device="cpu")
    assert not run.ok and any("Rounding alone" in note for note in run.notes)


@pytest.mark.parametrize(
    ("want", "got", "agrees"),
    [
        ([1.0, math.nan, -math.inf], [1.0, math.nan, -math.inf], True),
        ([1.0, 2.0], [1.0, math.nan], False),
        ([1.0, math.inf], [1.0, -math.inf], False),
        ([1.0, 2.0, -3e38], [1.0, 2.1, -3e38], False),  # A mask's huge value hides nothing.
        ([1e-20, 2e-20], [1e-20, 3e-20], False),  # Nor is anything too small to be wrong.
        ([2**60, 1], [2**60 + 1, 1], False),
    ],
)
def test_every_copy_is_compared_element_by_element(want, got, agrees):
    want, got = torch.tensor(want), torch.tensor(got)
    found = difference([want, got], hp.Mesh(a=2).layout("[_]"), want, 5e-5)
    assert found.rank == (None if agrees else 1) and bool(found.why) != agrees
