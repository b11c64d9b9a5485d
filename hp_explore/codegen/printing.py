"""Steps of the per-rank program as statements, one by one."""

import ast
import contextlib
import functools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from hp_explore.codegen.arguments import local_sizes
from hp_explore.codegen.containers import entries, path_text, values_in
from hp_explore.codegen.frames import Frame, Item, uses
from hp_explore.codegen.listing import Line
from hp_explore.codegen.moves import group_text, layouts_note, spell_move
from hp_explore.codegen.namespace import Namespace
from hp_explore.codegen.source_index import source_of
from hp_explore.codegen.spelling import (
    Code,
    Unprintable,
    as_tuple,
    attribute_text,
    call_text,
    commented,
    identifier,
    in_comment,
    index_text,
    is_method,
    is_name,
    keywords,
    literal,
    quoted,
    unused,
)
from hp_explore.graph.arguments import READS_MEMORY
from hp_explore.graph.program import Call, Operand, Region, Span, Value
from hp_explore.graph.spans import place
from hp_explore.inference.steps import Block, Compute, Control, Enter, Leave, Local, Move, Step
from hp_explore.layout.split import axes_of

_NEVER = 1 << 62
_BUILT_IN = {"__bool__": bool, "__int__": int, "__float__": float}


def stream_of(step: Compute) -> str:
    """The axes whose positions draw their own random numbers; "" if all ranks draw the same."""
    return group_text([axis for axis in step.split if axis.size > 1]) if step.call.op.random else ""


def is_adapted(step: Compute) -> bool:
    op, local = step.call.op, step.local
    same = local.fn is op.fn and local.args == op.args and local.kwargs == op.kwargs
    return step.part_of is not None or not same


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


