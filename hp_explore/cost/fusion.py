"""Which calls a fusing trainer runs as one kernel, and what that kernel reads and writes.

A kernel is a connected set of calls of one module, with no product among them. What passes between
them never reaches memory, and backward computes it again from the kernel's inputs.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from scipy.cluster.hierarchy import DisjointSet

from hp_explore.cost.saved_tensors import saved_by_call
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.rules import rule_for


@dataclass(eq=False, slots=True)
class FusedKernel:
    calls: list[Call]
    inputs: dict[Value, Call] = field(default_factory=dict)  # Each with the first call to read it.
    outputs: set[Value] = field(default_factory=set)
    saves_inputs: bool = False  # Its backward is not linear, as that of a norm or an activation.


@cached_analysis
def loss_calls(facts: ProgramFacts) -> frozenset[Call]:
    """Find the calls between the last products and a scalar output."""
    needed = {value for value in facts.program.outputs.values() if not value.type.ndim}
    found, before_product = set(), set[Value]()
    for call in reversed(facts.calls) if needed else ():
        if rule_for(call.op).flops or not before_product.isdisjoint(call.results):
            before_product.update(call.operands)
        elif not needed.isdisjoint(call.results):
            needed.update(call.operands)
            found.add(call)
    return frozenset(found)


@cached_analysis
def fused_kernels(facts: ProgramFacts) -> dict[Call, FusedKernel]:
    saved = saved_by_call(facts.program)
    bases: dict[Value, Value] = {}  # Of views.
    joined, outputs = DisjointSet(), set()
    scopes: dict[Call, Region] = {}
    for call in facts.calls:
        if not call.results or call.bodies:
            continue
        if None not in (views := saved[call].views):
            for result, view in zip(call.results, views, strict=True):
                bases[result] = bases.get(viewed := call.operands[view or 0], viewed)
            continue
        if not rule_for(call.op).flops:
            scopes[call] = _scope(call.region)
            joined.add(call)
        for operand in call.operands:
            maker = (base := bases.get(operand, operand)).producer
            if call in scopes and maker and scopes.get(maker) is scopes[call]:
                joined.merge(maker, call)
            else:
                outputs.add(base)
    outputs.update(bases.get(value, value) for value in facts.program.outputs.values())
    members: dict[Call, list[Call]] = defaultdict(list)
    for call in scopes:
        members[joined[call]].append(call)
    kernels = [_kernel(calls, bases, outputs, facts) for calls in members.values()]
    return {call: kernel for kernel in kernels for call in kernel.calls}


def _scope(region: Region) -> Region:
    """An activation or dropout module has no weights, and is fused with the calls around it."""
    module = region.callee
    is_light = isinstance(module, torch.nn.Module) and next(module.parameters(), None) is None
    return region.parent if is_light and region.parent else region


def _kernel(
    calls: list[Call], bases: dict[Value, Value], outputs: set[Value], facts: ProgramFacts
) -> FusedKernel:
    kernel, saved = FusedKernel(calls), saved_by_call(facts.program)
    made = {value for call in calls for value in call.results}
    kernel.outputs = made & outputs
    seen = set(made)
    for call in calls:
        for operand in call.operands:
            if (base := bases.get(operand, operand)) not in seen:
                seen.add(base)
                kernel.inputs[operand] = call
        tensors = call.operands + call.results
        needed = (bases.get(tensors[at], tensors[at]) for at in saved[call].indices)
        kernel.saves_inputs |= any(each in made or each.type.requires_grad for each in needed)
        kernel.saves_inputs |= bool(saved[call].internal) and not call.op.random
    return kernel
