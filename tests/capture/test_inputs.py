"""Other inputs must differ from the traced ones only in their tensors' values."""

import pytest
import torch

import hp_explore as hp
from hp_explore.capture.check_inputs import bind_inputs

X, PAIR = torch.ones(2, 3), {"a": torch.ones(3), "b": [torch.ones(3), 2]}


def fn(x, pair, scale=1, mask=None):
    return x * scale + pair["a"] * pair["b"][0] * pair["b"][1]


@pytest.fixture(scope="module")
def program():
    return hp.trace(fn, (X, PAIR), {"scale": 1})


def test_an_argument_may_come_by_name_and_a_default_may_be_spelt_out_or_left(program):
    x = torch.zeros(2, 3)
    for args, kwargs in [((x, PAIR, 1), None), ((), {"pair": PAIR, "x": x, "mask": None})]:
        bound = {value.name: tensor for value, tensor in bind_inputs(program, args, kwargs).items()}
        assert list(bound) == ["x", "pair.a", "pair.b.0"]
        assert bound["x"] is x and bound["pair.b.0"] is PAIR["b"][0]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X[:1], PAIR), {}, r"shape of x differs: it is float32\[1, 3\], and was float32\[2, 3\]"),
        ((X.double(), PAIR), {}, r"dtype of x differs: it is float64\[2, 3\], and was float32"),
        ((X, PAIR), {"scale": 2}, "scale is 2, and was 1 when traced"),
        ((X, PAIR), {"scale": 1.0}, r"scale is 1\.0, and was 1 when"),
        ((X, PAIR), {"mask": X}, r"mask is float32\[2, 3\], and was None"),
        ((3, PAIR), {}, r"x is 3, and was float32\[2, 3\]"),
        ((X,), {}, "pair is missing"),
        ((X, PAIR), {"scal": 1}, "scal is given, and was not .* Did you mean 'scale'"),
        ((X, PAIR), {"x": X}, "x is given twice"),
        ((X, {"a": X[0]}), {}, r"structure of pair differs: .* \['a'\], .* \['a', 'b'\]"),
        (
            (X, PAIR | {"b": (X[0], 2)}),
            {},
            "structure of pair.b .* tuple of 2, and was a list of 2",
        ),
        ((X, PAIR | {"b": [X[0], 3]}), {}, r"pair\.b\.1 is 3, and was 2"),
        ((X.to_sparse(), PAIR), {}, "x is sparse"),
    ],
)
def test_the_error_says_which_input_differs_and_how(program, args, kwargs, message):
    with pytest.raises(hp.TraceError, match=message):
        bind_inputs(program, args, kwargs)


def test_an_input_that_is_written_to_may_not_be_another():
    program = hp.trace(lambda a, b: a.add_(1) + b, (torch.ones(2), torch.ones(2)))
    with pytest.raises(hp.TraceError, match="a is written in place and shares memory with b"):
        bind_inputs(program, (X[0, :2], X[0, 1:]), None)


def test_a_run_checks_its_inputs_and_uses_their_values():
    program = hp.trace(torch.sort, X, {"descending": True})
    sharded, x = hp.infer(program, hp.Plan(hp.Mesh(dp=2), ["[dp, _]"])), torch.randn(2, 3)
    run = sharded.run(x, {"descending": True})
    torch.testing.assert_close(torch.cat(run.fetch(0)), x.sort(descending=True).values)
    with pytest.raises(hp.TraceError, match="descending is False, and was True"):
        sharded.run(x, {"descending": False})
