"""What a click changes is in view with the click, on a laptop."""

import pytest

pytestmark = pytest.mark.browser

# A window of 1440 × 900 with the file browser open leaves the notebook this much.
LAPTOP = {"width": 1220, "height": 900}
PROJECTOR = {"width": 1280, "height": 720}
LLAMA = """
from tests.support.models import llama3_program
program = llama3_program("8b", layers=2, batch=8, tokens=2048)
plan = hp.preset(program, hp.Mesh(dp=8, tp=8), data="dp", tensor="tp")
hp.explore(program, plan=plan)
"""
MLP = """
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
program = hp.trace(model, (torch.randn(16, 8),))
plan = hp.Plan(hp.Mesh(tp=4), params={"0.weight": "[tp, _]", "2.weight": "[_, tp]"})
"""
# Those that are cut off by a box that scrolls, or end more than `height` below the widget's top.
OUT_OF_VIEW = """(found, height) => found.filter((one) => {
    const root = one.closest(".hpx-live"), box = one.getBoundingClientRect();
    for (let around = one.parentElement; around !== root; around = around.parentElement) {
        const frame = around.getBoundingClientRect();
        const clips = getComputedStyle(around).overflowY !== "visible";
        if (clips && (box.top < frame.top - 1 || box.bottom > frame.bottom + 1)) return true;
    }
    return !box.height || box.bottom > root.getBoundingClientRect().top + height;
}).map((one) => one.textContent)"""
PARTS = (".hpx-picks", ".hpx-card .hpx-map", ".sends .hpx-what", ".hpx-line.added", ".hpx-verdict")


def assert_in_view(screen, selectors, height):
    for selector in selectors:
        found = screen.root.locator(selector)
        assert found.count(), selector
        assert found.evaluate_all(OUT_OF_VIEW, height) == [], selector


def test_an_operators_pickers_maps_collectives_code_and_verdict_share_one_view(lab):
    screen = lab.open("hp.explore()", **LAPTOP)
    screen.click("result partial none")
    assert_in_view(screen, PARTS, 760)
    assert "all-reduce" in screen.text(".hpx-step:has(.new) .hpx-what")
    assert "return torch.matmul(a, b)" in screen.text(".hpx-line.removed:visible")
    screen.click("matmul", "attention", "q dim 3 tp")
    assert_in_view(screen, PARTS, 760)

    place = screen.root.bounding_box()
    screen.click("Whole window", "q dim 3 none")
    assert screen.root.bounding_box() == {"x": 0, "y": 0, **LAPTOP}
    screen.click("q dim 3 tp", "Export")
    lab.page.keyboard.press("Escape")
    assert screen.control("Whole window").get_attribute("aria-pressed") == "true"
    lab.page.keyboard.press("Escape")
    assert screen.root.bounding_box() == place


def test_a_modules_pickers_maps_collectives_code_and_verdict_share_one_view(lab):
    screen = lab.open(LLAMA, **LAPTOP)
    screen.click("Open model.layers.*.self_attn", "o_proj", "weight dim 0 tp", "Run on cpu")
    assert_in_view(screen, (*PARTS, ".hpx-wb-row[aria-selected=true]"), 760)
    run, verdict = (screen.root.locator(s).bounding_box() for s in (".hpx-run", ".hpx-verdict"))
    assert run["y"] == verdict["y"]


def test_a_well_known_model_opens_from_the_gallery_on_a_plan_that_fits(lab):
    screen = lab.open("hp.explore()", **LAPTOP)
    screen.click("Models", "ViT Large")
    assert "memory, of 80 GB" in screen.text(".hpx-wb-summary")
    screen.click("ViT Large", "Back to the operators")
    assert screen.layout("a") == "[dp, tp]"


def test_a_lessons_question_controls_and_hint_share_a_projectors_view(lab):
    exercises = (
        "hp.course.predict(hp.infer(program, plan))",
        "hp.course.reach(program, plan, sent=0)",
    )
    screen = lab.open(MLP + exercises[0], exercises[1], **PROJECTOR)
    height = (
        lab.page.locator(".jp-WindowedPanel-outer").bounding_box()["height"] - 24
    )  # Status bar.
    screen.click("result dim 0 tp", "Check")
    assert_in_view(screen, (".hpx-task", ".hpx-card", "button", ".hpx-mark"), height)
    screen = lab.screen(1)
    screen.click("0")
    assert_in_view(screen, (".hpx-goal", ".hpx-card", ".hpx-wb-row"), height)
