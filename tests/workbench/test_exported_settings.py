"""The report and the notebook give the estimate that the screen gives."""

import json
from pathlib import Path

import pytest
import torch
from bs4 import BeautifulSoup
from torch import nn

import hp_explore as hp
from hp_explore.display import bytes_text, seconds_text
from tests.support.screens import Headless

SETTINGS = {
    "layers recomputed": ("choose_recompute", {"value": "layers"}),
    "4 microbatches": ("choose_microbatches", {"value": "4"}),
    "trainer nanotron": ("choose_trainer", {"value": "nanotron"}),
    "inference step": ("choose_step", {"value": "inference"}),
    "optimizer sgd": ("choose_optimizer", {"value": "sgd"}),
    "a100": ("choose_hardware", {"value": "a100"}),
    "10 TFLOP/s": ("set_hardware_figure", {"name": "flops", "value": "10"}),
    "f32[4096, 64]": ("resize_inputs", {"what": "batch", "value": "4096"}),
}


def figures(screen):
    return screen.text(".hpx-wb-figure > b").splitlines()[:2]


@pytest.fixture
def screen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(3))
    program = hp.trace(nn.Sequential(*layers), (torch.randn(512, 64),))
    plan = hp.preset(program, hp.Mesh(dp=2, ranks=[1, 0]), data="dp")
    screen = Headless(hp.explore(program, plan=plan))
    yield screen
    screen.explorer.close()


@pytest.mark.parametrize("said", SETTINGS)
def test_an_export_takes_the_setting(screen, said):
    (action, given), before = SETTINGS[said], figures(screen)
    screen.send(action, **given)
    assert figures(screen) != before
    screen.click("HTML report", "Notebook")

    page = BeautifulSoup(Path("report.html").read_text().partition("<script")[0], "html.parser")
    assert [tile.contents[0] for tile in page.select(".hpx-report-tiles p")][:2] == figures(screen)
    assert said in page.main.get_text()
    assert bool(page.find("td", string="backward")) == (said != "inference step")

    cells = json.loads(Path("plan.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    *before, check, opening = code
    exec("\n".join(before), names := {"__name__": "__main__"})
    cost = eval(before[-1].splitlines()[-1], names)
    assert [seconds_text(cost.seconds), bytes_text(cost.total_memory)] == figures(screen)
    assert f"backward={said != 'inference step'}" in check
    again = Headless(eval(opening, names))
    assert (figures(again), again.explorer.plan) == (figures(screen), screen.explorer.plan)
    again.explorer.close()


def test_code_gives_the_same_options_to_an_export_and_to_the_explorer(screen):
    sharded, options = screen.explorer.sharded, {"recompute": "0", "optimizer": "momentum"}
    memory = bytes_text(sharded.cost(**options).total_memory)
    sharded.export("report.html", **options)
    assert f"<p>{memory}<" in Path("report.html").read_text()
    other = Headless(hp.explore(sharded, cost=options))
    assert figures(other)[1] == memory != figures(screen)[1]
    assert other.find("Modules to recompute")["value"] == "0"
    other.send("choose_recompute", value="layers")
    layers = hp.infer(sharded.program, sharded.plan.replace(recompute="layers"))
    assert figures(other)[1] == bytes_text(layers.cost(optimizer="momentum").total_memory)
    other.click("Undo")
    assert (figures(other)[1], other.explorer.plan) == (memory, sharded.plan)
    other.explorer.close()
    for wrong in ({"optimiser": "sgd"}, {"optimizer": "lion"}, "h100"):
        with pytest.raises(hp.PlanError):
            hp.explore(sharded, cost=wrong)
