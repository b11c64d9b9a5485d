"""A student in JupyterLab."""

import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
PRODUCT = """
program = hp.trace(torch.matmul, (torch.randint(5, (4, 4)), torch.randint(5, (4, 4))))
plan = hp.Plan(hp.Mesh(dp=2, tp=2), inputs=["[dp, tp]", "[tp, _]"])
"""


def test_an_exercise_is_solved_wrongly_and_then_rightly(lab):
    screen = lab.open(PRODUCT + "exercise = hp.course.predict(hp.infer(program, plan))\nexercise")
    screen.click("result dim 0 dp", "result dim 1 tp", "Check")
    assert "Not yet" in screen.text(".hpx-mark")
    assert "all 4 entries of dimension 1" in screen.text(".hpx-mark")
    assert screen.python("exercise.solved") is False

    screen.type("Your layout", "[dp, tq]")
    assert "no axis 'tq'" in screen.text(".hpx-mark")
    screen.click("result partial tp", "Check")
    assert "Right" in screen.text(".hpx-mark")
    assert "4 ranks match the unsharded result" in screen.text(".hpx-verdict")
    assert screen.python("exercise.solved") is True
    assert screen.errors == []


def test_the_player_steps_plays_and_pauses(lab):
    screen = lab.open("hp.course.play('all_reduce', [[1, 2, 3], [10, 20, 30], [100, 200, 300]])")
    frame = screen.root.locator("figure:visible")
    screen.click("Step", "Step", "Step back")
    expect(frame).to_contain_text("Hop 1 of 4")
    screen.click("Play")
    expect(screen.control("Pause")).to_be_visible()
    expect(frame).to_contain_text("Hop 4 of 4")
    expect(screen.control("Play")).to_be_visible()
    assert frame.locator("text", has_text="333").count() >= 3
    screen.click("Play", "Pause")
    expect(screen.control("Play")).to_be_visible()
    assert screen.errors == []


def test_a_collective_in_the_explorer_opens_the_player_and_a_picture_is_saved(lab, tmp_path):
    screen = lab.open(PRODUCT + "hp.explore(program, plan=plan.replace(outputs=['[dp, _]']))")
    screen.root.locator("[data-do*=open_collective]").first.click()
    screen.settle()
    screen.click("Step", "Step")
    assert "numbers are those of the run" in screen.text(".hpx-player")
    screen.root.locator(".hpx-player figure:visible svg").hover()
    with lab.page.expect_download() as download:
        screen.control("Save this picture as SVG").click()
    download.value.save_as(tmp_path / "hop.svg")
    assert "has sent" in "".join(ET.parse(tmp_path / "hop.svg").getroot().itertext())
    assert screen.errors == []


def test_binders_workspace_opens_the_start_notebook(lab):
    shutil.copytree(ROOT / "notebooks", lab.folder / "notebooks")
    command = [sys.executable, "-m", "jupyterlab", "workspaces", "import", "--name=binder"]
    settings = {"JUPYTERLAB_WORKSPACES_DIR": str(lab.folder / ".jupyter")}
    subprocess.run([*command, ROOT / "binder" / "workspace.json"], env=settings, check=True)
    with lab.page.context.new_page() as page:
        page.goto(f"{lab.page.url.partition('/lab')[0]}/lab/workspaces/binder")
        expect(page.get_by_role("heading", name="Start here")).to_be_visible(timeout=120_000)
