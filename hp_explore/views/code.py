"""Two texts of Python side by side, highlighted, with the lines that differ marked."""

import difflib
import functools
import itertools
import re

from markupsafe import Markup
from pygments import token
from pygments.lexers.python import PythonLexer

from hp_explore.views.markup import classes, join, tag

_STYLES = (
    (token.Comment, "comment"),
    (token.Keyword, "keyword"),
    (token.Operator.Word, "keyword"),
    (token.String, "string"),
    (token.Number, "number"),
    (token.Name.Function, "def"),
    (token.Name.Class, "def"),
    (token.Name.Builtin, "builtin"),
)
_COLLECTIVE = re.compile("all_gather|all_reduce|reduce_scatter|all_to_all")
_LEXER = PythonLexer(stripnl=False)


@functools.cache
def _style(kind: token._TokenType) -> str | None:
    return next((style for family, style in _STYLES if kind in family), None)


@functools.lru_cache(maxsize=64)
def highlighted(source: str) -> tuple[Markup, ...]:
    """The HTML of each line."""
    lines: list[list[str]] = [[]]
    for kind, text in _LEXER.get_tokens(source):
        style = "collective" if kind in token.Name and _COLLECTIVE.match(text) else _style(kind)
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


@functools.lru_cache(maxsize=32)
def diff_html(left: str, right: str, titles: tuple[str, str] = ("Original", "Generated")) -> Markup:
    texts = [re.split(r"\r\n?|\n", source) for source in (left, right)]
    sides = highlighted(left), highlighted(right)
    old, new = ([_statement(line) for line in text[: len(side)]] for text, side in zip(texts, sides, strict=True))
    cells = [tag("div", title, cls="hpx-heading") for title in titles]
    for change, *ends in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        pairs = itertools.zip_longest(sides[0][ends[0] : ends[1]], sides[1][ends[2] : ends[3]])
        for before, after in pairs:
            differs = change != "equal"
            cells.append(_line(before, removed=differs and before is not None))
            cells.append(_line(after, added=differs and after is not None))
    return tag("div", cells, cls="hpx-diff", tabindex=0)


def _line(html: Markup | None, **marks: bool) -> Markup:
    indent = len(html) - len(html.lstrip(" ")) if html else 0
    # A wrapped line continues under its own start.
    return tag("div", html, cls=classes("hpx-line", **marks), style=f"--indent:{indent + 2}ch")
