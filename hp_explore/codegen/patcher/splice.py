"""Applies edits to a function's text, and leaves its comments and formatting as they are."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from hp_explore.codegen.emit.expressions import WIDTH, commented
from hp_explore.codegen.emit.listing import Line
from hp_explore.codegen.emit.reshard_calls import ReshardText, layouts_note, resharded
from hp_explore.codegen.modules.containers import Path
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.patcher.original import dedented
from hp_explore.codegen.source_index import Method
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.graph.program import Call, Region
from hp_explore.inference.steps import Reshard

ReshardWriter = Callable[[Reshard], ReshardText | None]
RETURN = "return"
_HOLE = "\0"


@dataclass(frozen=True)
class Replace:
    """An edit that puts `text` in place of an expression. Only `is_change` marks the line."""

    node: ast.AST
    text: str
    is_change: bool = False


@dataclass(frozen=True)
class Surround:
    node: ast.AST
    before: str
    after: str


@dataclass(frozen=True)
class Wrap:
    """A reshard around an expression. `reshards` index the call's items: several in a loop."""

    node: ast.AST
    path: Path
    reshards: tuple[int, ...]


@dataclass(frozen=True)
class Insert:
    """A new line, `target = reshard(operand)`, before or after the statement `node`.

    After a `return`, which then assigns to `operand`, the target may be `RETURN`.
    """

    node: ast.stmt
    is_after: bool
    target: str
    operand: str
    path: Path
    reshards: tuple[int, ...]


Edit = Replace | Surround | Wrap | Insert


def has_own_lines(statement: ast.AST, method: Method) -> bool:
    """Whether lines can go before and after a statement, unlike in `if a: b` or `a; b`."""
    assert isinstance(statement, ast.stmt)
    source, last = method.source, statement.end_lineno or statement.lineno
    first = statement.lineno
    before = source.lines[first - 1][: source.column(first, statement.col_offset)]
    after = source.lines[last - 1][source.column(last, statement.end_col_offset or 0) :]
    return not before.strip() and not after.partition("#")[0].strip()


