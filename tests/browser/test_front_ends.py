"""Widgets whose kernel is gone, that load slowly, or whose front end differs from JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

GALLERY = "explorer = hp.explore()\nexplorer"
EXERCISE = """
program = hp.trace(torch.t, (torch.ones(4, 4),))
hp.course.predict(hp.infer(program, hp.Plan(hp.Mesh(tp=2), inputs=["[tp, _]"])))
"""
# What Colab does: of the kernel's messages, those from other threads are dropped.
ONLY_ANSWERS = """
import threading
explorer = hp.explore()
send = explorer._send
is_job = lambda: threading.current_thread().name.startswith("hp_explore")
explorer._send = lambda *message, **more: is_job() or send(*message, **more)
explorer
"""
# What marimo does: the widget and its style sheets go into a shadow root.
INTO_A_SHADOW_ROOT = """(root) => {
    const host = root.parentElement.appendChild(document.createElement("div"));
    const styles = [...document.querySelectorAll("style[id^=hp_explore]")];
    host.attachShadow({mode: "open"}).append(...styles.map((one) => one.cloneNode(true)), root);
}"""


def test_widgets_that_outlast_anywidgets_time_limit_recover(lab):
    lab.page.evaluate("""() => {
        const timeout = (window.realTimeout = AbortSignal.timeout.bind(AbortSignal));
        AbortSignal.timeout = (milliseconds) => timeout(milliseconds === 2000 ? 0 : milliseconds);
    }""")
    try:
        before = lab.slow_loads
        explorer, exercise = lab.open(GALLERY, EXERCISE), lab.screen(1)
    finally:
        lab.page.evaluate("() => { AbortSignal.timeout = window.realTimeout }")
    assert lab.slow_loads > before
    explorer.click("result partial none")
    assert "all-reduce" in explorer.text(".hpx-why")
    exercise.click("result dim 1 tp", "Check")
    assert "Right" in exercise.text(".hpx-mark")


def test_a_jobs_result_arrives_where_only_answers_are_delivered(lab):
    screen = lab.open(ONLY_ANSWERS)
    screen.click("result partial none")
    assert "all_reduce" in screen.text(".hpx-tab")
    assert "8 ranks match" in screen.text(".hpx-verdict")


def test_menus_and_typing_work_in_a_shadow_root(lab):
    screen = lab.open(GALLERY)
    screen.root.evaluate(INTO_A_SHADOW_ROOT)
    screen.click("matmul", "argsort", "x dim 1 tp")
    assert "all-to-all" in screen.text(".hpx-why")
    screen.click("Unpin x")  # The button goes, and the keyboard must stay with the explorer.
    lab.page.keyboard.press("Control+z")
    screen.settle()
    assert screen.layout("x") == "[dp, tp]"


def test_colours_stay_those_of_a_light_page_in_a_dark_vs_code(lab):
    screen = lab.open(GALLERY)
    colour = "(one) => getComputedStyle(one).backgroundColor"
    light = screen.control("Run on cpu").evaluate(colour)
    screen.root.evaluate("(root) => root.parentElement.classList.add('vscode-dark')")
    assert screen.control("Run on cpu").evaluate(colour) == light


def test_after_a_reload_and_after_a_restart_the_widgets_say_what_to_do(lab):
    lab.open(GALLERY, EXERCISE, "hp.course.play('all_gather')")
    lab.command("docmanager:save")
    lab.reload()
    explorer, exercise, player = map(lab.screen, range(3))
    explorer.click("result partial none")
    expect(lab.page.get_by_text("a saved notebook keeps an older picture")).to_be_visible()

    lab.restart(keep_cells=True)
    try:
        for screen in (explorer, exercise):
            expect(screen.root.get_by_role("alert")).to_contain_text("Run the notebook's cells")
        exercise.click("Check")
        assert "kernel has stopped" in exercise.text("[role=alert]")
        player.click("Step")
        assert "Hop 1" in player.text("figure:visible") and not player.text("[role=alert]")
    finally:
        lab.python("exec('import torch, hp_explore as hp')")
