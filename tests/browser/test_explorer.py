"""The explorer in real JupyterLab, used with a mouse and a keyboard."""

import json

import pytest

import hp_explore as hp

pytestmark = pytest.mark.browser

GALLERY = "explorer = hp.explore()\nexplorer"
ENDLESS = """
import time
def endless(x):
    while True:
        time.sleep(0.001)
        x = x + 1
"""
DISTILGPT2_MLP = """
from transformers import AutoModelForCausalLM
mlp = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").transformer.h[0].mlp
x = torch.randn(4, 8, 768)
explorer = hp.explore(mlp, (x,), mesh=hp.Mesh(dp=2, tp=4))
explorer
"""
# What sticks out of the explorer or of its card, unless a box that scrolls holds it.
OVERFLOWING = """(root) => [...root.querySelectorAll("button, input, summary, svg, p, code, dd")]
    .filter((one) => {
        const isHeld = one.closest("svg svg, .hpx-chart, .hpx-scroll, figure");
        if (isHeld || !one.checkVisibility()) return false;
        const [inner, outer] = [one, one.closest(".hpx-popup, .hpx-card, .hpx-live")]
            .map((box) => box.getBoundingClientRect());
        return inner.left < outer.left - 1 || inner.right > outer.right + 1;
    }).map((one) => one.outerHTML.slice(0, 120))"""


@pytest.fixture(autouse=True)
def quiet_console(lab):
    yield
    assert lab.errors == []


def generated(screen):
    return screen.text(".hpx-listing[aria-label=Generated]")


def exported(screen, name):
    """The plan as saved beside the notebook, which the download must equal."""
    screen.click("Export")
    screen.type("File name", name, key=None)
    screen.click("Plan (YAML)")
    with screen.page.expect_download() as download:
        screen.click("Download")
    file = screen.lab.folder / f"{name}.yaml"
    assert download.value.suggested_filename == file.name
    assert download.value.path().read_text() == file.read_text()
    assert screen.python(f"hp.Plan.load({file.name!r}) == explorer.plan")
    return file


def test_argsort_keeps_its_layout_until_the_sorted_dimension_is_split(lab):
    screen = lab.open("hp.explore(torch.argsort, (torch.randn(8, 16),), {'dim': -1})")
    screen.click("input dim 0 dp")
    assert screen.layout("result") == "[dp, _]"
    assert "no communication" in screen.text(".hpx-why")
    screen.click("input dim 1 tp")
    assert screen.layout("result") == "[dp*tp, _]"
    assert "all-to-all over tp" in screen.text(".hpx-why")
    assert "all_to_all" in generated(screen)
    assert "8 ranks match" in screen.text(".hpx-slot-status")
    screen.click("Values")
    assert screen.root.locator(".hpx-numbers [data-on]").count() == 2 * 8


def test_matmul_is_edited_exported_and_loaded_into_another_explorer(lab):
    screen = lab.open(GALLERY, "other = hp.explore()\nother")
    screen.type("Type of a", "f32[6, 10]", key=None)
    screen.type("Type of b", "f32[10, 4]")
    screen.click("result partial none")
    assert generated(screen).count("all_reduce(") == 1
    assert "8 ranks match" in screen.text(".hpx-slot-status")
    file = exported(screen, "product")

    other = lab.screen(1)
    assert other.layout("result") == "[dp, _] sum(tp)"
    other.click("Load")
    other.root.get_by_label("Upload a plan file").set_input_files(file)
    other.root.get_by_text("Loaded product.yaml").wait_for()
    other.settle()
    panes = ".hpx-slot-tensors, .hpx-slot-why, .hpx-slot-tabs"
    screen.click("Backward", "Forward")  # No collective is marked as new any more.
    other.click("Backward", "Forward")
    assert other.text(panes) == screen.text(panes)
    assert other.root.get_by_label("Type of b").input_value() == "f32[10, 4]"
    assert screen.python("other.plan == explorer.plan")


