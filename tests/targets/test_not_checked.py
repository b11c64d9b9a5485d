"""A tick means that something was checked. What could not be is neither a match nor wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.sharded import rank_program_of
from hp_explore.views.program.verdict import verdict_html
from tests.support.runs import MLP, megatron

ROWS, COLUMNS = (hp.Plan(hp.Mesh(a=2), [layout]) for layout in ("[a, _]", "[_, a]"))


def run_of(function, x, plan=ROWS, **options):
    return hp.infer(hp.trace(function, (x,)), plan).run(**options)


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "function",
    [torch.sqrt, lambda x: centred(x) * math.nan, lambda x: x.sqrt().sum(), lambda x: x / 0],
)
def test_values_that_are_all_nan_or_infinite_are_not_checked(function):
    run = run_of(function, -1 - torch.rand(4, 6))
    assert run.outcome == "not checked" and not run.ok and run.mismatch is None
    assert run.summary.startswith("Output 0 could not be checked") and "NaN" in run.summary
    assert math.isnan(run.max_error) and "NOT CHECKED" in repr(run)
    assert "Not checked." in verdict_html(run) and "✓" not in verdict_html(run)


def test_one_tensor_that_is_not_checked_withholds_the_tick_and_hides_no_wrong_one(with_rule):
    def both(x):
        return x * math.nan, centred(x)

    run = run_of(both, torch.randn(4, 6), COLUMNS)
    assert run.outcome == "not checked" and run.summary.endswith("The other tensor matches.")
    with_rule(centred, "i j -> i j")
    assert run_of(both, torch.randn(4, 6), COLUMNS).outcome == "wrong"


def test_a_gradient_that_is_all_nan_is_not_checked():
    x = torch.randn(4, 6, requires_grad=True)
    run = run_of(lambda x: x + (x - x).sqrt(), x, backward=True)
    assert run.summary.startswith("The gradient of x could not be checked")


def test_values_that_are_partly_nan_are_compared_and_the_run_says_so():
    run = run_of(torch.sqrt, torch.randn(4, 6))
    assert run.ok and "some elements are NaN" in run.notes[0]


def test_the_nan_of_a_lone_reduction_is_its_answer():
    assert run_of(torch.max, torch.tensor([[0, 1], [math.nan, 3]])).ok
    assert not run_of(torch.max, torch.full((2, 2), math.nan)).ok


def test_the_values_for_a_variance_on_meta_hide_no_wrong_rule(with_rule):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.variance = nn.Parameter(torch.ones(16, device="meta"))

        def forward(self, x):
            return (centred(x) / self.variance.sqrt()).sum(-1)

    assert run_of(Scaled(), torch.randn(4, 16), COLUMNS).ok
    with_rule(centred, "i j -> i j")
    assert run_of(Scaled(), torch.randn(4, 16), COLUMNS).outcome == "wrong"


def test_a_program_without_a_result_is_not_checked_but_a_python_value_is():
    assert run_of(lambda x: None, torch.ones(4, 6)).summary.startswith("Nothing could be checked")
    assert run_of(lambda x: torch.equal(x, x + 1), torch.ones(4, 6)).ok


@pytest.mark.parametrize("target", ["local", "distributed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_uninitialised_memory_is_not_checked(dtype, target):
    def unset(x):
        return torch.empty_like(x), x.new_empty(3), torch.empty(5) * 0

    run = run_of(unset, torch.ones(4, 6, dtype=dtype), target=target)
    assert (
        run.outcome == "not checked"
        and "uninitialised" in run.summary
        and run.fetch(0)[0].shape == (2, 6)
    )


@pytest.mark.parametrize("target", ["local", "distributed"])
@pytest.mark.parametrize("columns", [6, 9])
def test_what_is_written_to_uninitialised_memory_is_compared(with_rule, columns, target):
    def buffered(x):
        buffer = x.new_empty(4, columns)
        buffer[:, :6] = centred(x)
        return buffer

    run = run_of(buffered, torch.randn(4, 6), COLUMNS, target=target)
    assert run.ok and any("uninitialised" in note for note in run.notes) == (columns > 6)
    with_rule(centred, "i j -> i j")
    run = run_of(buffered, torch.randn(4, 6), COLUMNS, target=target)
    assert run.outcome == "wrong" and run.mismatch.call.op.name.endswith("centred")


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

    def forward(self, x):
        return centred(self.net(x, x) + x)


@pytest.mark.parametrize("target", ["local", "distributed"])
def test_a_pipeline_with_dropout_inside_attention_is_really_compared(target):
    program = hp.trace(Translator(), (torch.randn(5, 4, 16),))
    plan = hp.preset(program, hp.Mesh(dp=2, pp=2), data="dp", pipeline="pp")
    sharded = hp.infer(program, plan)
    run = sharded.run(backward=True, target=target)
    assert run.ok and "given the random numbers" in run.notes[0]
    next(s for s in rank_program_of(sharded).sources.values() if s.reduction).reduction = ()
    assert sharded.run(backward=True).outcome == "wrong"


class Attends(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


@pytest.mark.parametrize(
    ("layer", "layout"),
    [
        (lambda: Attends(8, 2, dropout=0.5, batch_first=True), "[a, _, _]"),
        (lambda: Attends(8, 2, dropout=0.5, batch_first=True), "[_, a, _]"),
        (lambda: nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True), "[a, _, _]"),
    ],
)
def test_dropout_inside_a_layer_is_replayed_and_hides_no_error(layer, layout):
    sharded = hp.infer(hp.trace(layer(), (torch.randn(5, 4, 8),)), hp.Plan(hp.Mesh(a=2), [layout]))
    assert sharded.run(backward=True).ok
    next(s for s in rank_program_of(sharded).sources.values() if s.reduction).reduction = ()
    assert sharded.run(backward=True).outcome == "wrong"


def test_draws_that_cannot_be_replayed_are_not_checked():
    sharded = megatron(MLP(dropout=0.5), torch.randn(6, 8), hp.Mesh(tp=2))
    run = sharded.run(target="compiled", compile_backend="eager")
    assert run.outcome == "not checked" and "random numbers" in run.summary


@torch.library.custom_op("verdict_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


def test_a_kernel_that_hides_its_draws_is_not_checked():
    run = run_of(noisy, torch.ones(4, 6))
    assert (
        run.outcome == "not checked" and "draws random numbers that it does not show" in run.summary
    )


def test_draws_that_depend_on_data_hide_no_error_before_them(with_rule):
    def sampled(x):
        return torch.bernoulli(F.sigmoid(centred(x)))

    assert run_of(sampled, torch.randn(4, 6), COLUMNS).ok
    with_rule(centred, "i j -> i j")
    assert not run_of(sampled, torch.randn(4, 6), COLUMNS).ok


@pytest.mark.parametrize(
    ("signature", "layout", "note"),
    [
        ("i j -> i j", "[_, _]", "was not tried: this plan never splits i or splits j"),
        ("i j -> i j", "[a, _]", "was tried only in part: this plan never splits j."),
        ("... j -> ... j | whole(j)", "[_, _]", "never splits dimension 0 of the ellipsis"),
        ("i j -> i j | whole(j) linear(0)", "[a, _]", "never passes a partial sum"),
        ("i j -> i j | whole(j) linear(0)", "[a, _] sum(b)", None),
    ],
)
def test_a_run_says_what_it_did_not_try_of_a_users_rule(with_rule, signature, layout, note):
    with_rule(centred, signature)
    run = run_of(centred, torch.randn(4, 6), hp.Plan(hp.Mesh(a=2, b=2), [layout]))
    assert run.ok and (
        note in run.notes[0] and "centred" in run.notes[0] if note else not run.notes
    )
