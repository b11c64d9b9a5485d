"""The timeline is the schedule, ends with the step, stays small, and exports as a trace."""

import itertools
import json
from collections import defaultdict

import plotly.graph_objects as go
import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.views.workbench.timeline import timeline_figure
from hp_explore.views.workbench.timeline_bars import layer_bars, step_bars

UNITS = {" µs": 1e-6, " ms": 1e-3, " s": 1, " MB": 1e6, " GB": 1e9}


def sharded(mesh, layers=8, batch=8, **options):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(layers)))
        program = hp.trace(model.bfloat16(), (torch.empty(batch, 4096, 4096).bfloat16(),))
    return hp.infer(program, hp.preset(program, mesh, **options))


def order(drawn, stage):
    return " ".join(bar.kind[0].upper() + n for bar, n in drawn.labelled if bar.stage == stage)


def test_the_rows_of_1f1b_are_those_of_the_megatron_paper():
    """Narayanan et al. 2021, figure 4: four devices and eight microbatches."""
    drawn = step_bars(sharded(hp.Mesh(pp=4), pipeline="pp", microbatches=8).cost())
    assert order(drawn, 0) == "F1 F2 F3 F4 B1 F5 B2 F6 B3 F7 B4 F8 B5 B6 B7 B8"
    assert order(drawn, 3) == " ".join(f"F{n} B{n}" for n in range(1, 9))
    updates = [bar.start for bar in drawn.bars if bar.kind == "update"]
    assert min(updates) >= max(bar.end for bar, _ in drawn.labelled) * (1 - 1e-9)


STEPS = {
    "one device": (hp.Mesh(dp=1), {}),
    "fsdp": (hp.Mesh(dp=4), {"data": "dp", "zero": 3, "microbatches": 2, "recompute": "layers"}),
    "interleaved": (hp.Mesh(pp=2, dp=2), {"pipeline": "pp", "data": "dp", "virtual_stages": 2}),
    "zero bubble": (hp.Mesh(pp=4), {"pipeline": "pp", "schedule": "zero_bubble"}),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_figure_ends_with_the_step_and_peaks_at_its_memory(name):
    cost = sharded(STEPS[name][0], **STEPS[name][1]).cost()
    drawn = step_bars(cost)
    figure = timeline_figure(cost, drawn)
    go.Figure(figure)
    layout, traces = figure["layout"], {each.get("name"): each for each in figure["data"]}
    assert max(bar.end for bar in drawn.bars) == pytest.approx(cost.seconds)
    assert layout["xaxis"]["range"][1] * UNITS[layout["xaxis"]["ticksuffix"]] == pytest.approx(
        cost.seconds
    )
    unit = UNITS[layout["yaxis2"]["ticksuffix"].rstrip()]
    (memory,) = (each for each in figure["data"] if each.get("fill"))
    assert max(memory["y"]) * unit == pytest.approx(cost.total_memory, rel=1e-3)
    assert traces["capacity, 80 GB"]["y"][0] * unit == pytest.approx(80e9)
    assert ("weight gradient" in traces) == (name == "zero bubble")


def test_fsdp_gathers_a_layer_while_the_one_before_it_runs():
    cost = sharded(hp.Mesh(dp=4), data="dp", zero=3).cost()
    drawn = layer_bars(cost, "3", lambda module: module == "3")
    since, to = drawn.windows[0]
    beside = [bar for bar in drawn.bars if bar.stream == "weights" and bar.start < to]
    assert [bar.module for bar in beside if bar.end > since] == ["4"]


def test_of_a_thousand_microbatches_the_start_and_the_end_are_drawn():
    cost = sharded(hp.Mesh(pp=4), batch=1000, pipeline="pp", microbatches=1000).cost()
    drawn = step_bars(cost)
    assert (drawn.windows[0][0], drawn.windows[1][1]) == (0, cost.seconds)
    assert max(bar.end for bar in drawn.bars) == pytest.approx(cost.seconds)
    assert {"1", "1000"} < {number for _, number in drawn.labelled}
    assert "left out" in " ".join(drawn.captions)
    assert len(json.dumps(timeline_figure(cost, drawn))) < 200_000


@pytest.mark.parametrize("name", ["fsdp", "interleaved"])
def test_the_trace_has_the_step_and_no_slices_that_overlap_on_a_thread(name, tmp_path):
    planned = sharded(STEPS[name][0], **STEPS[name][1])
    planned.export(path := tmp_path / "trace.json", format="perfetto", hardware="a100")
    cost, by_phase = planned.cost("a100"), defaultdict(list)
    for record in json.loads(path.read_text())["traceEvents"]:
        by_phase[record["ph"]].append(record)
    names = [each["args"]["name"] for each in by_phase["M"] if "name" in each["args"]]
    assert {"stage 0", "passes", "compute", "weights"} <= set(names)
    assert ("stage 1" in names) == (name == "interleaved")
    assert max(each["ts"] + each["dur"] for each in by_phase["X"]) == pytest.approx(
        cost.seconds * 1e6, abs=0.2
    )
    for first, second in itertools.pairwise(by_phase["X"]):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"]
    peak = max(each["args"]["bytes"] for each in by_phase["C"])
    assert peak == pytest.approx(cost.total_memory, abs=5)

    planned.export(path)
    assert hp.Plan.load(path) == planned.plan
