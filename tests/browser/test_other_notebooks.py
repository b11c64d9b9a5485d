"""One job, from a menu to a run's verdict, in Notebook 7, in marimo and in Firefox."""

import contextlib
import functools
import shutil
import socket
import subprocess
import sys
import time

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect

from tests.support.lab import PATIENCE, jupyter_server

pytestmark = [pytest.mark.browser, pytest.mark.slow]

CELL = "import hp_explore as hp; explorer = hp.explore(); explorer"
# An update's traits come in any order. This takes the worst: the paint's trigger before its HTML.
MARIMO = """
import marimo
app = marimo.App()
@app.cell
def _():
    import hp_explore as hp
    explorer = hp.explore()
    send = explorer.send_state
    worst = lambda keys: sorted(keys, key="_pulse".__ne__) if isinstance(keys, set) else keys
    explorer.send_state = lambda key: send(worst(key))
    explorer
"""
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
IS_READY = f"{KERNEL}?.connectionStatus === 'connected' && {KERNEL}.status === 'idle'"
RUN_ALL = (
    "void jupyterapp.restored.then(() => jupyterapp.commands.execute('notebook:run-all-cells'))"
)
# What to click, and then where which text must appear.
STEPS = (
    ("[aria-label='result partial none']", ".sends .hpx-what", "all-reduce"),
    ("[data-key=gallery] > summary", "[data-key=gallery][open]", "argsort"),
    ("[data-key=gallery] [data-do*=argsort]", ".hpx-title", "argsort"),
    ("[aria-label='x dim 1 tp']", ".sends .hpx-what", "over tp"),
    (".hpx-run button", ".hpx-verdict", "8 ranks match"),
)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebooks")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    for name in ("notebook", "firefox"):
        notebook = new_notebook(cells=[new_code_cell(CELL)], metadata=kernel)
        nbformat.write(notebook, folder / f"{name}.ipynb")
    with jupyter_server(folder) as address:
        yield address


def until(condition):
    deadline = time.monotonic() + PATIENCE / 1000
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.1)
    return found


def do_the_steps(page):
    for control, place, text in STEPS:
        page.locator(control).first.click(timeout=PATIENCE)
        expect(page.locator(place, has_text=text).first).to_be_visible()
    page.get_by_label("Layout of x", exact=True).fill("[tp, _]")
    page.keyboard.press("Enter")
    expect(page.locator(".sends .hpx-what")).to_have_count(0)
    expect(page.get_by_label("Layout of result", exact=True)).to_have_value("[tp, _]")
    # No job follows this click, so no later paint can make up for a wrong one.
    expect(page.locator(".hpx-live[data-working]")).to_have_count(0)
    page.get_by_role("tab", name="Plan").click()
    expect(page.get_by_role("tab", name="Plan")).to_have_attribute("aria-selected", "true")


def test_notebook_7(browser, url):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(url("notebooks/notebook.ipynb"))
        page.wait_for_function(IS_READY)
        page.evaluate(RUN_ALL)
        do_the_steps(page)


def test_marimo(browser, tmp_path):
    (tmp_path / "app.py").write_text(MARIMO)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "marimo", "run", "app.py", "--headless", "--port", str(port)]

    def is_listening():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, cwd=tmp_path) as server, browser.new_context() as context:
        try:
            until(is_listening)
            page = context.new_page()
            page.goto(f"http://127.0.0.1:{port}")
            do_the_steps(page)
        finally:
            server.kill()


@pytest.mark.skipif(not shutil.which("firefox-esr"), reason="needs firefox-esr on PATH")
def test_jupyterlab_in_firefox(url, tmp_path):
    """Playwright drives only its own build of Firefox, so this uses Mozilla's driver."""
    from marionette_driver.marionette import Marionette

    log = str(tmp_path / "firefox.log")
    firefox = Marionette(bin=shutil.which("firefox-esr"), headless=True, port=0, gecko_log=log)

    def shows(selector, text=""):
        script = "return [...document.querySelectorAll(arguments[0])].map((one) => one.innerText)"
        return any(text in (each or "") for each in firefox.execute_script(script, [selector]))

    try:
        firefox.start_session()
        firefox.set_window_rect(width=1440, height=1000)
        firefox.navigate(url("lab/tree/firefox.ipynb"))
        until(lambda: firefox.execute_script(f"return {IS_READY}", sandbox=None))
        firefox.execute_script(RUN_ALL, sandbox=None)
        for control, place, text in STEPS:
            until(functools.partial(shows, f".hpx-live[aria-busy=false] {control}"))
            firefox.find_element("css selector", control).click()
            until(functools.partial(shows, place, text))
    finally:
        firefox.cleanup()
