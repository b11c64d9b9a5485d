"""Parses the words of a shell script: quotes, parameters, arithmetic and substitutions."""

import bisect
import re
from typing import NamedTuple

from hp_explore.errors import PlanError
from hp_explore.importers.shell.unknown import MARKED


class Text(NamedTuple):
    text: str
    is_quoted: bool = False


class Parameter(NamedTuple):
    """`$name` or `${name[subscript] operator operand}`. The operator `length` stands for `${#`."""

    name: str
    is_quoted: bool
    subscript: "Word | None" = None
    operator: str = ""
    operand: "Word" = ()


class Arithmetic(NamedTuple):
    expression: "Word"
    is_quoted: bool


class Substitution(NamedTuple):
    source: str
    is_quoted: bool


Word = tuple[Text | Parameter | Arithmetic | Substitution, ...]

WORD_ENDS = " \t\n;&|<>()"
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
_BRACED = re.compile(r"([#!]?)([A-Za-z_]\w*|[0-9]+|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|//?|,,?|\^\^?|:|")
_PLAIN = re.compile(r"[\w.,:=+-]+")
_BACKQUOTED = re.compile(r"`((?:[^`\\]|\\.)*+)`", re.DOTALL)
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_ANSI_QUOTED = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_INSIDE_PARENTHESES = re.compile(r"""'[^'\n]*'|"(?:[^"\\]|\\.)*+"|\\.|[()]""", re.DOTALL)


class WordParser:
    def __init__(self, text: str, name: str, first_line: int = 1) -> None:
        self.text, self.name, self.at = text, name, 0
        self._first_line = first_line
        self._newlines = [found.start() for found in re.finditer("\n", text)]

    @property
    def line(self) -> int:
        return self._first_line + bisect.bisect_left(self._newlines, self.at)

    def error(self, message: str) -> PlanError:
        return PlanError(f"{self.name}, line {self.line}: {message}")

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self.text, self.at):
            self.at = found.end()
        return found

    def word(self, ends: str = WORD_ENDS, is_quoted: bool = False) -> Word:
        """Read up to the first character in `ends` that is not quoted."""
        parts: list[Text | Parameter | Arithmetic | Substitution] = []
        while self.at < len(self.text) and (character := self.text[self.at]) not in ends:
            if character == "\\":
                parts += self._escaped(is_quoted)
            elif character == "'" and not is_quoted:
                parts.append(Text(self._closed(_SINGLE_QUOTED, "quote (')")[1], True))
            elif character == '"' and ends:  # In a here-document it is plain text.
                parts += Text("", True), *self._enclosed(1, '"', 'quote (")', True)
            elif character == "`":
                parts.append(Substitution(self._closed(_BACKQUOTED, "backquote")[1], is_quoted))
            elif character == "$":
                parts += self._dollar(is_quoted)
            else:
                found = self.take(_PLAIN) or self.take(MARKED) or self.take(r"(?s).")
                parts.append(Text(found[0] if found else "", is_quoted))
        return tuple(parts)

    def parenthesised(self) -> str:
        """Read the source from an opening parenthesis to the one that closes it."""
        start, depth = self.at, 0
        for found in _INSIDE_PARENTHESES.finditer(self.text, start):
            depth += {"(": 1, ")": -1}.get(found[0], 0)
            if not depth:
                self.at = found.end()
                return self.text[start + 1 : found.start()]
        raise self.error("A parenthesis is never closed.")

    def inner(self, source: str) -> Word:
        """Parse text in which only expansions count, as in a here-document."""
        return WordParser(source, self.name, self.line).word("", is_quoted=True)

    def _closed(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if not (found := self.take(pattern)):
            raise self.error(f"A {what} is never closed.")
        return found

    def _enclosed(self, opening: int, end: str, what: str, is_quoted: bool) -> Word:
        start = self.at
        self.at += opening
        word = self.word(end, is_quoted)
        if not self.take(re.escape(end)):
            self.at = start
            raise self.error(f"A {what} is never closed.")
        return word

    def _escaped(self, is_quoted: bool) -> Word:
        following = self.text[self.at + 1 : self.at + 2]
        self.at += 2
        if following in ("\n", ""):
            return ()
        is_kept = is_quoted and following not in '$`"\\'
        return (Text("\\" * is_kept + following, True),)

    def _dollar(self, is_quoted: bool) -> Word:
        if not is_quoted and (found := self.take(_ANSI_QUOTED)):
            return (Text(found[1].replace("\\n", "\n").replace("\\t", "\t"), True),)
        self.at += 1
        if self.text.startswith("(", self.at):
            source = self.parenthesised()
            if source.startswith("(") and source.endswith(")"):
                return (Arithmetic(self.inner(source), is_quoted),)
            return (Substitution(source, is_quoted),)
        if self.text.startswith("[", self.at):
            return (Arithmetic(self._enclosed(1, "]", "bracket", True), is_quoted),)
        if self.take(r"\{"):
            return (self._braced(is_quoted),)
        found = self.take(_NAME)
        return (Parameter(found[0], is_quoted) if found else Text("$", is_quoted),)

    def _braced(self, is_quoted: bool) -> Parameter:
        if not (found := self.take(_BRACED)):
            raise self.error("${ is not followed by the name of a variable.")
        has_subscript = self.text.startswith("[", self.at)
        subscript = self._enclosed(1, "]", "bracket", True) if has_subscript else None
        operator = self._closed(_OPERATOR, "brace")[0]
        operand = self._enclosed(0, "}", "brace", is_quoted)
        operator = {"#": "length", "!": "indirect"}.get(found[1], operator)
        return Parameter(found[2], is_quoted, subscript, operator, operand)


def literal(word: Word) -> str:
    """Give the word's text without its quotes and expansions."""
    return "".join(part.text for part in word if isinstance(part, Text))
