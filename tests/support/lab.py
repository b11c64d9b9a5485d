"""Real JupyterLab in Chromium: one server on loopback, one page, one notebook and one kernel."""

import ast
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

PATIENCE = 120_000  # Milliseconds. Only a failure waits this long.
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
    "notebook-extension/tracker": {"windowingMode": "none", "scrollPastEnd": False},
    "statusbar-extension/plugin": {"visible": False},
    "cell-toolbar-extension/plugin": {"showToolbar": False},
}
_EMPTY_NOTEBOOK = {
    "cells": [],
    "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    "nbformat": 4,
    "nbformat_minor": 5,
}
# anywidget reports this of a widget that took 2 s to load, as on a busy machine. Ours recover.
_ANYWIDGETS_TIMER = "[anywidget] Failed to initialize model."
_PANEL = "window.jupyterapp.shell.currentWidget"


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE // 4)
    with sync_playwright() as playwright:
        # Software WebGL, for the 3-D mesh.
        flags = ["--enable-unsafe-swiftshader", "--disable-gpu-compositing"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        try:
            yield browser
        finally:
            browser.close()


@contextlib.contextmanager
def jupyter_lab(browser, folder, scale=1):
    """A `Lab` whose notebooks and kernel live in `folder`. `scale` is pixels per CSS pixel."""
    window = {"viewport": {"width": 1500, "height": 1400}, "device_scale_factor": scale}
    with jupyter_server(folder) as url, browser.new_context(**window) as context:
        yield Lab(context.new_page(), url("lab/tree/scratch.ipynb"), Path(folder))


@contextlib.contextmanager
def jupyter_server(folder):
    """Gives a function from a path to its address. It serves JupyterLab and Notebook 7."""
    folder = Path(folder)
    home = folder / ".jupyter"
    for name, settings in _SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    (folder / "scratch.ipynb").write_text(json.dumps(_EMPTY_NOTEBOOK))
    token = secrets.token_hex(16)
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys((*places, "JUPYTERLAB_WORKSPACES_DIR"), str(home))
    environment |= {
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": str(Path(__file__).parents[2]),  # For cells that use `tests.support`.
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    command += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command += ["--JupyterNotebookApp.expose_app_in_browser=True"]
    command += ["--ServerApp.jpserver_extensions=jupyter_lsp=False"]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        address = _address(server, home)
        yield lambda path: f"{address}{path}?token={token}"
    finally:
        server.terminate()
        server.wait(60)


def _address(server, home):
    deadline = time.monotonic() + PATIENCE / 1000
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            return json.loads((home / f"jpserver-{server.pid}.json").read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'log').read_text()}")


class Lab:
    """`errors` collects what the browser's console reports, from the last `open` on."""

    def __init__(self, page, url, folder):
        self.page, self.folder, self.errors = page, folder, []
        page.set_default_timeout(PATIENCE)
        self.slow_loads = 0
        page.on("console", lambda said: said.type == "error" and self._note(said.text))
        page.on("pageerror", lambda error: self._note(str(error)))
        page.goto(url)
        self.wait_for_kernel()
        page.evaluate("window.jupyterapp.shell.collapseLeft()")
        self.python("exec('import torch, hp_explore as hp')")

    def _note(self, error):
        if _ANYWIDGETS_TIMER in error:
            self.slow_loads += 1
        else:
            self.errors.append(error)

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
        self.page.evaluate(f"window.jupyterapp.restored.then(() => {kernel}.info).then(() => 0)")

    def reload(self):
        self.page.reload()
        self.wait_for_kernel()

    def restart(self, keep_cells=False):
        """A new kernel, with nothing imported."""
        if not keep_cells:
            self.write("")
        self.page.evaluate(f"{_PANEL}.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def command(self, name, **arguments):
        script = (
            "async ([name, given]) => { await window.jupyterapp.commands.execute(name, given) }"
        )
        self.page.evaluate(script, [name, arguments])

    def look(self, *, width=None, height=None, dark=None):
        size = self.page.viewport_size
        self.page.set_viewport_size(
            {"width": width or size["width"], "height": height or size["height"]}
        )
        theme = f"JupyterLab {'Dark' if dark else 'Light'}"
        if dark is not None and self.page.evaluate("document.body.dataset.jpThemeName") != theme:
            self.command("apputils:change-theme", theme=theme)
            self.page.wait_for_selector(f"body[data-jp-theme-name='{theme}']", state="attached")
            self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def write(self, *sources):
        """Replace the notebook's cells."""
        self.page.evaluate(
            f"""(sources) => {{
                const notebook = {_PANEL}.model.sharedModel, old = notebook.cells.length;
                const metadata = {{trusted: true}};
                const cell = (source) => ({{cell_type: "code", source, metadata}});
                notebook.insertCells(old, sources.map(cell));
                notebook.deleteCellRange(0, old);
            }}""",
            list(sources),
        )

    def run(self, *sources):
        """Replace the notebook's cells and run them. `torch` and `hp` are imported already."""
        self.write(*sources)
        self.command("notebook:run-all-cells")
        failures = self.page.locator(".jp-OutputArea [data-mime-type$='error']")
        assert not failures.count(), failures.first.inner_text()

    def open(self, *sources, width=1500, height=1400, dark=False):
        """Run the cells, and give the first explorer that they show, once it has settled."""
        self.look(width=width, height=height, dark=dark)
        self.errors.clear()
        self.run(*sources)
        return self.screen(0)

    def screen(self, number):
        screen = Screen(self, self.page.locator(".hpx-live").nth(number))
        screen.root.wait_for()
        screen.settle()
        return screen

    def python(self, expression):
        """Its value in the kernel; its `repr` if that is no literal."""
        answer = self.page.evaluate(
            f"""async (value) => {{
                const request = {{code: "", silent: true, user_expressions: {{value}}}};
                const {{kernel}} = {_PANEL}.sessionContext.session;
                const reply = await kernel.requestExecute(request).done;
                return reply.content.user_expressions.value;
            }}""",
            f"repr({expression})",
        )
        assert answer["status"] == "ok", f"{answer['ename']}: {answer['evalue']}"
        text = ast.literal_eval(answer["data"]["text/plain"])
        try:
            return ast.literal_eval(text)
        except (SyntaxError, ValueError):
            return text


class Screen:
    """One explorer on the page. Each method that acts waits until the explorer is at rest."""

    def __init__(self, lab, root):
        self.lab, self.root, self.page = lab, root, lab.page
        self.errors, self.python = lab.errors, lab.python

    def settle(self):
        from playwright.sync_api import TimeoutError

        try:
            self.page.wait_for_function(
                """(root) => root.ariaBusy === "false" && !root.hasAttribute("data-working")
                    && !root.querySelector("[data-figure]:not([data-drawn])")""",
                arg=self.root.element_handle(),
                polling=30,
            )
        except TimeoutError:
            state = self.root.evaluate("(root) => root.cloneNode().outerHTML")
            status = self.text(".hpx-slot-status, .hpx-problem")
            raise AssertionError(f"It never settled: {state} {status} {self.errors}") from None

    def control(self, name):
        """A button, tab or menu by its accessible name, or an entry of a menu by its title."""
        exact = json.dumps(name, ensure_ascii=False)
        says = f"[aria-label={exact}], :text-is({exact}), :has(:is(b, span):text-is({exact}))"
        return self.root.locator(f":is(button, summary):is({says}):visible").last

    def click(self, *names):
        for name in names:
            self.control(name).click()
            self.settle()

    def type(self, label, text, key="Enter"):
        field = self.root.get_by_label(label, exact=True)
        field.fill(text)
        if key:
            field.press(key)
        self.settle()

    def layout(self, tensor):
        return self.root.get_by_label(f"Layout of {tensor}", exact=True).input_value()

    def text(self, selector):
        return "\n".join(self.root.locator(selector).all_inner_texts())

    def shot(self, path):
        """The window grows to hold the explorer, which the notebook would otherwise cut off."""
        height = self.page.viewport_size["height"]
        self.lab.look(height=max(height, int(self.root.bounding_box()["height"]) + 400))
        self.page.mouse.move(0, 0)
        self.root.screenshot(path=path, animations="disabled")
        self.lab.look(height=height)
