"""An `autograd.Function` is one call, with its own backward, however its `apply` is reached."""

import inspect

import pytest
import torch

import hp_explore as hp


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = (x > 0).to(x.dtype)
        ctx.mark_non_differentiable(mask)
        return x * 2, mask

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient.clamp(-0.1, 0.1)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, by=3.0):
        return x * by

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.by = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.by, None


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


clipped, scaled, reverse = Clipped.apply, Scaled.apply, Reversed.apply


def by_class(x):
    doubled, mask = Clipped.apply(x)
    return Scaled.apply(Reversed.apply(doubled)), mask


def by_alias(x):
    doubled, mask = clipped(x)
    return scaled(reverse(doubled)), mask


@pytest.mark.parametrize("fn", [by_class, by_alias])
def test_a_function_is_one_call_and_keeps_its_backward(fn):
    x = torch.randn(4, 6, requires_grad=True)
    program = hp.trace(fn, (x,))
    names = [call.op.name.rpartition(".")[2] for call in program.calls]
    assert names == ["Clipped", "Reversed", "Scaled"]
    learns = [value.type.requires_grad for value in program.outputs.values()]
    assert learns == [tensor.requires_grad for tensor in fn(x)]
    plan = hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"])
    assert hp.infer(program, plan).run(backward=True).ok


def test_an_alias_under_no_grad_gives_no_gradient():
    program = hp.trace(torch.no_grad()(by_alias), (torch.randn(4, requires_grad=True),))
    assert not any(value.type.requires_grad for value in program.outputs.values())


class DoubledInPlace(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2))
    backward = staticmethod(lambda ctx, gradient: gradient * 5)


@pytest.mark.parametrize("apply", [DoubledInPlace.apply, lambda x: DoubledInPlace.apply(x)])
def test_a_function_that_writes_to_its_input_is_right_or_refused(apply):
    x = torch.randn(4, 6, requires_grad=True)
    try:
        program = hp.trace(lambda x: apply(x.sin()).cos(), (x,))
    except hp.TraceError as error:
        assert inspect.isbuiltin(apply) and "DoubledInPlace.apply(...)" in str(error)
    else:
        plan = hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"])
        assert hp.infer(program, plan).run(backward=True).ok
