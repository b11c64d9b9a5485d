"""Computing a value that was too large to keep, once Python asks for it."""

import torch

from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS
from hp_explore.graph.program import Call, Value
from hp_explore.graph.replay import run_call
from hp_explore.graph.walk import freeing, postorder, reads

SHAPED_LIKE = ("expand_as", "view_as", "reshape_as")  # Of a second operand, they read the shape.


def _needed(call: Call) -> list[Value]:
    return list(call.operands[:1] if call.op.name in SHAPED_LIKE else reads(call))


def _makers(values: list[Value]) -> list[Call]:
    return [value.producer for value in values if value.producer is not None]


def compute(wanted: Value, need: str) -> torch.Tensor:
    """Replay the calls that lead to `wanted`, holding each tensor only while it is needed."""
    calls = list(postorder(_makers([wanted]), lambda call: _makers(_needed(call))))
    known: dict[Value, torch.Tensor] = {}
    for value in dict.fromkeys([wanted, *(value for call in calls for value in _needed(call))]):
        if value.producer is None:
            if value.data is None or value.data.is_meta:
                raise Refusal(
                    f"{need} depends on {value.name}, which is on the meta device and has no "
                    "values. Give it as a real tensor; weights can stay on meta."
                )
            known[value] = value.data.detach().cpu()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for call in freeing(calls, reads, known, kept={wanted}):
            largest = max(value.type.numel for value in call.results)
            if largest > MOST_REAL_ELEMENTS and call.op.aliases is None:
                raise Refusal(
                    f"{need} depends on a tensor of {largest:,} elements, and tracing computes "
                    f"at most {MOST_REAL_ELEMENTS:,}. Trace a smaller batch."
                )
            for like in call.operands[1:] if call.op.name in SHAPED_LIKE else ():
                known.setdefault(like, torch.empty(like.type.shape, device="meta"))
            run_call(call, known, "cpu")
    return known[wanted]
