"""Every notebook runs from top to bottom with no model download, and its goals can be reached."""

import itertools
import os
import textwrap
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import KernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

# One way to reach each lesson's goal, as a student might.
SOLUTIONS = {
    "05": "plan.replace(params=params)",
    "06": "goal.plan.replace(params=params | {'qkv.weight': '[3*tp, _]'})",
    "08": "hp.preset(program, plan.mesh, data='dp', zero=2)",
    "11": "hp.preset(program, mesh, data='dp', tensor='tp', sequence=True, zero=2)",
    "14": "plan.replace(precision='bf16', recompute='layers', microbatches=2)",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all lessons, which saves importing torch for each."""
    manager = KernelManager()
    folder = tmp_path_factory.mktemp("lessons")
    manager.start_kernel(cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    yield manager
    manager.shutdown_kernel(now=True)


def solving(path):
    return textwrap.dedent(
        f"""
        goal = _
        assert not goal.solved
        goal.plan = {SOLUTIONS[path.name[:2]]}
        assert goal.solved, goal.hint
        """
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_lesson_runs(path, kernel):
    lesson, cells = nbformat.read(path, 4), [nbformat.v4.new_code_cell("%reset -f")]
    for cell in lesson.cells:
        cells.append(cell)
        if cell.cell_type == "code" and "course.reach(" in cell.source:
            cells.append(nbformat.v4.new_code_cell(solving(path)))
    lesson.cells = cells
    client = NotebookClient(lesson, km=kernel, timeout=600, store_widget_state=False)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs) or any(
        "application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_lesson_is_committed_without_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [(cell.outputs, cell.execution_count) for cell in cells] == [([], None)] * len(cells)


def test_each_lesson_ends_with_a_link_to_the_next():
    for path, following in itertools.pairwise([NOTEBOOKS[-1], *NOTEBOOKS[:-1]]):
        assert f"({following.name})" in nbformat.read(path, 4).cells[-1].source


def test_binder_installs_the_cpu_build_of_the_torch_that_is_tested():
    constraints = (ROOT / "constraints.txt").read_text().split()
    (tested,) = (line for line in constraints if line.startswith("torch=="))
    assert f"{tested}+cpu" in (ROOT / "binder" / "requirements.txt").read_text().split()
    assert os.access(ROOT / "binder" / "postBuild", os.X_OK)