class Printer:
    """Writes `items` into `lines`. A variable is used again once its value is no longer needed."""

    def __init__(
        self, frame: Frame, namespace: Namespace, items: Sequence[Item], kept: Iterable[Local]
    ) -> None:
        self.frame, self.namespace, self.items = frame, namespace, items
        self.lines: list[Line] = []
        self.names: dict[Local, str] = {}
        self.owner = "self"
        self._parameters: set[str] = set()
        self._busy_until: dict[str, int] = {}
        self._indent, self._now, self._source_line = 1, 0, ""
        self._last_assignment: tuple[int, str, str, str, Item] | None = None
        self._last_use = {local: index for index, item in enumerate(items) for local in uses(item)}
        self._last_use.update(dict.fromkeys(kept, _NEVER))

    def reserve(self, name: str, local: Local | None = None) -> None:
        """Take `name` for a parameter: for as long as `local` is needed, or for good."""
        self._busy_until[name] = self._last_use.get(local, 0) if local else _NEVER
        self._parameters.add(name)

    def refer(self, value: Any) -> str:
        text = self.namespace.refer(value)
        hidden = text.startswith("F.") and "F" in self._parameters
        return f"torch.nn.functional{text[1:]}" if hidden else text

    def name(self, local: Local) -> str:
        if local not in self.names:
            path = self.frame.attribute(local.value)
            if path is None:
                return f"CONSTANTS[{quoted(local.value.name)}]"
            return attribute_text(self.owner, self.frame.module, path)
        return self.names[local]

    def variable(self, hint: str, until: int) -> str:
        # In a branch or loop, what is needed when is not followed.
        now = self._now if self._indent == 1 else -1
        busy = {name for name, last in self._busy_until.items() if last > now}
        own = is_name(hint) and hint != "_" and hint in self._busy_until and hint not in busy
        name = hint if own else unused(identifier(hint), busy, self.namespace)
        self._busy_until[name] = max(until, now + 1) if self._indent == 1 else _NEVER
        return name

    def define(self, local: Local, hint: str) -> str:
        if local not in self._last_use and self._indent == 1:
            return "_"
        self.names[local] = self.variable(hint, self._last_use.get(local, 0))
        return self.names[local]

    def emit(self, text: str, item: Item | None = None, comment: str = "", mark: str = "") -> None:
        calls: tuple[Call | Region, ...] = ()
        steps: tuple[Step, ...] = ()
        if isinstance(item, Frame):
            calls = (item.region,)
        elif isinstance(item, Move):
            steps, mark = (item,), "added"
        elif isinstance(item, Compute | Control):
            calls, steps = (getattr(item, "part_of", None) or item.call,), (item,)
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

    def spell(self, value: Any, operands: Sequence[str] = ()) -> str:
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

    def print_all(self) -> None:
        for self._now, item in enumerate(self.items):  # noqa: B020
            self._print(item)
        self._now = len(self.items)

    def _print(self, item: Item | Step) -> None:
        if isinstance(item, Move):
            self._move(item)
        elif isinstance(item, Compute):
            self._compute(item)
        elif isinstance(item, Control):
            self._control(item)
        elif isinstance(item, Frame):
            self._module(item)
        else:
            assert isinstance(item, Enter | Leave), "stages are printed one at a time"

    def _hints(self, spans: Sequence[Span], count: int, otherwise: str) -> list[str]:
        """Quote the line of source, and give the names that it has for `count` results."""
        text, names = _written_at(spans[-1]) if spans else ("", ())
        if text and text != self._source_line:
            self.emit(f"# {text}")
        self._source_line = text
        names = names if len(names) == count else ("",) * count
        return [name if name.strip("_") else otherwise for name in names]

    def _move(self, step: Move) -> None:
        operand = self.name(step.source)
        wrapping = spell_move(step, self.name(step.offsets) if step.offsets else "")
        if wrapping is None:
            self.names[step.target] = operand
            for name in self._busy_until.keys() & {operand}:
                self._busy_until[name] = max(
                    self._busy_until[name], self._last_use.get(step.target, 0)
                )
            return
        hint = operand if is_name(operand) else step.source.value.name.rpartition(".")[2]
        target = self.define(step.target, hint)
        self.assign(target, wrapping.on(operand), step, layouts_note(step))

    def _compute(self, step: Compute) -> None:
        call = step.call
        is_lone = not call.spans and len(step.results) == 1
        hints = self._hints(call.spans, len(step.results), "out" if is_lone else call.op.name)
        operands = [self.name(local) for local in step.operands]
        if not step.results:
            observed = self.spell(call.observed)
            text = self._call(step, operands)
            self.emit(f"same_as_traced({text}, {observed}, {self._where(call)})", step)
            return
        before = self._now
        self._now -= bool(call.op.mutates)  # A copy may not take the name of another operand.
        targets = [
            self.define(local, hint) for local, hint in zip(step.results, hints, strict=True)
        ]
        self._now = before
        if not step.idle:
            self._work(step, operands, targets)
            for local, target in zip(step.results, targets, strict=True):
                if call.op.shapes_depend_on_data and target != "_":
                    shape = self.spell(tuple(local_sizes(local)))
                    self.emit(f"same_shape({target}, {shape}, {self._where(call)})", step)
            return
        with self.under(f"if {' or '.join(f'{self.spell(e)} == 0' for e in step.idle)}:", step):
            self._idle(step, operands, targets)
        with self.under("else:", step):
            self._work(step, operands, targets)

    def _where(self, call: Call) -> str:
        return quoted(place("", call.spans))

    def _idle(self, step: Compute, operands: list[str], targets: list[str]) -> None:
        empty = [axis for each in step.idle for axis in axes_of(each.split)]
        results = []
        for local in step.results:
            pending = [op for axis, op in local.layout.pending if any(map(axis.overlaps, empty))]
            dtype = local.value.type.dtype
            fill = f"neutral({quoted(pending[0])}, {dtype})" if pending else "0"
            shape = self.spell(tuple(local_sizes(local)))
            results.append(as_tuple([shape, str(dtype), fill, str(local.grad is not None)]))
        needed = [name for name, local in zip(operands, step.operands, strict=True) if local.grad]
        given = ", ".join([f"[{', '.join(results)}]", *needed])
        self.emit(f"{as_tuple(targets)} = no_work({given})", step)

    def _work(self, step: Compute, operands: list[str], targets: list[str]) -> None:
        op = step.call.op
        tracked = any(operand.requires_grad for operand in op.operands)
        untracked = self.under("with torch.no_grad():", step)
        with untracked if tracked and not op.grad_enabled else contextlib.nullcontext():
            returned = [leaf for _, leaf in entries(op.returned) or [(0, op.returned)]]
            count = _slots(op.returned)
            operands = [f"{x}.clone()" if i in op.mutates else x for i, x in enumerate(operands)]
            # The written copies that the call does not return come last among its results.
            silent = op.mutates[len(op.mutates) - (len(targets) - count) :]
            for index, target in zip(silent, targets[count:], strict=True):
                self.emit(f"{target} = {operands[index]}", step)
                operands[index] = target
            note = ", ".join(str(local.layout) for local in step.results[:3])
            if op.fn is step.local.fn is torch.Tensor.__setitem__:
                _, index, value = step.local.args
                place_ = index_text(index, lambda item: self.spell(item, operands))
                self.emit(f"{operands[0]}[{place_}] = {self.spell(value, operands)}", step, note)
            elif not count:
                self.emit(self._call(step, operands), step, note)
            elif isinstance(op.returned, Operand):
                self.assign(targets[0], self._call(step, operands), step, note)
            elif step.local.fn is op.fn and all(isinstance(x, Operand) for x in returned):
                self.assign(_unpacked(targets[:count]), self._call(step, operands), step, note)
            else:
                text = f"tensors_in({self._call(step, operands)})"
                self.assign(_unpacked(targets[:count]), text, step, note)

    def _call(self, step: Compute, operands: list[str]) -> str:
        op, fn, args = step.call.op, step.local.fn, step.local.args
        operands = list(operands)
        # A shard's strides need not be those of the traced tensor.
        if op.name in READS_MEMORY or op.name == "view_as_complex":
            operands[0] += ".clone(memory_format=torch.contiguous_format)"
        elif fn is op.fn and op.name in ("view", "view_as", "_unsafe_view"):
            keeps_dtype = op.operands[0].dtype == op.results[0].dtype
            if (
                is_method(fn)
                and keeps_dtype
                and not step.local.kwargs
                and torch.dtype not in map(type, args)
            ):
                fn = getattr(torch.Tensor, op.name.replace("view", "reshape"))
            else:
                operands[0] += ".contiguous()"
        if fn is torch.Tensor.reshape and self.frame.module is not None and not step.local.kwargs:
            args = (args[0], *_open_sizes(step, operands[0]))
        if builtin := _BUILT_IN.get(getattr(fn, "__name__", "")):
            return f"{builtin.__name__}({operands[0]})"
        axes = stream_of(step)
        return call_text(
            fn,
            args,
            {name: value for name, value in step.local.kwargs.items() if name != "_stacklevel"},
            lambda value: self.spell(value, operands),
            self.refer,
            (lambda function: f"own_stream({quoted(axes)}, {function})") if axes else None,
        )

    def _module(self, child: Frame) -> None:
        region, refer = child.region, self.refer

        def spell(argument: Any) -> str:
            def leaf(item: Any) -> str | None:
                return self.name(child.arguments[item]) if isinstance(item, Value) else None

            return literal(argument, refer, leaf)

        path = self.frame.path_of(child) or ""
        given = [
            *map(spell, region.args),
            *keywords({k: spell(v) for k, v in region.kwargs.items()}),
        ]
        text = f"{attribute_text(self.owner, self.frame.module, path)}({', '.join(given)})"
        passed = set(child.arguments.values())
        made = {
            child.results[value]: at
            for at, value in reversed(values_in(region.result))
            if child.results[value] not in passed and child.results[value] in self._last_use
        }
        flat = type(region.result) is tuple and all(len(at) == 1 for at in made.values())
        hints = self._hints(region.spans, len(region.result) if flat else 1, path.split(".")[-1])
        note = ", ".join(str(local.layout) for local in list(made)[:2])
        if not made:
            self.emit(text, child)
        elif flat:
            by_index = {at[0]: local for local, at in made.items()}
            names = [
                self.define(by_index[i], h) if i in by_index else "_" for i, h in enumerate(hints)
            ]
            self.assign(_unpacked(names), text, child, note)
        else:
            until = max(self._last_use[local] for local in made)
            name = self.variable(hints[0], until if isinstance(region.result, Value) else _NEVER)
            self.names.update({local: name + path_text(at, refer) for local, at in made.items()})
            self.assign(name, text, child, note)

    def _control(self, step: Control) -> None:
        self._hints(step.call.spans, 0, "")
        operands = [self.name(local) for local in step.operands]
        hint = "chosen" if step.call.op.name == "cond" else "carried"
        self._now -= 1
        results = [self.variable(hint, _NEVER) for _ in step.results]
        self._now += 1
        self.names.update(zip(step.results, results, strict=True))
        first, second = step.blocks
        if step.call.op.name == "cond":
            for header, block in ((f"if {operands[0]}:", first), ("else:", second)):
                with self.under(header, step):
                    self._hand_over(results, self._block(block, operands[1:]), step)
            return
        self._hand_over(results, operands, step)
        with self.under("while True:", step):
            with self.under(f"if not {self._block(first, results)[0]}:", step):
                self.emit("break", step)
            self._hand_over(results, self._block(second, results), step)

    def _block(self, block: Block, arguments: list[str]) -> list[str]:
        self.names.update(zip(block.arguments, arguments, strict=True))
        for step in block.steps:
            self._print(step)
        return [self.name(local) for local in block.results]

    def _hand_over(self, targets: list[str], values: list[str], step: Control) -> None:
        self.emit(f"{', '.join(targets)} = {', '.join(values)}" if targets else "pass", step)


def _open_sizes(step: Compute, operand: str) -> list[Any]:
    """The sizes of a reshape, with those left open that follow from the batch and the sequence."""
    _, *sizes = step.local.args
    sizes = list(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if not sizes or not all(type(size) is int and size for size in sizes):
        return list(step.local.args[1:])
    before, kept = local_sizes(step.operands[0]), 0
    while kept < min(len(before), len(sizes) - 1) and before[kept] == sizes[kept]:
        kept += 1
    if kept:
        return [Code(f"*{operand}.shape[:{kept}]"), *sizes[kept:]]
    return sizes if -1 in sizes else [-1, *sizes[1:]]


def _slots(returned: Any) -> int:
    if isinstance(returned, Operand):
        return 1
    return sum(_slots(item) for _, item in entries(returned) or ())


def _unpacked(targets: Sequence[str]) -> str:
    return ", ".join(targets) if len(targets) > 1 else as_tuple(targets)
