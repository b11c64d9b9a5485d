"""HTML and SVG elements. A plain `str` is always escaped; only `Markup` passes as it is."""

import html
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

from markupsafe import Markup

Child: TypeAlias = str | int | Iterable["Child"] | None
_as_json = json.JSONEncoder(separators=(",", ":")).encode
_VOID = frozenset({"br", "hr", "img", "input"})


def join(*children: Child) -> Markup:
    """The children in order. Lists are flattened; None, False and "" are left out."""
    return Markup(_flattened(children))


def _flattened(children: Iterable[Child]) -> str:
    parts: list[str] = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(child)
        elif child is None or child is False:
            continue
        elif isinstance(child, (str, int)):
            parts.append(html.escape(str(child)))
        else:
            parts.append(_flattened(child))
    return "".join(parts)


def _attribute(keyword: str, value: Any) -> str:
    name = "class" if keyword == "cls" else keyword.rstrip("_").replace("_", "-")
    if isinstance(value, float):
        return f' {name}="{value:.5g}"'
    return f' {name}="{"" if value is True else html.escape(str(value))}"'


def tag(name: str, /, *children: Child, **attributes: Any) -> Markup:
    """An element: `tag("p", "text", cls="note")`. None or False leaves an attribute out."""
    opening = name
    for keyword, value in attributes.items():
        if value is not None and value is not False:
            opening += _attribute(keyword, value)
    rest = "" if name in _VOID else f"{_flattened(children) if children else ''}</{name}>"
    # Thousands are made for a paint, and `Markup()` would take longer than all of the above.
    return str.__new__(Markup, f"<{opening}>{rest}")


def classes(always: str, /, **when: object) -> str:
    """`classes("row", chosen=True)` is "row chosen"."""
    return " ".join([always, *(name for name, holds in when.items() if holds)])


def do(action: str, /, **arguments: Any) -> str:
    """The value of a `data_do` attribute: the explorer action that the element triggers."""
    return _as_json([action, arguments])


def button(label: Child, action: str | None, *, on: bool | None = None, **more: Any) -> Markup:
    """A button. `action` comes from `do`, and None disables it. `on` makes it a toggle."""
    pressed = None if on is None else str(on).lower()
    return tag("button", label, data_do=action, disabled=not action, aria_pressed=pressed, **more)


def close_button(label: str, action: str, **more: Any) -> Markup:
    return button("×", action, cls="quiet", aria_label=label, **more)


def tab_button(title: str, action: str, is_chosen: bool) -> Markup:
    state = {"aria_selected": str(is_chosen).lower(), "tabindex": 0 if is_chosen else -1}
    return tag("button", title, data_do=action, role="tab", data_key=title, **state)


def field(value: object, action: str | None, label: str, **more: Any) -> Markup:
    """A text box. On Enter or leaving, its action gets the text as `value`. In a form, none."""
    more = {"spellcheck": "false", "autocomplete": "off"} | more
    return tag("input", value=str(value), data_do=action, aria_label=label, **more)


def choice(options: Iterable[str], chosen: str, action: str, label: str) -> Markup:
    """A drop-down list. Its action also gets the option as `value`."""
    listed = [tag("option", name, value=name, selected=name == chosen) for name in options]
    return tag("select", listed, data_do=action, aria_label=label, title=label)


def menu(label: Child, *items: Child, name: str) -> Markup:
    """A button that opens a panel. The browser alone opens and closes it."""
    panel = tag("div", items, cls="hpx-popup")
    return tag("details", tag("summary", label), panel, cls="hpx-menu", data_key=name)


def menu_item(
    title: Child, detail: Child, action: str, *, on: bool | None = None, aside: str = ""
) -> Markup:
    head = tag("span", tag("b", title), aside and tag("code", aside))
    return button((head, tag("small", detail)), action, on=on, cls="hpx-item")


def waiting(what: str = "Working", key: str | None = None) -> Markup:
    """A placeholder for a `div` that a job is computing. The browser fades the old one."""
    return tag("div", note(f"{what}…"), data_waiting=True, data_key=key)


def table(header: Iterable[Child], rows: Iterable[Iterable[Child]]) -> Markup:
    head = tag("thead", tag("tr", [tag("th", cell) for cell in header]))
    body = tag("tbody", [tag("tr", [tag("td", cell) for cell in row]) for row in rows])
    return tag("table", head, body, cls="hpx-table")


def note(*text: Child) -> Markup:
    return tag("p", text, cls="hpx-note")


def badge(text: Child, tone: str = "", **more: Any) -> Markup:
    """A small label. `tone` is "good", "warn" or "bad"."""
    return tag("span", text, cls=f"hpx-badge {tone}".strip(), **more)


def notice(*body: Child, key: str, good: bool = False) -> Markup:
    """A line under the toolbar, with its buttons."""
    return tag("div", body, cls=classes("hpx-notice", good=good), role="status", data_key=key)


def chart(figure: dict[str, Any], label: str, action: str | None = None) -> Markup:
    """A plotly figure. A click sends the point's `customdata` as `value`."""
    return tag(
        "div",
        cls="hpx-chart",
        data_figure=json.dumps(figure),
        data_pick=action,
        style=f"height:{figure['layout']['height']}px",
        role="img",
        aria_label=label,
    )
