"""Prints each step of the per-rank program as statements."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, assert_never

import torch

from hp_explore.codegen.emit.expressions import (
    as_tuple,
    attribute_text,
    index_text,
    is_name,
    keywords,
    literal,
    quoted,
)
from hp_explore.codegen.emit.reshard_calls import layouts_note, reshard_text
from hp_explore.codegen.modules.containers import entries, leaves, path_text, values_in
from hp_explore.codegen.modules.module_call import Item, ModuleCall
from hp_explore.codegen.modules.signature import local_sizes
from hp_explore.codegen.printer.body import NEVER, FunctionBody
from hp_explore.codegen.printer.local_calls import local_call_text
from hp_explore.graph.mask_shortcuts import holds_for_any_values
from hp_explore.graph.program import Call, Operand, Value
from hp_explore.graph.spans import place
from hp_explore.inference.steps import Block, Compute, Control, Enter, Leave, Reshard, Send, Step
from hp_explore.layout.split import axes_of


class Printer(FunctionBody):
    def print_all(self) -> None:
        for self._now, item in enumerate(self.items):  # noqa: B020
            self._print(item)
        self._now = len(self.items)

    def _print(self, item: Item | Step) -> None:
        if isinstance(item, Reshard):
            self._reshard(item)
        elif isinstance(item, Compute):
            self._compute(item)
        elif isinstance(item, Control):
            self._control(item)
            self._anchor(item)
        elif isinstance(item, ModuleCall):
            self._module(item)
        elif isinstance(item, Send):
            raise AssertionError("stages are printed one at a time")
        elif not isinstance(item, Enter | Leave):
            assert_never(item)

    def _reshard(self, step: Reshard) -> None:
        operand = self.name(step.source)
        wrapping = reshard_text(step, self.name(step.offsets) if step.offsets else "")
        if wrapping is None:
            self.names[step.target] = operand
            if (until := self._busy_until.get(operand)) is not None:
                self._busy_until[operand] = max(until, self._last_use.get(step.target, 0))
            return
        hint = operand if is_name(operand) else step.source.value.name.rpartition(".")[2]
        target = self.define(step.target, hint)
        self.assign(target, wrapping.on(operand), step, layouts_note(step))

    def _compute(self, step: Compute) -> None:
        call = step.call
        is_lone = not call.spans and len(step.results) == 1
        hints = self._hints(call.spans, len(step.results), "out" if is_lone else call.op.name)
        operands = [self.name(local) for local in step.operands]
        if not step.results and holds_for_any_values(call):
            self.emit("# What follows is right whatever that gives.", step)
            return
        if not step.results:
            observed = self.to_text(call.observed)
            text = self._call(step, operands)
            self.emit(f"same_as_traced({text}, {observed}, {self._where(call)})", step)
            return
        before = self._now
        self._now -= bool(call.op.mutates)  # A copy may not take the name of another operand.
        targets = list(map(self.define, step.results, hints))
        self._now = before
        if not step.idle:
            self._work(step, operands, targets)
            for local, target in zip(step.results, targets, strict=True):
                if call.op.shapes_depend_on_data and target != "_":
                    shape = self.to_text(tuple(local_sizes(local)))
                    self.emit(f"same_shape({target}, {shape}, {self._where(call)})", step)
            return
        with self.under(f"if {' or '.join(f'{self.to_text(e)} == 0' for e in step.idle)}:", step):
            self._idle(step, operands, targets)
        with self.under("else:", step):
            self._work(step, operands, targets)

    def _where(self, call: Call) -> str:
        return quoted(place("", call.spans))

    def _idle(self, step: Compute, operands: list[str], targets: list[str]) -> None:
        empty = [axis for each in step.idle for axis in axes_of(each.split)]
        results = []
        for local in step.results:
            partial = [op for axis, op in local.layout.partials if any(map(axis.overlaps, empty))]
            dtype = local.value.type.dtype
            fill = f"neutral({quoted(partial[0])}, {dtype})" if partial else "0"
            shape = self.to_text(tuple(local_sizes(local)))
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
            count = sum(isinstance(leaf, Operand) for _, leaf in leaves(op.returned))
            operands = [f"{x}.clone()" if i in op.mutates else x for i, x in enumerate(operands)]
            # The written copies that the call does not return come last among its results.
            silent = op.mutates[len(op.mutates) - (len(targets) - count) :]
            for index, target in zip(silent, targets[count:], strict=True):
                self.emit(f"{target} = {operands[index]}", step)
                operands[index] = target
            note = ", ".join(str(local.layout) for local in step.results[:3])
            if op.fn is step.local.fn is torch.Tensor.__setitem__:
                _, index, value = step.local.args
                place_ = index_text(index, lambda item: self.to_text(item, operands))
                self.emit(f"{operands[0]}[{place_}] = {self.to_text(value, operands)}", step, note)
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
        in_module = self.module_call.module is not None
        return local_call_text(step, operands, self.to_text, self.refer, open_sizes=in_module)

    def _module(self, child: ModuleCall) -> None:
        region, refer = child.region, self.refer

        def leaf(item: Any) -> str | None:
            return self.name(child.arguments[item]) if isinstance(item, Value) else None

        to_text = functools.partial(literal, refer=refer, leaf=leaf)
        path = self.module_call.path_of(child) or ""
        named = keywords({key: to_text(value) for key, value in region.kwargs.items()})
        given = [*map(to_text, region.args), *named]
        text = f"{attribute_text(self.owner, self.module_call.module, path)}({', '.join(given)})"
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
            hinted = enumerate(hints)
            names = [self.define(by_index[i], h) if i in by_index else "_" for i, h in hinted]
            self.assign(_unpacked(names), text, child, note)
        else:
            until = max(self._last_use[local] for local in made)
            name = self.variable(hints[0], until if isinstance(region.result, Value) else NEVER)
            self.names.update({local: name + path_text(at, refer) for local, at in made.items()})
            self.assign(name, text, child, note)

    def _control(self, step: Control) -> None:
        self._hints(step.call.spans, 0, "")
        operands = [self.name(local) for local in step.operands]
        hint = "chosen" if step.call.op.name == "cond" else "carried"
        self._now -= 1
        results = [self.variable(hint, NEVER) for _ in step.results]
        self._now += 1
        self.names.update(zip(step.results, results, strict=True))
        first, second = step.blocks
        if step.call.op.name == "cond":
            for header, block in ((f"if {operands[0]}:", first), ("else:", second)):
                with self.under(header, step):
                    self._assign_all(results, self._block(block, operands[1:]), step)
            return
        self._assign_all(results, operands, step)
        with self.under("while True:", step):
            with self.under(f"if not {self._block(first, results)[0]}:", step):
                self.emit("break", step)
            self._assign_all(results, self._block(second, results), step)

    def _anchor(self, step: Control) -> None:
        """Keeps what an untaken branch reads in the autograd graph: other stages wait for it."""
        anchors = ", ".join(dict.fromkeys(self.name(local) for local in step.reads if local.grad))
        if step.stage is not None and anchors:
            for name in (self.name(local) for local in step.results if local.grad):
                self.emit(f"{name} = Anchored.apply({name}, {anchors})", step)

    def _block(self, block: Block, arguments: list[str]) -> list[str]:
        self.names.update(zip(block.arguments, arguments, strict=True))
        for step in block.steps:
            self._print(step)
        return [self.name(local) for local in block.results]

    def _assign_all(self, targets: list[str], values: list[str], step: Control) -> None:
        self.emit(f"{', '.join(targets)} = {', '.join(values)}" if targets else "pass", step)


def _unpacked(targets: Sequence[str]) -> str:
    return ", ".join(targets) if len(targets) > 1 else as_tuple(targets)
