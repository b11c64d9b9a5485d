"""The per-rank program as text, one line a step: what `str` gives for it, and for a step."""

from collections.abc import Sequence
from typing import Any

from hp_explore.graph.program import Operand, Placeholder
from hp_explore.graph.pytree import substitute
from hp_explore.graph.wording import module_words
from hp_explore.inference.steps import (
    BaseStep,
    Compute,
    Control,
    Enter,
    Exchange,
    Leave,
    RankProgram,
    Reshard,
    Send,
    ShardedValue,
    Source,
    Step,
)
from hp_explore.layout import Route
from hp_explore.layout.split import split_text
from hp_explore.rules.per_rank import Extent, Pieces, Positions

_INDENT = "  "


def program_text(ranks: RankProgram) -> str:
    printer = _Printer()
    lines = [
        f"{ranks.program.name} on {ranks.mesh}",
        *map(printer.source, ranks.sources.values()),
        *printer.steps(ranks.steps[1:-1]),  # Without the root's own Enter and Leave.
        *(f"update {value.name} = {printer.read([last])}" for value, last in ranks.updates.items()),
        f"return {printer.read(ranks.outputs)}".strip(),
    ]
    return f"\n{_INDENT}".join(lines)


def step_text(step: BaseStep) -> str:
    return "\n".join(_Printer().step(step))


class _Printer:
    """A source keeps its name, and the values that steps make are numbered: `%0`, `%1`."""

    def __init__(self) -> None:
        self.names: dict[ShardedValue, str] = {}
        self.count = 0

    def read(self, values: Sequence[ShardedValue]) -> str:
        """Their names. A value that no printed step made is shown by its type and layout."""
        return ", ".join(self.names.get(each) or _type(each) for each in values)

    def define(self, values: Sequence[ShardedValue]) -> str:
        for each in values:
            self.names[each], self.count = f"%{self.count}", self.count + 1
        return ", ".join(f"{self.names[each]}: {_type(each)}" for each in values)

    def source(self, source: Source) -> str:
        local = source.local
        self.names[local] = local.value.name
        notes = _gradients([local])
        if source.reduction:
            notes.append(f"to {source.reduced} by {_route(source.reduction)}")
        if source.cut or source.to_optimizer or source.uncut:
            notes.append(f"updated as {source.optimizer}, then {_route(source.uncut)}")
        if source.stages:
            notes.append(f"in stage {' and '.join(map(str, source.stages))}")
        return _noted(f"{local.value.kind} {local.value.name}: {_type(local)}", notes)

    def steps(self, steps: Sequence[Step]) -> list[str]:
        lines, depth = [], 0
        for step in steps:
            if isinstance(step, Leave):
                depth -= 1
            else:
                lines += [_INDENT * depth + line for line in self.step(step)]
                depth += isinstance(step, Enter)
        return lines

    def step(self, step: BaseStep) -> list[str]:
        notes, blocks = _gradients(step.makes), []
        if isinstance(step, Enter | Leave):
            module = module_words(step.region.name)
            return [f"{module}:" if isinstance(step, Enter) else f"end of {module}"]
        if isinstance(step, Compute):
            action = self._call(step)
            if isinstance(step, Exchange):
                axes = ", ".join(map(str, step.communication.axes))
                action += f" by {step.implementation.name}({axes})"
        elif isinstance(step, Reshard):
            action = f"reshard({self.read(step.reads)}) by {_route(step.forward)}"
            notes += [f"back by {_route(step.backward)}"] if step.backward else []
            notes += ["gathered again in backward"] if step.regather else []
        elif isinstance(step, Send):
            action = f"send({self.read(step.reads)}) to stage {step.target.stage}"
        elif isinstance(step, Control):
            action = f"{step.call.op.name}({self.read(step.operands)})"
            for block in step.blocks:
                blocks.append(f"block({self.define(block.arguments)}):")
                body = [*self.steps(block.steps), f"yield {self.read(block.results)}"]
                blocks += [_INDENT + line for line in body]
        else:  # A kind that exists only between two passes, or a target's own.
            action = f"{type(step).__name__}({self.read(step.reads)})"
        line = f"{self.define(step.makes)} = {action}" if step.makes else f"guard {action}"
        return [_noted(line, notes), *(_INDENT + each for each in blocks)]

    def _call(self, step: Compute) -> str:
        def shown(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                return _Verbatim(self.read([step.operands[leaf.index]]))
            if isinstance(leaf, Extent | Positions):
                what = "size" if isinstance(leaf, Extent) else "indices"
                return _Verbatim(f"local_{what}({leaf.size}, {split_text(leaf.split)})")
            if isinstance(leaf, Pieces):
                return _Verbatim(f"local_pieces({split_text(leaf.split)})")
            if leaf is Placeholder.DEVICE:
                return _Verbatim("device")
            return _Verbatim(name_of(leaf)) if callable(leaf) else leaf

        def name_of(fn: Any) -> str:
            op = step.call.op
            return op.name if fn is op.fn else getattr(fn, "__name__", type(fn).__name__)

        args, kwargs = substitute((step.local.args, dict(step.local.kwargs)), shown)
        arguments = [*map(repr, args), *(f"{name}={each!r}" for name, each in kwargs.items())]
        return f"{name_of(step.local.fn)}({', '.join(arguments)})"


class _Verbatim(str):
    __repr__ = str.__str__


def _type(local: ShardedValue) -> str:
    return f"{local.value.type.text} {local.layout}"


def _gradients(values: Sequence[ShardedValue]) -> list[str]:
    return [f"grad {each.grad}" for each in values if each.grad]


def _route(hops: Route) -> str:
    kinds = ("make_partial" if hop.kind == "pend" else hop.kind for hop in hops)
    axes = (", ".join(map(str, hop.axes)) for hop in hops)
    return " then ".join(map("{}({})".format, kinds, axes)) or "nothing"


def _noted(line: str, notes: list[str]) -> str:
    return f"{line}  # {', '.join(notes)}" if notes else line
