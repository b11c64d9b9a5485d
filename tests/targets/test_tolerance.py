"""Rounding passes and errors do not: each right plan here has a copy that is slightly wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.targets.common import limits
from hp_explore.targets.common.rounding import computing_in_float64
from tests.support.runs import MLP, megatron, with_body

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def run_both(with_rule):
    """The runs of `function(off, *args)`, where `off` is exact, and where it errs on shards."""

    def run(function, args, plan, error, whole_rows, **options):
        def outcome_with(error):
            def off(x):
                return error(x) if error and len(x) < whole_rows else x * 1

            with_rule(off, "i ... -> i ...")
            return hp.infer(hp.trace(lambda *args: function(off, *args), args), plan).run(**options)

        return outcome_with(None), outcome_with(error)

    return run


def assert_told_apart(right, wrong):
    assert right.outcome == "matches", right
    assert wrong.outcome == "wrong", wrong


PRODUCTS = {
    "a cast beside it": lambda x, w: x @ w + x.bfloat16().float() * 0,
    "a cast before it": lambda x, w: x.bfloat16().float() @ w,
    "a cast after it": lambda x, w: (x @ w).half().float(),
    "in bfloat16": lambda x, w: (x.bfloat16() @ w.bfloat16()).float(),
    "a bfloat16 result": lambda x, w: (x @ w).bfloat16().tanh(),
    "under a mask": lambda x, w: x @ w - 1e9 * torch.eye(8, 64),
}


@pytest.mark.parametrize("error", [1.02, 1.005])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_narrow_dtype_or_a_mask_upstream_hides_no_error(run_both, name, error):
    args = torch.randn(8, 64), torch.randn(64, 64) / 8
    plan = hp.Plan(hp.Mesh(a=2, b=2), ["[a, b]", "[b, _]"], ["[a, _]"])
    right, wrong = run_both(
        lambda off, *a: off(PRODUCTS[name](*a)), args, plan, lambda x: x * error, 8
    )
    assert_told_apart(right, wrong)
    assert wrong.mismatch.call.op.name.endswith("off")


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_error_of_a_gradient_alone_is_caught_beside_a_narrow_branch(run_both, dtype):
    def model(off, x, w):
        return off(x) @ w, x.bfloat16() * 2

    args = tuple(torch.randn(n, 16, dtype=dtype, requires_grad=True) for n in (8, 16))
    plan = hp.Plan(hp.Mesh(a=2), ["[a, _]", "[_, _]"])
    right, wrong = run_both(
        model, args, plan, lambda x: x + (x - x.detach()) / 100, 8, backward=True
    )
    assert_told_apart(right, wrong)
    assert "gradient" in wrong.mismatch.what


@pytest.mark.parametrize("seed", range(6))
def test_the_float32_loss_of_a_bfloat16_product_passes(run_both, seed):
    def loss(off, x, w):
        return off((x.bfloat16() @ w.bfloat16()).float()).square().mean()

    torch.manual_seed(seed)
    args, plan = (
        (torch.randn(8, 64), torch.randn(64, 4)),
        hp.Plan(hp.Mesh(a=2, b=2), ["[a, b]", "[b, _]"]),
    )
    assert_told_apart(*run_both(loss, args, plan, lambda x: x * 1.002, 8))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gradient_that_is_all_rounding_error_passes(run_both, dtype):
    def shifted(off, x, w, shift):
        return (x @ w + off(shift.expand(8, 16))).softmax(-1)

    def tilt(x):
        return x + (x - x.detach()) * torch.linspace(0, 1e-2, 16, dtype=dtype)

    x, w = torch.randn(8, 16, dtype=dtype), torch.randn(16, 16, dtype=dtype) / 4
    args = x, w, torch.randn((), dtype=dtype, requires_grad=True)
    plan = hp.Plan(hp.Mesh(a=2, b=2), ["[a, b]", "[b, _]", "[]"], values={":expand": "[a, _]"})
    right, wrong = run_both(shifted, args, plan, tilt, 8, backward=True)
    assert_told_apart(right, wrong)
    assert "gradient of" in right.notes[0] and "rounding" in right.notes[0]


@pytest.mark.parametrize("seed", range(4))
def test_the_tiny_gradients_of_a_saturated_softmax_pass(run_both, seed):
    def attention(off, q, k, v):
        return F.scaled_dot_product_attention(off(q), k, v, is_causal=True)

    torch.manual_seed(seed)
    args = [9 * torch.randn(2, 2, 4, 8, dtype=torch.float64, requires_grad=True) for _ in "qkv"]
    plan = hp.Plan(hp.Mesh(a=2, b=2), ["[b, _, _, _]", None, "[_, _, _, _] sum(a)"])
    assert_told_apart(
        *run_both(attention, args, plan, lambda x: x + (x - x.detach()) / 1e4, 2, backward=True)
    )


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("seed", range(4))
def test_the_norm_of_equal_elements_is_rounding_alone_and_passes(run_both, seed, dtype):
    x = torch.randn(2, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    norm = nn.BatchNorm1d(2, eps=0.1, dtype=dtype, affine=False)
    plan = hp.Plan(hp.Mesh(a=6), values={":expand": "[a, _]"})
    runs = run_both(lambda off, x: off(norm(x.expand(6, 2))), (x,), plan, lambda x: x + 1e-4, 6)
    assert_told_apart(*runs)


def test_a_loss_that_is_exactly_zero_passes_with_the_rounding_of_its_terms(run_both):
    def loss(off, x, w, bias, zeros):
        logits = F.linear(x, w, bias)
        return F.cross_entropy(logits, torch.zeros(64).long(), reduction="sum") + off(zeros).sum()

    args = *(torch.randn(n).double() for n in ((64, 4), (1, 4), (1,))), torch.zeros(4).double()
    plan = hp.Plan(hp.Mesh(a=4, b=2), [None, "[b, a/2] sum(a%2)", None, "[a]"])
    assert_told_apart(*run_both(loss, args, plan, lambda x: x + 1e-9, 4))


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_nothing_is_too_small_to_be_wrong(run_both, dtype):
    args, plan = (torch.randn(8, 4, dtype=dtype),), hp.Plan(hp.Mesh(a=2), ["[a, _]"])
    assert_told_apart(*run_both(lambda off, x: off(x * 1e-20), args, plan, lambda x: x * 1.02, 8))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_threshold_that_rounding_flips_is_neither_a_match_nor_wrong(dtype):
    x = torch.randn(32, 64, dtype=dtype)
    program = hp.trace(lambda x: (x - x.mean(1, keepdim=True)).sum(1).sign(), (x,))
    run = hp.infer(program, hp.Plan(hp.Mesh(a=4), ["[_, a]"])).run()
    assert run.outcome == "not checked" and "a threshold" in run.summary


def test_a_threshold_that_an_error_flips_is_wrong(run_both):
    args, plan = (torch.randn(32, 64),), hp.Plan(hp.Mesh(a=4), ["[a, _]"])
    assert_told_apart(*run_both(lambda off, x: off(x) > 1, args, plan, lambda x: x * 1.02, 32))


def test_shards_that_lose_precision_get_no_tick(run_both):
    args, plan = (torch.randn(8, 64),), hp.Plan(hp.Mesh(a=2), ["[a, _]"])
    right, coarse = run_both(lambda off, x: off(x), args, plan, lambda x: x.bfloat16().float(), 8)
    assert right.ok and coarse.outcome == "not checked" and "loses precision" in coarse.summary


def test_without_a_repeat_in_float64_a_small_difference_gets_no_tick(run_both, monkeypatch):
    monkeypatch.setattr(limits, "fits_in_float64", lambda *_: False)
    args, plan = (torch.randn(8, 64), torch.randn(64, 64)), hp.Plan(hp.Mesh(a=2), ["[a, _]", None])

    def model(off, x, w):
        return off(PRODUCTS["a cast before it"](x, w))

    right, slight = run_both(model, args, plan, lambda x: x * 1.02, 8)
    assert right.ok and slight.outcome == "not checked" and "would not fit" in slight.summary
    assert_told_apart(*run_both(model, args, plan, lambda x: x * 2, 8))


class RoundsFirst(MLP):
    def forward(self, x):
        return super().forward(x.bfloat16().float())


def test_on_workers_a_cast_upstream_hides_no_error_of_the_generated_code():
    sharded = megatron(RoundsFirst(), torch.randn(6, 8), hp.Mesh(tp=2))
    paths = (f"tests.support.runs.{name}" for name in ("own_silu", "silu_two_percent_off"))
    right, wrong = (with_body(sharded, path).run(allow_imports=True) for path in paths)
    assert right.ok and not wrong.ok


def test_a_small_term_that_a_large_one_absorbs_passes(run_both):
    def absorbed(off, large, small):
        return off(torch.cat([large, small], 1).sum(1) - large[:, 0])

    args = torch.randn(8, 1).double(), 1e-10 * torch.randn(8, 5, dtype=torch.float64)
    plan = hp.Plan(hp.Mesh(a=2, b=3), values={":cat": "[a, b]", ":sub": "[a]"})
    right, wrong = run_both(absorbed, args, plan, lambda x: x * 1.02, 8)
    assert_told_apart(right, wrong)
    assert "own rounding" in right.notes[0]


@pytest.mark.parametrize("shapes", [((12, 8), (3, 8, 4)), ((3, 4, 8), (8, 12)), ((4, 12), (12, 8))])
def test_grouped_products_are_repeated_in_float64_too(shapes):
    (a, b), ends = map(torch.randn, shapes), torch.tensor([4, 4, 12], dtype=torch.int32)
    with computing_in_float64(True):
        wide, tiny = (torch._grouped_mm(a * (1 + x), b, ends) for x in (0, 1e-12))
    torch.testing.assert_close(wide.float(), torch._grouped_mm(a, b, ends))
    assert 0 < (wide - tiny).abs().max() < 1e-10
