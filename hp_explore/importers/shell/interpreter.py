"""Follows a script as bash would with no arguments and an empty environment, but starts nothing.

Where a branch depends on files or on other programs, both sides are followed, and a variable on
which they differ becomes unknown.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_explore.errors import PlanError
from hp_explore.importers.shell import statements as syntax
from hp_explore.importers.shell.conditions import all_of, any_of, holds, matches, negated
from hp_explore.importers.shell.statements import Chain, Simple, Statement, parse
from hp_explore.importers.shell.unknown import (
    readable,
    unknown,
    unknown_in,
    unset_in,
    without_unset,
)
from hp_explore.importers.shell.variables import Variables
from hp_explore.importers.shell.words import Text, Word, literal

_MOST_STATEMENTS = 50_000
_MOST_ITERATIONS = 64
_TESTS = ("[", "[[", "test")
_SHELL = re.compile(r"(.*/)?(ba|z)?sh")
_CONSTANTS = {":": True, "true": True, "false": False}
_COUNTER = re.compile(r"\(?\s*(\w+)\s*(?:(\+\+|--)|([-+*/]?)=(?!=)(.*?))\s*\)?", re.DOTALL)


class Command(NamedTuple):
    words: list[str]
    places: list[str]  # Of each word, as in "job.sh, line 3".
    variables: Mapping[str, list[str]]


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # What it writes from here-documents.
    unset: list[str] = field(default_factory=list)  # Variables that chose a branch.
    not_found: list[str] = field(default_factory=list)  # Files that it sources.


def read_script(
    text: str, name: str, environment: Mapping[str, str], find: Callable[[str], str | None]
) -> Script:
    """`find` gives the text of a file that the script sources, if there is one."""
    interpreter = _Interpreter(name, find)
    interpreter.variables.values |= {key: [value] for key, value in environment.items()}
    try:
        interpreter.run(parse(text, name))
    except RecursionError:
        raise PlanError(f"{name}: It is nested too deeply, or calls itself without end.") from None
    except PlanError as error:
        is_placed = re.match(r"[^\n]*, line [0-9]+: ", str(error))
        raise (error if is_placed else PlanError(f"{name}: {error}")) from None
    return interpreter.script


class _Interpreter:
    def __init__(self, name: str, find: Callable[[str], str | None]) -> None:
        self.script, self.variables = Script(), Variables(self._substitute)
        self._name, self._find, self._statements = name, find, 0
        self._functions: dict[str, Statement] = {}

    def run(self, statement: Statement) -> bool | None:
        """Returns whether it succeeds, or None if that cannot be told."""
        self._statements += 1
        if self._statements > _MOST_STATEMENTS:
            raise PlanError(f"It runs past the limit of {_MOST_STATEMENTS:,} statements.")
        match statement:
            case Simple():
                return self._simple(statement)
            case Chain(links):
                return self._chain(links)
            case syntax.If(condition, then, otherwise):
                self._branch(self.run(condition), then, otherwise)
            case syntax.Case(word, items):
                self._case(self._tested(word), items)
            case syntax.For(name, words, body):
                listed = [each for word in words or () for each in self.variables.fields(word)]
                for value in [unknown(f"${name}")] if words is None else listed:
                    self.variables.values[name] = [value]
                    self.run(body)
            case syntax.While(condition, body):
                self._while(condition, body)
            case syntax.Function(name, body):
                self._functions[name] = body
        return True

    def _chain(self, links: list[tuple[str, Statement]]) -> bool | None:
        status: bool | None = True
        for operator, statement in links:
            if operator == "&&":
                status = all_of([status, self._branch(status, statement, Chain([]))])
            elif operator == "||":
                status = any_of([status, self._branch(negated(status), statement, Chain([]))])
            else:
                status = negated(self.run(statement)) if operator else self.run(statement)
        return status

    def _branch(self, truth: bool | None, then: Statement, otherwise: Statement) -> bool | None:
        if truth is not None:
            return self.run(then if truth else otherwise)
        return self._both(lambda: self.run(then), lambda: self.run(otherwise))

    def _both(self, first: Callable[[], bool | None], second: Callable[[], object]) -> bool | None:
        before = dict(self.variables.values)
        status, one = first(), self.variables.values
        self.variables.values = before
        second()
        other = self.variables.values
        for name in one.keys() | other.keys():
            if one.get(name) != other.get(name):
                other[name] = _common(name, one.get(name, []), other.get(name, []))
        return status

    def _case(self, text: str, items: list[tuple[list[Word], Statement]]) -> None:
        for at, (patterns, body) in enumerate(items):
            texts = [self._tested(pattern) for pattern in patterns]
            truth = "*" in texts or any_of(matches(text, pattern) for pattern in texts)
            if truth is False:
                continue
            rest = syntax.Case((Text(text, True),), items[at + 1 :])
            self._branch(truth, body, rest)
            return

    def _while(self, condition: Statement, body: Statement) -> None:
        for _ in range(_MOST_ITERATIONS):
            truth = self.run(condition)
            self._branch(truth, body, Chain([]))
            if not truth:
                return

    def _tested(self, word: Word) -> str:
        text = self.variables.text(word)
        self.script.unset += unset_in(text)
        return without_unset(text)

    def _simple(self, simple: Simple) -> bool | None:
        variables = self.variables
        if simple.words and (test := literal(simple.words[0][1])) in _TESTS:
            operands = [self._tested(word) for _, word in simple.words[1:]]
            return holds(operands[:-1] if test == "[" else operands, "0" * (test == "[["))
        placed = [(line, each) for line, word in simple.words for each in variables.fields(word)]
        words, before = [word for _, word in placed], dict(variables.values)
        for assignment in simple.assignments:
            variables.assign(assignment)
        if not words or words[0] in syntax.DECLARATIONS:
            return True
        heredoc = variables.text(simple.heredoc) if simple.heredoc else None
        if heredoc and simple.output:
            self.script.files[variables.text(simple.output)] = heredoc
        status = self._command(words, [line for line, _ in placed], heredoc)
        for name in (assignment.name for assignment in simple.assignments):
            # Assignments before a command hold for it alone.
            variables.values.pop(name, None)
            variables.values |= {name: before[name]} if name in before else {}
        return status

    def _command(self, words: list[str], lines: list[int], heredoc: str | None) -> bool | None:
        values, (name, *arguments) = self.variables.values, words
        if name in self._functions:
            values["@"], outer = arguments, values["@"]
            self.run(self._functions[name])
            self.variables.values["@"] = outer
        elif name in _CONSTANTS:
            return _CONSTANTS[name]
        elif name == "let":
            return self._let(" ".join(arguments))
        elif name == "eval":
            self._nested(" ".join(arguments), lines[0])
        elif name in ("source", ".") and arguments:
            self._source(arguments[0])
        elif name == "shift":
            values["@"] = values["@"][2 if arguments == ["2"] else 1 :]
        elif name == "unset":
            self.variables.values = {
                k: v for k, v in values.items() if k not in {*arguments} - {"@"}
            }
        elif name in ("read", "mapfile", "readarray") and arguments:
            is_whole = heredoc is not None and "-d" in arguments
            values[arguments[-1]] = [heredoc if heredoc and is_whole else unknown(f"$({name})")]
        elif (inner := _inner_script(words, heredoc)) is not None:
            self._add(words[: inner[0]], lines)
            self._nested(inner[1], lines[inner[0]])
        elif name not in ("echo", "printf"):
            self._add(words, lines)
        return None

    def _add(self, words: list[str], lines: list[int]) -> None:
        places = [f"{self._name}, line {line}" for line in lines[: len(words)]]
        if words:
            self.script.commands.append(Command(words, places, dict(self.variables.values)))

    def _let(self, expression: str) -> bool | None:
        if change := _COUNTER.fullmatch(expression):
            name, step, operator, operand = change.groups()
            if step or operator:
                operand = f"{name} {step[0]} 1" if step else f"{name} {operator} ({operand})"
            self.variables.values[name] = [self.variables.calculate(operand)]
            return None
        result = self.variables.calculate(expression)
        return None if unknown_in(result) else result != "0"

    def _nested(self, text: str, line: int) -> None:
        self.run(parse(text, self._name, line))

    def _source(self, path: str) -> None:
        if (text := self._find(path)) is None:
            self.script.not_found.append(readable(path))
            return
        outer, self._name = self._name, readable(path)
        self.run(parse(text, self._name))
        self._name = outer

    def _substitute(self, source: str) -> str:
        """Give what `echo`, `expr`, `bc` or `cat` of a here-document would print."""
        try:
            commands = list(_simple_commands(parse(source, self._name)))
        except PlanError:
            return unknown(f"$({source})")
        words = [each for c in commands for _, w in c.words for each in self.variables.fields(w)]
        match words, len(commands):
            case [], 0:
                return ""
            case ["echo", *printed], 1:
                return " ".join(printed)
            case (["expr", *terms], 1) | (["echo", *terms, "bc"], 2):
                return self.variables.calculate(" ".join(terms))
            case ["cat"], 1 if commands[0].heredoc:
                return self.variables.text(commands[0].heredoc).rstrip("\n")
        return unknown(f"$({source})")


def _simple_commands(statement: Statement) -> Iterable[Simple]:
    if isinstance(statement, Chain):
        return [each for _, inner in statement.links for each in _simple_commands(inner)]
    return [statement if isinstance(statement, Simple) else Simple(0)]


def _inner_script(words: list[str], heredoc: str | None) -> tuple[int, str] | None:
    """Find `bash -c SCRIPT`, as after srun or docker, with the index of `bash`."""
    for at, word in enumerate(words):
        if _SHELL.fullmatch(word):
            for option, script in itertools.pairwise(words[at + 1 : at + 5]):
                if re.fullmatch(r"-[a-z]*c", option):
                    return at, script
        if heredoc and (word == "sbatch" or _SHELL.fullmatch(word)):
            return at, heredoc
    return None


def _common(name: str, one: list[str], other: list[str]) -> list[str]:
    """Keep the words with which both values begin, and mark the rest as unknown."""
    is_scalar = max(len(one), len(other)) == 1
    words = [" ".join(each).split() if is_scalar else each for each in (one, other)]
    pairs = zip(*words, strict=False)
    same = [word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    flags = [word for each in words for word in each[len(same) :] if word.startswith("--")]
    rest = unknown(f"${name} ({' '.join(flags)})" if flags else f"${name}")
    return [" ".join([*same, rest])] if is_scalar else [*same, rest]
