"""The search on whole models: right, within memory, true to the pins, and no worse than presets."""

import itertools
import threading

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.planning.search import NothingFits
from tests.support.models import FAMILIES, llama3_program, tiny, tiny_program

NO_HURRY = {"time_limit": 600}
# So slow that even tiny models are worth splitting.
SLOW = {"like": "h100", "flops": 1e9, "memory_bandwidth": 1e9}
ROLES = ("data", "tensor", "context", "expert", "pipeline")


def preset_costs(program, mesh, zeros=(0, 2, 3), **options):
    for roles in itertools.permutations(ROLES, len(mesh.shape)):
        for zero, sequence in itertools.product(zeros, (False, True)):
            given = dict(zip(roles, mesh.shape, strict=True))
            try:
                plan = hp.preset(program, mesh, **given, zero=zero, sequence=sequence)
            except (hp.PlanError, hp.LayoutError):
                continue
            yield hp.infer(program, plan).cost(**options)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_best_plan_runs_right_and_no_preset_that_fits_is_quicker(family):
    program, mesh = tiny_program(family), hp.Mesh(x=2)
    presets = list(preset_costs(program, mesh, hardware=SLOW))
    limit = sorted(cost.total_memory for cost in presets)[len(presets) // 2]
    plans = hp.search(program, mesh, SLOW, limit, **NO_HURRY)
    sharded = hp.infer(program, plans[0])
    assert sharded.cost(SLOW).total_memory <= limit
    assert sharded.cost(SLOW).seconds <= min(c.seconds for c in presets if c.total_memory <= limit)
    assert not any(layout.partial for layout in sharded.outputs)
    assert sharded.run(backward=True).ok


@pytest.fixture(scope="module")
def llama():
    return llama3_program("8b", layers=12, batch=16, tokens=2048)


@pytest.fixture(scope="module")
def found(llama):
    return hp.search(llama, hp.Mesh(dp=8, tp=8), **NO_HURRY)


def test_plans_come_best_first_with_their_own_costs(llama, found):
    seconds = [hp.infer(llama, plan).cost().seconds for plan in found[:3]]
    assert seconds == sorted(seconds) == [cost.seconds for cost in found.costs[:3]]
    assert len(found) == len(set(found)) == len(found.labels) > 1
    assert not found.timed_out


@pytest.mark.parametrize(
    "roles",
    [
        {"data": "dp", "tensor": "tp", "zero": 1},
        {"data": "dp", "tensor": "tp", "sequence": True, "zero": 2},
        {"data": "dp", "context": "tp", "zero": 2},
        {"pipeline": "dp", "tensor": "tp", "sequence": True},
        {"pipeline": "dp", "data": "tp", "zero": 2},
    ],
)
def test_a_large_model_beats_presets_that_were_never_tried(llama, found, roles):
    plan = hp.preset(llama, hp.Mesh(dp=8, tp=8), **roles)
    assert found.costs[0].seconds <= hp.infer(llama, plan).cost().seconds


def test_plans_are_short_and_survive_a_file(found, tmp_path):
    found[0].save(tmp_path / "plan.yaml")
    assert hp.Plan.load(tmp_path / "plan.yaml") == found[0]
    assert len((tmp_path / "plan.yaml").read_text().splitlines()) < 40


def test_pipelines_leave_every_rank_its_microbatches(llama):
    mesh = hp.Mesh(pp=4, x=8)
    pins = hp.Plan(mesh, pipeline=hp.preset(llama, mesh, pipeline="pp").pipeline)
    assert pins.pipeline.microbatches == 16
    for plan in hp.search(llama, mesh, pins=pins, **NO_HURRY):
        sharded = hp.infer(llama, plan)
        assert plan.pipeline == pins.pipeline
        assert str(sharded.inputs[0]).startswith("[_,")
        assert str(sharded.outputs[0]).startswith("[_,")


def test_every_plan_keeps_the_pins_even_on_one_layer():
    program, mesh = tiny_program("llama"), hp.Mesh(x=2)
    odd, norm = "model.layers.1.mlp.up_proj.weight", "model.layers.0.input_layernorm"
    pins = hp.Plan(
        mesh, ["[_, x]"], ["[_, _, _]"], {odd: "[_, x]"}, module_outputs={norm: {0: "[_, _, x]"}}
    )
    plans = hp.search(program, mesh, SLOW, pins=pins, **NO_HURRY)
    for plan in plans:
        sharded = hp.infer(program, plan)
        assert [*sharded.inputs, *sharded.outputs] == [*pins.inputs, *pins.outputs]
        assert str(sharded.params[odd]) == "[_, x]"
        assert list(plan.module_outputs.items())[-1][1][0] == pins.module_outputs[norm][0]
    assert plans.costs[0].seconds < hp.infer(program, pins).cost(SLOW).seconds
    assert hp.infer(program, plans[0]).run(backward=True).ok


def test_a_loss_is_searched_without_gathering_the_logits():
    model, inputs = tiny("llama", num_hidden_layers=1, vocab_size=2048)
    program = hp.trace(model, (), inputs | {"labels": inputs["input_ids"]})
    plans = hp.search(program, hp.Mesh(x=4), SLOW | {"link_bandwidth": 1e8}, **NO_HURRY)
    sharded = hp.infer(program, plans[0])
    assert plans.labels[0].startswith("searched")
    assert max(each.bytes for each in sharded.collectives if each.phase == "forward") < 4 * 8 * 2048
    assert sharded.run(backward=True).ok


def mlp(rows, width, layers=2):
    with torch.device("meta"):
        blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers))
        return hp.trace(nn.Sequential(*blocks), (torch.empty(rows, width),))


