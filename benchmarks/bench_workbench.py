"""Finding one's way in Llama 3 70B: click to paint, beside a bare ipywidgets button.

The method is that of bench_screen.py, which times the edits. Every click shows something that
this explorer has not drawn before.
"""

import statistics
import tempfile

from bench_screen import BARE, LLAMA, UNTIL_QUIET, chromium, click_to_paint, jupyter_lab
from measure import Row, show

MODULES = ("up_proj", "mlp", "self_attn", "input_layernorm", "layers.*", "model", "lm_head")
ROUNDS = 3


def rows() -> list[Row]:
    modules, collectives, bare = [], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        jupyter_lab(browser, folder) as lab,
    ):

        def timed(control: str, answer: str) -> float:
            lab.page.wait_for_timeout(UNTIL_QUIET)
            bare.extend(click_to_paint(lab, "button.widget-button", ".widget-label"))
            (seconds,) = click_to_paint(lab, control, answer)
            screen.settle()
            return seconds

        for _ in range(ROUNDS):
            lab.restart()  # So that no cache has seen these clicks.
            screen = lab.open(BARE, f"import hp_explore as hp\n{LLAMA}")
            for name in MODULES:
                modules.append(timed(f".hpx-wb-name[aria-label='{name}']", ".hpx-slot-tensors"))
                if screen.root.locator(".hpx-wb-node.collective").count():
                    collectives.append(timed(".hpx-wb-node.collective", ".hpx-why"))
    beside, peer = "a bare ipywidgets button", statistics.median(bare)
    return [
        Row(f"Click to paint, Llama 3 70B, {work}", beside, statistics.median(times), peer, goal=4)
        for work, times in (("choosing a module", modules), ("opening a collective", collectives))
    ]


if __name__ == "__main__":
    show(rows())