def test_distilgpt2s_mlp_split_column_then_row_has_one_all_reduce_and_one_bias(lab):
    screen = lab.open(DISTILGPT2_MLP)
    screen.click("hidden_states dim 0 dp", "c_fc.weight dim 1 tp")
    screen.click("c_proj.weight", "c_proj.weight dim 0 tp", "result partial none")
    assert generated(screen).count("all_reduce(") == 1
    assert "1 collective" in screen.text(".hpx-why")
    screen.root.locator(".hpx-run > button").click()
    screen.settle()
    assert "8 ranks match" in screen.text(".hpx-slot-status")

    # Added on each of the four ranks, the bias would show three times over in this difference.
    error = "(explorer.sharded.run().fetch(0)[0].cpu() - mlp(x)[:2]).abs().max().item()"
    assert screen.python(error) < screen.python("mlp.c_proj.bias.abs().max().item()") / 100
    plan = hp.Plan.load(exported(screen, "mlp"))
    assert {name: str(layout) for name, layout in plan.params.items()} == {
        "c_fc.weight": "[_, tp]",
        "c_proj.weight": "[tp, _]",
    }


def test_a_refusal_stands_beside_its_field_until_it_is_corrected(lab):
    screen = lab.open(GALLERY)
    screen.type("Layout of a", "[dp, tq]")
    assert "no axis 'tq'" in screen.text(".hpx-card[aria-label=a] [role=alert]")
    assert (screen.layout("a"), screen.layout("result")) == ("[dp, tq]", "[dp, _] sum(tp)")
    screen.type("Layout of a", "[ None,tp ]")
    assert (screen.layout("a"), screen.text("[role=alert]")) == ("[_, tp]", "")

    screen.type("Size of tp", "0")
    assert "size 0" in screen.text(".hpx-axes [role=alert]")
    screen.page.keyboard.press("Escape")
    screen.settle()
    assert screen.root.get_by_label("Size of tp").input_value() == "4"

    screen.type("Type of a", "f32[8, 15]")
    assert "cannot be multiplied" in screen.text(".hpx-call-editor [role=alert]")
    screen.type("Type of b", "f32[15, 8]")
    assert screen.text(".hpx-type").split("\n") == ["f32[8, 15]", "f32[15, 8]", "f32[8, 8]"]


def test_the_keyboard_does_everything_and_leaves_the_notebook_alone(lab):
    screen, keys = lab.open(GALLERY), lab.page.keyboard

    def press(*names):
        for name in names:
            keys.press(name)
            screen.settle()

    screen.control("matmul").focus()
    press("Enter")
    lab.page.wait_for_selector("[data-live]:focus")
    keys.type("cumsum")
    screen.settle()
    press("ArrowDown", "Enter")
    assert screen.python("explorer.program.calls[0].op.name") == "cumsum"
    screen.root.get_by_label("Layout of x").focus()
    press("Tab", "Tab", "Space", "Tab", "Enter")
    assert screen.layout("x") == "[dp*tp, _]"
    press("Control+z")
    assert screen.layout("x") == "[dp, _]"
    press("Control+Shift+z")
    assert screen.layout("x") == "[dp*tp, _]"
    screen.control("Code").focus()
    press("ArrowRight", "a", "d", "d", "x")  # JupyterLab's keys to add, delete and cut cells.
    assert screen.text("[role=tab][aria-selected=true]") == "Values"
    assert lab.page.locator(".jp-Notebook .jp-Cell").count() == 1


def test_pointing_at_a_device_lights_its_shard_of_every_tensor(lab):
    screen = lab.open(GALLERY)
    screen.root.locator(".hpx-mesh [data-device='6']").hover()
    lit = screen.root.locator(".hpx-card [data-on][data-lit] > title").all_text_contents()
    # Rank 6 is dp=1, tp=2.
    assert [title.partition("]")[0] for title in lit] == ["[4:8, 8:12", "[8:12, :", "[4:8, :"]


