"""Presets, the setting, the charts, and the cluster."""

import plotly.graph_objects as go
import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.views.workbench.cluster import cluster_svg, crossing_text, groups_html, groups_of
from hp_explore.widgets.workbench.common import PAGES
from hp_explore.widgets.workbench.presets import usual_roles
from tests.support.models import tiny_program

UNITS = {" B": 1, " kB": 1e3, " MB": 1e6, " GB": 1e9, " µs": 1e-6, " ms": 1e-3, " s": 1}


def totals(figure):
    """Each trace's sum, in bytes."""
    unit = UNITS[figure["layout"]["xaxis"]["ticksuffix"]]
    return {trace["name"]: round(sum(trace["x"]) * unit) for trace in figure["data"]}


def test_the_preset_menu_gives_the_plan_of_hp_preset(screen):
    program, mesh = screen.session.program, screen.plan.mesh
    assert screen.plan == hp.preset(program, mesh, data="dp", tensor="tp")
    screen.use("Apply preset", zero="3", sequence=True)
    assert screen.plan == hp.preset(program, mesh, data="dp", tensor="tp", zero=3, sequence=True)
    assert screen.texts(".hpx-wb-kept") == ["data 2 × tensor 2, sequence, FSDP"]


def test_a_model_without_pins_offers_a_first_preset(screen):
    preset = screen.plan
    screen.use("Remove every pin")
    screen.use("Start from data 2 × tensor 2")
    assert screen.plan == preset


def test_a_preset_that_cannot_work_says_why_in_its_menu_and_changes_nothing(screen):
    before = screen.plan
    screen.use("Apply preset", tensor="dp")
    assert "give each its own axis" in screen.problem
    assert (screen.session.problem.place, screen.plan) == ("preset", before)


def test_roles_are_guessed_from_the_names_of_axes():
    assert usual_roles(hp.Mesh(tp=2, pp=2, DP=2)) == {
        "data": "DP", "tensor": "tp", "context": None, "expert": None, "pipeline": "pp",
        "replicate": None,
    }  # fmt: skip
    roles = usual_roles(hp.Mesh(x=2, y=2))
    assert (roles["data"], roles["tensor"]) == ("x", "y")


def test_the_models_own_plan_is_offered_and_pins_can_be_cleared(screen):
    screen.use("The model's own tp_plan")
    params = hp.infer(screen.session.program, screen.plan).params
    assert str(params["model.layers.0.mlp.down_proj.weight"]) == "[_, tp]"
    assert screen.texts(".hpx-wb-kept") == ["stock tp_plan"]
    screen.use("Remove every pin")
    assert screen.plan == hp.Plan(screen.plan.mesh)


def test_batch_and_sequence_length_are_traced_again_under_the_same_pins(screen):
    plan = screen.plan
    screen.use("Batch", value=" 6 ")
    screen.use("Sequence length", value="20")
    assert screen.session.program.inputs["input_ids"].type.shape == (6, 20)
    assert screen.plan == plan
    screen.use("Undo")
    assert screen.session.program.inputs["input_ids"].type.shape[1] != 20


@pytest.mark.parametrize("label", ["Batch", "Memory, GB", "Devices in a node"])
@pytest.mark.parametrize("typed", ["", "0", "-4", "many", "nan", "inf", "1,5"])
def test_a_figure_that_is_no_positive_number_is_refused_by_name(screen, label, typed):
    screen.use(label, value=typed)
    assert screen.problem.startswith(f"{label} must be")


def test_the_memory_chart_has_the_weights_of_a_rank_against_the_chosen_capacity(open_screen):
    model = nn.Sequential(nn.Linear(64, 128, bias=False), nn.Linear(128, 64, bias=False))
    program = hp.trace(model, (torch.ones(8, 64),))
    screen = open_screen(program, hp.preset(program, hp.Mesh(tp=2), tensor="tp"))
    screen.use("Memory, GB", value="0.0001")
    screen.use("Cost")
    weights = sum(weight.nbytes for weight in model.parameters()) // 2
    for label in ("Memory by kind against the capacity", "Memory by module"):
        held = totals(screen.figure(label))
        assert (held["parameters"], held["gradients"], held["optimizer"]) == (
            weights,
            weights,
            2 * weights,
        )
    assert screen.figure("Memory by kind against the capacity")["layout"]["shapes"][0]["x0"] == 100
    assert "too much" in screen.texts(".hpx-wb-card .hpx-badge.bad")[0]
    assert totals(screen.figure("Bytes by axis")) == {"all-reduce": 8 * 64 * 4}

    screen.use("Hardware", value="h200")
    assert screen.figure("Memory by kind against the capacity")["layout"]["shapes"][0]["x0"] == 141
    assert screen.session.cost_options["hardware"].name == "h200"


