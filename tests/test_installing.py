"""What `make` and Binder install, and what they say where torch has no build."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parent.parent
obstacle = runpy.run_path(str(ROOT / ".ci" / "check_machine.py"))["obstacle"]
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make on PATH")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def make(tmp_path):
    """Runs the Makefile with a Python whose `venv` makes tools that only log their calls."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    for tool in ("pip", "hp-explore", "pytest"):
        script(tmp_path / "made" / "bin" / tool, f'echo {tool} "$@" >> log')
    script(tmp_path / "made" / "bin" / "python", f'exec "{sys.executable}" "$@"')
    venv = '[ "$2" = venv ] && rm -rf .venv && exec cp -r made .venv'
    script(tmp_path / "good", f'{venv}\nexec "{sys.executable}" "$@"')
    script(tmp_path / "too-new", "exit 1")

    def run(target, python="./good"):
        (tmp_path / "log").write_text("")
        command = ["make", target, f"PYTHON={python}"]
        subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, capture_output=True)
        calls = map(str.split, (tmp_path / "log").read_text().splitlines())
        return [words[0] if words[0] == "pytest" else words[-1] for words in calls]

    return run


@needs_make
def test_lab_installs_no_tool_for_development_and_test_adds_them(make):
    assert make("lab") == [".[transformers]", "lab"]
    assert make("lab") == ["lab"]
    assert make("test") == [".[dev]", "pytest"]
    assert make("lab") == ["lab"]


@needs_make
def test_an_unsupported_python_leaves_nothing_in_the_way_of_the_next(make, tmp_path):
    assert make("lab", "./too-new") == []
    assert not (tmp_path / ".venv").exists()
    for tool in ("python", "pip"):
        script(tmp_path / ".venv" / "bin" / tool, "exit 1")
    assert make("lab") == [".[transformers]", "lab"]


@pytest.mark.parametrize("minor", range(9, 17))
def test_make_and_pip_accept_the_same_pythons(minor):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    is_accepted = obstacle((3, minor), "", "x86_64", is_pinned=True) is None
    assert is_accepted == (f"3.{minor}" in SpecifierSet(declared)) == (11 <= minor <= 14)


def test_a_mac_without_the_tested_torch_is_told_what_to_do():
    assert obstacle((3, 12), "14.5", "arm64", is_pinned=True) is None
    assert "PINS=" in obstacle((3, 12), "13.6", "arm64", is_pinned=True)
    assert obstacle((3, 12), "13.6", "arm64", is_pinned=False) is None
    assert "Intel" in obstacle((3, 12), "14.5", "x86_64", is_pinned=False)


def test_binder_leaves_the_images_jupyter_as_it_is(tmp_path):
    for tool in ("python", "jupyter"):
        script(tmp_path / tool, 'echo "$@"')
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    said = subprocess.check_output([ROOT / "binder" / "postBuild"], cwd=ROOT, env=path, text=True)
    words = said.splitlines()[0].split()
    assert "--constraint" not in words
    pinned = [word.partition("==")[0] for word in words if "==" in word]
    assert pinned == ["anywidget", "plotly", "torch", "transformers"]
