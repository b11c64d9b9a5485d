"""torch and transformers load the exports on gloo workers, and match the unsharded model."""

import functools
import json
import math

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.exporters import export_text
from hp_explore.sharded import rank_program_of
from tests.support.causal_lms import tiny_causal_lm
from tests.support.gloo import on_workers, succeeded
from tests.support.libraries import Trial, read_back, with_torch, with_transformers
from tests.support.models import tiny
from tests.support.small_models import HOSTILE, Stack, hostile_model

DP_TP, TP = hp.Mesh(dp=2, tp=2), hp.Mesh(tp=4)
BOTH = {"data": "dp", "tensor": "tp"}
FOUR_HEADS = {"num_key_value_heads": 4}


def traced(family, **config):
    """Llama and Phi-3 keep both layers. For the others, one shows as much."""
    depth = {} if family in ("llama", "phi3") else {"num_hidden_layers": 1}
    model, inputs = tiny(family, **depth | config)
    return hp.trace(model, (), inputs)


def by_preset(program, mesh, **roles):
    return hp.infer(program, hp.preset(program, mesh, **roles))


def by_pins(program, mesh, **sections):
    return hp.infer(program, hp.Plan(mesh, **sections))


def stock(family, mesh, **config):
    program = traced(family, **config)
    return hp.infer(program, hp.import_plan(program, mesh=mesh))


def stack():
    torch.manual_seed(0)
    return hp.trace(Stack(), torch.randn(4, 4, 8))


def only_the_mlp(family, up, layout):
    params = {f"*.mlp.{up}.weight": layout, "*.down_proj.weight": "[_, tp]"}
    return by_pins(traced(family), TP, params=params, outputs=["[_, _, _]"])


def hostile():
    program = hp.trace(*hostile_model())
    return by_preset(program, DP_TP, **BOTH)


def sequence_only():
    program = stack()
    plan = hp.preset(program, TP, tensor="tp", sequence=True)
    return hp.infer(program, plan.replace(inputs=["[_, tp, _]"]))


def gemma():
    model, inputs = tiny_causal_lm("GemmaForCausalLM")
    return by_preset(hp.trace(model, (), inputs), DP_TP, **BOTH)


def hybrid():
    params = {"*.weight": "[fsdp, _]", "*.bias": "[fsdp]", "*.norm.weight": "[fsdp]"}
    used = {name: layout.replace("fsdp", "_") for name, layout in params.items()}
    mesh = hp.Mesh(dp=2, fsdp=2)
    return by_pins(stack(), mesh, inputs=["[dp*fsdp, _, _]"], params=params, params_used=used)


TORCH = {
    "llama": lambda: by_preset(traced("llama"), DP_TP, **BOTH),
    "llama, tensor only": lambda: by_preset(traced("llama", **FOUR_HEADS), TP, tensor="tp"),
    "llama, sequence and ZeRO 3": lambda: by_preset(
        traced("llama"), DP_TP, sequence=True, zero=3, **BOTH
    ),
    "qwen3, a norm on split heads": lambda: by_preset(traced("qwen3"), DP_TP, **BOTH),
    "bert, biases": lambda: by_preset(traced("bert"), DP_TP, zero=3, **BOTH),
    "gpt2, ZeRO 3": lambda: by_preset(traced("gpt2"), hp.Mesh(dp=4), data="dp", zero=3),
    "phi3, stock plan": lambda: stock("phi3", TP),
    "sequence only": sequence_only,
    "tensor axis first": lambda: by_preset(stack(), hp.Mesh(tp=2, dp=2), zero=3, **BOTH),
    "an idle axis": lambda: by_preset(stack(), hp.Mesh(dp=2, spare=2), data="dp"),
    "hybrid sharding": hybrid,
    "hostile names": hostile,
    "gemma, a scaled embedding": gemma,
}
TRANSFORMERS = {
    "llama": lambda: by_preset(traced("llama"), DP_TP, **BOTH),
    "llama, fewer KV heads than ranks": lambda: by_preset(traced("llama"), TP, tensor="tp"),
    "llama, stock rules turned off": lambda: only_the_mlp("llama", "{gate,up}_proj", "[tp, _]"),
    "qwen3, ZeRO 3": lambda: by_preset(traced("qwen3"), DP_TP, zero=3, **BOTH),
    "phi3, fused gate and up": lambda: only_the_mlp("phi3", "gate_up_proj", "[2*tp, _]"),
    "gemma, a scaled embedding": gemma,
    "bert, no stock plan": lambda: by_preset(traced("bert"), DP_TP, **BOTH),
}
STOCK = {"llama": FOUR_HEADS | {"vocab_size": 68}, "phi3": {"vocab_size": 68}}


