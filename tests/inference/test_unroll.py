"""Copying a layer's steps gives what inferring every layer gives, and runs like unsharded torch."""

import functools
import importlib
import random
import re

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.graph.walk import calls_in
from hp_explore.inference import list_collectives
from hp_explore.inference.repeats.unroll import unroll
from hp_explore.inference.steps import Compute, Reshard, Send, all_steps
from tests.support.models import tiny
from tests.support.random_plans import plan_of, random_pins

passes = importlib.import_module("hp_explore.inference.partition")

LAYERS = 9
MESH = hp.Mesh(dp=2, tp=2)


class Block(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.shared = shared

    def forward(self, x, other, gate):
        made = self.down(self.up(self.norm(x)).tanh()) * gate
        return x + self.shared(made), other.T.T + made / 4


class Stack(nn.Module):
    """Two carried values, a weight and an activation that all layers share, and one that leaks."""

    def __init__(self, leaks_from=None):
        super().__init__()
        shared = nn.Linear(8, 8)
        self.layers = nn.ModuleList(Block(shared) for _ in range(LAYERS))
        self.gate, self.leaks_from = nn.Linear(8, 8), leaks_from

    def forward(self, x):
        other, gate, leaked = x.cos(), self.gate(x).sigmoid(), x
        for number, layer in enumerate(self.layers):
            x, other = layer(x, other, gate)
            leaked = x if number == self.leaks_from else leaked
        return x + other + leaked


@functools.cache
def deep(name):
    torch.manual_seed(0)
    if name in ("stack", "leaky"):
        return hp.trace(Stack(1 if name == "leaky" else None), (torch.randn(6, 8),))
    depth = {"gpt2": "n_layer", "t5": "num_layers"}.get(name, "num_hidden_layers")
    model, inputs = tiny(name, **{depth: LAYERS})
    return hp.trace(model, (), inputs)


def everything(ranks):
    """The entire per-rank program, with each value numbered by its first appearance."""
    numbers, calls = {}, set(calls_in(ranks.program.root, into_bodies=True))

    def held(local):
        number = numbers.setdefault(local, len(numbers))
        return number, local.value.name, local.layout, local.grad, local.stage

    found = [
        (held(s.local), s.stages, s.grad, s.reduction, s.optimizer, s.to_optimizer, s.cut, s.uncut)
        for s in ranks.sources.values()
    ]
    for step in all_steps(ranks.steps):
        found.append((type(step), step.region, *map(held, (*step.reads, *step.makes))))
        if isinstance(step, Compute):
            found.append((step.recorded_call, step.why, step.split, step.passed, step.stage))
        elif isinstance(step, Reshard):
            found.append((step.forward, step.backward, step.regather, step.stage))
            cause = step.cause
            found.append((cause.why, cause.remedy, cause.pin, cause.call in calls and cause.call))
        elif not isinstance(step, Send):
            found.append(step.layouts)
    return [*found, *map(held, ranks.outputs), *list_collectives(ranks)]


def is_unrolled_rightly(program, plan, monkeypatch):
    """Whether layers were copied. Either way, the outcome is that of inferring them all."""
    copied = []

    def watched(ranks, runs):
        copied.append(unroll(ranks, runs))
        return copied[0]

    with monkeypatch.context() as patch:
        patch.setattr(passes, "unroll", watched)
        quick = passes.partition(program, plan)
        patch.setattr(passes, "uniform_runs", lambda *given: [])
        slow = passes.partition(program, plan)
    assert everything(quick) == everything(slow)
    return any(copied)


def alike_in_all_layers(rng, program):
    """Random pins of one layer and of what is outside layers, widened to every layer."""
    pins, chance = [], rng.choice([0.1, 0.3, 1])
    for section, key, *rest in random_pins(rng, program, MESH):
        if section == "pipeline" or rng.random() > chance:
            continue
        number = re.search(r"\.(\d+)(?=[.:]|$)", key) if "/" not in key else None
        if number is None or rng.random() < 0.004:
            pins.append((section, key, *rest))
        elif number[1] == "4":
            every = "{" + ",".join(map(str, range(LAYERS))) + "}"
            pins.append((section, key.replace(".4", f".{every}", 1), *rest))
    return pins


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "bert", "vit", "stack"])
@pytest.mark.parametrize("roles", [{}, {"zero": 1}, {"zero": 3, "sequence": True}])
def test_layers_are_copied_under_presets(name, roles, monkeypatch):
    roles = {"zero": 3} if name == "stack" and "sequence" in roles else roles
    plan = hp.preset(deep(name), MESH, data="dp", tensor="tp", **roles)
    assert is_unrolled_rightly(deep(name), plan, monkeypatch)
    assert hp.infer(deep(name), plan).run(backward=True).ok


def test_a_pipeline_stage_copies_its_own_layers(monkeypatch):
    pipeline = {"axis": "dp", "starts": ["model.layers.2"]}
    plan = hp.Plan(MESH, params={"*.up_proj.weight": "[tp, _]"}, pipeline=pipeline)
    assert is_unrolled_rightly(deep("llama"), plan, monkeypatch)
    assert hp.infer(deep("llama"), plan).run(backward=True).ok


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral", "stack", "leaky"])
def test_random_plans_come_out_as_if_every_layer_were_inferred(name, monkeypatch):
    program, unrolled = deep(name), 0
    for seed in range(12):
        plan = plan_of(program, MESH, alike_in_all_layers(random.Random(seed), program))
        unrolled += is_unrolled_rightly(program, plan, monkeypatch)
    assert unrolled or name == "mixtral"  # Routed experts are inferred layer by layer.
