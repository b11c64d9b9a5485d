"""Parses a shell script into statements."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_explore.importers.shell.words import Substitution, Text, Word, WordParser, literal
from hp_explore.plan.fields import short


class Assignment(NamedTuple):
    name: str
    subscript: str | None
    appends: bool
    value: Word | list[Word]  # A list for an array.


@dataclass
class Simple:
    line: int
    assignments: list[Assignment] = field(default_factory=list)
    words: list[tuple[int, Word]] = field(default_factory=list)  # Each with its line.
    output: Word | None = None  # The file that it writes.
    heredoc: Word | None = None


class Chain(NamedTuple):
    """Statements, each with the operator before it: `&&`, `||`, `!` or none."""

    links: list[tuple[str, "Statement"]]


class If(NamedTuple):
    condition: "Statement"
    then: "Statement"
    otherwise: "Statement"


class Case(NamedTuple):
    word: Word
    items: list[tuple[list[Word], "Statement"]]


class For(NamedTuple):
    name: str
    words: list[Word] | None  # None where they are not listed.
    body: "Statement"


class While(NamedTuple):
    condition: "Statement"
    body: "Statement"


class Function(NamedTuple):
    name: str
    body: "Statement"


Statement = Simple | Chain | If | Case | For | While | Function

_BLANKS = re.compile(r"(?:[ \t]+|\\\n|#[^\n]*)*+")
_KEYWORD = re.compile(r"(if|case|for|while|until|\{|\[\[|!)(?=[\s(])")
_BLOCK_END = re.compile(r"(then|elif|else|fi|do|done|esac|\})(?![^\s;&|<>)])|;;&?|;&|\)|\Z")
_FUNCTION = re.compile(r"function[ \t]+([\w.:-]+)(?:[ \t]*\(\))?|([\w.:-]+)[ \t]*\([ \t]*\)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]\n]*)\])?(\+?)=", re.ASCII)
_REDIRECT = re.compile(r"[0-9]?(<<<|<<-?|&>>?|>>|[<>]&|>\||[<>])(?!\()")
DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")


def parse(text: str, name: str, first_line: int = 1) -> Statement:
    return _Parser(text, name, first_line).block_until("")[0]


class _Parser(WordParser):
    def __init__(self, text: str, name: str, first_line: int) -> None:
        super().__init__(text, name, first_line)
        self._heredocs: list[tuple[Simple, Word]] = []

    def block_until(self, *ends: str) -> tuple[Statement, str]:
        """Read statements and the keyword after them, which must be one of `ends`."""
        links: list[tuple[str, Statement]] = []
        while True:
            self._skip_lines()
            if end := self.take(_BLOCK_END):
                break
            links.append(("", self._chain()))
            self.take(r";(?![;&])|&")
        if end[0] not in ends:
            found = short(end[0]) if end[0] else "the end of the script"
            raise self.error(
                f"Expected {short(ends[-1])}, and found {found}."
                if ends[-1]
                else f"Nothing that is open ends with {found}."
            )
        return Chain(links), end[0]

    def _skip_lines(self) -> None:
        while self.take(_BLANKS) and self.take("\n"):
            for simple, delimiter in self._heredocs:
                end = re.compile(rf"^\t*{re.escape(literal(delimiter))}$", re.MULTILINE)
                if not (found := end.search(self.text, self.at)):
                    raise self.error(f"No line {short(literal(delimiter))} ends the text after <<.")
                body = self.text[self.at : found.start()]
                is_quoted = any(part.is_quoted for part in delimiter)
                simple.heredoc = (Text(body, True),) if is_quoted else self.inner(body)
                self.at = found.end()
            self._heredocs = []

    def _chain(self) -> Statement:
        links = [("", self._statement())]
        while self.take(_BLANKS) and (operator := self.take(r"&&|\|[|&]?")):
            self._skip_lines()
            links.append((operator[0] * (operator[0] in ("&&", "||")), self._statement()))
        return Chain(links)

    def _statement(self) -> Statement:
        self.take(_BLANKS)
        if (compound := self._compound()) is None:
            start, simple = self.at, self._simple()
            if self.at == start:
                raise self.error(f"Expected a command; got {short(self.text[start : start + 20])}.")
            return simple
        self._simple()  # Its redirections.
        return compound

    def _compound(self) -> Statement | None:
        if function := self.take(_FUNCTION):
            self._skip_lines()
            return Function(function[1] or function[2], self._statement())
        if self.text.startswith("((", self.at):
            words = (Text("let"),), self.inner(self.parenthesised())
            return Simple(self.line, words=[(self.line, word) for word in words])
        if self.take(r"\("):
            return self.block_until(")")[0]
        match (keyword := self.take(_KEYWORD)) and keyword[1]:
            case "{":
                return self.block_until("}")[0]
            case "!":
                return Chain([("!", self._statement())])
            case "if":
                return self._if()
            case "while" | "until" as loop:
                condition = Chain([("!" * (loop == "until"), self.block_until("do")[0])])
                return While(condition, self.block_until("done")[0])
            case "for":
                return self._for()
            case "case":
                return self._case()
            case "[[":
                words_ = self._words_until(r"\]\]", "]]", operators=r"&&|\|\||[<>()|]")
                return Simple(self.line, words=[(self.line, w) for w in [(Text("[["),), *words_]])
        return None

    def _if(self) -> If:
        condition = self.block_until("then")[0]
        then, end = self.block_until("elif", "else", "fi")
        if end == "elif":
            return If(condition, then, self._if())
        return If(condition, then, self.block_until("fi")[0] if end == "else" else Chain([]))

    def _for(self) -> For:
        name, words = self.take(r"[ \t]*(\w*)[ \t]*"), None
        if self.text.startswith("((", self.at):
            name = re.search(r"(\w+)", self.parenthesised())
        elif self.take(r"in\b"):
            words = self._words_until(r"(?=[;\n])", "do", skips_lines=False)
        self.take(r"[ \t]*;")
        self.block_until("do")
        return For(name[1] if name else "", words, self.block_until("done")[0])

    def _case(self) -> Case:
        words, items = self._words_until(r"in\b", "in"), []
        while True:
            self._skip_lines()
            if self.take(r"esac\b"):
                break
            patterns = self._words_until(r"\)", "esac", operators=r"[(|]")
            body, end = self.block_until(";;", ";&", ";;&", "esac")
            items.append(([each for each in patterns if literal(each) not in ("(", "|")], body))
            if end == "esac":
                break
        return Case(words[0] if words else (), items)

    def _words_until(
        self, end: str, name: str, operators: str = "(?!)", skips_lines: bool = True
    ) -> list[Word]:
        words: list[Word] = []
        while True:
            self._skip_lines() if skips_lines else self.take(_BLANKS)
            if self.take(end):
                return words
            operator = self.take(operators)
            if not (word := (Text(operator[0]),) if operator else self.word()):
                raise self.error(f"Expected {short(name)}.")
            words.append(word)

    def _simple(self) -> Simple:
        simple = Simple(self.line)
        while self.take(_BLANKS):
            line, first = self.line, literal(simple.words[0][1]) if simple.words else None
            if redirect := self.take(_REDIRECT):
                self._redirect(simple, redirect[0], redirect[1])
            elif first in (None, *DECLARATIONS) and (found := self.take(_ASSIGNMENT)):
                value = self._words_until(r"\)", ")") if self.take(r"\(") else self.word()
                simple.assignments.append(Assignment(found[1], found[2], bool(found[3]), value))
            elif word := self._process_substitution() or self.word():
                simple.words.append((line, word))
            else:
                break
        return simple

    def _process_substitution(self) -> Word:
        return (Substitution(self.parenthesised(), True),) if self.take(r"[<>](?=\()") else ()

    def _redirect(self, simple: Simple, source: str, operator: str) -> None:
        self.take(_BLANKS)
        target = self._process_substitution() or self.word()
        if operator in ("<<", "<<-"):
            self._heredocs.append((simple, target))
        elif source == ">":
            simple.output = target
