"""HTML and SVG elements. A plain `str` is always escaped; only `Markup` passes as it is."""

import functools
import html
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

from markupsafe import Markup

Child: TypeAlias = str | int | Iterable["Child"] | None
_as_json = json.JSONEncoder(separators=(",", ":")).encode
_LONGEST_KEPT = 200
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


_kept_attribute = functools.lru_cache(maxsize=4096, typed=True)(_attribute)


def tag(name: str, /, *children: Child, **attributes: Any) -> Markup:
    """`tag("p", "text", cls="note", data_key=3)`. None or False leaves an attribute out."""
    opening = name
    for keyword, value in attributes.items():
        if value is None or value is False:
            continue
        kind = type(value)
        recurs = kind is int or kind is float or (kind is str and len(value) < _LONGEST_KEPT)
        opening += (_kept_attribute if recurs else _attribute)(keyword, value)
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
    """`action` comes from `do`; None disables the button. `on` makes it a toggle."""
    pressed = None if on is None else str(on).lower()
    return tag("button", label, data_do=action, disabled=not action, aria_pressed=pressed, **more)


def field(value: object, action: str, label: str, **more: Any) -> Markup:
    """A text box. On Enter or leaving, its action also gets the text as `value`."""
    more = {"spellcheck": "false", "autocomplete": "off"} | more
    return tag("input", value=str(value), data_do=action, aria_label=label, **more)


def choice(options: Iterable[str], chosen: str, action: str, label: str) -> Markup:
    """A drop-down list. Its action also gets the option as `value`."""
    listed = _options(tuple(options), chosen)
    return tag("select", listed, data_do=action, aria_label=label, title=label)


@functools.lru_cache(maxsize=32)
def _options(names: tuple[str, ...], chosen: str) -> Markup:
    return join([tag("option", name, value=name, selected=name == chosen) for name in names])


def menu(label: Child, *items: Child, name: str) -> Markup:
    """A button that opens a panel. The browser alone opens and closes it."""
    panel = tag("div", items, cls="hpx-popup")
    return tag("details", tag("summary", label), panel, cls="hpx-menu", data_key=name)


def menu_item(
    title: Child, detail: Child, action: str, *, on: bool | None = None, aside: str = ""
) -> Markup:
    head = tag("span", tag("b", title), aside and tag("code", aside))
    return button((head, tag("small", detail)), action, on=on, cls="hpx-item")


def waiting() -> Markup:
    """Stands for a `div` that a job is working out. The browser fades the last one meanwhile."""
    return tag("div", note("Working…"), data_waiting=True)


def table(header: Iterable[Child], rows: Iterable[Iterable[Child]]) -> Markup:
    head = tag("thead", tag("tr", [tag("th", cell) for cell in header]))
    body = tag("tbody", [tag("tr", [tag("td", cell) for cell in row]) for row in rows])
    return tag("table", head, body, cls="hpx-table")


def note(*text: Child) -> Markup:
    return tag("p", text, cls="hpx-note")


def chart(figure: Any, *, action: str | None = None, height: int = 320, label: str = "") -> Markup:
    """A plotly figure or its dict. A click sends the point's `customdata` as `value`."""
    return tag(
        "div",
        cls="hpx-chart",
        data_figure=json.dumps(figure) if isinstance(figure, dict) else figure.to_json(),
        data_pick=action,
        style=f"height:{height}px",
        role="img",
        aria_label=label,
    )
