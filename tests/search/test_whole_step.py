"""The search of the whole step: beside an expert's grid, within a trainer's limits, and sizing."""

import itertools

import pytest
import torch
import transformers
from torch import nn

import hp_explore as hp
from hp_explore.cost.calibration import MEMORY_ROOM, TIED_WITHIN
from hp_explore.planning.search import NothingFits
from hp_explore.planning.standard.fewer_layers import with_fewer_layers
from hp_explore.planning.standard.limits import LIMITS, reasons
from hp_explore.planning.standard.recognise import recognise
from tests.support.models import llama3_program

NO_HURRY = {"time_limit": 600}
SMALL_CARD = {"like": "h100", "memory": 16e9}


@pytest.fixture(scope="module")
def llama():
    return llama3_program("8b", layers=4, batch=8, tokens=4096)


@pytest.fixture(scope="module")
def found(llama):
    return hp.search(llama, 4, SMALL_CARD, trainer="megatron", **NO_HURRY)


def test_no_plan_of_an_experts_grid_is_faster(llama, found):
    seconds = []
    for (tp, pp), recompute in itertools.product([(2, 1), (4, 1), (2, 2)], (None, "layers")):
        dp = 4 // (tp * pp)
        plan = hp.preset(
            llama,
            hp.Mesh(pp=pp, dp=dp, tp=tp),
            pipeline="pp",
            data="dp",
            tensor="tp",
            sequence=True,
            zero=1,
            recompute=recompute,
            microbatches=8 // dp,
        )
        cost = hp.infer(llama, plan).cost(SMALL_CARD, trainer="megatron")
        seconds += [cost.seconds] * (cost.total_memory <= found.limit)
    assert found.costs[0].seconds <= min(seconds)


def test_a_mixture_with_many_experts_for_a_token_does_not_lose_to_a_preset():
    """gpt-oss also has no tensor parallelism of 16, on which guesses alone would spend all."""
    config = transformers.GptOssConfig(num_hidden_layers=4, dtype="bfloat16")
    program = hp.trace(config, batch=256, tokens=4096)
    step = {"zero": 3, "microbatches": 4, "recompute": "layers"}
    plan = hp.preset(program, hp.Mesh(dp=8, ep=8), data="dp", expert="ep", **step)
    best = hp.search(program, 64, trainer="torchtitan", **NO_HURRY).costs[0]
    assert best.seconds <= hp.infer(program, plan).cost(trainer="torchtitan").seconds


def test_every_plan_is_one_that_the_trainer_runs_with_room_in_memory(llama, found):
    for cost in found.costs:
        standard, differences = recognise(cost.costs.ranks)
        assert differences + reasons(LIMITS["megatron"], standard, llama) == []
        assert cost.total_memory <= (1 - MEMORY_ROOM) * 16e9


def test_each_alternative_says_why_it_loses_and_ties_come_first(found):
    assert len(set(found.labels)) == len(found) > 1
    assert all(" slower: " in reason for reason in found.reasons[1:])
    near = [n for n, c in enumerate(found.costs) if c.seconds <= found.costs[0].seconds * 1.04]
    assert TIED_WITHIN == 0.04
    assert sorted(found.order[: len(near)]) == near
    assert sorted(found.tied) == (near if near[1:] else [])
    assert repr(found).count("% MFU") == len(found)


@pytest.fixture(scope="module")
def blocks():
    with torch.device("meta"):
        layers = [nn.Sequential(nn.Linear(8192, 8192), nn.GELU()) for _ in range(2)]
        model = nn.Sequential(nn.Embedding(1024, 8192), *layers)
        return hp.trace(model, (torch.zeros(48, 128, dtype=torch.long),))


def test_a_trainer_that_cannot_run_the_pins_says_why(blocks):
    pins = hp.Plan(hp.Mesh(tp=2), params={"1.0.weight": "[_, tp]"}, inputs=["[_, _]"])
    with pytest.raises(hp.PlanError, match=r"(?s)Megatron-LM can run.*- The plan has "):
        hp.search(blocks, pins.mesh, pins=pins, trainer="megatron", **NO_HURRY)


def test_out_of_time_it_never_claims_that_nothing_fits(llama):
    with pytest.raises(NothingFits, match=r"^The search stopped at the time limit") as raised:
        hp.search(llama, 16, SMALL_CARD, trainer="megatron", time_limit=1e-9)
    assert raised.value.timed_out and "No plan" not in str(raised.value)


def test_a_program_with_fewer_layers_keeps_the_first_and_the_last(llama):
    short, stand_ins = with_fewer_layers(llama)
    assert set(stand_ins) == {f"model.layers.{n}" for n in (1, 2)}
    two = llama3_program("8b", layers=2, batch=8, tokens=4096)
    assert [call.op.name for call in short.calls] == [call.op.name for call in two.calls]


def test_the_fewest_devices_fit_and_a_token_budget_gives_days_and_gpu_hours(blocks):
    card = {"like": "h100", "memory": 1.5e9}
    rows = hp.scaling(blocks, card, trainer="fsdp", token_budget=1e12, **NO_HURRY)
    assert [row.devices for row in rows] == sorted({row.devices for row in rows})
    assert rows[0].devices == rows.fewest
    # Adam's 16 bytes a parameter have to lie somewhere.
    assert rows.fewest * 1.5e9 > 16 * sum(value.type.numel for value in blocks.params.values())
    with pytest.raises(hp.PlanError):
        hp.search(blocks, rows.fewest - 1, card, rows.limit, trainer="fsdp", **NO_HURRY)
    for row in rows:
        seconds = 1e12 / (48 * 128) * row.cost.seconds
        assert row.plan.mesh.size == row.devices and row.cost.fits
        assert row.days == pytest.approx(seconds / 86_400)
        assert row.gpu_hours == pytest.approx(seconds / 3600 * row.devices)
    assert rows._repr_mimebundle_()["text/html"].count("<svg") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"devices": 8}, "a list of up to"), ({"token_budget": "15T"}, "as in 15e12")],
)
def test_bad_arguments_of_scaling_name_the_cause(llama, options, message):
    with pytest.raises(hp.PlanError, match=message):
        hp.scaling(llama, **options)
