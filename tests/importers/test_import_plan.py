"""Other tools' plans as people write them. Real workers confirm them in tests/exporters."""

import pytest
import torch
from torch import nn

import hp_explore as hp
from tests.support.models import llama3_program, tiny_program
from tests.support.small_models import Stack

TP, DP_TP = hp.Mesh(tp=2), hp.Mesh(dp=2, tp=2)

OVERRIDES = """\
optimizer: {lr: 1.0e-4}
plan_overrides:
  - match: "layers.*.up"   # column parallel
    params:
      weight: {tp: "shard(0)"}
      bias: {tp: Shard(0), cp: replicate}
    in_dst: auto
  - match: [layers.0.down, "layers.[1-9].down"]
    params: {weight: {tp: shard(-1)}}
    out_src: {tp: partial}
    out_dst: {output: {tp: replicate}}
  - match: "*.norm"
    when: cp
    inner_wrapper: some_registered_name
  - match: layers.1.down
    region_dispatch: false
    local_compute_fn: {_target_: kernels.fused}
"""


def forward(program, plan):
    collectives = hp.infer(program, plan).collectives
    return [(each.kind, each.module) for each in collectives if each.phase == "forward"]


@pytest.fixture(scope="module")
def stack():
    return hp.trace(Stack(), torch.randn(4, 4, 8))


def test_a_stock_plan_is_the_same_at_any_size():
    """At this batch, gathering a weight would be cheaper than what transformers does."""
    program = llama3_program(layers=2, batch=64, tokens=512)
    per_layer = [
        f"model.layers.{n}.{m}" for n in "01" for m in ("self_attn.o_proj", "mlp.down_proj")
    ]
    assert forward(program, hp.import_plan(program, mesh=hp.Mesh(dp=2, tp=8))) == [
        *(("all_reduce", module) for module in ("model.embed_tokens", *per_layer)),
        ("all_gather", "lm_head"),
    ]


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3", "mixtral"])
def test_a_stock_plan_runs_right_with_the_batch_on_the_other_axes(family):
    sharded = hp.infer(tiny_program(family), hp.import_plan(tiny_program(family), mesh=DP_TP))
    assert [str(layout) for layout in sharded.inputs] == ["[dp, _]"]
    assert sharded.run(backward=True).ok


def test_rules_go_over_the_stock_plan_and_an_empty_plan_turns_it_off():
    program = tiny_program("qwen3")
    stock, own = (
        forward(program, hp.import_plan(program, rules, mesh=TP))
        for rules in (None, {"lm_head": "replicate"})
    )
    assert stock == [*own, ("all_gather", "lm_head")]
    assert hp.import_plan(program, {}, mesh=TP) == hp.Plan(TP)


def test_a_distributed_config_brings_its_mesh():
    program = tiny_program("qwen3")
    sharded = hp.infer(program, hp.import_plan(program, {"tp_size": 2, "fsdp_size": 2}))
    assert sharded.plan.mesh == hp.Mesh(fsdp=2, tp=2)
    assert str(sharded.params["model.layers.0.mlp.up_proj.weight"]) == "[tp*fsdp, _]"
    assert sharded.run(backward=True).ok


@pytest.mark.parametrize(
    ("family", "source", "mesh", "message"),
    [
        ("llama", None, hp.Mesh(tp=4), "transformers would fail or compute something else"),
        ("phi3", {"model.layers.*.mlp.gate_up_proj": "colwise"}, TP, "no style makes"),
        ("llama", {"model.layers.*.mlp.down_proj": "replicate"}, TP, "no style makes"),
        ("llama", {"layers.*.mlp.up_proj": "colwise"}, TP, "mean 'model.layers.*.mlp.up_proj'"),
        ("llama", {"model.layers.0.mlp.up_proj": "colwise"}, TP, "* for each layer's number"),
        ("llama", {"lm_head": "columnwise"}, TP, "Did you mean 'colwise'"),
        ("llama", {"lm_head": "rowwise_split_input"}, TP, "one tied weight"),
        ("llama", {"tp_size": 4}, TP, "not Mesh(tp=2)"),
        ("llama", {"tp_size": 2, "ep_size": 2}, None, "ep_size: Only tensor and data"),
        ("llama", None, None, "Give a mesh"),
        ("llama", None, hp.Mesh(model=2), "no axis 'tp'"),
        ("llama", 3, TP, "Expected a tp_plan"),
        ("llama", nn.Linear(2, 2), TP, "is a DTensor"),
        ("gpt2", None, TP, "has no stock tp_plan"),
    ],
)
def test_a_tp_plan_that_cannot_work_says_why(family, source, mesh, message):
    with pytest.raises((hp.PlanError, hp.LayoutError)) as caught:
        hp.import_plan(tiny_program(family), source, mesh=mesh)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "saved", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_plan_overrides_in_a_training_config_become_pins_and_injections(stack, saved, tmp_path):
    (tmp_path / "train.yaml").write_bytes(saved(OVERRIDES))
    plan = hp.import_plan(stack, tmp_path / "train.yaml", mesh=DP_TP)
    assert {name: str(layout) for name, layout in plan.params.items()} == {
        "layers.*.up.weight": "[tp, _]",
        "layers.*.up.bias": "[tp]",
        "layers.*.down.weight": "[_, tp]",
    }
    assert forward(stack, plan) == [("all_reduce", f"layers.{n}.down") for n in "01"]
    (rule,) = plan.injections
    assert (rule.match, rule.targets) == (("layers.1.down",), {"local_compute_fn": "kernels.fused"})


