"""The training step that presets write: HSDP, ZeRO's axes, microbatches and schedules."""

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.inference.analysis.input_dims import microbatch_dims
from hp_explore.plan import Pipeline
from tests.support.kinds import assert_runs_right, under_preset
from tests.support.models import tiny, tiny_program

UP = "model.layers.0.mlp.up_proj.weight"


def stack(batch, layers=8):
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(layers))
    return hp.trace(nn.Sequential(*blocks), (torch.randn(batch, 8),))


def test_hsdp_shards_the_batch_over_both_axes_and_the_weights_over_one():
    sharded = under_preset(stack(8, 2), {"rep": 2, "dp": 2}, replicate="rep", data="dp", zero=3)
    assert str(sharded.outputs[0]) == "[rep*dp, _]"
    assert str(sharded.params["0.0.weight"]) == "[dp, _]"
    assert {(each.kind, each.axes) for each in sharded.collectives} == {
        ("all_gather", ("dp",)),
        ("reduce_scatter", ("dp",)),
        ("all_reduce", ("rep",)),
    }
    assert_runs_right(sharded)


def test_fsdp_shards_over_data_and_context_together():
    sharded = under_preset(
        tiny_program("llama"), {"dp": 2, "cp": 2}, data="dp", context="cp", zero=3
    )
    assert str(sharded.params[UP]) == "[dp*cp, _]"
    assert {
        each.axes for each in sharded.collectives if each.module in UP and "up_" in each.module
    } == {("dp", "cp")}
    assert_runs_right(sharded)


def test_zero_shards_over_the_expert_axis_only_outside_the_experts():
    sharded = under_preset(
        tiny_program("mixtral"), {"dp": 2, "ep": 2}, data="dp", expert="ep", zero=3
    )
    assert str(sharded.params["model.layers.0.self_attn.q_proj.weight"]) == "[dp*ep, _]"
    experts = [str(at) for name, at in sharded.params.items() if ".experts." in name]
    assert experts and all(at.count("ep") == at.count("dp") == 1 for at in experts)
    assert_runs_right(sharded)


def test_a_data_axis_of_one_device_leaves_zero_to_the_context_axis():
    plan = hp.preset(tiny_program("llama"), hp.Mesh(dp=1, cp=2), data="dp", context="cp", zero=1)
    assert {layout.axes[0].name for layout in plan.optimizer.values()} == {"cp"}


def test_microbatches_without_a_pipeline_accumulate_gradients():
    plan = hp.preset(stack(16), hp.Mesh(dp=2), data="dp", microbatches=4, recompute=None)
    assert (plan.microbatches, plan.pipeline) == (4, None)
    assert hp.preset(stack(16), hp.Mesh(dp=2), data="dp").microbatches == 1


def test_a_pipeline_of_one_rank_is_no_pipeline():
    step = {"schedule": "interleaved", "virtual_stages": 3, "microbatches": 2}
    plan = hp.preset(stack(4), hp.Mesh(pp=1), pipeline="pp", **step)
    assert (plan.microbatches, plan.pipeline) == (2, None)


@pytest.mark.parametrize(
    ("batch", "step", "schedule", "stages", "microbatches"),
    [
        (14, {}, "1f1b", 2, 7),
        (14, {"schedule": "interleaved"}, "interleaved", 4, 2),
        (24, {"virtual_stages": 4}, "interleaved", 8, 8),
        (3, {"schedule": "interleaved"}, "interleaved", 4, 3),
        (24, {"schedule": "zero_bubble"}, "zero_bubble", 2, 8),
        (24, {"schedule": "zero_bubble", "virtual_stages": 2}, "zero_bubble", 4, 8),
        (24, {"schedule": "gpipe", "virtual_stages": 2, "microbatches": 1}, "gpipe", 4, 1),
        (24, {"schedule": "interleaved", "microbatches": 1}, "interleaved", 4, 1),
    ],
)
def test_a_schedule_gets_stages_and_microbatches_that_suit_it(
    batch, step, schedule, stages, microbatches
):
    sharded = under_preset(stack(batch), {"pp": 2}, pipeline="pp", **step)
    starts = tuple(str(layer) for layer in range(8 // stages, 8, 8 // stages))
    assert sharded.plan.pipeline == Pipeline("pp", starts, microbatches, schedule)
    assert sharded.cost().seconds > 0


def test_the_rest_of_the_step_is_kept_in_the_plan():
    step = {"recompute": ["attention", "pointwise", "*.mlp"], "precision": "bf16", "loss_chunks": 2}
    plan = hp.preset(tiny_program("llama"), hp.Mesh(dp=2), data="dp", **step)
    assert plan == hp.preset(tiny_program("llama"), hp.Mesh(dp=2), data="dp").replace(**step)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"data": "dp", "microbatches": 4},
            r"batch of 10 into 4 .* 20 over dp=2\). .*=1, 2, 5 or 10, or trace .* of 24",
        ),
        ({"microbatches": 0}, "microbatches: Expected a whole number"),
        (
            {"pipeline": "pp", "virtual_stages": 2, "microbatches": 5},
            "equal rounds.*=1, 2, 4, 10 or 20",
        ),
        ({"schedule": "gpipe"}, "give pipeline= too"),
        ({"virtual_stages": 2}, "give pipeline= too"),
        ({"pipeline": "pp", "schedule": "interleave"}, "Did you mean 'interleaved'"),
        ({"pipeline": "pp", "schedule": "interleaved", "virtual_stages": 1}, "virtual_stages=2 or"),
        ({"pipeline": "pp", "schedule": "1f1b", "virtual_stages": 2}, "Use schedule='interleaved'"),
        ({"pipeline": "pp", "virtual_stages": 0}, "virtual_stages: Expected a whole number"),
        (
            {"pipeline": "pp", "virtual_stages": 5},
            "= 10 stages: only 8 .* virtual_stages=4 or less",
        ),
        ({"replicate": "dp", "data": "dp"}, "give each its own axis"),
        ({"replicate": "dp", "zero": 3}, "give data= too"),
        ({"recompute": "attention"}, "Sequential has no attention. Use recompute='layers'"),
        ({"recompute": "layer"}, "matches nothing. Did you mean 'layers'"),
        ({"recompute": ["layers", "*.mlp"]}, r"'\*.mlp' matches nothing"),
        ({"precision": "bf17"}, "no precision 'bf17'"),
        ({"loss_chunks": 4}, "returns no loss"),
    ],
)
def test_a_step_that_cannot_be_is_refused_with_a_way_out(options, message):
    with pytest.raises((hp.PlanError, hp.LayoutError), match=message):
        hp.preset(stack(20), hp.Mesh(pp=2, dp=2), **options)


