"""A student does what the start notebook and each lesson say, in their order, on a laptop."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.browser, pytest.mark.slow]

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
LAPTOP = {"width": 1440, "height": 900}


class Reader:
    """Goes down a notebook. A step quotes its instruction, so it fails if that text changes."""

    def __init__(self, lab, name):
        (path,) = NOTEBOOKS.glob(f"{name}*.ipynb")
        cells = json.loads(path.read_text())["cells"]
        self.lab, self.source = lab, ""
        self.cells = [(cell["cell_type"], "".join(cell["source"])) for cell in cells]
        self.prose = " ".join(" ".join(t for kind, t in self.cells if kind == "markdown").split())
        lab.run("%reset -f")

    def reads(self, words):
        assert words in self.prose, f"The text does not go on with {words!r}."
        self.prose = self.prose.partition(words)[2]

    def runs_to(self, words):
        """Runs the cells before the next one that has `words`, which becomes `source`."""
        before = []
        while True:
            kind, self.source = self.cells.pop(0)
            if kind == "code" and words in self.source:
                break
            before += [self.source] * (kind == "code")
        if before:
            self.lab.run(*before)

    def opens(self, words):
        self.runs_to(words)
        return self.lab.open(self.source, **LAPTOP)

    def output(self, words, old="", new=""):
        """What the next such cell shows; with `old`, after that edit of the last one."""
        if old:
            assert old in self.source
        else:
            self.runs_to(words)
        self.lab.run(self.source.replace(old, new))
        return self.lab.page.locator(".jp-OutputArea").inner_text()

    def answers(self, words, *clicks):
        screen = self.opens(words)
        screen.click(*clicks, "Check")
        assert "Right" in screen.text(".hpx-mark"), screen.text(".hpx-mark")
        assert "match the unsharded" in screen.text(".hpx-verdict")


@pytest.fixture
def reading(lab):
    yield lambda name: Reader(lab, name)
    assert not lab.page.locator(".hpx-problem").all_inner_texts()
    assert lab.errors == []
    lab.run("%reset -f\nimport torch, hp_explore as hp")


def choose(screen, module):
    screen.root.get_by_role("treeitem").filter(has_text=module).first.click()
    screen.settle()


def apply_preset(screen, sequence=False, **choices):
    screen.click("Preset")
    for name, value in choices.items():
        screen.root.locator(f"select[name={name}]").select_option(str(value))
    screen.root.get_by_label("Sequence parallel").set_checked(sequence)
    screen.click("Apply preset")


def is_reached(screen):
    return "Reached" in screen.text(".hpx-mark")


def test_the_start_notebook(reading):
    student = reading("start")
    screen = student.opens("hp.explore()")
    student.reads("in the row **partial**, click `_`")
    screen.click("result partial none")
    assert "all-reduce" in screen.text(".hpx-why") and "all_reduce" in screen.text(".hpx-tab")
    student.reads("Open **Values**")
    screen.click("Values")
    assert screen.root.locator(".hpx-numbers [data-on]").count() == 3 * 8
    student.reads("**Free layouts**")
    screen.click("Free layouts")
    assert screen.root.locator(".hpx-choice").count()
    student.reads("Choose **argsort** from the menu at the top left, and put `tp` on the columns")
    screen.root.locator("[data-key=gallery] > summary").click()
    screen.click("argsort", "x dim 1 tp")
    assert "all-to-all" in screen.text(".hpx-why")
    student.reads("`torch.softmax(a @ b, dim=-1)`, and press Enter")
    screen.type("Call", "torch.softmax(a @ b, dim=-1)")
    assert screen.text(".hpx-problem") == ""
    assert (screen.layout("a"), screen.layout("b")) == ("[dp, tp]", "[tp, _]")
    assert "softmax" in screen.text(".hpx-why") and "over tp" in screen.text(".hpx-why")
    assert "8 ranks match" in screen.text(".hpx-slot-status")

    screen = student.opens("class MLP")
    assert screen.text(".hpx-listing[aria-label=Generated]").count("all_reduce(") == 1
    student.reads("Whatever you click is in `explorer.plan`")
    screen.click("x dim 0 none")
    assert "[_, _]" in student.output("explorer.plan")
    assert "result and gradients" in student.output("backward=True")


def test_meshes_and_tensor_maps(reading):
    student = reading("01")
    student.runs_to("dp*tp")
    student.reads("swap the two axes")
    assert "[_, tp*dp]" in student.output("", "dp*tp", "tp*dp")
    student.reads("Click axes under **your answer**")
    screen = student.opens("torch.t,")
    screen.type("Your layout", "tp, dp", key=None)
    screen.click("Check")
    assert "Not yet" in screen.text(".hpx-mark") and "tp, dp" in screen.text(".hpx-mark")
    screen.click("result dim 0 tp", "result dim 1 dp", "Check")
    assert "Right" in screen.text(".hpx-mark")
    assert screen.root.get_by_label("Your layout").input_value() == "[tp, dp]"
    screen.type("Your layout", "[banana", key=None)
    screen.click("Check")
    assert "Not yet" in screen.text(".hpx-mark")
    student.answers("torch.add", "result dim 0 dp", "result dim 1 tp")


def test_collectives(reading):
    student = reading("02")
    student.reads("go hop by hop with **Step**")
    screen = student.opens("all_gather")
    screen.click("Step", "Step", "Step")
    assert "Hop 3 of 3" in screen.text("figure:visible")
    student.reads("Put in your own numbers")
    student.runs_to('"all_reduce"')
    screen = student.lab.open(student.source.replace("100, 200, 300", "40, 50, 60"))
    screen.click(*["Step"] * 4)
    assert screen.root.locator("figure:visible text", has_text="93").count() >= 3
    student.answers("def change", "reduce-scatter")
    student.answers("change(", "none")
    student.answers("change(", "all-to-all")


def test_four_matmuls(reading):
    student = reading("03")
    student.answers("predict", "all-gather")
    student.answers("predict", "all-gather")
    student.answers("predict", "result dim 0 x", "result partial y")
    student.reads("Click axes on any tensor")
    screen = student.opens("hp.explore")
    screen.click("a dim 1 x", "result partial none")
    assert "over x" in screen.text(".hpx-why") and "4 ranks match" in screen.text(".hpx-verdict")
    student.reads("**Free layouts**")
    screen.click("Free layouts")
    assert screen.root.locator(".hpx-choice").count()


def test_operators_that_resist(reading):
    student = reading("04")
    student.answers("predict", "all-to-all")
    student.answers("softmax", "result dim 1 tp")
    student.answers("into_heads", "result dim 1 tp")
    screen = student.opens("hp.explore")
    student.reads("set `tp` at the top to other sizes")
    for size in (3, 2, 5, 4):
        screen.type("Size of tp", str(size))
        assert ("no communication" in screen.text(".hpx-why")) == (4 % size == 0)


def test_a_megatron_mlp(reading):
    student = reading("05")
    student.answers("class MLP", "result partial tp")
    student.reads("Find the all-reduce in the data flow and in the generated code")
    screen = student.opens("hp.explore")
    assert "all-reduce" in screen.text(".hpx-wb-flow") and "all_reduce" in screen.text(".hpx-tab")
    student.reads("what is special about the bias of `down`?")
    assert "bias" in screen.text(".hpx-why")
    student.reads("choose `up` in the tree, and on its weight's card move `tp`")
    screen = student.opens("reach")
    choose(screen, "up")
    screen.click("weight dim 0 tp")
    assert not is_reached(screen)
    student.reads("Then `down`")
    choose(screen, "down")
    screen.click("weight dim 1 tp")
    assert is_reached(screen)


def test_attention(reading):
    student = reading("06")
    student.answers("predict", "all-gather")
    student.reads("Type a better layout for `qkv.weight`")
    screen = student.opens("reach")
    assert not is_reached(screen)
    screen.type("Layout of qkv.weight", "[3*tp, _]")
    assert is_reached(screen)


def test_gradients(reading):
    student = reading("07")
    student.answers("predict", "all-reduce")
    student.answers("predict", "none")
    student.reads("Switch to **Backward** below")
    screen = student.opens("hp.explore")
    screen.click("Backward")
    assert "reduce-scatter" in screen.text(".hpx-why")
    student.reads("try other layouts")
    screen.click("Forward", "x dim 0 none", "Backward")
    assert "all-reduce" in screen.text(".hpx-why") and "gradients" in screen.text(".hpx-verdict")


def test_data_parallelism_and_zero(reading):
    student = reading("08")
    student.answers("predict", "all-gather")
    student.answers("predict", "all-gather", "reduce-scatter")
    student.reads("Use the **Preset** menu, and find the one stage that meets both limits")
    screen = student.opens("reach")
    for stage in (1, 2, 3):
        apply_preset(screen, zero=stage)
        assert is_reached(screen) == (stage == 2)


def test_sequence_and_context_parallelism(reading):
    student = reading("09")
    student.reads("Choose all that apply")
    student.answers("predict", "all-gather", "reduce-scatter")
    student.answers("predict", "all-to-all")


def test_experts_and_pipelines(reading):
    student = reading("10")
    student.reads("Read the list under **Why** below")
    screen = student.opens("hp.explore")
    assert "all-to-all" in screen.text(".hpx-why")
    student.reads("choose `mlp` in the tree")
    choose(screen, "mlp")
    assert "mlp" in screen.text(".hpx-wb-crumbs") and "all-to-all" in screen.text(".hpx-why")
    student.answers("predict", "send")
    student.reads("Try **GPipe** first")
    screen = student.opens("course.order")
    screen.click("GPipe")
    assert "holds the activations of 5" in screen.text(".hpx-mark")
    screen.click("One at a time", "stage 1 forward 2")
    assert "Deadlock" in screen.text(".hpx-mark")
    screen.click(*(f"stage 1 forward {n}" for n in (3, 4, 5)))
    screen.click(*(f"stage 0 forward {n}" for n in (2, 3, 3, 4, 4, 5, 5)))
    assert "Right" in screen.text(".hpx-mark")
    student.reads("Open the page **Cost** below")
    screen = student.opens("hp.explore")
    screen.click("Cost")
    student.reads("choose another **Schedule** in the **Step** menu")
    screen.click("Step")
    screen.root.get_by_label("Schedule", exact=True).select_option("zero bubble")
    screen.settle()
    assert "weight gradient" in screen.text(".hpx-wb-timeline")


def test_planning_a_real_model(reading):
    student = reading("11")
    student.reads("Use the **Preset** menu: give `dp` and `tp` their roles")
    screen = student.opens("reach")
    apply_preset(screen, data="dp", tensor="tp")
    assert not is_reached(screen)
    student.reads("try ZeRO stages (3 is FSDP) and sequence parallelism")
    apply_preset(screen, zero=2, sequence=True)
    assert is_reached(screen)
    student.reads("The page **Cost** shows what takes the memory")
    screen.click("Cost")
    assert "fits" in screen.text(".hpx-wb-card .hpx-badge")


def test_your_own_rule_and_target(reading):
    student = reading("12")
    try:
        assert "no rule" in student.output("custom_op")
        assert "Wrong" in student.output("register_rule")
        assert "match" in student.output("whole(column)")
        student.answers("predict", "all-to-all")
        assert "= reshard(x" in student.output("chatty")
        student.reads("It now stands in every explorer's run menu")
        screen = student.lab.open("hp.explore(program, plan=plan)")
        screen.click("Target")
        assert screen.control("chatty").is_visible()
    finally:
        student.lab.python("hp.target_registry.reset()")


def test_famous_bugs(reading):
    student = reading("13")
    for cell, old, new in (
        ("scores_times_values", '["[_, tp]"]', '["[_, 3*tp]"]'),
        ("weight_gradient", ', "[_]")', ', "[_] sum(tp)")'),
    ):
        student.reads("**Fix it:**")
        student.reads(new.split('"')[1])
        assert "Wrong" in student.output(cell)
        assert "Wrong" not in student.output(cell, old, new)
