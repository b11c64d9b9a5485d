"""Advice and explanations: each names the cause, and the plan that it offers does what it says."""

import functools
import itertools

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.cost import advise, explain
from hp_explore.planning.search.driver import fitting_plan
from hp_explore.sharded import rank_program_of
from tests.support.models import llama3_program, tiny, tiny_program

MESH = hp.Mesh(dp=2, tp=8)


@pytest.fixture(scope="module")
def llama():
    return llama3_program("8b", layers=3, batch=8, tokens=2048)


def advice_for(program, plan, *args, **options):
    found = advise(rank_program_of(hp.infer(program, plan)), *args, **options)
    return {advice.kind: advice for advice in reversed(found)}


def forward_kinds(program, plan):
    return [each.kind for each in hp.infer(program, plan).collectives if each.phase == "forward"]


def test_a_sound_plan_gets_no_advice(llama):
    assert advice_for(llama, hp.preset(llama, MESH, data="dp", tensor="tp")) == {}


@pytest.mark.parametrize(
    ("family", "params", "weight", "fixed"),
    [
        (
            "gpt2",
            {
                "*.c_attn.weight": "[_, tp]",
                "*.c_attn.bias": "[tp]",
                "*.attn.c_proj.weight": "[tp, _]",
            },
            "transformer.h.1.attn.c_attn.weight",
            "[_, 3*tp]",
        ),
        (
            "phi3",
            {"*.qkv_proj.weight": "[tp, _]"},
            "model.layers.1.self_attn.qkv_proj.weight",
            "[(32+16+16)*tp, _]",
        ),
        (
            "phi3",
            {"*.gate_up_proj.weight": "[tp, _]"},
            "model.layers.1.mlp.gate_up_proj.weight",
            "[2*tp, _]",
        ),
    ],
)
def test_a_fused_weight_cut_across_its_blocks_is_split_by_block(family, params, weight, fixed):
    program, plan = tiny_program(family), hp.Plan(hp.Mesh(tp=2), params=params)
    advice = advice_for(program, plan)["fused"]
    sharded = hp.infer(program, advice.plan)
    assert str(sharded.params[weight]) == fixed
    assert "all_gather" in forward_kinds(program, plan)
    assert "all_gather" not in forward_kinds(program, advice.plan)
    assert sharded.run(backward=True).ok


def test_a_large_gather_is_removed_by_undoing_the_pin_that_causes_it(llama):
    good = hp.preset(llama, MESH, data="dp", tensor="tp")
    bad = good.replace(module_outputs=good.module_outputs | {"*.{gate,up}_proj": {0: "[dp, _, _]"}})
    advice = advice_for(llama, bad)["gather"]
    assert "*.{gate,up}_proj" in advice.detail
    seconds = [hp.infer(llama, plan).cost().seconds for plan in (good, bad, advice.plan)]
    assert seconds[2] == pytest.approx(seconds[0])
    assert advice.saves == pytest.approx(seconds[1] - seconds[2])


@pytest.mark.parametrize(
    ("shape", "better"), [({"tp": 8, "dp": 2}, MESH), ({"dp": 2, "tp": 16}, hp.Mesh(dp=4, tp=8))]
)
def test_tensor_parallelism_across_nodes_is_brought_inside_one(shape, better):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
        program = hp.trace(model, (torch.empty(262144, 1024),))
    plan = hp.preset(program, hp.Mesh(**shape), data="dp", tensor="tp")
    advice = advice_for(program, plan)["across_nodes"]
    assert advice.plan.mesh == better
    assert advice.saves > 0
    assert "across_nodes" not in advice_for(program, advice.plan)


def test_data_parallelism_across_nodes_is_no_fault(llama):
    assert "across_nodes" not in advice_for(llama, hp.preset(llama, MESH, data="dp", tensor="tp"))


