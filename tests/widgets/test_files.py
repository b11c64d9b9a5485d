"""Export and load, and the names and paths that come from outside."""

import errno
import os
from pathlib import Path

import pytest
import torch

import hp_explore as hp
from hp_explore.exporters import FORMATS


def test_export_writes_the_plan_and_offers_the_same_text_as_a_download(opened):
    screen = opened()
    screen.click("result dim 1 tp", FORMATS["plan"].title, "Download")
    assert hp.Plan.load("plan.yaml") == screen.explorer.plan
    assert screen.downloads == {"plan.yaml": Path("plan.yaml").read_text()}
    assert "format: 1" in screen.downloads["plan.yaml"]


def test_every_format_is_written_or_refused_with_its_reasons(opened):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16, bias=False))
    screen = opened(
        model, (torch.randn(4, 8),), plan=hp.Plan(hp.Mesh(tp=2), params={"0.weight": "[tp, _]"})
    )
    for form in FORMATS.values():
        screen.use(screen.find(form.title))
        assert Path(form.filename).exists() != bool(screen.problem), form.name
        assert "Error:" not in screen.problem
    assert "def parallelize" in Path(FORMATS["python"].filename).read_text()


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        ("mine", "mine.yaml"),
        ("mine.yml", "mine.yml"),
        ("v1.2", "v1.2.yaml"),
        ("a.py", "a.yaml"),
        (".", "plan.yaml"),
    ],
)
def test_a_file_name_gets_the_formats_ending(opened, typed, written):
    screen = opened()
    screen.type("File name", typed)
    screen.click(FORMATS["plan"].title)
    assert os.listdir() == [written]


def test_a_file_of_the_users_own_is_replaced_only_on_request(opened):
    screen, file = opened(), Path("plan.yaml")
    file.write_text("mine")
    screen.click(FORMATS["plan"].title)
    assert file.read_text() == "mine"
    screen.click("Replace it", "a dim 0 whole", FORMATS["plan"].title)
    assert hp.Plan.load(file) == screen.explorer.plan
    file.write_text("# Edited by hand since.")
    screen.click(FORMATS["plan"].title)
    assert "by hand" in file.read_text()


def test_a_full_disk_loses_nothing(opened, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    screen = opened()
    screen.click(FORMATS["plan"].title)
    first = screen.explorer.plan
    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", full)
        screen.click("a dim 0 whole", FORMATS["plan"].title, "Download")
    assert "No space left on device" in screen.text("#banner")
    assert (os.listdir(), hp.Plan.load("plan.yaml")) == (["plan.yaml"], first)
    screen.click("Try again")
    assert hp.Plan.load("plan.yaml") == screen.explorer.plan != first
    assert screen.downloads["plan.yaml"] == Path("plan.yaml").read_text()


@pytest.mark.parametrize("operator", ["argsort", "torch.cumsum"])
def test_loading_a_plan_restores_the_gallerys_call_its_shapes_and_layouts(opened, operator):
    first = opened()
    first.type("Search operators", operator * ("." in operator))
    first.click(operator)
    first.type("Type of x", "f32[6, 10]")
    first.type("Size of tp", "3")
    first.click("x dim 1 tp", FORMATS["json"].title)
    second = opened()
    upload = second.find("Upload a plan file")
    second.use(upload, value="plan.json", buffers=[Path("plan.json").read_bytes()])
    for restored in (second, opened(plan="plan.json")):
        assert restored.text("#mesh, #stage, #why, #tabs") == first.text(
            "#mesh, #stage, #why, #tabs"
        )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("format: 9\nmesh: {dp: 2}", "format 9"),
        ("mesh: {dp: 2}\ninputs: {c: [dp]}", "'c'"),
    ],
)
def test_a_file_that_cannot_be_loaded_says_why(opened, content, cause):
    screen = opened()
    plan = screen.explorer.plan
    if content:
        Path("other.yaml").write_text(content)
    screen.type("Path of a plan file", "other.yaml")
    assert cause in screen.problem
    assert screen.explorer.plan is plan


def test_the_plans_text_can_be_edited(opened):
    screen = opened()
    screen.click("Plan")
    screen.type("The plan as YAML", screen.text("textarea").replace("tp: 4", "tp: 2"))
    assert screen.explorer.plan.mesh == hp.Mesh(dp=2, tp=2)
    assert screen.layout("a") == "[dp, tp]"


@pytest.mark.parametrize("name", ["<img src=x onerror=alert(1)>", "a\"b'c\n</textarea><img src=x>"])
def test_a_hostile_module_name_stays_text(opened, name):
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(8, 8))
    screen = opened(model, (torch.randn(4, 8),))
    screen.click(f"{name}.weight dim 1 tp", "result pending whole")
    screen.use(screen.select(".sends button.hpx-what")[0])
    screen.send("focus_module", name=name)
    for tab in ("Code", "Values", "Rules", "Plan"):
        screen.click(tab)
        assert not screen.select("img, [onerror], .hpx-problem")
    assert name in screen.text("#side")
    sharded = screen.explorer.sharded
    for value in (sharded, sharded.plan):
        html = value._repr_mimebundle_()["text/html"]
        assert "<img" not in html
        assert "&lt;img" in html
