"""Computing a value that was too large to keep, once Python asks for it."""

import collections

import torch

from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS
from hp_explore.graph.program import Call, Value
from hp_explore.graph.replay import run_call
from hp_explore.graph.walk import ancestors, reads


def compute(wanted: Value, need: str) -> torch.Tensor:
    """Replay the calls that lead to `wanted`, holding each tensor only while it is needed."""
    calls: list[Call] = ancestors([wanted])
    uses = collections.Counter([wanted, *(value for call in calls for value in reads(call))])
    known: dict[Value, torch.Tensor] = {}
    for value in uses:
        if value.producer is None:
            if value.data is None or value.data.is_meta:
                raise Refusal(
                    f"{need} depends on {value.name}, which is on the meta device and has no "
                    "values. Give it as a real tensor; weights can stay on meta."
                )
            known[value] = value.data.detach().cpu()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for call in calls:
            largest = max(value.type.numel for value in call.results)
            if largest > MOST_REAL_ELEMENTS and call.op.aliases is None:
                raise Refusal(
                    f"{need} depends on a tensor of {largest:,} elements, and tracing computes "
                    f"at most {MOST_REAL_ELEMENTS:,}. Trace a smaller batch."
                )
            run_call(call, known, "cpu")
            for value in reads(call):
                uses[value] -= 1
                if not uses[value]:
                    del known[value]
    return known[wanted]
