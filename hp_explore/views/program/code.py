"""Two texts of Python side by side, highlighted, with the lines that differ marked."""

from __future__ import annotations

import difflib
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from hp_explore.views.html.markup import join, tag

if TYPE_CHECKING:
    from hp_explore.codegen import Forward, Line

# By the name of Pygments' token type. The first that fits wins.
_STYLES = {
    "Token.Comment": "comment",
    "Token.Keyword": "keyword",
    "Token.Operator.Word": "keyword",
    "Token.Literal.String": "string",
    "Token.Literal.Number": "number",
    "Token.Name.Function": "def",
    "Token.Name.Class": "def",
    "Token.Name.Builtin": "builtin",
}
_COLLECTIVE = re.compile("all_gather|all_reduce|reduce_scatter|all_to_all")


@functools.cache
def _style(kind: object) -> str | None:
    return next((style for name, style in _STYLES.items() if str(kind).startswith(name)), None)


@functools.lru_cache(maxsize=64)
def highlighted(source: str) -> tuple[Markup, ...]:
    """The HTML of each line."""
    # Imported here, after the explorer's first paint.
    from pygments import token
    from pygments.lexers.python import PythonLexer

    lines: list[list[str]] = [[]]
    for kind, text in PythonLexer(stripnl=False).get_tokens(source):
        style = "collective" if kind in token.Name and _COLLECTIVE.match(text) else _style(kind)
        if text == ".":  # A long chain of calls wraps here, and not inside a name.
            lines[-1].append(Markup("<wbr>"))
        for number, part in enumerate(text.split("\n")):
            if number:
                lines.append([])
            lines[-1].append(tag("span", part, cls=f"hpx-{style}") if style and part else part)
    return tuple(map(join, lines[:-1]))


def code_html(source: str) -> Markup:
    return tag("pre", Markup("\n").join(highlighted(source)), cls="hpx-source", tabindex=0)


def _statement(line: str) -> str:
    """A line without its layout comment, which alone does not make it a changed line."""
    return re.sub(r"\s+# \[.*", "", line).strip()


def _anchor(line: Line) -> Hashable:
    """What a line is aligned by: its call, so that a rewritten line stays beside its original."""
    return line.calls[0] if line.calls and line.mark != "added" else _statement(line.text)


def _aligned(
    old: Sequence[Hashable], new: Sequence[Hashable]
) -> Iterator[tuple[int | None, int | None, bool]]:
    """Row by row, the number of the line on each side, and whether the two differ."""
    for change, *ends in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        for before, after in itertools.zip_longest(range(*ends[:2]), range(*ends[2:])):
            yield before, after, change != "equal"


@functools.lru_cache(maxsize=32)
def diff_html(left: str, right: str, titles: tuple[str, str] = ("Original", "Generated")) -> Markup:
    sides = highlighted(left), highlighted(right)
    texts = [
        re.split(r"\r\n?|\n", source)[: len(side)]
        for source, side in zip((left, right), sides, strict=True)
    ]
    cells = [tag("div", title, cls="hpx-heading") for title in titles]
    for *numbers, differs in _aligned(*(list(map(_statement, lines)) for lines in texts)):
        for side, number, mark in zip(sides, numbers, ("removed", "added"), strict=True):
            cells.append(_line(None) if number is None else _line(side[number], mark * differs))
    return tag("div", cells, cls="hpx-diff", tabindex=0)


def forward_html(
    forward: Forward, attributes: Callable[[Line], dict[str, Any]] = lambda line: {}
) -> Markup:
    """A module's own code beside what is generated for it, and which form that has and why."""
    listings = forward.original, forward.generated
    sides = [highlighted(f"{text}\n") for text in (forward.original_text, forward.generated_text)]
    columns: tuple[list[Markup], list[Markup]] = [], []
    for *numbers, _ in _aligned(*(list(map(_anchor, lines)) for lines in listings)):
        # Where there is room for one column only, this stands for the original: a unified diff.
        old, new = numbers
        if old is not None and (new is None or forward.generated[new].mark):
            columns[1].append(_line(sides[0][old], "removed"))
        for column, lines, side, number in zip(columns, listings, sides, numbers, strict=True):
            if number is None:
                column.append(_line(None, "gap"))
            else:
                column.append(_line(side[number], lines[number].mark, **attributes(lines[number])))
    titles = ("Original" if forward.original else "Original: no source", "Generated")
    panes = [
        tag(
            "div",
            tag("div", title, cls="hpx-heading"),
            column,
            cls="hpx-listing",
            role="group",
            aria_label=title,
            tabindex=0,
        )
        for title, column in zip(titles, columns, strict=True)
    ]
    return join(
        tag("div", panes, cls="hpx-code", style=f"--rows:{len(columns[0]) + 1}"),
        tag("p", forward.why, cls="hpx-note hpx-form"),
    )


def _line(html: Markup | None, mark: str = "", **attributes: Any) -> Markup:
    indent = len(html) - len(html.lstrip(" ")) if html else 0
    if html and indent:  # A wrapped line never breaks at its indent, and continues under its start.
        html = join(tag("span", " " * indent, cls="hpx-indent"), html.lstrip(" "))
    return tag(
        "div", html, cls=f"hpx-line {mark}".strip(), style=f"--indent:{indent + 2}ch", **attributes
    )
