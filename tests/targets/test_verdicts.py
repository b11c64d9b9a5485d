"""A right plan passes in every dtype; a wrong one is caught, at the call where it goes wrong."""

import dataclasses
import math

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.inference.steps import Reshard
from hp_explore.sharded import rank_program_of
from hp_explore.targets.common.compare import difference
from tests.support.models import tiny
from tests.support.runs import MLP, megatron

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def language_model(family, dtype):
    model, inputs = tiny(family)
    program = hp.trace(model.to(dtype), (), inputs)
    return hp.infer(program, hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp"))


def moves(sharded):
    return [step for step in rank_program_of(sharded).steps if isinstance(step, Reshard)]


def forget_a_backward_all_reduce(sharded):
    [move for move in moves(sharded) if move.backward and not move.forward][-1].backward = ()


def forget_a_weights_all_reduce(sharded):
    sources = rank_program_of(sharded).sources.values()
    next(s for s in sources if s.reduction and s.local.value.type.ndim == 1).reduction = ()


def add_a_bias_on_every_rank(sharded):
    next(
        move for move in moves(sharded) if move.forward[0:1] and move.target.layout.partials
    ).forward = ()


def average_where_a_sum_is_due(sharded):
    move = [move for move in moves(sharded) if move.source.layout.partials][-1]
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
    assert run.outcome == "wrong" and not run.ok, run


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
    assert "has shape [4, 3] where the layout [a, _] gives [2, 3]" in run.summary


def test_a_model_that_changed_since_it_was_traced_is_named_as_the_cause(mlp):
    mlp.program.root.callee.act = nn.ReLU()
    run = mlp.run()
    assert run.outcome == "wrong" and "trace it again" in run.notes[-1]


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
