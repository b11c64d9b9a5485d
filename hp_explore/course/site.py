"""A folder of notebooks as a static site, whose pictures and players need no kernel."""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nbformat
from markupsafe import Markup
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbconvert.filters import markdown2html, strip_ansi

from hp_explore.course.board import STYLE, Board
from hp_explore.errors import RunError
from hp_explore.plan.writing import write_file
from hp_explore.views.html.markup import Child, tag
from hp_explore.views.program.code import code_html
from hp_explore.widgets.explorer import Explorer, browser_code

_FIRST = "start"
_IN_THE_KERNEL = """\
import hp_explore.course.site as _site
_site.show_stills(get_ipython())"""
_START_PLAYERS = """
for (const root of document.querySelectorAll(".hpx-board")) {
  listenForLighting(root);
  for (const hook of paintHooks) hook(root);
}
for (const control of document.querySelectorAll("main [data-do]")) control.disabled = true;
"""


def show_stills(shell: Any) -> None:
    """Has this kernel show the course's widgets as plain HTML. An explorer brings its own."""

    def still(board: Board) -> dict[str, str]:
        return {"text/html": str(tag("div", board._still(), cls="hpx hpx-cell hpx-board"))}

    shell.display_formatter.mimebundle_formatter.for_type(Board, still)


def write_site(folder: Path, output: Path, progress: Callable[[str], object]) -> None:
    """Runs each notebook in `folder`, and writes a page for it. A failure writes nothing."""
    paths = sorted(folder.glob("*.ipynb"), key=lambda path: (path.stem != _FIRST, path.name))
    if not paths:
        raise RunError(f"There is no notebook in {folder}.")
    notebooks = {}
    for path in paths:
        progress(f"Running {path.name}")
        notebooks[path] = _executed(path)
    titles = {path.stem: _title(notebook) or path.stem for path, notebook in notebooks.items()}
    scripts = ("browser/common.js", "browser/lighting.js", "browser/player.plugin.js")
    own_style = Path(__file__).with_name("site.css").read_text(encoding="utf-8")
    files = {f"{path.stem}.html": _page(path, each, titles) for path, each in notebooks.items()}
    files |= {path.name: path.read_text(encoding="utf-8-sig") for path in paths}
    files.setdefault("index.html", files[f"{paths[0].stem}.html"])
    files["course.css"] = Explorer._css + STYLE + own_style
    files["course.js"] = browser_code(*scripts) + _START_PLAYERS
    output.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_file(output / name, text)


def _executed(path: Path) -> Any:
    try:
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), 4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise RunError(f"{path.name} is no notebook: {error}") from None
    notebook.cells.insert(0, nbformat.v4.new_code_cell(_IN_THE_KERNEL))
    client = NotebookClient(notebook, kernel_name="python3", store_widget_state=False)
    with tempfile.TemporaryDirectory() as scratch:  # Lessons write files.
        try:
            client.execute(cwd=scratch)
        except CellExecutionError as error:
            raise RunError(f"{path.name} fails with {error.ename}: {error.evalue}") from None
        except DeadKernelError:
            raise RunError(f"The kernel died in {path.name}.") from None
    del notebook.cells[0]
    return notebook


def _title(notebook: Any) -> str:
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    return next(iter(re.findall("(?m)^# (.+)", prose)), "")


def _page(path: Path, notebook: Any, titles: dict[str, str]) -> str:
    head = (
        Markup('<meta charset="utf-8">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup('<link rel="stylesheet" href="course.css">'),
        tag("title", titles[path.stem]),
    )
    links = [
        tag("a", title, href=f"./{stem}.html", aria_current=stem == path.stem and "page")
        for stem, title in titles.items()
    ]
    download = tag("a", "its notebook", href=f"./{path.name}", download=True)
    about = tag("p", "To answer this page's exercises and to change plans, run ", download, ".")
    main = tag("main", [_cell(cell) for cell in notebook.cells])
    body = tag("body", tag("nav", links, about), main, tag("script", src="course.js"))
    return f"<!doctype html>\n{tag('html', tag('head', head), body, lang='en')}\n"


def _cell(cell: Any) -> Iterator[Child]:
    if cell.cell_type == "markdown":
        html = re.sub(r'(href="[^":]*)\.ipynb\b', r"\1.html", markdown2html(cell.source))
        yield tag("div", Markup(html), cls="prose")
    elif cell.cell_type == "code":
        yield tag("div", code_html(cell.source), cls="hpx")
        yield from (tag("div", _output(each), cls="output") for each in cell.outputs)


def _output(output: Any) -> Child:
    data = output.get("data", {})
    if drawn := data.get("text/html") or data.get("image/svg+xml"):
        return Markup(drawn)
    if "application/vnd.jupyter.widget-view+json" in data:
        return None  # An explorer's still picture follows it.
    if "image/png" in data:
        return tag("img", src=f"data:image/png;base64,{data['image/png']}", alt="")
    return tag("pre", strip_ansi(data.get("text/plain") or output.get("text", "")))
