"""Regenerate the pictures of the README and the manual, in real JupyterLab.

    python docs/make_pictures.py [SCENE ...]

Needs Chromium and the test requirements. Each scene is one of the functions in `SCENES`.
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.lab import Lab, Screen, chromium, jupyter_lab

PICTURES = Path(__file__).with_name("pictures")
WRONG_RULE = """
@torch.library.custom_op("mine::running_total", mutates_args=())
def running_total(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)

running_total.register_fake(lambda x: torch.empty_like(x))
hp.register_rule(running_total, "i j -> i j")
x = (torch.arange(32.0) % 5).view(4, 8)
hp.explore(running_total, (x,), plan=hp.Plan(hp.Mesh(dp=2, tp=2), inputs=["[dp, tp]"]))
"""
EXERCISE = """
program = hp.trace(torch.matmul, (torch.randint(5, (4, 4)), torch.randint(5, (4, 4))))
plan = hp.Plan(hp.Mesh(dp=2, tp=2), inputs=["[dp, tp]", "[tp, _]"])
hp.course.predict(hp.infer(program, plan))
"""
LLAMA = """
from tests.support.models import llama3_config
hp.explore(llama3_config("8b"), batch=16, tokens=8192, mesh=hp.Mesh(dp=8, tp=8))
"""
INTERLEAVED = """
from tests.support.models import llama3_program
program = llama3_program("8b", batch=32, tokens=8192)
roles = dict(pipeline="pp", data="dp", tensor="tp", sequence=True, zero=1)
plan = hp.preset(program, hp.Mesh(pp=4, dp=4, tp=2), **roles, virtual_stages=2, microbatches=8)
hp.explore(program, plan=plan, cost={"trainer": "megatron"})
"""


def save(screen: Screen, name: str, part: str = "") -> None:
    if trouble := screen.text(".hpx-problem") or screen.errors:
        raise RuntimeError(f"{name}.png would show a fault: {trouble}")
    screen.page.evaluate("document.activeElement.blur()")
    if part:
        screen.page.mouse.move(0, 0)
        screen.root.locator(part).first.screenshot(path=PICTURES / f"{name}.png")
    else:
        screen.shot(PICTURES / f"{name}.png")
    print(f"{name}.png")


def explorer(lab: Lab) -> None:
    screen = lab.open("hp.explore()", width=1240)
    screen.click("result partial none")
    save(screen, "explorer")


def click(lab: Lab) -> None:
    """The README's animation: two clicks, each with a pointer before it."""
    screen = lab.open("hp.explore()", width=1240, height=1000)
    frames, box = [], screen.root.bounding_box()

    def frame(milliseconds: int, pointed: str = "") -> None:
        picture = Image.open(io.BytesIO(screen.page.screenshot(clip=box, scale="css")))
        if pointed:
            at = screen.control(pointed).bounding_box()
            middle = [at[a] + at[b] / 2 - box[a] for a, b in (("x", "width"), ("y", "height"))]
            ImageDraw.Draw(picture).circle(middle, 20, outline="crimson", width=4)
        frames.append((picture.convert("RGB"), milliseconds))

    for name in ("result partial none", "result dim 1 tp"):
        frame(900, name)
        screen.click(name)
        screen.page.mouse.move(0, 0)
        frame(2400)
    (first, *rest), times = zip(*frames, strict=True)
    first.save(PICTURES / "click.gif", save_all=True, append_images=rest, duration=times, loop=0)


def values(lab: Lab) -> None:
    screen = lab.open("hp.explore(mesh=hp.Mesh(pp=2, dp=2, tp=2))", width=1240, dark=True)
    screen.click("matmul", "argsort")
    screen.type("Type of x", "f32[4, 8]")
    screen.click("x dim 0 none", "x dim 0 pp", "x dim 0 dp", "x dim 1 tp", "3-D", "Values")
    save(screen, "explorer-values")


def wrong_rule(lab: Lab) -> None:
    screen = lab.open(WRONG_RULE, width=1240)
    screen.click("Values")
    save(screen, "explorer-wrong-rule")


def workbench(lab: Lab) -> None:
    screen = lab.open(LLAMA, height=2400)
    screen.click("Preset", "Apply preset", "Open model.layers.*.self_attn", "o_proj")
    save(screen, "workbench")
    screen.click("Cost")
    save(screen, "workbench-cost")
    screen.click("Modules", "weight dim 0 tp", "Compare")
    save(screen, "workbench-compare")
    screen.click("Search", "Find plans")
    save(screen, "workbench-search")


def timeline(lab: Lab) -> None:
    screen = lab.open(INTERLEAVED, height=2400)
    screen.click("Cost")
    save(screen, "workbench-timeline", ".hpx-wb-card")


def course(lab: Lab) -> None:
    screen = lab.open("hp.course.play('all_reduce')", width=1000)
    screen.click("Step", "Step")
    save(screen, "player")
    screen = lab.open(EXERCISE, width=1000)
    screen.click("result dim 0 dp", "result dim 1 tp", "Check")
    save(screen, "exercise")


SCENES = {
    scene.__name__: scene
    for scene in (explorer, click, values, wrong_rule, course, workbench, timeline)
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Regenerate the pictures in docs/pictures.")
    parser.add_argument("scenes", nargs="*", help=f"any of {', '.join(SCENES)}; by default all")
    names = parser.parse_args().scenes or list(SCENES)
    if unknown := set(names) - set(SCENES):
        parser.error(f"there is no scene {', '.join(sorted(unknown))}")
    PICTURES.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        jupyter_lab(browser, folder, scale=1.5) as lab,
    ):
        for name in names:
            SCENES[name](lab)


if __name__ == "__main__":
    main()
