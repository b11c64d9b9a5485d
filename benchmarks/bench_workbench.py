"""Choosing modules and collectives in Llama 3 70B: click to paint, beside a bare ipywidgets button.

The method is that of bench_screen.py, which times the edits. Every click shows something that
this explorer has not drawn before.
"""

import tempfile

from bench_screen import BARE, GOAL_ON_70B, LLAMA, chromium, in_turn, jupyter_lab, medians
from measure import Row, show

MODULES = ("up_proj", "mlp", "self_attn", "input_layernorm", "layers.*", "model", "lm_head")
COLLECTIVE = ".sends .hpx-what"
ROUNDS = 2


def rows() -> list[Row]:
    modules, collectives = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        jupyter_lab(browser, folder) as lab,
    ):
        for _ in range(ROUNDS):
            lab.restart()  # So that no cache has seen these clicks.
            screen = lab.open(BARE, f"import hp_explore as hp\n{LLAMA}")
            for name in MODULES:
                modules.append(in_turn(screen, f".hpx-wb-name[aria-label='{name}']"))
                if screen.root.locator(COLLECTIVE).count():
                    collectives.append(in_turn(screen, COLLECTIVE))
    beside = "a bare ipywidgets button"
    return [
        Row(f"Click to paint, Llama 3 70B, {work}", beside, *medians(times), goal=GOAL_ON_70B)
        for work, times in (("choosing a module", modules), ("opening a collective", collectives))
    ]


if __name__ == "__main__":
    show(rows())
