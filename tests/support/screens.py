"""An explorer without a browser: finds controls in its HTML, and sends what a browser would."""

import functools
import json

from bs4 import BeautifulSoup

from hp_explore.widgets.registry import SLOTS


@functools.lru_cache(maxsize=64)
def _parsed(html):
    return BeautifulSoup(html, "html.parser")


class Headless:
    """Reads the widget's synced state, so it sees only what was really painted."""

    def __init__(self, explorer):
        self.explorer, self.session, self.downloads = explorer, explorer._session, {}
        self.session.on_download = self.downloads.__setitem__
        self.send("watch")

    def send(self, name, /, place="", buffers=(), wait=True, **given):
        message = {"kind": "act", "id": "1", "name": name, "place": place, "given": given}
        self.explorer._receive(self.explorer, message, list(buffers))
        if wait:
            self.session.jobs.wait()

    @property
    def slots(self):
        return [f"<div id={slot}>{getattr(self.explorer, f'_{slot}')}</div>" for slot in SLOTS]

    def select(self, selector):
        return [found for slot in self.slots for found in _parsed(slot).select(selector)]

    @property
    def problem(self):
        """The text of the last action's refusal, or ""."""
        return (self.explorer._pulse["problem"] or {}).get("text", "")

    @property
    def raised(self):
        """All that the browser shows of that refusal."""
        return _parsed((self.explorer._pulse["problem"] or {}).get("html", "")).get_text()

    @property
    def notice(self):
        """What the screen says that the last edit took away, or ""."""
        return self.text("[data-key=notice] > span")

    def text(self, selector):
        return "\n".join(found.get_text(" ") for found in self.select(selector))

    def find(self, name):
        """A control by its label or text, or an entry of a menu by its title."""
        for control in reversed(self.select("button, input, textarea")):
            title = control.b or control.span
            if name in (control.get("aria-label"), control.get_text(), title and title.get_text()):
                return control
        raise AssertionError(f"No control is called {name!r}.")

    def use(self, control, wait=True, **more):
        name, given = json.loads(control["data-do"])
        home = (
            control
            if control.has_attr("data-place")
            else control.find_parent(attrs={"data-place": True})
        )
        self.send(name, home["data-place"] if home else "", wait=wait, **given, **more)

    def click(self, *names, wait=True):
        for name in names:
            self.use(self.find(name), wait)
            assert not self.problem, self.problem

    def type(self, label, text):
        self.fill({label: text})

    def fill(self, texts):
        """Type into a field, or into several of one form, and press Enter."""
        fields = {label: self.find(label) for label in texts}
        first = next(iter(fields.values()))
        if first.has_attr("data-do"):
            return self.use(first, value=next(iter(texts.values())))
        form = first.find_parent("form")
        values = {one["name"]: one.get("value", one.get_text()) for one in form.select("[name]")}
        values |= {fields[label]["name"]: text for label, text in texts.items()}
        self.use(form, **values)

    def layout(self, tensor):
        return self.find(f"Layout of {tensor}")["value"]
