"""Prints a complete forward from the steps of a module call."""

from collections.abc import Iterable, Sequence
from typing import Any

from hp_explore.codegen.emit.expressions import literal, quoted, unused, wrapped
from hp_explore.codegen.emit.listing import Line
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.modules.containers import entries, is_plain, path_text, values_in
from hp_explore.codegen.modules.module_call import Item, ModuleCall, needed_items
from hp_explore.codegen.modules.signature import ForwardSignature, signature_of
from hp_explore.codegen.printer.statements import Printer
from hp_explore.errors import PlanError
from hp_explore.graph.program import Value
from hp_explore.graph.wording import value_words
from hp_explore.inference.steps import ShardedValue


def print_forward(
    call: ModuleCall,
    items: Sequence[Item],
    updates: dict[Value, ShardedValue],
    namespace: Namespace,
) -> list[Line]:
    """The lines of a printed forward. `items` and `updates` include inlined submodules'."""
    signature = signature_of(call)
    printer = start_function(call, signature, items, [*call.kept, *updates.values()], namespace)
    printer.print_all()
    write_back(printer, updates)
    return_result(printer)
    return [*header("forward", signature.text(printer.refer, *printer.receiver)), *printer.lines]


def header(name: str, parameters: str) -> list[Line]:
    return [Line(text) for text in wrapped(f"def {name}({parameters}):")]


def start_function(
    call: ModuleCall,
    signature: ForwardSignature,
    items: Sequence[Item],
    kept: Iterable[ShardedValue],
    namespace: Namespace,
) -> Printer:
    """A printer in which the call's arguments are bound to the signature's parameters."""
    kept = [*kept, *(local for value, local in call.arguments.items() if value in call.updates)]
    printer = Printer(call, namespace, needed_items(items, kept), kept)
    printer.owner = unused("self", [parameter.name for parameter in signature.parameters])
    printer.reserve(printer.owner)
    for parameter in signature.parameters:
        held = values_in(signature.given.get(parameter.name))
        for path, value in held:
            text = parameter.name + path_text(path, printer.refer)
            printer.names.setdefault(call.arguments[value], text)
        is_lone = [path for path, _ in held] == [()]
        printer.reserve(parameter.name, call.arguments[held[0][1]] if is_lone else None)
    _refuse_unreachable(call.arguments, signature.given, "input")
    return printer


def _refuse_unreachable(values: Iterable[Value], tree: Any, kind: str) -> None:
    reached = {value for _, value in values_in(tree)}
    if lost := next((value for value in values if value not in reached), None):
        raise PlanError(
            f"Cannot write code for {value_words(lost)}, an {kind} in a container of a kind "
            "that generated code cannot open. Use tuples, lists, dicts or dataclasses."
        )


def write_back(printer: Printer, updates: dict[Value, ShardedValue]) -> None:
    call = printer.module_call
    for source, last in updates.items():
        target = printer.name(call.arguments.get(source) or ShardedValue(source, last.layout))
        is_own = source.kind == "buffer" and call.attribute(source) and not source.other_names
        if is_own and not target.endswith(")"):  # Backward may still need the old tensor.
            printer.emit(f"{target} = {printer.name(last)}.detach()")
        else:
            printer.emit(f"write_back({target}, {printer.name(last)})")


def return_result(printer: Printer) -> None:
    call = printer.module_call
    _refuse_unreachable(call.results, call.result, "output")

    def leaf(item: Any) -> str | None:
        if isinstance(item, Value):
            return printer.name(call.results[item])
        if entries(item) is None and not is_plain(item):
            return f"NotComputed({quoted(type(item).__name__)})"
        return None

    printer.finish(literal(call.result, printer.refer, leaf))