class EditedLines:
    """A function's lines while they are edited."""

    def __init__(self, method: Method, call: ModuleCall, to_text: ReshardWriter) -> None:
        self.method, self.module_call, self.to_text = method, call, to_text
        self._splices: dict[int, list[tuple[int, tuple[int, ...], int, str]]] = defaultdict(list)
        self._changed: dict[int, list[Reshard]] = {}
        self._above: dict[int, list[Line]] = defaultdict(list)
        self._below: dict[int, list[Line]] = defaultdict(list)
        self._notes: dict[ast.stmt, list[Reshard]] = defaultdict(list)

    def lines(
        self, edits: Iterable[Edit], calls: Mapping[int, tuple[Call | Region, ...]]
    ) -> list[Line]:
        for order, edit in enumerate(edits):
            self._apply(edit, order)
        node, found = self.method.node, []
        texts = {n: self._spliced(n) for n in range(node.lineno, self.method.last_line + 1)}
        texts[node.lineno] = texts[node.lineno].replace(f"def {node.name}", "def forward", 1)
        self._add_notes(texts)
        inside_strings = self._lines_inside_strings()
        for number, text in texts.items():
            text = text if number in inside_strings else dedented(text, self.method)
            mark, reshards = "changed" * (number in self._changed), self._changed.get(number, ())
            line = Line(text, mark, calls.get(number, ()), tuple(reshards))
            found += [*self._above[number], line, *self._below[number]]
        return found

    def _reshards(self, edit: Wrap | Insert) -> list[Reshard]:
        items = (self.module_call.items[index] for index in edit.reshards)
        return [item for item in items if isinstance(item, Reshard)]

    def _apply(self, edit: Edit, order: int) -> None:
        node = edit.node
        assert isinstance(node, ast.expr | ast.stmt)
        first, last = node.lineno, node.end_lineno or node.lineno
        start = self.method.source.column(first, node.col_offset)
        end = self.method.source.column(last, node.end_col_offset or 0)
        if isinstance(edit, Insert):
            return self._insert(edit, first, last)
        if isinstance(edit, Replace):
            if first != last:
                raise Rejected("an expression that must be replaced stands on several lines")
            self._splices[first].append((start, (2,), end - start, edit.text))
            if edit.is_change:
                self._changed.setdefault(first, [])
            return None
        reshards = self._reshards(edit) if isinstance(edit, Wrap) else []
        if isinstance(edit, Wrap):
            before, after = resharded(self.to_text(reshards[0]), _HOLE, edit.path).split(_HOLE)
            self._notes[self.method.statement_of(node)].append(reshards[0])
        else:
            before, after = edit.before, edit.after
        # At one place, ends come before starts, wider nodes go outside, and later edits too.
        self._splices[first].append((start, (1, -last, -end, -order), 0, before))
        self._splices[last].append((end, (0, -first, -start, order), 0, after))
        for number in {first, last}:
            self._changed.setdefault(number, []).extend(reshards)
        return None

    def _insert(self, edit: Insert, first: int, last: int) -> None:
        reshards = self._reshards(edit)
        text = resharded(self.to_text(reshards[0]), edit.operand, edit.path)
        text = f"return {text}" if edit.target == RETURN else f"{edit.target} = {text}"
        texts = commented(self._indent(first) + text, layouts_note(reshards[0]))
        if edit.target == RETURN:
            start = self.method.source.column(first, edit.node.col_offset)
            self._splices[first].append((start, (2,), len(RETURN), f"{edit.operand} ="))
            self._changed.setdefault(first, [])
        place = self._below[last] if edit.is_after else self._above[self._with_comments(first)]
        place += [Line(each, "added", (), tuple(reshards)) for each in texts]

    def _indent(self, number: int) -> str:
        line = dedented(self.method.source.lines[number - 1], self.method)
        return line[: len(line) - len(line.lstrip())]

    def _with_comments(self, number: int) -> int:
        """The first line of a statement, counting the comments that stand right above it."""
        strings = self._lines_inside_strings(docstring=True)
        lines = self.method.source.lines
        while lines[number - 2].lstrip().startswith("#") and number - 1 not in strings:
            number -= 1
        return number

    def _spliced(self, number: int) -> str:
        text = self.method.source.lines[number - 1]
        for column, _, length, new in sorted(self._splices[number], reverse=True):
            text = text[:column] + new + text[column + length :]
        return text

    def _add_notes(self, texts: dict[int, str]) -> None:
        """Adds the layouts of a statement's reshards as a comment beside it, or above it."""
        for statement, reshards in self._notes.items():
            number, note = statement.lineno, "; ".join(map(layouts_note, reshards))
            beside = f"{texts[number].rstrip()}  # {note}"
            fits = len(dedented(beside, self.method)) <= WIDTH and "#" not in texts[number]
            if fits and statement.end_lineno == number and not texts[number].endswith("\\"):
                texts[number] = beside
            elif has_own_lines(statement, self.method):
                comments = [
                    f"{self._indent(number)}# {layouts_note(reshard)}" for reshard in reshards
                ]
                self._above[number] += [
                    Line(text, "added", (), tuple(reshards)) for text in comments
                ]

    def _lines_inside_strings(self, docstring: bool = False) -> set[int]:
        """The lines inside multi-line strings, whose indentation must not change."""
        node = self.method.node
        body = node.body[not docstring and ast.get_docstring(node) is not None :]
        nodes = (x for statement in body for x in ast.walk(statement))
        return {
            number
            for x in nodes
            if isinstance(x, ast.Constant | ast.JoinedStr)
            if (x.end_lineno or 0) > x.lineno and _is_one_string(self.method.source.text_of(x))
            for number in range(x.lineno + 1, (x.end_lineno or 0) + 1)
        }


def _is_one_string(text: str) -> bool:
    """Whether a literal is one multi-line string, and not several adjacent ones."""
    return '"""' in text or "'''" in text or "\\\n" in text
