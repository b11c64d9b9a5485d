"""Running a recorded program unsharded."""

from collections.abc import Sequence

import torch

from hp_explore.errors import TraceError
from hp_explore.graph.arguments import call_op, guard_holds, observe
from hp_explore.graph.program import Body, Call, Program, Value
from hp_explore.graph.spans import place
from hp_explore.graph.walk import calls_in

Tensors = dict[Value, torch.Tensor]


def interpret(
    program: Program, sources: Tensors | None = None, device: torch.device | str = "cpu"
) -> Tensors:
    """Every value of `program`. A source that is not given has its traced data."""
    known = {v: v.data.to(v.type.dtype) for v in program.sources if v.data is not None}
    known.update(sources or {})
    for call in program.calls:
        run_call(call, known, device)
    return known


def run_call(call: Call, known: Tensors, device: torch.device | str) -> None:
    """Add the results of `call` to `known`. Raise `TraceError` if the data changes the trace."""
    operands = [known[value] for value in call.operands]
    if call.bodies:
        results = _run_control(call, operands, known, device)
    elif call.results:
        results = call_op(call.op, operands, device)
        for value, result in zip(call.results, results, strict=True):
            if result.shape != value.shape_like(result.shape):
                traced = f"{call.op.name} gave shape {value.type.shape}"
                raise _unlike_the_trace(call, traced, tuple(result.shape))
    elif guard_holds(call, operands):
        results = []
    else:
        traced = f"Python read {call.observed!r:.80} here"
        raise _unlike_the_trace(call, traced, observe(call.op, operands))
    known.update(zip(call.results, results, strict=True))


def _unlike_the_trace(call: Call, traced: str, now: object) -> TraceError:
    return TraceError(
        f"{place(call.region.name, call.spans)}{traced} when this was traced, and these inputs "
        f"give {now!r:.80}. Trace again with them."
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