def test_inference_refuses_a_count_that_another_batch_does_not_allow():
    plan = hp.preset(stack(64), hp.Mesh(pp=2, dp=2), pipeline="pp", data="dp", microbatches=32)
    with pytest.raises(hp.LayoutError, match=r"batch of 8 into 32 .* microbatches=1, 2, 4 or 8,"):
        hp.infer(stack(16), plan)


def test_microbatches_divide_the_short_shard_of_an_uneven_batch_too():
    plan = hp.Plan(hp.Mesh(dp=4), ["[dp, _]"], microbatches=4)  # 4, 4, 4 and 2 rows.
    with pytest.raises(hp.LayoutError, match=r"batch of 2 or 4 into 4 .* microbatches=1 or 2,"):
        hp.infer(stack(14), plan)
    assert hp.infer(stack(14), plan.replace(microbatches=2)).plan.microbatches == 2


def test_inference_refuses_a_recompute_pattern_that_matches_nothing():
    with pytest.raises(hp.PlanError, match=r"recompute: '\*.mlp' matches nothing"):
        hp.infer(stack(4), hp.Plan(hp.Mesh(dp=2), recompute="*.mlp"))


def sequence_first(x):
    x = x.transpose(0, 1)
    return (x @ x.transpose(1, 2)).softmax(-1) @ x


@pytest.mark.parametrize(
    ("function", "shapes", "dims"),
    [
        (torch.matmul, [(8, 8), (8, 8)], [0, None]),
        (lambda x, w: x @ w.T, [(8, 4), (8, 4)], [0, None]),
        (lambda bias, x: x + bias, [(8,), (8, 8)], [None, 0]),
        (lambda x, y: (x.T - y).square().mean(), [(6, 4), (4, 6)], [0, 1]),
        (lambda x, y, scale: (x.sum() + y.sum()) * scale, [(6, 4), (6,), ()], [0, 0, None]),
        (sequence_first, [(6, 4, 8)], [1]),
        (nn.LSTM(8, 8), [(6, 4, 8)], [1]),
        (nn.LSTM(8, 8, batch_first=True), [(6, 4, 8)], [0]),
        (nn.TransformerEncoderLayer(8, 2, 16), [(6, 4, 8), (6, 6)], [1, None]),
        (nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)), [(4, 4, 8)], [0]),
        (torch.neg, [()], [None]),
    ],
)
def test_microbatches_split_the_batch_and_leave_other_inputs_whole(function, shapes, dims):
    program = hp.trace(function, tuple(torch.randn(shape) for shape in shapes))
    assert [microbatch_dims(program).get(value) for value in program.inputs.values()] == dims


def test_a_language_models_labels_are_split_with_its_tokens():
    model = tiny_program("llama").root.callee
    ids = torch.zeros(4, 4, dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}
    program = hp.trace(model, (), inputs | {"position_ids": torch.arange(4)[None]})
    assert {value.name: dim for value, dim in microbatch_dims(program).items()} == dict.fromkeys(
        inputs, 0
    )


@pytest.mark.parametrize(
    "roles",
    [
        {"context": "y", "attention": "ring"},
        {"context": "y", "tensor": "x"},
        {"tensor": "x", "sequence": True},
    ],
    ids=str,
)
def test_a_precision_that_casts_the_model_changes_no_collective_but_for_its_bytes(roles):
    def sent(**step):
        plan = hp.preset(tiny_program("llama"), hp.Mesh(x=2, y=2), **roles, **step)
        collectives = hp.infer(tiny_program("llama"), plan).collectives
        return [(each.kind, each.axes, each.phase, each.module) for each in collectives]

    assert sent(precision="bf16") == sent()


def test_a_mask_made_from_sizes_goes_to_later_stages_as_each_replicas_shard():
    model, inputs = tiny("llama", attn_implementation="eager", num_hidden_layers=4)
    program = hp.trace(model, (), inputs)
    plan = hp.preset(program, hp.Mesh(pp=3, dp=2), pipeline="pp", data="dp")
    sharded = hp.infer(program, plan)
    batch, tokens = inputs["input_ids"].shape
    sent = [x.bytes for x in sharded.collectives if x.kind == "send" and "where" in x.why]
    assert sent == [batch // 2 * tokens * tokens * 4] * 2
    assert sharded.run(backward=True).ok
    assert sharded.run(backward=True, target="distributed").ok
