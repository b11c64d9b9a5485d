"""Computing a value that was too large to keep, once Python asks for it."""

import torch

from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS
from hp_explore.graph.program import Value
from hp_explore.graph.replay import run_call
from hp_explore.graph.walk import ancestors, freeing, reads


def compute(wanted: Value, need: str) -> torch.Tensor:
    """Replay the calls that lead to `wanted`, holding each tensor only while it is needed."""
    calls = ancestors([wanted])
    known: dict[Value, torch.Tensor] = {}
    for value in dict.fromkeys([wanted, *(value for call in calls for value in reads(call))]):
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
            run_call(call, known, "cpu")
    return known[wanted]