def test_the_3d_mesh_is_drawn_without_the_network(lab):
    screen, asked = lab.open(GALLERY), []
    lab.page.on("request", listener := lambda request: asked.append(request.url))
    screen.click("3-D", "Add an axis")
    lab.page.remove_listener("request", listener)
    chart = screen.root.locator(".hpx-chart")
    assert chart.evaluate("(chart) => chart.data.at(-1).x.length") == 16
    assert chart.locator("canvas").count()
    assert all("//127.0.0.1:" in url for url in asked)


@pytest.mark.parametrize("dark", [True, False])
def test_it_fits_900_pixels_in_the_themes_colours(lab, dark):
    screen = lab.open(GALLERY, width=900, dark=dark)
    colours = "(one) => getComputedStyle(one).backgroundColor"
    assert screen.root.evaluate(colours) == lab.page.locator(".jp-Notebook").evaluate(colours)
    tops = {card.bounding_box()["y"] for card in screen.root.locator(".hpx-card").all()}
    assert len(tops) == 1
    for names in (["Export"], ["matmul", "attention", "Add an axis", "q dim 3 cp"], ["Values"]):
        screen.click(*names)
        assert screen.root.evaluate(OVERFLOWING) == []
        assert screen.root.evaluate("(root) => root.scrollWidth <= root.clientWidth")


def test_a_saved_notebook_keeps_a_still_picture_of_the_last_edit(lab):
    screen = lab.open(GALLERY)
    still = lab.page.locator("[data-still]")
    screen.click("result partial none")
    still.get_by_text("all-reduce over tp").wait_for(state="attached")
    assert not still.is_visible()
    lab.command("docmanager:save")
    (cell,) = json.loads((lab.folder / "scratch.ipynb").read_text())["cells"]
    html = "".join(cell["outputs"][-1]["data"]["text/html"])
    assert "all-reduce over tp" in html
    assert html.count("<svg") >= 4
    lab.python("explorer.close()")
    still.wait_for(state="visible")


def test_cells_and_the_screen_follow_each_other(lab):
    screen = lab.open(
        "def twice(x):\n    return x * 2\nexplorer, seen = hp.explore(), []\n"
        "explorer.observe(lambda change: seen.append(str(change.new.inputs['a'])), 'plan')"
        "\nexplorer",
        "explorer.plan = explorer.plan.replace(inputs={'a': '[tp, _]'})\nexplorer.plan",
    )
    screen.root.locator("[aria-label='a dim 0 tp'][aria-pressed=true]").wait_for()
    screen.click("a dim 1 dp")
    assert screen.python("seen") == ["[tp, _]", "[tp, dp]"]
    assert lab.page.locator(".jp-Cell").nth(1).locator(".hpx-cell [data-device]").first.is_visible()
    screen.type("Call", "twice(a) + 1")
    assert screen.layout("result") == "[tp, dp]"


def test_a_hostile_name_stays_text_on_the_page(lab):
    name = "<img src=x onerror=alert(1)>"
    screen = lab.open(
        f"model = torch.nn.Sequential()\nmodel.add_module({name!r}, torch.nn.Linear(8, 8))\n"
        "hp.explore(model, (torch.randn(4, 8),))"
    )
    screen.root.locator("[aria-label$='.weight dim 1 tp']").click()
    screen.settle()
    screen.root.locator("[aria-label^='Layout of <img']").first.fill(name)
    screen.page.keyboard.press("Enter")
    screen.settle()
    assert "<img src=x" in screen.text("[role=alert]")
    assert lab.page.locator(".jp-OutputArea img").count() == 0


