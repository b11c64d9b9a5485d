"""Presets on unmodified models, against the papers' figures and the unsharded answer."""

import collections
import itertools

import pytest
import torch

import hp_explore as hp
from hp_explore.planning.presets.stages import _balanced
from tests.support.kinds import assert_runs_right, kinds, under_preset
from tests.support.models import FAMILIES, llama3_program, tiny, tiny_program

LAYER = "model.layers.1."


def traced(family, labels=False, **config):
    model, inputs = tiny(family, **config)
    return hp.trace(model, (), inputs | ({"labels": inputs["input_ids"].clone()} if labels else {}))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("more", [{}, {"sequence": True, "zero": 3}])
def test_data_and_tensor_parallel_match_the_unsharded_model(family, more):
    sharded = under_preset(tiny_program(family), {"dp": 2, "tp": 2}, data="dp", tensor="tp", **more)
    assert not any(layout.partial for layout in sharded.outputs)
    if not more:
        assert set(kinds(sharded)) == {"all_reduce"}
    assert_runs_right(sharded)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_all_roles_combine(family):
    mesh = {"pp": 2, "dp": 2, "cp": 2, "tp": 2}
    roles = {"data": "dp", "tensor": "tp", "context": "cp", "pipeline": "pp"}
    assert_runs_right(under_preset(tiny_program(family), mesh, sequence=True, zero=1, **roles))


def test_megatron_has_two_all_reduces_a_layer_each_way():
    sharded = under_preset(llama3_program(layers=3), {"tp": 8}, tensor="tp")
    assert kinds(sharded, "forward", LAYER) == kinds(sharded, "backward", LAYER)
    assert kinds(sharded, "forward", LAYER) == ["all_reduce"] * 2


def test_sequence_parallel_sends_no_more_than_the_all_reduces_that_it_replaces():
    def forward(**more):
        sharded = under_preset(llama3_program(layers=3), {"tp": 8}, tensor="tp", **more)
        return [c for c in sharded.collectives if c.phase == "forward" and LAYER in c.module]

    plain, split = forward(), forward(sequence=True)
    assert [each.kind for each in split] == ["all_gather", "reduce_scatter"] * 2
    assert sum(each.bytes for each in split) == sum(each.bytes for each in plain)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_context_parallel_exchanges_queries_keys_values_and_result(attention):
    program = traced("llama", num_key_value_heads=4, attn_implementation=attention)
    sharded = under_preset(program, {"cp": 2}, context="cp")
    assert kinds(sharded, inside=LAYER) == ["all_to_all"] * 4
    assert str(sharded.outputs[0]) == "[_, cp, _]"
    assert_runs_right(sharded)


def test_fused_weights_are_split_block_by_block():
    gpt2 = under_preset(tiny_program("gpt2"), {"tp": 2}, tensor="tp").params
    phi3 = under_preset(tiny_program("phi3"), {"tp": 2}, tensor="tp").params
    assert str(gpt2["transformer.h.0.attn.c_attn.weight"]) == "[_, 3*tp]"
    assert str(phi3["model.layers.0.self_attn.qkv_proj.weight"]) == "[(32+16+16)*tp, _]"
    assert str(phi3["model.layers.0.mlp.gate_up_proj.weight"]) == "[2*tp, _]"


@pytest.mark.parametrize(("family", "weight"), [("llama", "k_proj"), ("phi3", "qkv_proj")])
def test_fewer_kv_heads_than_ranks_are_copied(family, weight):
    sharded = under_preset(tiny_program(family), {"tp": 4}, tensor="tp")
    assert "tp/2" in str(sharded.params[f"model.layers.0.self_attn.{weight}.weight"])
    assert kinds(sharded, inside=LAYER) == ["all_reduce"] * 2
    assert_runs_right(sharded)


def test_the_loss_is_taken_without_gathering_the_logits():
    sharded = under_preset(traced("llama", labels=True), {"dp": 2, "tp": 2}, data="dp", tensor="tp")
    assert set(kinds(sharded)) == {"all_reduce"}
    assert [str(layout) for layout in sharded.outputs] == ["[]", "[dp, _, tp]"]
    assert_runs_right(sharded)


