"""Export and load, and the names and paths that come from outside."""

import errno
import os
from pathlib import Path

import pytest
import torch

import hp_explore as hp
from hp_explore.exporters import FORMATS
from hp_explore.widgets import kernel
from hp_explore.widgets.gallery.saved_calls import harmless_call


def test_export_writes_the_plan_and_offers_the_same_text_as_a_download(opened):
    screen = opened()
    screen.click("result dim 1 tp", FORMATS["plan"].title, "Download")
    assert hp.Plan.load("plan.yaml") == screen.explorer.plan
    assert screen.downloads == {"plan.yaml": Path("plan.yaml").read_text()}
    assert "format: 2" in screen.downloads["plan.yaml"]


def test_every_format_is_written_or_refused_with_its_reasons(opened):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16, bias=False))
    screen = opened(
        model, (torch.randn(4, 8),), plan=hp.Plan(hp.Mesh(tp=2), params={"0.weight": "[tp, _]"})
    )
    for form in FORMATS.values():
        screen.use(screen.find(form.title))
        assert Path(form.filename).exists() != bool(screen.problem), form.name
        assert "Internal error" not in screen.problem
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
    screen.click("Replace it")
    assert hp.Plan.load(file) == screen.explorer.plan
    file.write_text("# Edited by hand since.")
    screen.click(FORMATS["plan"].title)
    assert "by hand" in file.read_text()


@pytest.mark.parametrize(
    ("first", "edit", "second"),
    [
        ("plan", "argsort", "plan"),
        ("plan", "a dim 0 none", "plan"),
        ("plan", "Values", "tensor-maps"),
        ("python", "Values", "jax"),
    ],
)
def test_an_export_never_replaces_another_unasked(opened, first, edit, second):
    screen, ending = opened(), Path(FORMATS[first].filename).suffix
    screen.type("File name", "one")
    screen.click(FORMATS[first].title)
    text = Path(f"one{ending}").read_text()
    screen.click(edit, FORMATS[second].title)
    assert "Not saved" in screen.text("#banner")
    screen.click("Keep both", "Download")
    assert Path(f"one{ending}").read_text() == text
    assert Path(f"one_2{ending}").read_text() == screen.downloads[f"one_2{ending}"] != text


def test_an_export_that_takes_a_while_shows_at_the_top_and_is_not_dropped_for_the_next(opened):
    screen = opened()
    with kernel.TORCH:
        screen.click(FORMATS["python"].title, wait=False)
        assert "Writing parallel.py" in screen.text("#banner")
        screen.use(screen.find(FORMATS["plan"].title), wait=False)
        assert "not finished" in screen.problem
    screen.session.jobs.wait()
    assert os.listdir() == ["parallel.py"]


def test_the_same_export_again_asks_nothing(opened):
    screen = opened()
    screen.click(FORMATS["plan"].title, FORMATS["plan"].title)
    assert "Saved" in screen.text("#banner")


def test_a_pipe_holds_up_neither_export_nor_load(opened):
    screen = opened()
    os.mkfifo("plan.yaml")
    screen.click(FORMATS["plan"].title, "Try again", "Download")
    assert "a pipe" in screen.text("#banner") and screen.downloads
    screen.type("Path of a plan file", "plan.yaml")
    assert "a pipe" in screen.problem and Path("plan.yaml").is_fifo()


def test_a_full_disk_loses_nothing(opened, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    screen = opened()
    screen.click(FORMATS["plan"].title)
    first = screen.explorer.plan
    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", full)
        screen.click("a dim 0 none", FORMATS["plan"].title, "Replace it", "Download")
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
        panes = "#mesh, #tensors, #why, #tabs"
        assert restored.text(panes) == first.text(panes).replace(" B new ", " B ")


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


@pytest.mark.parametrize(
    "call",
    [
        "torch.argsort(a, dim=0)",
        "torch.softmax(a @ b, dim=-1)",
        "F.embedding(ids, table)[:, 1:].sum(-1, dtype=torch.float64) * 2 - y.exp()",
    ],
)
def test_a_plan_for_a_typed_call_of_torchs_operators_loads_directly(opened, call):
    first, second = opened(), opened()
    first.type("Call", call)
    first.type("File name", "typed")
    first.click(FORMATS["plan"].title)
    second.click("argsort")
    second.type("Path of a plan file", "typed")
    for restored in (second, opened(plan="typed.yaml")):
        assert restored.text("#tensors, #why, #tabs") == first.text("#tensors, #why, #tabs")


@pytest.mark.parametrize(
    "call",
    [
        "mine(x)",
        "torch.load('weights.pt') + x",
        "torch.relu(torch.save(x, 'file'))",
        "torch.relu(x, **mine())",
        "x.__class__",
        "x.numpy().tofile('file')",
        "torch.cat([t for t in (x, x)])",
        "shutil.copy('a', 'b')",
        "x + 9 ** 9 ** 9",
        "x.chunk(2) * 9999 * 9999",
    ],
)
def test_any_other_call_in_a_file_is_not_taken_for_harmless(call, monkeypatch):
    monkeypatch.setattr(kernel, "notebook_names", lambda: {"mine": print, "shutil": os})
    record = {"name": call, "inputs": {"x": "float32[4]", "shutil": "float32[4]"}}
    assert harmless_call(hp.Plan(hp.Mesh(tp=2), model=record)) is None


def test_a_saved_call_of_the_users_own_function_is_shown_and_run_on_request(opened, monkeypatch):
    calls = []
    mine = {"mine": lambda x: calls.append(x) or x * 2}
    monkeypatch.setattr(kernel, "notebook_names", lambda: mine)
    first, second = opened(), opened()
    first.fill({"Call": "mine(a)", "Type of a": "f32[6, 12]"})
    first.click(FORMATS["plan"].title)
    calls.clear()
    second.type("Path of a plan file", "plan.yaml")
    assert second.text(".hpx-saved-call") == "mine(a) a: float32[6, 12]" and not calls
    second.click("Run it, and load the plan")
    assert second.text("#tensors, #why") == first.text("#tensors, #why")


def test_text_in_the_plan_tab_outlasts_other_clicks(opened):
    screen = opened()
    screen.click("Plan")
    typed = screen.text("textarea").replace("tp: 4", "tp: 2")
    screen.send("keep_draft", value=typed)
    screen.click("Values", "result partial none", "Plan")
    assert screen.text("textarea") == typed and "has changed since" in screen.text("#tabs")
    screen.type("The plan as YAML", typed)
    assert screen.notice == "Removed the pin of result ([dp, _])."
    assert "not applied" not in screen.text("#tabs")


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
    screen.click(f"{name}.weight dim 1 tp", "result partial none")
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