def test_a_slow_call_shows_progress_and_is_cancelled_without_losing_the_screen(lab):
    screen = lab.open(ENDLESS + GALLERY)
    screen.root.get_by_label("Call", exact=True).fill("endless(a)")
    lab.page.keyboard.press("Enter")
    screen.click("Cancel")
    assert "cancelled" in screen.text(".hpx-slot-status")
    assert screen.root.get_by_label("Call", exact=True).input_value() == "torch.matmul(a, b)"
    screen.click("result partial none")
    assert "8 ranks match" in screen.text(".hpx-slot-status")


def test_code_that_is_out_of_date_takes_no_click_and_fades(lab):
    screen = lab.open(GALLERY)
    screen.click("result partial none")
    torch_lock = "hp.widgets.kernel.TORCH"  # The new code is not generated while this is held.
    lab.python(f"{torch_lock}.acquire()")
    try:
        took_the_click = screen.root.evaluate(
            """async (root) => {
                root.querySelector("[aria-label='a dim 0 none']").click();
                const stale = () => root.querySelector("[data-waiting] .hpx-line[data-do]");
                while (!stale()) await new Promise(requestAnimationFrame);
                stale().click();
                return root.ariaBusy === "true";
            }"""
        )
        assert not took_the_click
        screen.root.locator(".hpx-slot-tabs [data-waiting][inert]").wait_for()
    finally:
        lab.python(f"{torch_lock}.release()")
    screen.settle()
    assert not screen.root.locator("[data-waiting], [inert]").count()


def test_escape_brings_back_the_call_and_its_fields(lab):
    screen = lab.open(GALLERY)
    screen.type("Call", "a.sum() + c.view(5, 7, 11, 13)")
    assert screen.root.get_by_label("Type of c").input_value() == ""
    lab.page.keyboard.press("Escape")
    screen.settle()
    fields = screen.root.locator(".hpx-call-editor input").all()
    assert [one.input_value() for one in fields] == [
        "torch.matmul(a, b)",
        "f32[8, 16]",
        "f32[16, 8]",
    ]


def test_enter_in_the_search_opens_what_was_typed_and_closes_the_menu(lab):
    screen = lab.open(GALLERY)
    screen.click("matmul")
    lab.page.wait_for_selector("[data-live]:focus")
    lab.page.keyboard.type("conv2d\n")
    screen.settle()
    assert screen.python("explorer.program.calls[0].op.name") == "conv2d"
    assert not screen.root.locator(".hpx-menu[open]").count()


def test_text_in_the_plan_tab_outlasts_a_click_and_is_applied_or_discarded(lab):
    screen = lab.open(GALLERY)
    screen.click("Plan")
    area = screen.root.get_by_label("The plan as YAML")
    for last, size in (("Discard", 4), ("Apply", 2)):
        area.fill(typed := area.input_value().replace("tp: 4", "tp: 2"))
        screen.click("a dim 0 dp")
        assert area.input_value() == typed
        screen.click(last)
        assert screen.python("explorer.plan.mesh.shape['tp']") == size
        assert f"tp: {size}" in area.input_value()


def test_an_internal_errors_traceback_can_be_copied(lab):
    screen = lab.open(GALLERY)
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    lab.python(
        "vars(hp.widgets.plan_edits).update(real=hp.widgets.plan_edits.toggled, toggled=None)"
    )
    try:
        screen.click("a dim 0 dp", "Copy the traceback")
    finally:
        lab.python("vars(hp.widgets.plan_edits).update(toggled=hp.widgets.plan_edits.real)")
    screen.control("Copied").wait_for()
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith("Traceback") and "in pick_axis" in copied


def test_a_menu_stays_in_view_when_it_shows_a_refusal(lab):
    screen = lab.open(GALLERY)
    screen.click("Load")
    screen.type("Path of a plan file", "absent.yaml")
    popup, frame = screen.root.locator(".hpx-popup:visible"), screen.root.bounding_box()
    assert "No such file" in popup.inner_text()
    assert popup.bounding_box()["x"] + popup.bounding_box()["width"] <= frame["x"] + frame["width"]
