"""Where classes, methods and their parts stand in a source file. Loads no torch."""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

Function = ast.FunctionDef | ast.AsyncFunctionDef
Shape = Literal["value", "tuple", "other"]

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COLLECTIONS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Literal["positional-only", "either", "*", "keyword-only", "**"]
    has_default: bool = False


@dataclass(frozen=True, eq=False)
class Method:
    """A function at the top of its file, in a class or, if `is_nested`, in another function."""

    source: "SourceFile"
    node: Function
    qualified_name: str
    in_class: bool
    is_nested: bool

    @property
    def first_line(self) -> int:
        """That of its first decorator, as in `co_firstlineno`."""
        return min(node.lineno for node in (self.node, *self.node.decorator_list))

    @property
    def last_line(self) -> int:
        return self.node.end_lineno or self.node.lineno

    @property
    def decorators(self) -> list[str]:
        return [self.source.text_of(node) for node in self.node.decorator_list]

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        given = self.node.args
        positional = [*given.posonlyargs, *given.args]
        first_default = len(positional) - len(given.defaults)
        found = [
            Parameter(
                arg.arg,
                "positional-only" if index < len(given.posonlyargs) else "either",
                index >= first_default,
            )
            for index, arg in enumerate(positional)
        ]
        found += [Parameter(given.vararg.arg, "*")] if given.vararg else []
        for arg, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
            found.append(Parameter(arg.arg, "keyword-only", default is not None))
        return found + ([Parameter(given.kwarg.arg, "**")] if given.kwarg else [])

    @property
    def first_statement(self) -> ast.stmt | None:
        """The first after the docstring and the imports that open the body."""
        body = self.node.body[ast.get_docstring(self.node, clean=False) is not None :]
        return next((s for s in body if not isinstance(s, ast.Import | ast.ImportFrom)), None)

    @functools.cached_property
    def returns(self) -> list[tuple[ast.Return, Shape]]:
        """Its own `return`s, not those of the functions inside it."""
        found = [node for node in own_nodes(self.node) if isinstance(node, ast.Return)]
        found.sort(key=lambda node: (node.lineno, node.col_offset))
        return [(node, _shape_of(node.value)) for node in found]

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
        """The innermost node around a stretch from `co_positions` that ends where it does.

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
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def _shape_of(value: ast.expr | None) -> Shape:
    if isinstance(value, ast.Tuple):
        return "other" if any(isinstance(each, ast.Starred) for each in value.elts) else "tuple"
    if isinstance(value, ast.IfExp):
        return "value" if _shape_of(value.body) == _shape_of(value.orelse) == "value" else "other"
    is_none = value is None or (isinstance(value, ast.Constant) and value.value is None)
    return "other" if is_none or isinstance(value, _COLLECTIONS) else "value"


class SourceFile:
    """One file or notebook cell. Lines count from 1, and columns in UTF-8 bytes, as in `ast`."""

    def __init__(self, text: str) -> None:
        self.lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
        self.classes: dict[str, ast.ClassDef] = {}
        self.methods: list[Method] = []
        self._index(ast.parse("\n".join(self.lines)), "", in_class=False, is_nested=False)

    def _index(self, scope: ast.AST, prefix: str, in_class: bool, is_nested: bool) -> None:
        pending = list(reversed(getattr(scope, "body", ())))
        while pending:
            node = pending.pop()
            if isinstance(node, ast.ClassDef):
                self.classes[prefix + node.name] = node
                self._index(node, f"{prefix}{node.name}.", True, is_nested)
            elif isinstance(node, Function):
                self.methods.append(Method(self, node, prefix + node.name, in_class, is_nested))
                self._index(node, f"{prefix}{node.name}.<locals>.", False, True)
            else:
                inside = [n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.expr)]
                pending += reversed(inside)

    def column(self, line: int, byte: int) -> int:
        """The index into the line's text."""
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


_read: dict[str, tuple[list[str], SourceFile | None]] = {}


def source_of(file: str) -> SourceFile | None:
    """The index of a file or notebook cell, from the text that tracebacks show for it."""
    lines = linecache.getlines(file)
    if not lines:
        return None
    if file not in _read or _read[file][0] is not lines:
        _read[file] = lines, _parsed("".join(lines))
    return _read[file][1]


def method_of(function: Any) -> Method | None:
    """Where a function, inside its decorators, is defined. None for a lambda or without source."""
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    source = code and source_of(code.co_filename)
    if code is None or not source:
        return None
    wanted = (code.co_name, code.co_firstlineno)
    return next((m for m in source.methods if (m.node.name, m.first_line) == wanted), None)
