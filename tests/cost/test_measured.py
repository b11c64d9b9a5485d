"""Estimates against other people's measurements. benchmarks/accuracy.py runs all of the runs."""

import dataclasses
import statistics

import pytest
import torch
import torch.nn.functional as F

import hp_explore as hp
from tests.support.measured import estimate_of, measured_runs


@pytest.mark.parametrize(
    ("trainer", "every", "error"),
    [("nanotron", 12, 0.05), ("fsdp", 12, 0.05), ("megatron", 1, 0.035)],
)
def test_published_runs_fit_and_take_the_time_that_was_measured(trainer, every, error):
    runs = [run for run in measured_runs() if run.trainer == trainer and run.layers < 80][::every]
    costs = [estimate_of(run) for run in runs]
    errors = [abs(cost.seconds / run.seconds - 1) for run, cost in zip(runs, costs, strict=True)]
    assert statistics.median(errors) <= error
    assert all(cost.fits and cost.accuracy.startswith("Calibrated") for cost in costs)


def test_a_step_just_past_its_memory_stalls_and_says_so():
    run = max(
        (run for run in measured_runs() if run.trainer == "nanotron"), key=lambda run: run.seconds
    )
    cost = estimate_of(run)
    assert not cost.fits and "just past the memory" in cost.notes[0]
    assert cost.seconds == pytest.approx(run.seconds, rel=cost.expected_error)
    assert max(e.start + e.seconds for e in cost.timeline()) == pytest.approx(cost.seconds)
    sharded = hp.Sharded(cost.costs.ranks)
    roomy, hopeless = (
        sharded.cost(dataclasses.replace(cost.hardware, memory=memory), trainer=run.trainer)
        for memory in (90e9, 70e9)
    )
    assert roomy.seconds == hopeless.seconds < run.seconds / 2
    assert not roomy.notes and not hopeless.notes


def tensor(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


# Milliseconds on an H100, from the tables of NVIDIA's AIConfigurator.
@pytest.mark.parametrize(
    ("fn", "shapes", "layouts", "measured"),
    [
        (F.linear, [(8, 4096), (6144, 4096)], None, 0.02042),
        (F.linear, [(768, 2048), (128, 2048)], None, 0.0055),
        (F.linear, [(8192, 16384), (8192, 16384)], None, 3.09771),
        (causal, [(1, 16, 4096, 128), *[(1, 4, 4096, 128)] * 2], None, 0.14726),
        (causal, [(8, 16, 16384, 64), *[(8, 1, 16384, 64)] * 2], None, 8.93186),
        (torch.Tensor.detach, [(8, 64)], ("[_, _] sum(x)", "[_, _]"), 0.0156),
        (torch.Tensor.detach, [(8, 2**23)], ("[_, _] sum(x)", "[_, _]"), 0.57874),
        (torch.Tensor.detach, [(8, 2**20)], ("[x, _]", "[_, _]"), 0.06886),
        (torch.Tensor.detach, [(8, 2**25)], ("[x, _]", "[_, x]"), 0.22129),
    ],
)
def test_single_calls_take_the_time_that_nvidia_measured(fn, shapes, layouts, measured):
    plan = hp.Plan(hp.Mesh(x=8), *([[each] for each in layouts] if layouts else ()))
    cost = hp.infer(hp.trace(fn, [tensor(*shape) for shape in shapes]), plan).cost(training=False)
    assert cost.seconds * 1e3 == pytest.approx(measured, rel=0.25)
