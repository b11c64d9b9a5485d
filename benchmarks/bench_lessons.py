"""The memory of the heaviest lesson, in a kernel of its own, beside what Binder gives."""

import re
import tempfile
from pathlib import Path

import nbformat
from measure import Row, show
from nbclient import NotebookClient

BINDER_MEGABYTES = 2000
PEAK = "print(open('/proc/self/status').read())"


def peak_megabytes(path: Path) -> float:
    lesson = nbformat.read(path, 4)
    lesson.cells.append(nbformat.v4.new_code_cell(PEAK))
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(lesson, timeout=600, store_widget_state=False).execute(cwd=folder)
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", lesson.cells[-1].outputs[0].text)
    return int(kilobytes) * 1024 / 1e6


def rows() -> list[Row]:
    lessons = (Path(__file__).parent.parent / "notebooks").glob("*.ipynb")
    peak, name = max((peak_megabytes(path), path.stem) for path in lessons)
    work = f"Peak memory of the heaviest lesson, `{name}`"
    return [Row(work, "Binder's limit", peak, BINDER_MEGABYTES, 1, "MB")]


if __name__ == "__main__":
    show(rows())