def test_every_chart_is_a_valid_plotly_figure_and_a_bar_leads_to_its_module(screen):
    screen.use("Cost")
    labels = [chart["aria-label"] for chart in screen.page().select("[data-figure]")]
    assert len(labels) >= 5
    for label in labels:
        go.Figure(screen.figure(label))
    sent = hp.infer(screen.session.program, screen.plan).collectives
    by_axis = {axis: sum(c.bytes for c in sent if c.axes == (axis,)) for axis in ("dp", "tp")}
    assert totals(screen.figure("Bytes by module")) == by_axis
    module = screen.figure("Bytes by module")["data"][0]["customdata"][0]
    screen.pick("Bytes by module", module)
    assert (screen.session.page, screen.session.region.name) == ("", module)


def test_a_run_adds_what_it_measured_under_the_timeline(screen):
    screen.use("Cost")
    screen.use("Run on cpu")
    assert screen.texts(".hpx-wb-card th")[1:] == ["measured on cpu", "estimated for h100"]
    assert "all-reduce over tp" in screen.texts(".hpx-wb-card td")
    screen.use("One layer")
    modules = screen.figure("Measured timeline")["data"][-1]["customdata"]
    assert modules and all(name.startswith("model.layers.1") for name in modules)


@pytest.mark.parametrize(
    "mesh",
    [
        hp.Mesh(dp=4, tp=8),
        hp.Mesh(dp=4, tp=6),
        hp.Mesh(a=3, b=2, c=4),
        hp.Mesh(dp=2, tp=2, ranks=[0, 8, 1, 9]),
    ],
    ids=str,
)
def test_a_group_crosses_nodes_when_its_ranks_lie_in_several(mesh):
    for name in mesh.shape:
        groups = {tuple(mesh.group(rank, [mesh.axis(name)])) for rank in mesh.ranks}
        crossing = sum(len({rank // 8 for rank in group}) > 1 for group in groups)
        found = groups_of(mesh, name, 8)
        assert {tuple(row) for row in found.ranks.tolist()} == groups
        assert found.crossing == crossing


def test_lighting_an_axis_lights_the_devices_of_one_of_its_groups(open_screen):
    screen = open_screen(tiny_program("llama"), hp.Plan(hp.Mesh(dp=4, tp=4)))
    screen.use("Devices")
    assert screen.texts(".hpx-wb-device.lit:not(.crosses) text") == ["0", "1", "2", "3"]
    screen.use("Light the groups of dp")
    screen.trigger(screen.page().select(".hpx-wb-group")[1]["data-do"])
    assert screen.texts(".hpx-wb-device.lit.crosses text") == ["1", "5", "9", "13"]


def test_thousands_of_devices_are_drawn_by_groups():
    groups = groups_of(hp.Mesh(pp=16, dp=128, tp=8), "dp", 8)
    assert (groups.count, crossing_text(groups)) == (128, "each crosses 128 nodes")
    assert (cluster_svg(groups, 5) + groups_html(groups, 5)).count("<") < 300


HOSTILE = "<img src=x onerror=alert(1)>\"'\n{*}"


class Hostile(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(HOSTILE, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))

    def forward(self, x):
        return self._modules[HOSTILE](x)


def test_a_hostile_name_stays_text_on_every_page(open_screen):
    screen = open_screen(hp.trace(Hostile(), (torch.ones(4, 4),)), hp.Plan(hp.Mesh(dp=2, tp=2)))
    screen.use("Apply preset")
    screen.choose(f"{HOSTILE}.0")
    screen.use("weight dim 1 dp")
    assert HOSTILE in screen.texts(".hpx-wb-name")
    for title in ("Modules", *PAGES):
        screen.use(title)
        page = screen.page()
        assert not page.select("img, [onerror], .hpx-problem"), title
        for chart in page.select("[data-figure]"):
            figure = screen.figure(chart["aria-label"])
            for trace in figure["data"]:
                trace.pop("customdata", None)  # It is sent back, and never shown.
            assert "<img" not in str(figure)


def test_the_preset_menu_offers_ring_attention(open_screen):
    program, mesh = tiny_program("llama"), hp.Mesh(cp=2)
    screen = open_screen(program, hp.Plan(mesh))
    screen.use("Apply preset", attention="ring")
    assert screen.plan == hp.preset(program, mesh, context="cp", attention="ring")
