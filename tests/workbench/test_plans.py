"""Causes and fixes, advice, comparing kept plans, and search."""

import threading

import plotly.graph_objects as go
import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.widgets.registry import act
from hp_explore.widgets.workbench.common import MOST_KEPT
from tests.support.models import tiny_program

DOWN = "model.layers.0.mlp.down_proj"
DIFFERING = "[aria-label={}] .differs"


def kinds(screen, phase="forward"):
    listed = hp.infer(screen.session.program, screen.plan).collectives
    return {each.kind for each in listed if each.phase == phase}


@pytest.fixture
def edited(screen):
    """The Megatron plan, but with `down_proj` split by its outputs, as `up_proj` is."""
    screen.choose(DOWN)
    screen.use("weight dim 0 tp")
    return screen


@pytest.fixture
def mlp(open_screen):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096))
        program = hp.trace(model, (torch.ones(4096, 4096),))
    return open_screen(program, hp.Plan(hp.Mesh(tp=4)))


def test_an_edit_announces_its_new_collective_which_names_the_pin_and_can_be_removed(edited):
    before = kinds(edited)
    assert before != {"all_reduce"}
    edited.trigger(edited.page().select_one(".hpx-wb-news button")["data-do"])
    collective = edited.session.collective
    assert collective.kind != "all_reduce" and collective.module.startswith("model.layers.0.mlp")
    assert "down_proj" in edited.texts(".hpx-wb-cause")[0]
    edited.use("Apply this fix")
    left = hp.infer(edited.session.program, edited.plan).collectives
    assert not [
        c
        for c in left
        if (c.kind, c.module, c.phase) == (collective.kind, collective.module, collective.phase)
    ]


def test_the_all_to_alls_around_experts_are_explained(open_screen):
    program = tiny_program("mixtral")
    screen = open_screen(program, hp.preset(program, hp.Mesh(ep=2), expert="ep"))
    screen.choose("model.layers.1.mlp.experts")
    nodes = screen.page().select(".hpx-wb-node.collective[aria-label='all-to-all ep']")
    assert len(nodes) == 2
    for node in nodes:
        screen.trigger(node["data-do"])
        assert screen.texts(".hpx-panel") and not screen.texts(".hpx-problem")


def test_advice_is_taken_in_one_click_and_can_be_undone(open_screen):
    with torch.device("meta"):  # Its activations far outweigh its weights.
        model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
        program = hp.trace(model, (torch.ones(1 << 20, 256),))
    across_nodes = hp.preset(program, hp.Mesh(tp=4, dp=8), data="dp", tensor="tp")
    mlp = open_screen(program, across_nodes)
    mlp.use("Advice")
    mlp.use("Fix: Tensor parallelism over tp crosses nodes")
    assert mlp.plan.mesh == hp.Mesh(dp=8, tp=4)
    mlp.use("Undo")
    assert mlp.plan == across_nodes


def test_an_edit_is_compared_with_its_preset(edited):
    edited.use("Compare")
    assert edited.texts("[aria-label=Pins] [role=columnheader]")[1:] == [
        "data 2 × tensor 2",
        "On screen",
    ]
    assert edited.texts(DIFFERING.format("Pins")) == [
        "params model.layers.*.mlp.down_proj.weight [_, tp] [tp, _]"
    ]
    moved = edited.texts(DIFFERING.format("Collectives"))
    assert moved and all("model.layers.*.mlp" in row for row in moved)
    assert any(row.startswith("sent") for row in edited.texts(DIFFERING.format("'Estimated cost'")))
    assert any("all_gather" in line for line in edited.texts(".hpx-diff .added"))
    go.Figure(edited.figure("Memory of both plans"))


def test_plans_that_spell_one_pin_differently_do_not_differ(mlp):
    for pattern in ("0.weight", "0.w*"):
        mlp.session.set_plan(hp.Plan(mlp.plan.mesh, params={pattern: "[tp, _]"}))
        mlp.use("Keep plan")
    mlp.use("Compare")
    assert mlp.texts("[aria-label=Pins] summary") == ["1 pin alike in both"]
    assert not mlp.texts(".differs, .hpx-diff")


