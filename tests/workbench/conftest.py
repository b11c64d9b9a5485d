"""An explorer without a browser: its HTML is read, and its controls are used by their labels."""

import json

import pytest
from bs4 import BeautifulSoup

import hp_explore as hp
from hp_explore.widgets import workbench  # noqa: F401  Importing registers its panes.
from hp_explore.widgets.registry import SLOTS, act, slot_html
from hp_explore.widgets.session import Session
from tests.support.models import tiny_program


class Screen:
    def __init__(self, program, plan, call=None):
        self.session = Session(program, plan, call)
        self.session.watched = True
        self.session.on_change = lambda slots: self._html(slots or SLOTS)

    def _html(self, slots):
        return "".join(slot_html(self.session, slot) for slot in slots)

    @property
    def plan(self):
        return self.session.plan

    @property
    def problem(self):
        return self.session.problem and self.session.problem.text

    def page(self):
        self.session.refresh()
        self.session.jobs.wait()
        with self.session.lock:
            html = self._html(SLOTS)
        return BeautifulSoup(html.replace("<wbr>", ""), "html.parser")

    def texts(self, selector):
        return [found.get_text(" ", strip=True) for found in self.page().select(selector)]

    def figure(self, label):
        return json.loads(self.page().find(attrs={"aria-label": label})["data-figure"])

    def use(self, label, **given):
        """Click the last control with this label or text; `given` is what was typed or chosen."""
        controls = self.page().select("[data-do], button")
        named = [c for c in controls if label in (c.get("aria-label"), c.get_text(" ", strip=True))]
        control = (
            named[-1]
            if named[-1].get("data-do")
            else named[-1].find_parent(attrs={"data-do": True})
        )
        if control.name == "form":
            given = _fields(control) | given
        self.trigger(control["data-do"], **given)

    def pick(self, chart, value):
        self.trigger(self.page().find(attrs={"aria-label": chart})["data-pick"], value=value)

    def trigger(self, action, **given):
        name, arguments = json.loads(action)
        act(self.session, name, **arguments | given)
        self.session.jobs.wait()

    def choose(self, module):
        act(self.session, "focus_module", name=module)


def _fields(form):
    def value(control):
        if control.name == "select":
            return control.find(selected=True)["value"]
        return (
            control.has_attr("checked")
            if control.get("type") == "checkbox"
            else control.get("value", "")
        )

    return {control["name"]: value(control) for control in form.select("[name]")}


@pytest.fixture
def open_screen():
    screens = []

    def opened(*arguments):
        screens.append(Screen(*arguments))
        return screens[-1]

    yield opened
    for screen in screens:
        screen.session.close()


@pytest.fixture
def screen(open_screen):
    """A small Llama under the Megatron preset on dp=2, tp=2, applied as a user would."""
    screen = open_screen(tiny_program("llama"), hp.Plan(hp.Mesh(dp=2, tp=2)))
    screen.use("Apply preset")
    return screen
