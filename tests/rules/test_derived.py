"""The rule of an `autograd.Function`, from its own forward and backward."""

import pytest
import torch

import hp_explore as hp


def function(forward, backward):
    class Written(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return forward(x, weight)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return lambda x, weight: Written.apply(x, weight * 1)


def scaled(x, weight):
    return x * weight


def rows(x):
    return x.reshape(x.shape[0] * x.shape[1], -1)


# The forward, the backward, and the dimensions of x that stay sharded.
CASES = {
    "scale": (scaled, lambda g, x, w: (g * w, (g * x).sum((0, 1))), "012"),
    "flattened": (scaled, lambda g, x, w: (g * w, (rows(g) * rows(x)).sum(0)), "012"),
    "attached loss": (lambda x, w: x.clone(), lambda g, x, w: (g, torch.ones_like(w)), "012"),
    "softmax": (lambda x, w: x.softmax(2), lambda g, x, w: (g, None), "01"),
    "clips by norm": (scaled, lambda g, x, w: (g / g.norm(), None), ""),
    "clips a sum": (scaled, lambda g, x, w: (g, g.sum((0, 1)).clamp(-1, 1)), "2"),
    "adds a constant": (scaled, lambda g, x, w: (g, g.sum((0, 1)) + 1), "2"),
    "reads a size": (scaled, lambda g, x, w: (g / g.shape[0], None), "12"),
    "branches on a size": (scaled, lambda g, x, w: (g if g.shape[1] > 2 else -g, None), "02"),
    "reads positions": (lambda x, w: x + torch.arange(x.shape[2]), lambda g, x, w: (g, None), "01"),
    "transposes": (scaled, lambda g, x, w: (g.transpose(0, 1), None), "2"),
    "a mean": (scaled, lambda g, x, w: (g, g.mean((0, 1))), "2"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_dimension_stays_sharded_only_if_both_passes_treat_its_slices_alone(name):
    forward, backward, free = CASES[name]
    tensors = torch.randn(4, 4, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    program, kept = hp.trace(function(forward, backward), tensors), ""
    for dim in range(3):
        layout = ["tp" if at == dim else None for at in range(3)]
        sharded = hp.infer(program, hp.Plan(hp.Mesh(tp=2), inputs=[layout, None]))
        assert sharded.run(backward=True).ok
        kept += str(dim) * all(each.phase != "forward" for each in sharded.collectives)
    assert kept == free


def test_a_loss_that_is_attached_only_if_it_needs_a_gradient_counts_once():
    class Attach(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, loss):
            ctx.is_wanted = loss.requires_grad
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad, grad.new_ones(1) if ctx.is_wanted else None

    x = torch.randn(4, 4, requires_grad=True)
    program = hp.trace(lambda x: Attach.apply(x, x.square().mean().view(1)), (x,))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"]))
    assert str(sharded.outputs[0]) == "[dp, _]" and sharded.run(backward=True).ok


@pytest.mark.parametrize("after", [torch.clone, torch.relu])
def test_a_summed_dimension_leaves_a_partial_sum_only_if_the_rest_is_linear(after):
    linear = function(lambda x, w: after(x @ w), lambda g, x, w: (g @ w.T, x.T @ g))
    tensors = torch.randn(4, 6, requires_grad=True), torch.randn(6, 8, requires_grad=True)
    plan = hp.Plan(hp.Mesh(tp=2), inputs=["[_, tp]", "[tp, _]"])
    sharded = hp.infer(hp.trace(linear, tensors), plan)
    assert bool(sharded.outputs[0].partial) == (after is torch.clone)
    assert sharded.run(backward=True).ok
