"""A module's original source for the preview, with the calls that were traced on each line."""

import linecache
from collections import defaultdict
from typing import Any

from hp_explore.capture.record import is_operator
from hp_explore.codegen.emit.expressions import Unprintable, call_text, literal, wrapped
from hp_explore.codegen.emit.listing import Line
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.modules.containers import path_text, values_in
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.modules.signature import signature_of
from hp_explore.codegen.printer.function import header
from hp_explore.codegen.source_index import Method, code_of, method_of
from hp_explore.graph.program import Call, Region, Value


def calls_by_line(region: Region, function: Any) -> dict[int, tuple[Call | Region, ...]]:
    found: dict[int, list[Call | Region]] = defaultdict(list)
    code = code_of(function)
    for node in region.nodes:
        if code and node.spans and node.spans[0].file == code.co_filename:
            found[node.spans[0].line].append(node)
    return {line: tuple(nodes) for line, nodes in found.items()}


def dedented(line: str, method: Method) -> str:
    """A line of a method without the method's indentation, and with spaces for tabs."""
    first = method.source.lines[method.node.lineno - 1]
    line = line.removeprefix(first[: len(first) - len(first.lstrip())])
    text = line.lstrip()
    return (line[: len(line) - len(text)].replace("\t", "    ") + text).rstrip()


def original_lines(call: ModuleCall) -> list[Line]:
    function = call.forward
    if is_operator(call.region.callee):
        return _operator_call(call)
    by_line = calls_by_line(call.region, function)
    if method := method_of(function):
        numbers = range(method.first_line, method.last_line + 1)
        texts = [dedented(method.source.lines[number - 1], method) for number in numbers]
    else:  # A lambda, perhaps.
        file = getattr(code_of(function), "co_filename", "")
        numbers = range(min(by_line, default=0), max(by_line, default=-1) + 1)
        texts = [linecache.getline(file, number).strip() for number in numbers]
    if not any(texts):
        return [Line("# Its source cannot be found.", calls=tuple(call.region.nodes))]
    return [Line(text, calls=by_line.get(n, ())) for n, text in zip(numbers, texts, strict=True)]


def _operator_call(call: ModuleCall) -> list[Line]:
    """A function that calls the traced operator, which has no Python source of its own."""
    region, signature, refer = call.region, signature_of(call), Namespace().refer
    names = {
        value: name + path_text(path, refer)
        for name, given in signature.given.items()
        for path, value in values_in(given)
    }

    def to_text(argument: Any) -> str:
        try:
            return literal(argument, refer, lambda x: names[x] if isinstance(x, Value) else None)
        except Unprintable:
            return refer(argument)

    text = call_text(region.callee, region.args, region.kwargs, to_text, refer)
    body = [Line(line, calls=tuple(region.nodes)) for line in wrapped(f"    return {text}")]
    return [*header("forward", signature.text(refer)), *body]
