"""An index of the functions in a source file or notebook cell. It loads no torch."""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class Method:
    """A function definition in a source file, with lookups from positions to its AST nodes."""

    source: "SourceFile"
    node: Function

    @property
    def first_line(self) -> int:
        """The line of its first decorator, as in `co_firstlineno`."""
        return min(node.lineno for node in (self.node, *self.node.decorator_list))

    @property
    def last_line(self) -> int:
        return self.node.end_lineno or self.node.lineno

    @property
    def first_statement(self) -> ast.stmt | None:
        """The first statement after the docstring and any leading imports."""
        body = self.node.body[ast.get_docstring(self.node, clean=False) is not None :]
        return next((s for s in body if not isinstance(s, ast.Import | ast.ImportFrom)), None)

    @functools.cached_property
    def returns(self) -> list[ast.Return]:
        """Its own `return` statements, without those of nested functions."""
        return [node for node in own_nodes(self.node) if isinstance(node, ast.Return)]

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.node) for child in ast.iter_child_nodes(node)}

    @functools.cached_property
    def _ending_at(self) -> dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]]:
        found: dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]] = {}
        for node in self.parents:
            if isinstance(node, ast.expr | ast.stmt):
                found.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        return found

    def node_at(
        self, line: int, column: int | None, end_line: int, end_column: int | None
    ) -> ast.expr | ast.stmt | None:
        """The innermost node around a span from `co_positions` that ends where it does.

        It may begin earlier: Python starts a method call on several lines at the method's name.
        """
        around = [
            node
            for node in self._ending_at.get((end_line, end_column), ())
            if (node.lineno, node.col_offset) <= (line, column or 0)
        ]
        return around[-1] if around else None

    def statement_of(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
        return node


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a function, without what is inside the functions and classes that it defines."""
    stack = list(ast.iter_child_nodes(scope))
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, _SCOPES):
            stack += ast.iter_child_nodes(node)


class SourceFile:
    """One file or notebook cell. Lines count from 1, and columns in UTF-8 bytes, as in `ast`."""

    def __init__(self, text: str) -> None:
        self.lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
        nodes = ast.walk(ast.parse("\n".join(self.lines)))
        functions = (node for node in nodes if isinstance(node, Function))
        self.methods = [Method(self, node) for node in sorted(functions, key=lambda x: x.lineno)]

    def column(self, line: int, byte: int) -> int:
        """Converts a column in UTF-8 bytes to an index into the line's text."""
        return len(self.lines[line - 1].encode()[:byte].decode())

    def text_of(self, node: ast.expr | ast.stmt) -> str:
        last = node.end_lineno or node.lineno
        lines = self.lines[node.lineno - 1 : last]
        lines[-1] = lines[-1][: self.column(last, node.end_col_offset or 0)]
        lines[0] = lines[0][self.column(node.lineno, node.col_offset) :]
        return "\n".join(lines)

    def around(self, line: int) -> list[Method]:
        """The functions that a line is in, outermost first."""
        return [m for m in self.methods if m.node.lineno <= line <= m.last_line]


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> SourceFile | None:
    try:
        return SourceFile(text)
    except (SyntaxError, ValueError):
        return None


def source_of(file: str) -> SourceFile | None:
    """The index of a file or notebook cell, from the text that tracebacks show for it."""
    lines = linecache.getlines(file)
    return _parsed("".join(lines)) if lines else None


def code_of(function: Any) -> CodeType | None:
    """The code object of a function or bound method, inside its decorators."""
    return getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)


def method_of(function: Any) -> Method | None:
    """Where a function, inside its decorators, is defined. None for a lambda or without source."""
    code = code_of(function)
    source = code and source_of(code.co_filename)
    if code is None or not source:
        return None
    wanted = (code.co_name, code.co_firstlineno)
    return next((m for m in source.methods if (m.node.name, m.first_line) == wanted), None)
