"""Work that a model does chunk by chunk is recorded once, where that gives the same."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import hp_explore as hp
from hp_explore.graph import interpret
from hp_explore.graph.repeats import repeats_of


def chunked(work, cut=0, join=None, size=4):
    def fn(x, y, weight):
        pieces = zip(x.split(size, cut), y.split(size, dim=cut), strict=True)
        return torch.cat([work(a, b, weight) for a, b in pieces], cut if join is None else join)

    return fn


def uses_a_piece_again(x, y, weight):
    pieces = [piece.exp() for piece in x.split(4)]
    return torch.cat(pieces) + pieces[0].sum()


@pytest.mark.parametrize(
    ("fn", "is_folded"),
    [
        (chunked(lambda a, b, w: (a * b.sum(-1).unsqueeze(-1)).sum(dim=1).to(torch.float64)), True),
        (chunked(lambda a, b, w: F.linear(a, w, w[0].detach()).relu()), False),
        (chunked(lambda a, b, w: F.gelu(F.linear(a, w)) - b, size=3), True),
        (chunked(lambda a, b, w: a.sum(0, keepdim=True) * b, cut=1), True),
        (chunked(lambda a, b, w: (a + b).sum(0), cut=2, join=1, size=7), True),
        (chunked(lambda a, b, w: (a / 2).unsqueeze(1), cut=1, join=2), True),
        (chunked(lambda a, b, w: a * w), True),
        (chunked(lambda a, b, w: a * b, join=1), False),
        (chunked(lambda a, b, w: a - a.sum(0, keepdim=True)), False),
        (chunked(lambda a, b, w: a.softmax(0)), False),
        (chunked(lambda a, b, w: a * len(a), size=3), False),
        (chunked(lambda a, b, w: a.unsqueeze(0) * b.unsqueeze(1)), False),
        (lambda x, y, w: torch.cat([piece.exp() for piece in x.split(4)[::-1]]), False),
        (lambda x, y, w: torch.cat([p * half for half in [y[:4]] for p in x.split(4)]), False),
        (uses_a_piece_again, False),
        (lambda x, y, w: torch.cat([p * ps[0] for ps in [x.split(1)] for p in ps]), False),
        (chunked(lambda a, b, w: torch.cat([part.exp() for part in a.split(2)])), False),
    ],
)
def test_values_and_gradients_are_those_of_the_loop(fn, is_folded):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((8, 8, 8), (8, 8, 8), (8, 8))]
    program = hp.trace(fn, inputs)
    assert any(call.op.name == "cat" for call in program.calls) != is_folded
    known = interpret(program, dict(zip(program.inputs.values(), inputs, strict=True)))
    got, want = known[program.outputs["0"]], fn(*inputs)
    torch.testing.assert_close(got, want)
    seed = torch.randn_like(want)
    gradients = (torch.autograd.grad(y, inputs, seed, materialize_grads=True) for y in (got, want))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_sharded_batch_goes_through_a_chunked_loop_without_a_move():
    inputs = [torch.randn(shape) for shape in ((12, 3), (12, 3), (3,))]
    program = hp.trace(chunked(lambda a, b, w: a * b + w), inputs)
    sharded = hp.infer(program, hp.Plan(hp.Mesh(dp=2), ["[dp, _]", "[dp, _]", None]))
    assert sharded.collectives == [] and sharded.run().ok


def test_experts_make_the_same_calls_on_a_large_batch_as_on_a_small_one():
    config = transformers.MixtralConfig(num_hidden_layers=3, dtype="bfloat16")
    small, large = (hp.trace(config, batch=batch, tokens=1024) for batch in (2, 64))
    assert [call.op.name for call in large.calls] == [call.op.name for call in small.calls]
    assert [(r.container, len(r.regions)) for r in repeats_of(large)] == [("model.layers", 3)]
