"""A plan's rules act as registered ones do, in everything that reads the plan and nowhere else."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.graph.program import Body, Call, Region, Value
from hp_explore.rules.from_plans import with_rules
from tests.support.models import tiny_program

NAME, RULE = f"{__name__}.Running", "... d -> ... d | whole(d)"
PLAN = hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"], rules={NAME: RULE})


class Running(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.cumsum(-1)

    @staticmethod
    def backward(ctx, grad):
        # Through NumPy, so that no rule follows from the code.
        return torch.from_numpy(grad.flip(-1).numpy().cumsum(-1)).flip(-1)


class Layer(nn.Linear):
    def forward(self, x):
        return Running.apply(super().forward(x))


def traced():
    return hp.trace(nn.Sequential(*(Layer(8, 8) for _ in range(20))), (torch.randn(4, 8),))


def facts(sharded):
    collectives = [(each.kind, each.bytes, each.why) for each in sharded.collectives]
    return (
        sharded.inputs,
        sharded.outputs,
        sharded.params,
        collectives,
        sharded.code,
        repr(sharded.cost()),
    )


def test_a_plans_rule_gives_what_the_registered_rule_gives_and_leaves_no_trace():
    program, bare = traced(), PLAN.replace(rules=None)
    sharded = hp.infer(program, PLAN)
    assert str(hp.infer(program, bare).outputs[0]) == "[_, _]"
    found = facts(sharded)
    assert sharded.program is program and sharded.run(backward=True).ok
    hp.register_rule(Running, RULE)
    assert found == facts(hp.infer(program, bare)) and str(sharded.outputs[0]) == "[dp, _]"


def test_a_plans_rule_wins_over_a_registered_one():
    hp.register_rule(Running, "_ _ -> _ _")
    assert str(hp.infer(traced(), PLAN).outputs[0]) == "[dp, _]"


def test_a_search_uses_and_keeps_the_rules_of_its_pins():
    program = hp.trace(Layer(8, 8), (torch.randn(4, 8),))
    for plan in hp.search(program, PLAN.mesh, pins=PLAN):
        assert plan.rules == PLAN.rules


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({NAME[:-1]: RULE}, "calls no operator .* Did you mean"),
        ({NAME: "__import__('os')"}, r"rules\[.*write operands"),
        ({NAME: "i j k -> i j k"}, "do not fit"),
        ({NAME: ["i -> i"]}, "Expected a rule"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(rules, cause):
    with pytest.raises((hp.PlanError, hp.LayoutError), match=cause):
        hp.infer(traced(), PLAN.replace(rules=rules))


def parts(program):
    """Every region, call and value that can be reached, by Python's own account of references."""
    # Its cached analyses may hold other programs, such as its trace in another precision.
    seen, left = {}, [program.__dict__ | {"traced": None, "analyses": None}]
    opaque = (type, types.ModuleType, types.FunctionType, nn.Module, torch.Tensor)
    while left:
        if id(node := left.pop()) not in seen and not isinstance(node, opaque):
            seen[id(node)] = node
            left += gc.get_referents(node)
    return {node for node in seen.values() if isinstance(node, Region | Call | Value | Body)}


def branching(x):
    x = x.clone().add_(1).view(x.size(0), -1)
    return {"y": torch.cond(x.sum() > 0, torch.relu, torch.neg, (x,))}


@pytest.mark.parametrize("name", ["llama", "branching"])
def test_the_copy_that_has_the_rules_shares_no_part_with_the_traced_program(name):
    program = tiny_program(name) if name == "llama" else hp.trace(branching, (torch.ones(2, 2),))
    copied, original = parts(with_rules(program, {"add": "..., ... -> ..."})), parts(program)
    assert len(copied) == len(original) and not copied & original


def test_the_copy_lives_no_longer_than_what_uses_it():
    program = traced()
    held = weakref.ref(hp.infer(program, PLAN)._rank_program.program)
    gc.collect()
    gc.collect()
    assert held() is None