def test_kept_plans_are_renamed_swapped_opened_and_removed(edited):
    edit = edited.plan
    edited.use("Keep plan")
    edited.use("Compare")
    edited.use("Name of Plan 2", value="data 2 × tensor 2")
    assert "already called" in edited.problem
    edited.use("Name of Plan 2", value=" <b>mine</b> ")
    edited.use("Show <b>mine</b> on the left")
    assert edited.texts("[aria-label=Pins] [role=columnheader]")[1:] == [
        "<b>mine</b>",
        "data 2 × tensor 2",
    ]
    edited.use("Open data 2 × tensor 2")
    assert edited.plan != edit
    edited.use("Remove <b>mine</b>")
    assert not edited.texts(".hpx-wb-pairs")


def test_no_kept_plan_is_dropped_to_make_room(mlp):
    for size in range(1, MOST_KEPT + 2):
        mlp.session.set_plan(hp.Plan(hp.Mesh(tp=size)))
        mlp.use("Keep plan")
    assert "Remove one" in mlp.problem
    mlp.use("Compare")
    assert len(mlp.texts(".hpx-wb-plans input")) == MOST_KEPT


def test_a_point_of_the_search_opens_its_plan(mlp):
    found = hp.search(mlp.session.program, mlp.plan.mesh)
    mlp.use("Search")
    mlp.use("Find plans")
    figure = mlp.figure("Search results")
    go.Figure(figure)
    points = figure["data"][-1]
    quickest = points["customdata"][points["y"].index(min(points["y"]))]
    mlp.pick("Search results", quickest)
    assert mlp.plan == found[0]
    assert mlp.texts(".hpx-wb-found .hpx-badge") == ["on screen"]

    mlp.use("Hardware", value="a100")
    assert not mlp.texts(".hpx-wb-found"), "These results were for other hardware."


def test_search_keeps_pins_or_chooses_the_mesh(mlp):
    mlp.session.set_plan(hp.Plan(mlp.plan.mesh, params={"0.weight": "[_, tp]"}))
    mlp.use("Search")
    mlp.use("Find plans", keep_pins=True)
    mlp.use("Open plan 1")
    assert str(hp.infer(mlp.session.program, mlp.plan).params["0.weight"]) == "[_, tp]"
    mlp.use("Find plans", devices="16")
    assert "Leave Devices empty" in mlp.problem
    mlp.use("Find plans", devices="16", keep_pins=False)
    mlp.use("Open plan 1")
    assert mlp.plan.mesh.size == 16


def test_the_number_of_devices_is_plotted_and_each_row_opens_its_plan(mlp):
    mlp.use("Search")
    mlp.use("How many devices?")
    assert len(mlp.page().select("svg[aria-label$='against the number of devices']")) == 2
    mlp.use("Open plan 2")
    assert mlp.plan.mesh.size == 2


def test_when_nothing_fits_search_says_so_and_offers_the_closest(mlp):
    mlp.use("Search")
    mlp.use("Find plans", memory="0.01")
    assert "10 MB" in mlp.texts(".hpx-problem")[0]
    mlp.use("Open the closest plan")
    assert mlp.plan.params


@pytest.mark.parametrize("interruption", ["edit", "cancel"])
def test_a_slow_preset_never_lands_on_a_newer_edit(mlp, monkeypatch, interruption):
    started, go_on = threading.Event(), threading.Event()

    def slow(program, mesh, **roles):
        started.set()
        go_on.wait(60)
        return hp.Plan(mesh, params={"0.weight": "[tp, _]"})

    monkeypatch.setattr("hp_explore.planning.presets.preset", slow)
    act(mlp.session, "apply_preset", tensor="tp")
    assert started.wait(60)
    thread = mlp.session.jobs.running["preset"].thread
    if interruption == "edit":
        act(mlp.session, "resize_axis", axis="tp", value="2")
    else:
        act(mlp.session, "cancel", job="preset")
    go_on.set()
    thread.join(60)
    assert not mlp.plan.params


def test_two_explorers_of_one_program_share_nothing(screen, open_screen):
    other = open_screen(screen.session.program, screen.plan)
    screen.use("Hardware", value="b200")
    screen.use("Find a module", value="norm")
    assert not other.texts(".hpx-wb-kept")
    assert "mlp" in other.texts(".hpx-wb-name")
    assert "memory, of 80 GB" in other.texts(".hpx-wb-figure small")
