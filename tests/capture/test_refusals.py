"""What cannot be recorded rightly is refused, at its line and with a way out."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hp_explore as hp

LAYER = nn.Linear(3, 3)


class Gate(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        if y.sum() > 0:
            return y
        return -y


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_branch_on_weights_points_at_its_module_and_line(device):
    line = inspect.getsourcelines(Gate.forward)[1] + 2
    model = nn.Sequential(nn.Identity(), Gate(3, 3, device=device))
    where = rf"^1 \(test_refusals\.py:{line}\): "
    with pytest.raises(hp.TraceError, match=f"{where}.* depends on the weights.* torch.cond"):
        hp.trace(model, torch.ones(3))


def forgiving(x):
    try:
        return x if LAYER(x).any() else -x
    except Exception:
        return x


class Hoards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return LAYER(x)


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result() + 1


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[: LAYER(x).argmax()], "depends on the weights"),
        (lambda x: x[LAYER(x) > 0], "shape of getitem's result depends on the weights"),
        (lambda x: LAYER(x).detach().numpy(), "depends on the weights"),
        (forgiving, "depends on the weights"),
        (lambda x: Hoards.apply(x), "not among its arguments"),
        (in_a_thread, "computed out of sight"),
        (lambda x: nn.Parameter(LAYER(x)) * 2, "through Variable, Parameter"),
        (lambda x: torch.vmap(torch.sin)(x), "torch.vmap"),
        (lambda x: LAYER(x).sum().backward(), "Trace the forward pass alone"),
        (lambda x: x.resize_(9), "works on a tensor's memory"),
        (lambda x: torch.rand(3, generator=torch.Generator()), "cannot share a torch.Generator"),
        (lambda x: x.to_sparse(), "only dense tensors"),
        (lambda x: x @ torch.ones(4), "RuntimeError: inconsistent tensor size"),
    ],
)
def test_the_refusal_names_the_line_and_the_cause(fn, message):
    with pytest.raises(hp.TraceError, match=rf"test_refusals\.py:\d+\)?: .*{message}"):
        hp.trace(fn, torch.ones(3))


def test_a_branch_on_an_input_without_values_asks_for_them():
    with pytest.raises(hp.TraceError, match="depends on x, which is on the meta device"):
        hp.trace(lambda x: x if x.any() else -x, torch.empty(3, device="meta"))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: hp.trace(5), "not callable"),
        (lambda x: hp.trace(nn.ReLU, x), "ReLU is a class"),
        (lambda x: hp.trace(LAYER, {"input": x}), "args must be a tuple"),
        (lambda x: hp.trace(torch.add, x, x), "kwargs must be a dict"),
        (lambda x: hp.trace(LAYER), "missing 1 required positional argument"),
        (lambda x: hp.trace(LAYER, x, pretrained=True), "built already"),
        (lambda x: hp.trace(nn.LazyLinear(2), x), "Run the lazy module once"),
        (lambda x: hp.trace(torch.jit.script(LAYER), x), "TorchScript"),
        (lambda x: hp.trace(lambda x: SimpleNamespace(y=x + 1), x), "cannot be found"),
        (lambda x: hp.trace(lambda a, b: a.add_(1) + b, (x, x)), "shares memory"),
    ],
)
def test_a_mistaken_call_of_trace_says_what_to_do(call, message):
    with pytest.raises(hp.TraceError, match=message):
        call(torch.ones(3))


def test_a_loop_that_never_ends_stops_at_the_limit_of_calls(monkeypatch):
    monkeypatch.setattr("hp_explore.capture.calls.recorder.MOST_CALLS", 1000)

    def forever(x):
        while True:
            x = x + 1

    with pytest.raises(hp.TraceError, match="at most 1,000 calls"):
        hp.trace(forever, torch.ones(1))


def test_a_value_too_large_to_compute_is_refused_before_it_is_made():
    with pytest.raises(hp.TraceError, match="1,099,511,627,776 elements, and tracing computes"):
        hp.trace(lambda x: x * torch.ones(1 << 20, 1 << 20).sum().item(), torch.ones(1))