def test_zero_3_gathers_twice_and_scatters_once():
    sharded = under_preset(tiny_program("llama"), {"dp": 2}, data="dp", zero=3)
    found = [(c.phase, c.kind) for c in sharded.collectives if c.module == f"{LAYER}mlp.up_proj"]
    assert collections.Counter(found) == collections.Counter(
        [("forward", "all_gather"), ("backward", "all_gather"), ("backward", "reduce_scatter")]
    )


def test_stages_give_the_head_its_share():
    # Llama 3 8B's head has the arithmetic of 2.4 layers.
    plan = hp.preset(llama3_program(layers=10), hp.Mesh(pp=2), pipeline="pp")
    assert plan.pipeline.starts == ("model.layers.6",)


def test_no_other_cut_has_a_quicker_slowest_stage():
    generator = torch.Generator().manual_seed(0)
    for stages in [2, 3, 4, 5] * 25:
        work = torch.randint(1, 20, (7,), generator=generator).tolist()

        def slowest(starts, work=work):
            return max(sum(work[a:b]) for a, b in itertools.pairwise([0, *starts, len(work)]))

        starts = _balanced(work, stages)
        assert starts == sorted(set(starts) - {0, len(work)})
        assert slowest(starts) == min(map(slowest, itertools.combinations(range(1, 7), stages - 1)))


def test_a_plan_has_patterns_and_not_copies_of_a_layer():
    plan = hp.preset(llama3_program(layers=10), hp.Mesh(tp=8), tensor="tp")
    assert len(plan.params) <= 6


@pytest.mark.parametrize(
    ("config", "mesh", "roles", "message"),
    [
        (
            {"hidden_size": 80, "num_attention_heads": 20, "num_key_value_heads": 5},
            {"tp": 4},
            {"tensor": "tp"},
            r"self_attn \(modeling_llama.py:\d+\): cannot split 5 KV heads over tp=4. Use tp=5, ",
        ),
        ({}, {"tp": 3}, {"tensor": "tp"}, "cannot split 4 heads over tp=3. Use tp=2 or 4"),
        ({}, {"dp": 8}, {"data": "dp"}, "batch of 4 .* Use dp=2 or 4, or trace with a batch of 8"),
        ({}, {"cp": 3}, {"context": "cp"}, "8 tokens .* Use cp=2, 4 or 8, or pad it to 9"),
        ({}, {"cp": 8}, {"context": "cp"}, "4 heads over cp=8. Use cp=2 or 4"),
        ({}, {"pp": 64}, {"pipeline": "pp"}, "Use pp=15 or less"),
        ({}, {"pp": 2}, {"pipeline": "pp", "microbatches": 3}, "Use microbatches=1, 2 or 4"),
    ],
)
def test_a_size_that_does_not_divide_says_which_would(config, mesh, roles, message):
    with pytest.raises(hp.LayoutError, match=message):
        hp.preset(traced("llama", **config), hp.Mesh(**mesh), **roles)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"tensor": "tq"}, "no axis 'tq'"),
        ({"data": "tp", "tensor": "tp"}, "give each its own axis"),
        ({"sequence": True}, "give tensor= too"),
        ({"tensor": "tp", "sequence": "tp"}, "True or False"),
        ({"zero": 3}, "give data= too"),
        ({"data": "tp", "zero": 4}, "0, 1, 2 or 3"),
        ({"data": True}, "names a mesh axis"),
    ],
)
def test_roles_that_make_no_sense_are_refused(roles, message):
    with pytest.raises((hp.PlanError, hp.LayoutError), match=message):
        hp.preset(tiny_program("llama"), hp.Mesh(tp=2), **roles)


def test_roles_on_axes_of_one_device_do_nothing():
    sharded = under_preset(
        tiny_program("llama"), {"dp": 1, "tp": 1}, data="dp", tensor="tp", zero=3
    )
    assert sharded.collectives == []