def test_microbatches_make_room_for_the_activations_of_a_large_batch():
    program, mesh = mlp(1 << 20, 64), hp.Mesh(dp=2)
    # Each of two replicas would save four tensors of 2^19 × 64 floats: 537 MB.
    plans = hp.search(program, mesh, memory=100e6, **NO_HURRY)
    assert plans[0].microbatches >= 537 / 100
    assert hp.infer(program, plans[0]).cost().total_memory <= 100e6


def test_when_nothing_fits_the_ways_out_do_fit():
    program = mlp(1 << 16, 256, layers=16)
    pins = hp.Plan(hp.Mesh(dp=2), microbatches=2)
    options = {"pins": pins, "recompute": False, **NO_HURRY}
    with pytest.raises(NothingFits, match=r"which is [\d.]+ MB too much") as raised:
        hp.search(program, pins.mesh, memory=400e6, **options)
    assert "- recompute=True" in str(raised.value)
    assert hp.search(program, pins.mesh, memory=400e6, pins=pins, **NO_HURRY)[0].recompute
    least = hp.infer(program, raised.value.closest).cost().total_memory
    assert hp.search(program, pins.mesh, memory=least, **options)


def test_a_device_count_gets_a_mesh_and_roles(llama):
    plans = hp.search(llama, 16, memory=12e9, **NO_HURRY)
    assert {plan.mesh.size for plan in plans} == {16}
    assert len({plan.mesh for plan in plans}) > 1
    usual = hp.preset(llama, hp.Mesh(dp=2, tp=8), data="dp", tensor="tp", sequence=True, zero=2)
    assert plans.costs[0].seconds <= hp.infer(llama, usual).cost().seconds


@pytest.mark.parametrize("devices", [1, 7])
def test_a_bare_operator_on_any_number_of_devices(devices):
    program = hp.trace(torch.matmul, (torch.randn(14, 8), torch.randn(8, 4)))
    (plan, *_) = hp.search(program, devices, SLOW, **NO_HURRY)
    assert plan.mesh.size == devices
    assert hp.infer(program, plan).run().ok


def test_more_axes_than_one_program_can_hold_are_decided_in_turns():
    program, mesh = mlp(1 << 16, 4096, layers=16), hp.Mesh(a=2, b=2, c=2, d=2)
    plans = hp.search(program, mesh, training=False, **NO_HURRY)
    alone = hp.infer(program, hp.Plan(mesh)).cost(training=False)
    assert plans.costs[0].seconds < alone.seconds / 15


def test_progress_rises_to_one_and_raising_from_it_cancels():
    program, seen = mlp(64, 64), []
    hp.search(program, hp.Mesh(dp=2), progress=lambda done, text: seen.append(done), **NO_HURRY)
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (0, 1)

    def cancel(done, text):
        assert threading.current_thread() is threading.main_thread()
        if text.startswith("Solving"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hp.search(program, hp.Mesh(dp=2), progress=cancel, **NO_HURRY)


def test_out_of_time_it_gives_what_it_has_and_says_so():
    plans = hp.search(tiny_program("llama"), hp.Mesh(dp=2, tp=2), time_limit=1e-9)
    assert plans and plans.timed_out and plans.gap is None
    assert "stopped at the time limit" in repr(plans)


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        (0, {}, "a number of devices"),
        ("8", {}, "a number of devices"),
        (hp.Plan(hp.Mesh(dp=2)), {}, "Pass a plan as pins="),
        (1 << 30, {}, "more devices than the limit"),
        (hp.Mesh(**dict.fromkeys("abcdefg", 2)), {}, "takes 6 at most"),
        (2, {"memory": "80GB"}, "as in 40e9"),
        (2, {"memory": 0}, "as in 40e9"),
        (2, {"memory": 80}, "for 80 GB, write 80e9"),
        (2, {"time_limit": -1}, "seconds above 0"),
        (2, {"pins": hp.Plan(hp.Mesh(dp=2))}, "Search on pins.mesh"),
        (hp.Mesh(dp=2), {"pins": hp.Plan(hp.Mesh(dp=2), params={"w": "[dp]"})}, "matches nothing"),
    ],
)
def test_bad_arguments_name_the_cause(mesh, options, message):
    with pytest.raises(ValueError, match=message):
        hp.search(mlp(64, 64, layers=1), mesh, **options)


def test_the_step_of_the_pins_is_kept_and_priced():
    program = tiny_program("llama")
    pins = hp.Plan(hp.Mesh(a=2), microbatches=2, recompute="layers", precision="bf16")
    plans = hp.search(program, pins.mesh, pins=pins)
    for plan, cost in zip(plans, plans.costs, strict=True):
        assert (plan.microbatches, plan.recompute, plan.precision) == (
            2,
            ("layers",),
            pins.precision,
        )
        assert hp.infer(program, plan).cost().seconds == cost.seconds
