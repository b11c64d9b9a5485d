"""`hp-explore lab` from a wheel, outside the checkout."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from hp_explore.cli import main
from hp_explore.cli.lab import copy_notebooks

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder)
    return folder


def test_the_wheel_has_every_file_of_the_package_and_the_notebooks(installed):
    def files(folder):
        found = (file.relative_to(folder) for file in folder.rglob("*.*") if file.is_file())
        return {file for file in found if not str(file.parent).endswith(("cache__", "checkpoints"))}

    notebooks = {"notebooks" / file for file in files(ROOT / "notebooks")}
    assert files(installed / "hp_explore") == files(ROOT / "hp_explore") | notebooks


def test_lab_serves_the_start_notebook_of_an_installed_wheel(installed, tmp_path):
    (installed / "hp_explore/notebooks/only-in-the-wheel.ipynb").write_text("{}")
    own = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("RUNTIME", "CONFIG", "DATA")}
    quiet = ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", *quiet]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "hp_explore", "lab", *options],
            cwd=tmp_path,
            env=os.environ | own | {"PYTHONPATH": str(installed)},
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 300
        while "is running at" not in (said := (tmp_path / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        facts = json.loads(next((tmp_path / "RUNTIME").glob("jpserver-*.json")).read_text())
        address = f"http://127.0.0.1:{facts['port']}/?token={facts['token']}"
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )
        assert "/lab/tree/start.ipynb" in opener.open(address).url
        listing = json.load(opener.open(address.replace("/?", "/api/contents?")))["content"]
        assert {"start.ipynb", "only-in-the-wheel.ipynb"} <= {each["name"] for each in listing}
    finally:
        server.terminate()
        server.wait(120)
        (installed / "hp_explore/notebooks/only-in-the-wheel.ipynb").unlink()


def test_an_edited_notebook_is_kept_and_a_deleted_one_comes_back(tmp_path):
    start = tmp_path / "start.ipynb"
    assert copy_notebooks(tmp_path) == []
    start.write_text("my notes")
    assert copy_notebooks(tmp_path) == ["start.ipynb"] and start.read_text() == "my notes"
    start.unlink()
    copy_notebooks(tmp_path)
    assert start.read_bytes() == (ROOT / "notebooks/start.ipynb").read_bytes()


def test_the_notebooks_can_be_copied_without_starting_a_server(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "execv")
    assert main(["lab", "--copy-only", "--folder", str(tmp_path)]) == 0
    assert (tmp_path / "start.ipynb").exists()


def test_on_windows_lab_waits_for_the_server_and_gives_its_status(tmp_path, monkeypatch):
    folder = tmp_path / "my notebooks"
    folder.mkdir()
    (folder / "jupyterlab.py").write_text("import sys; sys.exit(7 * (sys.argv.count('a b') == 1))")
    with monkeypatch.context() as windows:
        windows.delattr(os, "execv")
        windows.setattr("hp_explore.cli.lab.sys.platform", "win32")
        windows.setattr(signal, "signal", lambda *handling: None)
        assert main(["lab", "--folder", str(folder), "a b"]) == 7