def text_of(sharded, format):
    return export_text(rank_program_of(sharded), format)


def torch_trial(sharded):
    model, axes = sharded.program.root.callee, dict(sharded.plan.mesh.shape)
    return Trial(sharded, functools.partial(with_torch, text_of(sharded, "torch"), model, axes))


def transformers_trial(sharded, config, folder):
    model, sizes = sharded.program.root.callee, json.loads(config)
    model.save_pretrained(folder)
    # transformers averages over the data-parallel ranks.
    replicas = math.prod(sizes.get(key, 1) for key in ("fsdp_size", "dp_replicate_size"))
    return Trial(
        sharded, functools.partial(with_transformers, config, type(model), folder), replicas
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Every trial, with what its ranks gave. They share four workers, which are slow to start."""
    trials = {("torch", name): torch_trial(make()) for name, make in TORCH.items()}
    for name, make in TRANSFORMERS.items():
        sharded, folder = make(), tmp_path_factory.mktemp("model")
        config = text_of(sharded, "transformers")
        trials["transformers", name] = transformers_trial(sharded, config, folder)
        if "fused" in name:
            reads_packed = functools.partial(read_back, trials["transformers", name].build, "phi3")
    for family, config in STOCK.items():
        folder = tmp_path_factory.mktemp("model")
        trials["stock", family] = transformers_trial(
            stock(family, TP, **config), '{"tp_size": 4}', folder
        )
    jobs = {key: trial.job for key, trial in trials.items()} | {"packed": reads_packed}
    for name in ("llama", "llama, sequence and ZeRO 3"):
        jobs["read", name] = functools.partial(read_back, trials["torch", name].build, "llama")
    jobs["another mesh"] = functools.partial(
        read_back,
        functools.partial(
            with_torch, text_of(trials["torch", "llama"].sharded, "torch"), nn.Identity(), {"tp": 4}
        ),
        "llama",
    )
    return trials, on_workers(4, jobs)


@pytest.mark.parametrize("name", TORCH)
def test_the_torch_script_gives_the_unsharded_outputs_and_gradients(finished, name):
    trials, results = finished
    trials["torch", name].judge(results["torch", name])


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_tp_plan_gives_the_unsharded_outputs_and_gradients(finished, name):
    trials, results = finished
    trials["transformers", name].judge(results["transformers", name])


@pytest.mark.parametrize("name", ["llama, tensor only", "sequence only"])
def test_torch_issues_the_plans_collectives(finished, name):
    trial, seen = finished[0]["torch", name], succeeded(finished[1]["torch", name])[0]
    assert seen["forward"] == trial.listed("forward")
    # A norm's gradient is reduced only when the optimizer reads it.
    activations = [each for each in trial.listed("backward") if each[1] > 8]
    assert sorted(seen["backward"]) == sorted(activations)


@pytest.mark.parametrize(
    "name",
    [
        "llama, fewer KV heads than ranks",
        "llama, stock rules turned off",
        "phi3, fused gate and up",
    ],
)
def test_transformers_issues_the_plans_forward_collectives(finished, name):
    trial, seen = finished[0]["transformers", name], succeeded(finished[1]["transformers", name])[0]
    assert seen["forward"] == trial.listed("forward")


@pytest.mark.parametrize(("family", "count"), [("llama", 6), ("phi3", 10)])
def test_a_stock_plan_shows_the_collectives_that_transformers_issues(finished, family, count):
    trial, results = finished[0]["stock", family], finished[1]["stock", family]
    trial.judge(results)
    assert len(trial.listed("forward")) == count
    for seen in results:
        assert seen["forward"] == seen["inference"] == trial.listed("forward")


@pytest.mark.parametrize("name", ["llama", "llama, sequence and ZeRO 3"])
def test_a_dtensor_model_is_read_back_with_its_layouts(finished, name):
    original = finished[0]["torch", name].sharded
    for plan in succeeded(finished[1]["read", name]):
        again = hp.infer(original.program, plan)
        assert again.params == original.params
        assert (again.inputs, again.outputs) == (original.inputs, original.outputs)
        assert again.run(backward=True).ok


def test_a_fused_weight_that_transformers_sharded_is_read_as_blocks(finished):
    (plan, *_) = succeeded(finished[1]["packed"])
    assert str(plan.params["model.layers.*.mlp.gate_up_proj.weight"]) == "[2*tp, _]"


def test_the_torch_script_refuses_another_mesh(finished):
    assert all(
        "ValueError: This plan is for the mesh" in each for each in finished[1]["another mesh"]
    )


def test_a_hostile_name_is_still_the_parameters_name(finished):
    (result, *_) = succeeded(finished[1]["torch", "hostile names"])
    assert {f"{name}.weight" for name in HOSTILE} <= result["grads"].keys()
