"""Running a recorded program unsharded."""

from collections.abc import Mapping, Sequence

import torch

from hp_explore.errors import TraceError
from hp_explore.graph.arguments import call_op, guard_holds, observe
from hp_explore.graph.program import Body, Call, Program, Value
from hp_explore.graph.spans import place
from hp_explore.graph.walk import calls_in

Tensors = dict[Value, torch.Tensor]


def interpret(
    program: Program,
    sources: Mapping[Value, torch.Tensor] | None = None,
    device: torch.device | str = "cpu",
) -> Tensors:
    """Every value of `program`. A source that is not given has its traced data."""
    known = {value: value.data for value in program.sources if value.data is not None}
    known.update(sources or {})
    for call in program.calls:
        run_call(call, known, device)
    return known


def run_call(call: Call, known: Tensors, device: torch.device | str) -> None:
    """Add the results of `call` to `known`."""
    operands = [known[value] for value in call.operands]
    if call.bodies:
        results = _run_control(call, operands, known, device)
    elif call.results:
        results = call_op(call.op, operands, device)
        check_shapes(call, results)
    else:
        check_guard(call, operands)
        results = []
    known.update(zip(call.results, results, strict=True))


def check_guard(call: Call, operands: Sequence[torch.Tensor]) -> None:
    """Raise `TraceError` if Python would read something else from the whole `operands`."""
    if not guard_holds(call, operands):
        raise TraceError(
            f"{place(call.region.name, call.spans)}Python read {call.observed!r:.80} here when "
            f"this was traced, and these inputs give {observe(call.op, operands)!r:.80}. "
            "Trace again with them."
        )


def check_shapes(call: Call, results: Sequence[torch.Tensor]) -> None:
    """Raise `TraceError` if other data gave the whole `results` other shapes than those traced."""
    for value, result in zip(call.results, results, strict=True):
        if result.shape != value.type.shape:
            raise TraceError(
                f"{place(call.region.name, call.spans)}{call.op.name} gave shape "
                f"{value.type.shape} when traced, and these inputs give {tuple(result.shape)}. "
                "Trace again with them."
            )


def _run_control(
    call: Call, operands: list[torch.Tensor], known: Tensors, device: torch.device | str
) -> list[torch.Tensor]:
    def run(body: Body, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        known.update(zip(body.arguments, arguments, strict=True))
        for inner in calls_in(body):
            run_call(inner, known, device)
        return [known[value] for value in body.results]

    first, second = call.bodies
    if call.op.name == "cond":
        return run(first if operands[0] else second, operands[1:])
    while run(first, operands)[0]:
        operands = run(second, operands)
    return operands
