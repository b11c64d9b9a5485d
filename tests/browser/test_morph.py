"""Painting by changing only what differs gives the page that a fresh parse gives."""

import random

import pytest

from hp_explore.views.html import svg
from hp_explore.views.html.markup import join, tag
from hp_explore.widgets.browser_widget import browser_code

pytestmark = pytest.mark.browser

WORDS = ("a", "b", "</div>")
FIRST_DIFFERENCE = """(paints) => {
    const [page, fresh] = [0, 1].map(() => document.createElement("div"));
    document.body.append(page);
    return paints.findIndex((html) => {
        morph(page, (fresh.innerHTML = html));
        return !page.isEqualNode(fresh);
    });
}"""


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.add_script_tag(content=browser_code("browser/morph.js"))
    yield page
    page.close()


def picture(word):
    return svg.fitted(svg.picture(9, 9, svg.text(0, 0, word), label=word))


def random_node(rng, depth):
    word, kind = rng.choice(WORDS), rng.choice(["text", "picture", "div", "div", "section"])
    if kind == "picture":
        return picture(word)
    if kind == "text" or not depth:
        return word
    children = [random_node(rng, depth - 1) for _ in range(rng.randint(0, 4))]
    return tag(kind, children, data_key=rng.choice([None, 1, 2]), title=rng.choice([None, word]))


def test_any_paint_can_follow_any_other(page):
    rng = random.Random(0)
    paints = [str(join([random_node(rng, 3) for _ in range(3)])) for _ in range(400)]
    assert page.evaluate(FIRST_DIFFERENCE, paints) == -1


def test_a_picture_and_a_button_that_stay_keep_their_elements(page):
    script = """([first, second]) => {
        morph(document.body, first);
        const [drawn, button] = ["svg", "button"].map((name) => document.querySelector(name));
        button.focus();
        morph(document.body, second);
        return [drawn.isConnected, document.activeElement === button, document.body.textContent];
    }"""
    first = join(tag("p", "gone"), picture("a"), tag("button", "old"))
    second = join(picture("a"), tag("b", "new"), tag("button", "newer"))
    assert page.evaluate(script, [str(first), str(second)]) == [True, True, "anewnewer"]
