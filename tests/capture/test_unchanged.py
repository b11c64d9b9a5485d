"""Tracing changes nothing of the user's: model, inputs, generators or torch's modes."""

import copy
import gc
import random

import numpy
import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.graph import interpret
from tests.support.models import tiny


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.table = nn.BatchNorm1d(3), nn.Embedding(4, 3, max_norm=0.1)
        self.register_buffer("steps", torch.zeros(()))
        self.calls, self.history, self.cache = 0, [], {}

    def forward(self, x, fail=False):
        self.calls += 1
        self.steps = self.steps + 1
        self.history.append(x)
        self.cache["last"] = self.latest = self.norm(x.mul_(2))
        self.norm.weight.data.clamp_(max=0.5)
        self.norm.eval()
        if fail:
            raise KeyError("late")
        return self.latest + self.table(torch.arange(4))


@pytest.mark.parametrize("fail", [False, True])
def test_a_model_that_writes_to_itself_and_its_input_is_left_as_it_was(fail):
    model, x = Restless(), torch.randn(4, 3)
    weights, before = copy.deepcopy(model.state_dict()), x.clone()
    if fail:
        with pytest.raises(hp.TraceError, match="KeyError: 'late'"):
            hp.trace(model, (x, fail))
    else:
        hp.trace(model, (x, fail))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert x.equal(before)
    assert (model.calls, model.history, model.cache) == (0, [], {})
    assert model.norm.training and not hasattr(model, "latest")
    assert all(weight.grad is None for weight in model.parameters())


def test_the_writes_are_in_the_program_instead():
    model, x = Restless(), torch.randn(4, 3)
    program = hp.trace(model, x)
    known = {name: tensor.clone() for name, tensor in interpret(program).items()}
    model(x)
    now = model.state_dict() | {"x": x}
    assert {"x", "steps", "norm.running_mean", "table.weight"} <= {v.name for v in program.updates}
    for source, last in program.updates.items():
        torch.testing.assert_close(known[last], now[source.name])


def test_changing_an_input_later_does_not_change_the_program():
    x = torch.ones(2)
    program = hp.trace(torch.neg, x)
    x.zero_()
    assert interpret(program)[program.outputs["0"]].tolist() == [-1, -1]


def test_no_generator_moves():
    def noisy(x):
        torch.manual_seed(5)
        return torch.dropout(x, 0.5, True) + torch.rand(4) * random.random() * numpy.random.rand()

    def draws():
        return torch.rand(1).item(), random.random(), numpy.random.rand()

    def seeded():
        torch.manual_seed(1), random.seed(1), numpy.random.seed(1)

    seeded()
    want = draws()
    seeded()
    hp.trace(noisy, torch.ones(4))
    assert draws() == want


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_neither_changes_the_trace_nor_is_changed(mode):
    layer = nn.Linear(2, 2)
    with mode():
        program = hp.trace(layer, torch.ones(2))
        assert not torch.is_grad_enabled()
    assert program.outputs["0"].type.requires_grad and gc.isenabled()


def test_a_cache_that_is_passed_in_is_not_extended():
    model, inputs = tiny("llama")
    with torch.no_grad():
        cache = model(inputs["input_ids"]).past_key_values
    hp.trace(model, inputs["input_ids"][:, :1], {"past_key_values": cache})
    assert cache.get_seq_length() == inputs["input_ids"].shape[1]


def test_a_transformers_model_gives_the_same_after_a_trace_that_hooked_its_layers():
    model, inputs = tiny("llama")
    hp.trace(model, (), inputs | {"output_hidden_states": True})
    got, want = (m(**inputs, output_hidden_states=True) for m in (model, tiny("llama")[0]))
    torch.testing.assert_close(got.hidden_states, want.hidden_states)
