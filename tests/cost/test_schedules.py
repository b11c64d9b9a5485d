"""Pipeline schedules, accumulation and overlap, against the papers' formulas."""

import dataclasses
import itertools

import pytest

import hp_explore as hp
from hp_explore.cost import simulate
from hp_explore.schedule.orders import Schedule
from tests.support.ideal import IDEAL, NO_HOST, ONLY_FLOPS, chain, cost_of

P, WIDTH, ROWS = 4, 1024, 1 << 15
WEIGHT, ACTIVATION = WIDTH**2 * 2, ROWS * WIDTH * 2
PROGRAM = chain(8, WIDTH, ROWS)


def staged(microbatches, hardware=ONLY_FLOPS, program=PROGRAM, **step):
    roles = {"pipeline": "pp", "microbatches": microbatches, **step}
    return cost_of(program, hp.Mesh(pp=P), hardware, roles)


@pytest.mark.parametrize("microbatches", [4, 32, 512])
@pytest.mark.parametrize(("schedule", "v"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
def test_the_bubble_is_the_share_that_narayanan_et_al_give(schedule, v, microbatches):
    cost = staged(microbatches, schedule=schedule, virtual_stages=v)
    assert cost.bubble / cost.compute == pytest.approx((P - 1) / (v * microbatches))


def test_zero_bubble_leaves_a_third_of_the_bubble_as_in_qi_et_al():
    """ZB-H1 has (p - 1)(F + B - W), where 1F1B has (p - 1)(F + B + W)."""
    assert staged(16, schedule="zero_bubble").bubble == pytest.approx(staged(16).bubble / 3)


@pytest.mark.parametrize(
    ("step", "held"),
    [
        ({"schedule": "gpipe"}, 32),
        ({"schedule": "1f1b"}, P),
        ({"schedule": "zero_bubble"}, P),
        # Korthikanti et al. 2022, section 4.2.3.
        ({"schedule": "interleaved", "virtual_stages": 2}, P * (1 + (P - 1) / (P * 2))),
    ],
)
def test_the_first_stage_holds_the_microbatches_in_flight(step, held):
    memory = staged(32, **step).memory
    assert memory["activations"] == held * 2 * ACTIVATION / 32
    assert memory["params"] == 2 * WEIGHT


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zero_bubble"])
def test_every_pass_runs_once_and_after_those_that_it_needs(name):
    for ranks, virtual, rounds in itertools.product((1, 2, 3, 5), (1, 2, 3), (1, 2, 5)):
        if name == "1f1b" and virtual > 1:
            continue
        for size in {1, ranks, ranks + 1} if rounds == 1 else {ranks, 2 * ranks - 1}:
            schedule = Schedule(name, ranks, virtual, rounds * size, size)
            order = [work for _, work, _ in schedule.in_sequence()]
            kinds = 3 if name == "zero_bubble" else 2
            assert len(set(order)) == len(order) == kinds * ranks * virtual * rounds * size
            for microbatch in range(rounds * size):
                own = [(kind, stage) for kind, stage, m in order if m == microbatch]
                stages = range(ranks * virtual)
                want = [("forward", s) for s in stages] + [("backward", s) for s in stages[::-1]]
                assert [each for each in own if each[0] != "weight gradient"] == want


@pytest.mark.parametrize(
    "step", [{}, {"schedule": "gpipe"}, {"schedule": "interleaved"}, {"schedule": "zero_bubble"}]
)
def test_extending_the_steady_state_agrees_with_simulating_every_pass(step, monkeypatch):
    uneven = chain(11, WIDTH, ROWS)
    full = staged(128, "h100", uneven, **step)
    monkeypatch.setattr(simulate, "_MOST_PASSES", 0)
    short = staged(128, "h100", uneven, **step)
    assert short.simulation.simulated.microbatches == 3 * P
    assert short.seconds == pytest.approx(full.seconds, rel=0.005)
    assert (short.memory, short.bytes_by("kind")) == (full.memory, full.bytes_by("kind"))
    ends = [event.start + event.seconds for event in short.timeline(calls=False)]
    assert max(ends) == pytest.approx(short.seconds)


def test_no_stage_updates_its_weights_before_the_last_backward_pass_ends():
    events = staged(8, "h100").timeline()
    backward = max(e.start + e.seconds for e in events if e.phase == "backward")
    assert min(e.start for e in events if e.phase == "optimizer") >= backward * (1 - 1e-9)
    assert {e.microbatch for e in events if e.phase == "forward"} == set(range(8))


def replicated(hardware=IDEAL, trainer=NO_HOST, **roles):
    return cost_of(PROGRAM, hp.Mesh(dp=8), hardware, {"data": "dp", **roles}, trainer)


def test_accumulation_divides_the_activations_and_reduces_once():
    one, eight = replicated(), replicated(microbatches=8)
    assert eight.memory["activations"] == one.memory["activations"] / 8
    assert eight.bytes_by("kind") == one.bytes_by("kind") == {"all_reduce": 8 * 2 * WEIGHT * 7 / 8}


def test_fsdp_gathers_and_scatters_for_each_microbatch():
    once = 8 * WEIGHT * 7 / 8
    sent = replicated(zero=3, microbatches=4).bytes_by("kind")
    assert sent == {"all_gather": 4 * 2 * once, "reduce_scatter": 4 * once}


def test_a_pipeline_holds_unsharded_gradients_under_zero_2_and_reduces_once():
    roles = {"pipeline": "pp", "data": "dp", "zero": 2, "microbatches": 8}
    cost = cost_of(PROGRAM, hp.Mesh(pp=2, dp=8), IDEAL, roles)
    assert cost.memory["grads"] == 4 * WEIGHT
    assert cost.bytes_by("kind")["reduce_scatter"] == 8 * WEIGHT * 7 / 8


def test_overlap_exposes_only_the_last_bucket_or_the_first_gather():
    one_gather = WEIGHT * 7 / 8 / 450e9
    assert replicated().communication == pytest.approx(2 * one_gather)
    waiting = dataclasses.replace(NO_HOST, overlaps_gradients=False)
    assert replicated(trainer=waiting).communication == pytest.approx(8 * 2 * one_gather)
    # The first gather of each pass, and the last reduce-scatter.
    assert replicated(zero=3).communication == pytest.approx(3 * one_gather)


def test_a_slow_host_sets_the_pace_of_small_kernels():
    slow = dataclasses.replace(NO_HOST, call_seconds=1e-3)
    cost = cost_of(chain(101, 64, 64), hp.Mesh(dp=1), ONLY_FLOPS, trainer=slow, training=False)
    assert cost.seconds == pytest.approx(0.1, rel=1e-3)
    assert any("wait for the host" in note for note in cost.notes)


def test_virtual_stages_are_balanced_by_rank_too():
    cost = staged(8, program=chain(34, WIDTH, ROWS), schedule="interleaved")
    assert cost.memory["params"] == 9 * WEIGHT  # 34 layers on four ranks.
