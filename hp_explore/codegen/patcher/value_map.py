"""Maps traced values to the expressions that hold them, by retracing an instrumented forward."""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hp_explore.codegen.modules.containers import Path, leaves
from hp_explore.codegen.modules.module_call import ModuleCall, traced_value
from hp_explore.codegen.patcher.function_source import FunctionSource
from hp_explore.codegen.source_index import Method
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.codegen.validate.retrace import Marker, Retrace
from hp_explore.graph.program import Call, Region, Value

_WATCHED = (ast.Name, ast.Attribute, ast.Call, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Compare)
_GROUPING = (ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.Slice, ast.keyword)


class ValueSite(NamedTuple):
    """An expression that held a value, or a `variable` that held it after a statement.

    For a parameter, the statement is the function. `time` counts the calls that had been made.
    """

    node: ast.AST
    variable: str
    path: Path
    time: int


class ValueMap:
    def __init__(self, call: ModuleCall, source: FunctionSource) -> None:
        self.method: Method = source.method
        self.of: dict[Value, list[ValueSite]] = defaultdict(list)
        self.sizes: dict[ast.AST, Any] = {}  # The int, or sequence of them, that each gave first.
        self.varying: set[ast.AST] = set()
        self.nodes = [n for n in call.region.nodes if not getattr(n, "implicit", False)]
        self.times = {node: time for time, node in enumerate(self.nodes)}
        self._run = Retrace(call)
        instrumenter = _Instrumenter(self.method.node)
        self._watched = instrumenter.watched
        self._read(
            self._run.run(source.compiled(instrumenter.tree, {"observe_value": self._observe}))
        )

    def _observe(self, held: Any, index: int) -> Any:
        node, variable = self._watched[index]
        items = held if isinstance(held, tuple | list) else [held]
        if all(type(item) is int for item in items):
            if not variable and self.sizes.setdefault(node, held) != held:
                self.varying.add(node)
        elif not callable(held):
            for path, leaf in leaves(held):
                if isinstance(leaf, torch.Tensor):
                    self._run.mark(ValueSite(node, variable, path, 0), leaf)
        return held

    def _read(self, events: Iterator[Call | Marker]) -> None:
        """Walks the new trace beside the original one, and matches their values."""
        values = {value: [traced_value(local)] for value, local in self._run.locals.items()}
        self._values: dict[Value, list[Value]] = defaultdict(list, values)
        self._time = 0
        for event in events:
            if not isinstance(event, Marker):
                self._read_call(event)
            elif isinstance(site := event.tag, ValueSite):
                self._pass_copies(site.node)
                for value in self._values[event.value]:
                    self.of[value].append(site._replace(time=self._time))
            elif isinstance(site, ModuleCall):
                self._pass_copies()
                self._time += 1

    def _read_call(self, call: Call) -> None:
        if call.implicit:
            return
        if call.op.name != "contiguous":
            self._pass_copies()
        if (known := self._next()) and known.op.name == call.op.name:
            for new, old in zip(call.results, known.results, strict=False):
                self._values[new] = [old]
            self._time += 1
        elif call.op.name == "contiguous":
            self._values[call.results[0]] = self._values[call.operands[0]]
        else:
            raise Rejected(f"when it is retraced, it calls {call.op.name} in another place")

    def _next(self) -> Call | None:
        known = self.nodes[self._time : self._time + 1]
        return known[0] if known and isinstance(known[0], Call) else None

    def _pass_copies(self, made_by: ast.AST | None = None) -> None:
        """Skips `contiguous` calls that only the original trace recorded, for its strides."""
        while (known := self._next()) and known.op.name == "contiguous":
            if made_by is not None and made_by is not self.written_at(known):
                return
            for alike in self._values.values():
                alike += known.results if known.operands[0] in alike else ()
            self._time += 1

    def written_at(self, call: Call | Region) -> ast.AST | None:
        if not call.spans:
            return None
        span = call.spans[0]
        return self.method.node_at(span.line, span.column, span.end_line, span.end_column)

    def node_of(self, call: Call | Region) -> ast.AST:
        """The expression or statement of the forward that makes a call, perhaps in a helper."""
        node = self.written_at(call)
        if not node or call not in self.times:
            raise Rejected("a call that needs an edit is not written in its forward")
        return node


def operands_of(node: ast.AST | None) -> Iterator[ast.expr]:
    """The operands of a call or operator, in order, looking into tuples, lists and slices."""
    parts = list(ast.iter_child_nodes(node)) if node else []
    if isinstance(node, ast.Call):
        parts[:1] = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    for part in parts:
        if isinstance(part, _GROUPING):
            yield from operands_of(part)
        elif isinstance(part, ast.expr):
            yield part


class _Instrumenter(ast.NodeTransformer):
    """Copies a function, passing each expression and assigned variable to `observe_value`."""

    def __init__(self, function: Any) -> None:
        self.watched: list[tuple[ast.AST, str]] = []
        self.tree = copy.deepcopy(function)
        self._originals = dict(zip(ast.walk(self.tree), ast.walk(function), strict=True))
        names = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        self.tree.body = [*self._after(function, names), *self._block(self.tree.body)]

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(statements, [])).body  # type: ignore[attr-defined]

    def _call(self, expression: Any, node: ast.AST, variable: str = "") -> ast.expr:
        self.watched.append((node, variable))
        arguments = [expression, ast.Constant(len(self.watched) - 1)]
        return ast.Call(ast.Name("observe_value", ast.Load()), arguments, [])

    def _after(self, statement: ast.AST, names: list[str]) -> list[ast.stmt]:
        return [ast.Expr(self._call(ast.Name(x, ast.Load()), statement, x)) for x in names]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern | ast.JoinedStr):
            return node
        original = self._originals[node] if isinstance(node, ast.expr | ast.stmt) else node
        self.generic_visit(node)
        if isinstance(original, ast.Assign | ast.AugAssign | ast.AnnAssign) and original.value:
            targets = getattr(original, "targets", None) or [original.target]  # type: ignore[union-attr]
            return [node, *self._after(original, [x for t in targets for x in _assigned(t)])]
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        is_size = isinstance(node, ast.Constant) and type(node.value) is int
        is_watched = is_size or isinstance(node, (*_WATCHED, ast.IfExp, ast.ListComp))
        return self._call(node, original) if is_read and is_watched else node


def _assigned(target: ast.AST) -> list[str]:
    if isinstance(target, ast.Name):
        return [target.id]
    if isinstance(target, ast.Subscript | ast.Starred):
        return _assigned(target.value)
    return [name for each in getattr(target, "elts", ()) for name in _assigned(each)]
