"""Finds the dtypes, devices and grad mode under which some forward makes other calls.

Each distinct forward is retraced alone under each condition, at the unsharded shapes.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from hp_explore.capture.calls.materialize import compute
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.codegen.emit.listing import Form
from hp_explore.codegen.modules.containers import holds_tensors, leaves
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.select import Selector
from hp_explore.codegen.source_index import code_of
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.codegen.validate.retrace import Retrace, meta_tensor
from hp_explore.graph.op_names import CASTS
from hp_explore.graph.program import Call, Operand, Value
from hp_explore.graph.pytree import flat
from hp_explore.graph.spans import is_in_library
from hp_explore.inference.steps import ShardedValue

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def unchecked_conditions(selector: Selector, known: dict[Hashable, list[str]]) -> dict[str, str]:
    """Each such condition, as the runtime names it, with the first module that it affects.

    `known` has those of each forward, from the file's other calls. This one's are added.
    """
    program, found = selector.ranks.program, dict[str, str]()
    traced = {value.type.dtype for value in program.params.values()}
    if program.root.has_autocast:  # Its casts depend on the weights' dtype and on the device.
        others = [str(dtype) for dtype in _DTYPES if dtype not in traced]
        others += sorted({"cpu", "cuda"} - {program.device_type})
        found = dict.fromkeys(others, program.name)
    distinct: dict[Hashable, ModuleCall] = {}
    for module_call in selector.calls:
        distinct.setdefault(
            (selector.key(module_call), selector.host(module_call) is module_call), module_call
        )
    for key, module_call in distinct.items():
        if key not in known:
            known[key] = list(_conditions_affecting(selector, module_call, traced))
        for condition in known[key]:
            found.setdefault(condition, module_call.region.name or program.name)
    return found


def _conditions_affecting(
    selector: Selector, module_call: ModuleCall, traced: set[torch.dtype]
) -> Iterator[str]:
    is_printed, region = selector.is_printed(module_call), module_call.region
    dtypes = [dtype for dtype in _DTYPES if dtype not in traced]
    if is_printed and _passes_a_dtype(module_call):
        yield from map(str, dtypes)
    as_traced = functools.cache(lambda: _calls(module_call))
    for dtype in dtypes if region.reads_dtype else ():
        calls = _calls(module_call, dtype)
        # Printed lines have the dtypes that were read, and the limits of those, written in.
        described = _in_full if is_printed else _names
        is_known = None not in (calls, as_traced())
        if described(calls) != described(as_traced()) if is_known else is_printed:
            yield str(dtype)
    code = code_of(module_call.unbound_forward)
    is_library = code is None or is_in_library(code.co_filename)
    if is_library and (is_printed or selector.select(module_call).form is not Form.EDITED):
        return  # A library's other branches compute the same result, on shards too.
    trials: dict[str, dict[str, Any]] = {"no_grad": {"grad": False}}
    others = {"cpu", "cuda"} - {selector.ranks.program.device_type} if region.reads_device else ()
    for condition, options in (trials | {kind: {"device_type": kind} for kind in others}).items():
        both = [_calls(module_call, **options), as_traced()]
        if code and is_library:  # But an edit may stand on a line that is then left out.
            both = [x and [c for c in x if c.spans[-1].function == code.co_name] for x in both]
        if None not in both and _names(both[0]) != _names(both[1]):
            yield condition


def _passes_a_dtype(module_call: ModuleCall) -> bool:
    """Whether a float's dtype, which may have been read from a tensor, is an argument."""
    calls = [module_call] * (
        module_call.parent is not None
    ) + module_call.children * module_call.region.reads_dtype
    given = leaves([(each.region.args, each.region.kwargs) for each in calls])
    return any(isinstance(leaf, torch.dtype) and leaf.is_floating_point for _, leaf in given)


def _unsharded(
    module_call: ModuleCall, dtype: torch.dtype | None, local: ShardedValue
) -> torch.Tensor:
    if local.value.type.dtype.is_floating_point:
        return meta_tensor(local, dtype=dtype)
    if any(isinstance(node, Call) and not node.results for node in module_call.region.nodes):
        with contextlib.suppress(Refusal):  # Python reads a value, as of a padding mask.
            return compute(local.value, "")
    return meta_tensor(local)


def _calls(
    module_call: ModuleCall,
    dtype: torch.dtype | None = None,
    grad: bool = True,
    **options: Any,
) -> list[Call] | None:
    """The forward's calls under these conditions, or None if it cannot be retraced alone."""
    given = leaves((module_call.region.args, module_call.region.kwargs))
    if any(not isinstance(leaf, Value) and holds_tensors(leaf) for _, leaf in given):
        return None
    forward = module_call.unbound_forward if grad else torch.no_grad()(module_call.unbound_forward)
    try:
        events = Retrace(module_call, functools.partial(_unsharded, module_call, dtype)).run(
            forward, **options
        )
    except Rejected:
        return None
    return [event for event in events if isinstance(event, Call) and not event.implicit]


def _names(calls: Any) -> list[str]:
    return [call.op.name for call in calls if call.op.name not in (*CASTS, "contiguous")]


def _in_full(calls: Any) -> list[Any]:
    given = (flat((call.op.name, call.op.args, [*call.op.kwargs.values()])) for call in calls)
    return [[repr(leaf) for leaf in each if not isinstance(leaf, Operand)] for each in given]