SWAP = {"match": "*.norm", "module_type": "a.Norm", "replace_module": {"_target_": "a.fused"}}
METHOD = {"match": "*.up.forward", "replace": {"kind": "method", "implementation": "a.fused"}}


@pytest.mark.parametrize(
    ("recipe", "said"),
    [
        ({"plan_overrides": [SWAP]}, r"replace_module of '\*.norm' is left out"),
        ({"plan_overrides": [METHOD | {"params": {}}]}, "replace of .* is left out"),
        ({"plan_overrides": [{"match": "*.upp"}]}, "matches no module. Did you mean"),
        ({"accelerator": {"tp_size": 2}}, "No entry declares 4 of 4 weights"),
        ({"plan_overrides": [], "fsdp_config": {}}, "nothing from fsdp_config"),
    ],
)
def test_what_a_recipe_has_beyond_the_plan_is_named(stack, recipe, said):
    with pytest.warns(UserWarning, match=said):
        hp.import_plan(stack, recipe, mesh=TP)


@pytest.mark.parametrize("is_on", [True, False])
def test_a_recipe_s_accelerator_gives_the_mesh_and_the_conditions(stack, is_on):
    entry = {"match": "*.up", "when": "sequence_parallel", "params": {"weight": {"tp": "shard(0)"}}}
    recipe = {"accelerator": {"tp_size": 2, "sequence_parallel": is_on}, "plan_overrides": [entry]}
    with pytest.warns(UserWarning, match="No entry declares"):
        plan = hp.import_plan(stack, recipe)
    assert plan.mesh == TP and bool(plan.params) == is_on


@pytest.mark.parametrize("extra", [{"dp_size": 4}, {"TP_PLAN": {}}, {"enable_expert_parallel": 1}])
def test_no_key_of_a_distributed_config_is_dropped(extra):
    with pytest.raises(hp.PlanError, match=next(iter(extra))):
        hp.import_plan(tiny_program("llama"), {"tp_size": 2} | extra)
    with pytest.warns(UserWarning, match="leave out fsdp_cpu_offload"):
        hp.import_plan(tiny_program("llama"), {"tp_size": 2, "fsdp_size": 2, "fsdp_cpu_offload": 1})


def test_a_later_entry_replaces_a_whole_field(stack):
    entries = [
        {"match": "*.up", "params": {"weight": {"tp": "shard(0)"}, "bias": {"tp": "shard(0)"}}},
        {"match": "layers.1.up", "params": "none"},
    ]
    params = hp.infer(stack, hp.import_plan(stack, entries, mesh=TP)).params
    split = [name for name, layout in params.items() if layout.axes]
    assert split == ["layers.0.up.weight", "layers.0.up.bias"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layers.*.up", "layers.0.upp", "line 3: plan_overrides[0]['match']: 'layers.0.upp'"),
        ('weight: {tp: "', 'weigth: {tp: "', "line 5: plan_overrides[0]['params']['weigth']"),
        ("shard(-1)", "shard(2)", "line 9: plan_overrides[1]['params']['weight']['tp']: shard(2)"),
        ("partial", "pending", "Expected replicate, partial or shard(N)"),
        ("{tp: partial}", "{dp: partial}", "for the axes tp, cp, ep alone"),
        ("when: cp", "when: low_precision", "Only cp and ep can be told from a mesh"),
        ("    when: cp\n", "", "'some_registered_name' is not a dotted path"),
        ("optimizer: {lr: 1.0e-4}", "accelerator: {tp_size: 4}", "It is 4, but the mesh is"),
        ("out_dst", "out_dest", "Did you mean 'out_dst'"),
        (OVERRIDES, "mesh: {tp: 2}", "Read it with Plan.load"),
        (OVERRIDES, "", "It is empty"),
    ],
)
def test_a_mistake_in_plan_overrides_names_its_place(stack, old, new, message, tmp_path):
    (tmp_path / "train.yaml").write_text(OVERRIDES.replace(old, new))
    with pytest.raises(hp.PlanError, match=r"train\.yaml") as caught:
        hp.import_plan(stack, tmp_path / "train.yaml", mesh=DP_TP)
    assert message in str(caught.value)
