"""An engineer settles a plan for Llama 3 8B on 64 devices, in JupyterLab, without typing one."""

import pytest

import hp_explore as hp
from hp_explore.exporters import FORMATS
from tests.support.legibility import illegible

pytestmark = [pytest.mark.browser, pytest.mark.slow]

LLAMA = """
from hp_explore.exporters import FORMATS
from tests.support.models import llama3_program
program = llama3_program("8b", batch=8, tokens=2048)
explorer = hp.explore(program, mesh=hp.Mesh(dp=8, tp=8))
explorer
"""
SMALL = """
name = "<img src=x onerror=alert(1)>"
model = torch.nn.Sequential()
model.add_module(name, torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)))
explorer = hp.explore(model, (torch.randn(4, 8),))
explorer
"""
PIPELINE = """
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4)))
    program = hp.trace(model, (torch.empty(96, 1024, 4096),))
plan = hp.preset(program, hp.Mesh(pp=2), pipeline="pp", microbatches=4)
explorer = hp.explore(program, plan=plan)
explorer
"""


def look_over(screen, folder, name):
    """Screenshots at both widths and in the theme that is on, in which all must be legible."""
    theme = screen.page.evaluate("document.body.dataset.jpThemeName").split()[-1].lower()
    for width in (900, 1500):
        screen.lab.look(width=width)
        assert illegible(screen) == [], f"{name}, {theme}, {width} px"
        screen.shot(folder / f"{name}-{theme}-{width}.png")


def click_point(screen, number):
    label = screen.root.locator(".scatterlayer text", has_text=str(number)).last
    label.scroll_into_view_if_needed()
    box = label.bounding_box()
    screen.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    screen.root.locator(".hovertext").wait_for()
    screen.page.mouse.down()
    screen.page.mouse.up()


def test_a_plan_for_llama_is_made_edited_explained_compared_searched_and_exported(lab, tmp_path):
    screen = lab.open(LLAMA, height=2400)
    requests = []
    lab.page.on("request", note := lambda request: requests.append(request.url))
    assert "over 80 GB" in screen.text(".hpx-wb-figure.bad")

    screen.click("Preset", "Apply preset")
    assert screen.python(
        "explorer.plan == hp.preset(program, explorer.plan.mesh, data='dp', tensor='tp')"
    )
    assert not screen.text(".hpx-wb-figure.bad")

    # Split by its outputs, o_proj needs all the heads, so they have to be gathered first.
    screen.type("Find a module", "o_proj", key=None)
    screen.click("o_proj")
    screen.type("Find a module", "", key=None)
    screen.click("Data flow")
    assert "all-gather" not in screen.text(".hpx-wb-flow")
    screen.click("weight dim 0 tp")
    assert screen.layout("weight") == "[tp, _]"
    assert "all-gather over tp" in screen.text(".hpx-wb-news")

    def tour():
        screen.click("Modules")
        look_over(screen, tmp_path, "module")
        screen.root.get_by_role("button", name="all-gather tp", exact=True).first.click()
        screen.settle()
        assert "o_proj.weight" in screen.text(".hpx-wb-cause")
        assert "all_gather" in screen.text(".hpx-line[aria-current]")
        look_over(screen, tmp_path, "cause")
        screen.click("Close the collective")
        for page in ("Cost", "Devices", "Advice", "Compare"):
            screen.click(page)
            look_over(screen, tmp_path, page.lower())

    tour()
    assert "o_proj.weight" in screen.text("[aria-label=Pins] .differs")
    assert "all-gather over tp" in screen.text("[aria-label=Collectives] .differs")
    assert "all_gather" in screen.text(".hpx-diff .added")

    screen.click("Search", "Find plans")
    look_over(screen, tmp_path, "search")
    lab.look(dark=True)
    look_over(screen, tmp_path, "search")
    tour()

    screen.click("Search")
    click_point(screen, 1)
    screen.root.locator(".hpx-wb-found tbody tr:first-child .hpx-badge").wait_for()
    seconds = "hp.infer(program, {}).cost().seconds"
    preset = "hp.preset(program, hp.Mesh(dp=8, tp=8), data='dp', tensor='tp')"
    assert screen.python(seconds.format("explorer.plan")) <= screen.python(seconds.format(preset))

    screen.click("Export", FORMATS["plan"].title)
    with lab.page.expect_download() as download:
        screen.click("Download")
    download.value.save_as(tmp_path / "plan.yaml")
    assert repr(hp.Plan.load(tmp_path / "plan.yaml")) == screen.python("explorer.plan")

    lab.page.remove_listener("request", note)
    assert all(url.removeprefix("blob:").startswith("http://127.0.0.1") for url in requests)
    assert not screen.text(".hpx-problem")
    assert screen.errors == []


def test_a_hostile_name_stays_text_in_the_tree_the_diagram_and_the_charts(lab):
    screen = lab.open(SMALL)
    assert "<img src=x onerror=alert(1)>" in screen.text(".hpx-wb-name")
    assert "<img" in screen.text(".hpx-wb-flow")
    assert not screen.root.locator("img").count()
    screen.click("Cost")
    assert "alert(1)>.0" in screen.text(".hpx-chart")
    assert not screen.root.locator("img").count()
    assert screen.errors == []


def test_the_step_menu_redraws_the_timeline_and_zooming_numbers_more_passes(lab):
    screen = lab.open(PIPELINE)
    screen.click("Cost")
    numbers = screen.root.locator(".hpx-wb-timeline .textpoint text")
    assert sorted(set(numbers.all_text_contents())) == ["1", "2", "3", "4"]

    screen.click("Step")
    screen.root.get_by_label("Microbatches", exact=True).select_option("96")
    screen.settle()
    assert screen.python("explorer.plan.microbatches") == 96
    assert "96 microbatches" in screen.text("[data-key=setting] > summary")
    lab.page.keyboard.press("Escape")
    assert "50" not in numbers.all_text_contents()

    box = screen.root.get_by_label("Estimated timeline").bounding_box()
    lab.page.mouse.move(box["x"] + 0.45 * box["width"], box["y"] + 60)
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + 0.65 * box["width"], box["y"] + 60, steps=3)
    lab.page.mouse.up()
    numbers.filter(has_text="50").first.wait_for()
    lab.page.mouse.move(0, 0)
    lab.look(width=900)
    assert illegible(screen) == []
    assert screen.errors == []


def test_the_tree_works_by_keyboard(lab):
    screen = lab.open(SMALL)
    screen.root.get_by_label("Find a module").focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowLeft"):
        lab.page.keyboard.press(key)
    screen.settle()
    assert screen.root.get_by_role("treeitem").count() == 2
    lab.page.keyboard.press("ArrowRight")
    screen.settle()
    for key in ("ArrowDown", "Enter"):
        lab.page.keyboard.press(key)
    screen.settle()
    assert screen.text("[role=treeitem][aria-selected=true] .hpx-wb-name") == "0"


@pytest.mark.parametrize(
    ("style", "fault"),
    [("width: 20px; overflow: hidden", "cut off"), ("margin-right: -110px", "overlap")],
)
def test_the_check_of_legibility_sees_a_broken_style(lab, style, fault):
    screen = lab.open(SMALL)
    figure = screen.root.locator(".hpx-wb-figure").first
    figure.evaluate("(figure, style) => (figure.style.cssText = style)", f"min-width: 0; {style}")
    assert any(found.startswith(fault) for found in illegible(screen))
