"""Finds unused calls that could fail on shards.

Inference reshards no operand for them, but kept source still makes them. Retracing finds those
that fail on shapes, and not those that fail on values.
"""

import torch

from hp_explore.codegen.modules.module_call import ModuleCall, needed_items
from hp_explore.graph.program import Call, Op
from hp_explore.inference.solver.strategy import leaves_empty
from hp_explore.inference.steps import Compute
from hp_explore.rules import rule_for

_CHECKING = ("linalg_", "cholesky", "inverse", "lu", "binary_cross_entropy", "one_hot")
# Any other call on integers and a second tensor is taken to index or divide by them.
_ON_ANY_INTEGERS = {"add", "sub", "mul", "diff", "cat", "where", "eq", "ne", "lt", "le", "gt", "ge"}


def failing_dead_call(module_call: ModuleCall) -> Call | None:
    """An unused call that might raise on shards, such as an index into a sharded dimension."""
    locals_ = [
        *module_call.arguments.values(),
        *module_call.stored,
        *(x for i in module_call.items for x in i.makes),
    ]
    if not any(local.layout.partials or any(local.layout.dims) for local in locals_):
        return None
    steps = [
        item
        for item in needed_items(module_call.items, module_call.kept)
        if isinstance(item, Compute)
    ]
    needed = {step.recorded_call for step in steps}
    dead = (
        node for node in module_call.region.nodes if isinstance(node, Call) and node not in needed
    )
    if any(any(map(leaves_empty, x.value.type.shape, x.layout.dims)) for x in locals_):
        return next(dead, None)  # Many operators refuse an empty shard.
    return next((call for call in dead if _checks_values(call.op)), None)


def _checks_values(op: Op) -> bool:
    has_integers = any(operand.dtype in (torch.int32, torch.int64) for operand in op.operands)
    if has_integers and len(op.operands) > 1 and op.name not in _ON_ANY_INTEGERS:
        return True
    return op.name.startswith(_CHECKING) or not rule_for(op).known
