"""The verifier notices each way in which a per-rank program is broken on purpose."""

import functools
import importlib

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.inference.steps import Compute, Control, Enter, Leave, Reshard, Send, steps_of_kind
from hp_explore.inference.verify import verify

passes = importlib.import_module("hp_explore.inference.partition")

MESH = hp.Mesh(pp=2, dp=2, tp=2)
at = MESH.layout
PARTIAL = at("[tp, _] sum(pp)")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = nn.Buffer(torch.zeros(8))

    def forward(self, x):
        self.seen += 1
        return torch.cond(x.sum() > 0, lambda x: x.sin().cos(), torch.cos, (x.softmax(1),))


@functools.cache
def program():
    layers = nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 8, bias=False), Counting()
    return hp.trace(nn.Sequential(*layers), (torch.randn(4, 8, requires_grad=True),))


def inferred():
    plan = hp.Plan(
        MESH,
        inputs=["[dp, _]"],
        params={"0.weight": "[tp, _]", "2.weight": "[_, tp]"},
        optimizer={"0.weight": "[tp*dp, _]"},
        module_outputs={"2": {0: "[dp, _]"}},
        pipeline={"axis": "pp", "starts": ["3"]},
    )
    return passes.partition(program(), plan)


def first(ranks, kind, which=lambda step: True):
    return next(filter(which, steps_of_kind(kind, ranks.steps)))


def call(ranks, name):
    return first(ranks, Compute, lambda step: step.call.op.name == name)


def all_reduce(ranks):
    return first(ranks, Reshard, lambda step: step.communicates)


def weight(ranks):
    return ranks.sources[ranks.program.params["0.weight"]]


def change(record, **fields):
    for name, value in fields.items():
        setattr(record, name, value)


def relaid(ranks, name, layout):
    """Changes the layout of a call's result, and of its gradient with it."""
    change(call(ranks, name).results[0], layout=at(layout), grad=at(layout).with_partials())


def never_reduced(ranks):
    """As if each rank had the full gradient of a weight, under data parallelism."""
    source = weight(ranks)
    source.local.grad, source.reduction, source.reduced = source.grad, (), source.grad
    source.to_optimizer = source.cut


FAULTS = {
    "read before it is made": lambda r: r.steps.remove(call(r, "gelu")),
    "sin is read before": lambda r: first(r, Control).blocks[0].steps.reverse(),
    "made twice": lambda r: r.steps.insert(-1, call(r, "gelu")),
    "does not fit the shape": lambda r: relaid(r, "gelu", "[dp]"),
    "entered outside its parent": lambda r: r.steps.remove(first(r, Leave)),
    "left that is not the innermost": lambda r: r.steps.remove(steps_of_kind(Enter, r.steps)[1]),
    "never left": lambda r: r.steps.pop(),
    "forward route does not chain": lambda r: change(all_reduce(r), forward=()),
    "backward route does not chain": lambda r: change(first(r, Reshard), backward=()),
    "gradient or update do not chain": lambda r: change(weight(r), reduction=()),
    "0.weight's gradient or update": lambda r: change(weight(r), uncut=()),
    "one factor is sharded in two ways": lambda r: relaid(r, "linear", "[tp, dp]"),
    "rule keeps unsharded": lambda r: change(call(r, "gelu"), call=call(r, "softmax").call),
    "axes that divide the work": lambda r: change(call(r, "gelu"), split=()),
    "not linear in it": lambda r: change(call(r, "gelu"), passed=((MESH.axis("tp"), "sum"),)),
    "does not pass that on": lambda r: change(weight(r).local, layout=PARTIAL),
    "do not fit the call's tensors": lambda r: change(call(r, "linear"), call=call(r, "gelu").call),
    "different stages": lambda r: change(call(r, "gelu").results[0], stage=1),
    "not go to the next stage": lambda r: change(first(r, Send).target, stage=0),
    "send changes the layout": lambda r: change(
        first(r, Send).target, layout=at("[dp, _] sum(tp)")
    ),
    "outputs are not the program's": lambda r: change(r, outputs=()),
    "no update in its stored layout": lambda r: r.updates.clear(),
    "not sharded like it": lambda r: change(call(r, "gelu").results[0], grad=at("[_, _]")),
    "not what the call gives it": never_reduced,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_program_is_refused(fault):
    ranks = inferred()
    verify(ranks)
    FAULTS[fault](ranks)
    with pytest.raises(AssertionError, match=fault):
        verify(ranks)


def test_the_tests_verify_after_each_pass(monkeypatch):
    def hoist(state):
        state.ranks.steps.pop()

    monkeypatch.setattr(passes, "hoist", hoist)
    with pytest.raises(AssertionError, match="After hoist"):
        inferred()