@torch.library.custom_op("advice_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


def test_an_operator_without_a_rule_is_named():
    program = hp.trace(lambda x: mystery(x * 2), (torch.randn(8, 4),))
    advice = advice_for(program, hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"]))["no_rule"]
    assert "mystery" in advice.title
    assert "Rules tab" in advice.detail
    assert forward_kinds(program, advice.plan) == []


def test_weights_that_do_not_fit_are_sharded():
    program = llama3_program("8b", layers=3, batch=8, tokens=128)
    # Unsharded, each parameter takes 16 bytes.
    hardware = {"like": "h100", "memory": 6 * sum(v.type.numel for v in program.params.values())}
    advice = advice_for(program, hp.preset(program, hp.Mesh(dp=8), data="dp"), hardware)["memory"]
    assert "ZeRO" in advice.detail
    assert hp.infer(program, advice.plan).cost(hardware).fits


def blocks(batch):
    with torch.device("meta"):
        layers = [
            nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(6)
        ]
        return hp.trace(
            nn.Sequential(*layers).bfloat16(), (torch.empty(batch, 2048, 1024).bfloat16(),)
        )


@pytest.mark.parametrize("share", [0.8, 0.4, 0.2])
def test_the_first_fix_is_as_fast_as_any_mix_of_remedies_that_fits(share):
    program, mesh = blocks(16), hp.Mesh(dp=4)
    plan = hp.preset(program, mesh, data="dp")
    hardware = {"like": "h100", "memory": share * hp.infer(program, plan).cost().total_memory}
    mixes = itertools.product(range(4), (1, 2, 4), (None, "pointwise", "layers"))
    plans = (
        hp.preset(program, mesh, data="dp", zero=z, microbatches=m, recompute=r)
        for z, m, r in mixes
    )
    costs = [hp.infer(program, each).cost(hardware) for each in plans]
    found = advise(rank_program_of(hp.infer(program, plan)), hardware)
    fixes = [
        hp.infer(program, a.plan).cost(hardware) for a in found if a.kind in ("memory", "other_fit")
    ]
    assert all(fix.fits for fix in fixes)
    assert [fix.seconds for fix in fixes] == sorted(fix.seconds for fix in fixes)
    assert fixes[0].seconds <= 1.02 * min(cost.seconds for cost in costs if cost.fits)


def test_more_devices_than_samples_are_named_as_idle():
    advice = advice_for(blocks(8), hp.Plan(hp.Mesh(dp=16), inputs=["[dp, _, _]"]))["idle"]
    assert "idle 50%" in advice.detail


def test_a_prefetched_gather_is_no_large_gather():
    program = blocks(1024)
    plan = hp.preset(program, hp.Mesh(dp=16), data="dp", zero=3)
    assert "gather" not in advice_for(program, plan)


def test_where_nothing_small_fits_the_advice_has_no_plan(llama):
    plan = hp.preset(llama, MESH, data="dp", tensor="tp")
    advice = advice_for(llama, plan, {"like": "h100", "memory": 1e6})["memory"]
    assert advice.plan is None
    assert "Search" in advice.detail
    assert "hp." not in advice.detail


def test_where_no_small_change_fits_the_search_finds_a_fix(llama):
    plan, card = hp.Plan(hp.Mesh(a=16)), {"like": "h100", "memory": 4e9}
    assert advice_for(llama, plan, card)["memory"].plan is None
    search = functools.partial(fitting_plan, llama, plan, hardware=card)
    advice = advice_for(llama, plan, card, search=search)["memory"]
    assert advice.plan.mesh == plan.mesh
    assert hp.infer(llama, advice.plan).cost(card).fits


@pytest.mark.parametrize(
    ("family", "roles", "weight", "odd"),
    [
        ("mixtral", {"expert": "b"}, "model.layers.0.mlp.experts.down_proj", "[_, _, b]"),
        ("llama", {"tensor": "b", "zero": 2}, "model.layers.0.mlp.down_proj.weight", "[b, _]"),
    ],
)
def test_the_remedy_for_one_layers_odd_pin_makes_it_like_the_others(family, roles, weight, odd):
    model, inputs = tiny(family, num_hidden_layers=3)
    program = hp.trace(model, (), inputs)
    good = hp.infer(program, hp.preset(program, hp.Mesh(a=2, b=2), data="a", **roles))
    bad = hp.infer(program, good.plan.replace(params={**good.plan.params, weight: odd}))
    known = {(each.kind, each.module, each.axes) for each in good.collectives}
    new = next(c for c in bad.collectives if (c.kind, c.module, c.axes) not in known)
    found = explain(rank_program_of(bad), new)
    assert ("params", weight) in found.pins
    assert hp.infer(program, found.plan).params == good.params


def test_advice_can_be_cancelled(llama):
    def cancel(fraction, text):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        advice_for(llama, hp.Plan(MESH, params={"*.up_proj.weight": "[_, tp]"}), progress=cancel)


def test_a_gather_is_traced_to_the_input_pin_and_the_operator():
    program = hp.trace(lambda x: (x * 2).argsort(-1), (torch.randn(8, 16),))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(tp=4), inputs=["[_, tp]"]))
    found = explain(rank_program_of(sharded), sharded.collectives[0])
    assert found.pins == [("inputs", "x")]
    assert found.call.op.name == "argsort"
    assert str(hp.infer(program, found.plan).inputs[0]) == "[tp, _]"
    assert found.change.startswith("Pin x (inputs) to [tp, _].")


def test_a_gradient_sum_is_traced_to_the_split_batch():
    program = hp.trace(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), (torch.randn(8, 4),))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(dp=2), inputs={"input": "[dp, _]"}))
    found = explain(rank_program_of(sharded), sharded.collectives[0])
    assert found.pins == [("inputs", "input")]
    assert found.call.region.name == "1"


@pytest.mark.parametrize(
    "roles",
    [
        {"data": "a", "tensor": "b", "zero": 3},
        {"data": "a", "tensor": "b", "zero": 1, "sequence": True},
        {"pipeline": "a", "context": "b"},
        {"data": "a", "expert": "b"},
    ],
)
def test_every_kind_of_collective_has_a_plan_without_it(roles):
    program = tiny_program("mixtral" if "expert" in roles else "llama")
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(a=2, b=2), **roles))
    kinds = {(c.kind, c.axes, c.phase, type(c.step)): c for c in sharded.collectives}
    for collective in kinds.values():
        found = explain(rank_program_of(sharded), collective)
        assert found.pins or collective.axes == (roles.get("pipeline"),)
        after = hp.infer(program, found.plan).collectives
        assert after.count(collective) < sharded.collectives.count(collective)
