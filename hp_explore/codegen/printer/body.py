"""The variables and lines of a function while it is printed."""

import ast
import contextlib
import functools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hp_explore.codegen.emit.expressions import (
    Unprintable,
    attribute_text,
    commented,
    identifier,
    in_comment,
    is_name,
    literal,
    quoted,
    unused,
)
from hp_explore.codegen.emit.listing import Line
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.modules.module_call import Item, ModuleCall
from hp_explore.codegen.printer.local_calls import is_adapted
from hp_explore.codegen.source_index import source_of
from hp_explore.graph.program import Call, Operand, Region, Span
from hp_explore.inference.steps import Compute, Reshard, ShardedValue, Step

NEVER = 1 << 62  # The last use of a variable that stays live to the end.


@functools.lru_cache(maxsize=4096)
def _written_at(span: Span) -> tuple[str, tuple[str, ...]]:
    """The line of source at `span`, and the variables that it assigns the call's results to."""
    source = source_of(span.file)
    if source is None or span.line > len(source.lines):
        return "", ()
    names: tuple[str, ...] = ()
    for method in source.around(span.line)[:1]:
        node = method.node_at(span.line, span.column, span.end_line, span.end_column)
        statement = node and method.parents.get(node)
        if isinstance(statement, ast.Assign) and statement.value is node:
            targets = getattr(statement.targets[0], "elts", statement.targets[:1])
            names = tuple(getattr(target, "id", "") for target in targets)
    return textwrap.shorten(in_comment(source.lines[span.line - 1]), 88, placeholder=" ..."), names


class FunctionBody:
    """Collects the lines for `items`, and reuses a variable once its value is dead."""

    def __init__(
        self,
        call: ModuleCall,
        namespace: Namespace,
        items: Sequence[Item],
        kept: Iterable[ShardedValue],
    ) -> None:
        self.module_call, self.namespace, self.items = call, namespace, items
        self.lines: list[Line] = []
        self.names: dict[ShardedValue, str] = {}
        self.owner = "self"
        self._parameters: set[str] = set()
        self._busy_until: dict[str, int] = {}
        self._indent, self._now, self._source_line = 1, -1, ""  # Before the first item.
        self._last_assignment: tuple[int, str, str, str, Item] | None = None
        self._last_use = {local: index for index, item in enumerate(items) for local in item.reads}
        self._last_use.update(dict.fromkeys(kept, NEVER))

    @property
    def receiver(self) -> list[str]:
        """The parameter that takes the module, unless a function was traced."""
        return [] if self.module_call.module is None else [self.owner]

    def reserve(self, name: str, local: ShardedValue | None = None) -> None:
        """Takes `name` for a parameter, for as long as `local` is needed or for good."""
        self._busy_until[name] = self._last_use.get(local, 0) if local else NEVER
        self._parameters.add(name)

    def refer(self, value: Any) -> str:
        text = self.namespace.refer(value)
        hidden = text.startswith("F.") and "F" in self._parameters
        return f"torch.nn.functional{text[1:]}" if hidden else text

    def name(self, local: ShardedValue) -> str:
        if local not in self.names:
            path = self.module_call.attribute(local.value)
            if path is None:
                return f"CONSTANTS[{quoted(local.value.name)}]"
            return attribute_text(self.owner, self.module_call.module, path)
        return self.names[local]

    def variable(self, hint: str, until: int) -> str:
        # Liveness is not tracked inside a branch or loop.
        now = self._now if self._indent == 1 else -1
        busy = {name for name, last in self._busy_until.items() if last > now}
        own = is_name(hint) and hint != "_" and hint in self._busy_until and hint not in busy
        name = hint if own else unused(identifier(hint), busy, self.namespace)
        self._busy_until[name] = max(until, now + 1) if self._indent == 1 else NEVER
        return name

    def define(self, local: ShardedValue, hint: str) -> str:
        if local not in self._last_use and self._indent == 1:
            return "_"
        self.names[local] = self.variable(hint, self._last_use.get(local, 0))
        return self.names[local]

    def emit(self, text: str, item: Item | None = None, comment: str = "", mark: str = "") -> None:
        calls: tuple[Call | Region, ...] = ()
        steps: tuple[Step, ...] = ()
        if isinstance(item, ModuleCall):
            calls = (item.region,)
        elif isinstance(item, Reshard):
            steps, mark = (item,), "added"
        elif item and item.recorded_call:
            calls, steps = (item.recorded_call,), (item,)
            mark = mark or ("changed" if isinstance(item, Compute) and is_adapted(item) else "")
        for line in commented("    " * self._indent + text, comment):
            self.lines.append(Line(line, mark, calls, steps))

    def assign(self, target: str, text: str, item: Item, comment: str = "") -> None:
        self._last_assignment = (len(self.lines), target, text, comment, item)
        self.emit(f"{target} = {text}", item, comment)

    def finish(self, result: str, comment: str = "") -> None:
        if self._last_assignment and self._last_assignment[1] == result:
            start, _, text, comment, item = self._last_assignment
            if all(line.calls or line.steps for line in self.lines[start:]):
                del self.lines[start:]
                return self.emit(f"return {text}", item, comment)
        self.emit(f"return {result}", comment=comment)

    @contextlib.contextmanager
    def under(self, header: str, item: Item | None = None) -> Iterator[None]:
        self.emit(header, item)
        self._indent += 1
        yield
        self._indent -= 1
        self._last_assignment = None

    def to_text(self, value: Any, operands: Sequence[str] = ()) -> str:
        def leaf(item: Any) -> str | None:
            if isinstance(item, Operand):
                return operands[item.index]
            if isinstance(item, tuple | list | dict | slice):
                return None
            try:
                return literal(item, self.refer)
            except Unprintable:
                return self.refer(item)

        return literal(value, self.refer, leaf)

    def _hints(self, spans: Sequence[Span], count: int, otherwise: str) -> list[str]:
        """Emits the source line as a comment, and returns its names for `count` results."""
        text, names = _written_at(spans[-1]) if spans else ("", ())
        if text and text != self._source_line:
            self.emit(f"# {text}")
        self._source_line = text
        names = names if len(names) == count else ("",) * count
        return [name if name.strip("_") else otherwise for name in names]
