"""Click to paint and first paint in real JupyterLab, beside a bare ipywidgets button.

Needs Chromium and the test requirements. Each time is taken in the browser, from the click (or
from asking for the cell to run) to the frame that shows the answer; a row is the median. The two
widgets stand in one notebook and take turns, and each click follows the same rest.
"""

import compileall
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from measure import Row, show

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.lab import Lab, Screen, chromium, jupyter_lab

BARE = """
import ipywidgets
button, label = ipywidgets.Button(description="Count"), ipywidgets.Label("0")
button.on_click(lambda _: setattr(label, "value", str(int(label.value) + 1)))
ipywidgets.VBox([button, label])
"""
OPERATOR = """
import hp_explore as hp
hp.explore(torch.matmul, (torch.randn(8, 16), torch.randn(16, 8)))
"""
OPERATORS = (
    OPERATOR,
    "hp.explore(torch.matmul, (torch.randn(16, 24), torch.randn(24, 16)))",
    "hp.explore(torch.add, (torch.randn(24, 8), torch.randn(24, 8)))",
)
LLAMA = """
from hp_explore.widgets.registry import act
from tests.support.models import llama3_program
program, mesh = llama3_program("70b"), hp.Mesh(dp=8, tp=8)
explorer = hp.explore(program, plan=hp.preset(program, mesh, data="dp", tensor="tp"))
act(explorer._session, "focus_module", name="model.layers.0.mlp.down_proj")
explorer
"""
# Each click leads to a plan that this explorer has not had before.
OPERATOR_CLICKS = (
    *("input dim 0 dp", "input dim 1 tp", "other dim 0 tp", "result dim 0 tp"),
    *("result dim 1 tp", "other dim 1 dp", "input dim 0 tp", "other dim 0 dp"),
    *("result dim 0 dp", "input dim 1 dp", "other dim 1 tp"),
)
LLAMA_CLICKS = (
    *("weight dim 0 dp", "weight dim 1 none", "weight dim 0 tp", "result dim 1 tp"),
    *("weight dim 1 dp", "result dim 2 tp", "weight dim 1 tp", "result dim 1 dp"),
    *("weight dim 0 dp", "input dim 1 dp", "result dim 0 tp", "weight dim 0 tp", "input dim 0 tp"),
)
GOAL_ON_70B = 5
# Long enough for the explorer to ask for the saved notebook's picture of the last click.
_MILLISECONDS_AT_REST = 1600
_UNTIL_PAINTED = """
const changed = (target, holds) => new Promise((resolve) => {
    const observer = new MutationObserver(() => holds() && (observer.disconnect(), resolve()));
    observer.observe(target, {subtree: true, childList: true, characterData: true});
});
// A task that is queued from a frame's callback runs once that frame has been drawn.
const drawn = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
"""


def click_to_paint(lab: Lab, control: str, widget: str) -> float:
    """Seconds from a click to the first frame in which the content of `widget` has changed.

    The explorer draws all its panes in that one frame.
    """
    lab.page.wait_for_timeout(_MILLISECONDS_AT_REST)
    lab.python("None")  # Returns once the kernel has done all that it was asked before.
    lab.page.wait_for_timeout(400)
    script = f"""async ([control, widget]) => {{ {_UNTIL_PAINTED}
        const painted = changed(document.querySelector(widget), () => true);
        const start = performance.now();
        document.querySelector(control).dispatchEvent(new MouseEvent("click", {{bubbles: true}}));
        await painted.then(drawn);
        return (performance.now() - start) / 1000;
    }}"""
    return float(lab.page.evaluate(script, [control, widget]))


def in_turn(screen: Screen, control: str) -> tuple[float, float]:
    """Seconds for a click on a control of the explorer, and for one on the bare button."""
    bare = click_to_paint(screen.lab, "button.widget-button", ".widget-label")
    ours = click_to_paint(screen.lab, control, ".hpx-live")
    screen.settle()
    assert not screen.text("[data-key=raised]"), screen.text("[data-key=raised]")
    return ours, bare


def medians(pairs: Iterable[tuple[float, float]]) -> list[float]:
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def _clicks(lab: Lab, sources: Sequence[str], labels: Sequence[str]) -> list[float]:
    screens = (lab.open(BARE, source) for source in sources)
    return medians(in_turn(screen, f"[aria-label='{one}']") for screen in screens for one in labels)


def _first_paint(lab: Lab, source: str, shown: str) -> float:
    """In a new kernel that has imported torch and nothing of ours."""
    lab.restart()
    lab.python("exec('import torch')")
    lab.write(source)
    lab.page.wait_for_timeout(1000)
    script = f"""async (shown) => {{ {_UNTIL_PAINTED}
        const painted = changed(document.body, () => document.querySelector(shown));
        const start = performance.now();
        window.jupyterapp.commands.execute("notebook:run-all-cells");
        await painted.then(drawn);
        return (performance.now() - start) / 1000;
    }}"""
    return float(lab.page.evaluate(script, shown))


def rows() -> list[Row]:
    compileall.compile_dir(Path(__file__).parents[1] / "hp_explore", quiet=1)  # As pip does.
    beside = "a bare ipywidgets button"
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:  # noqa: SIM117
        with jupyter_lab(browser, folder) as lab:
            operator = _clicks(lab, OPERATORS, OPERATOR_CLICKS)
            model = _clicks(lab, [LLAMA], LLAMA_CLICKS)
            ours, bare = [], []
            for _ in range(5):
                bare.append(_first_paint(lab, BARE, "button.widget-button"))
                ours.append(_first_paint(lab, OPERATOR, ".hpx-live .hpx-card"))
    first = statistics.median(ours), statistics.median(bare)
    return [
        Row("Click to paint, an operator", beside, *operator, goal=3),
        Row("Click to paint, Llama 3 70B, 80 layers edited", beside, *model, goal=GOAL_ON_70B),
        Row("First paint of `hp.explore`, torch already imported", beside, *first, goal=3),
    ]


if __name__ == "__main__":
    show(rows())
