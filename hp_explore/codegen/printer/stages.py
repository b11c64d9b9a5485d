"""Prints a pipeline plan: a function for each stage, and a forward that runs this rank's."""

from collections.abc import Sequence

from hp_explore.codegen.emit.expressions import as_tuple, identifier, literal, quoted, unused
from hp_explore.codegen.emit.listing import Line
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.emit.reshard_calls import ReshardText, resharded
from hp_explore.codegen.modules.containers import values_in
from hp_explore.codegen.modules.module_call import Item, ModuleCall
from hp_explore.codegen.modules.signature import (
    ForwardSignature,
    like,
    local_sizes,
    pattern,
    signature_of,
)
from hp_explore.codegen.printer.function import (
    header,
    return_result,
    start_function,
    write_back,
)
from hp_explore.codegen.printer.statements import Printer
from hp_explore.graph.program import Value
from hp_explore.inference.steps import RankProgram, Send, ShardedValue

_GAP = [Line(""), Line("")]


def print_stages(
    ranks: RankProgram,
    root: ModuleCall,
    items: Sequence[Item],
    written: dict[Value, ShardedValue],
    namespace: Namespace,
) -> list[Line]:
    count = ranks.last_stages[0] + 1
    sends = [item for item in items if isinstance(item, Send)]
    borders = [[send for send in sends if send.source.stage == s] for s in range(count - 1)]
    signature = signature_of(root)
    inputs = [name for name, given in signature.given.items() if values_in(given)]
    lines = _forward(ranks, root, signature, inputs, borders, namespace)
    for stage, own in enumerate(_by_stage(items, count)):
        received = borders[stage - 1] if stage else []
        sent = borders[stage] if stage < count - 1 else None
        updates = {v: last for v, last in written.items() if (last.stage or 0) == stage}
        kept = list(root.results.values()) if sent is None else [send.source for send in sent]
        printer = start_function(root, signature, own, [*kept, *updates.values()], namespace)
        inbox = unused("received", signature.given)
        printer.reserve(inbox)
        if received:
            names = [printer.define(send.target, _hint(send)) for send in received]
            _emit_sends(printer, f"{as_tuple(names)} = {inbox}", received)
        printer.print_all()
        write_back(printer, updates)
        if sent is None:
            return_result(printer)
        else:
            _emit_sends(printer, f"return {as_tuple([*map(printer.name, kept)])}", sent)
        parameters = ", ".join([*printer.receiver, inbox, *inputs])
        lines += [*_GAP, *header(f"stage_{stage}", parameters), *printer.lines]
    return lines


def _by_stage(items: Sequence[Item], count: int) -> list[list[Item]]:
    stages: list[list[Item]] = [[] for _ in range(count)]
    stage = 0
    for item in items:
        if not isinstance(item, Send):
            own = min(item.stages, default=None) if isinstance(item, ModuleCall) else item.stage
            stage = stage if own is None else own
            stages[stage].append(item)
    return stages


def _hint(send: Send) -> str:
    """A variable name for a received value: the next module's name for it, if it has one."""
    value = send.source.value
    takers = (node.inputs for node in send.region.nodes if hasattr(node, "inputs"))
    names = (name for inputs in takers for name, each in inputs.items() if each is value)
    return identifier(next(names, value.name.rpartition(":")[2]))


def _emit_sends(printer: Printer, text: str, sends: Sequence[Send]) -> None:
    first = len(printer.lines)
    printer.emit(text, comment=", ".join(str(send.source.layout) for send in sends[:4]))
    printer.lines[first:] = [Line(x.text, "added", (), tuple(sends)) for x in printer.lines[first:]]


def _forward(
    ranks: RankProgram,
    root: ModuleCall,
    signature: ForwardSignature,
    inputs: list[str],
    borders: list[list[Send]],
    namespace: Namespace,
) -> list[Line]:
    printer = start_function(root, signature, [], [], namespace)
    refer, axis = printer.refer, str(ranks.pipeline)

    def meta(send: Send) -> tuple[object, ...]:
        return tuple(local_sizes(send.source)), send.source.value.type.dtype, bool(send.target.grad)

    def traced(name: str) -> str:
        described = pattern(signature.given[name], lambda v: like(root.arguments[v], refer), refer)
        return f"{quoted(name)}: {described}"

    arguments = [
        f"[{', '.join(f'stage_{stage}' for stage in range(len(borders) + 1))}]",
        literal([[*map(meta, border)] for border in borders]),
        quoted(axis),
        "{" + ", ".join(map(traced, inputs)) + "}",
        *printer.receiver,
        *(f"{name}={name}" for name in inputs),
    ]
    for name in inputs:
        for path, value in values_in(signature.given[name]):
            source = ranks.sources[value]
            if source.grad is not None and len(source.stages) > 1:
                stages = literal(tuple(sorted(source.stages)))
                summed = ReshardText("sum_gradient_of_stages", (quoted(axis), stages))
                printer.emit(f"{name} = {resharded(summed, name, path)}", mark="added")
    printer.emit(f"return run_stage({', '.join(arguments)})")
    return [*header("forward", signature.text(refer, *printer.receiver)), *printer.lines]
