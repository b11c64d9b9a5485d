"""Records functions of single indices, as masks are written, by one call on all indices."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from hp_explore.errors import TraceError
from hp_explore.graph.program import Call, Value
from hp_explore.graph.torch_private import plain_indexing, vmapped

_LOOKUPS = ("getitem", "index_each_row")
NO_TRANSFORMS = (
    "torch.vmap and the other torch.func transforms cannot be recorded, unless they map single "
    "indices. Write the batched form with broadcasting."
)


class Tracing(Protocol):
    recorder: Any
    proxies: Any

    def unobserved(self, work: Callable[..., Any], *args: Any) -> Any: ...


def on_own_dims(vectors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    dims = range(len(vectors))
    return [x.view([-1 if at == dim else 1 for at in dims]) for dim, x in enumerate(vectors)]


def elementwise(tracer: Tracing, function: Any, tensors: list[torch.Tensor]) -> torch.Tensor:
    """Calls a function of scalars on tensors, where that gives each element the same."""
    calls: list[Call] = tracer.recorder.scope.nodes
    varying: set[Value] = {tracer.unobserved(tracer.proxies.traced, x).value for x in tensors}
    ndim = max(value.type.ndim for value in varying)
    start, result = len(calls), function(*tensors)
    for call in calls[start:]:
        if (
            not isinstance(call, Call)
            or call.op.name.startswith("new_")
            or varying.isdisjoint(call.operands)
        ):
            continue
        others = call.operands[call.op.name in _LOOKUPS :]
        is_scalar = all(value in varying or not value.type.ndim for value in others)
        if not is_scalar or any(value.type.ndim != ndim for value in call.results):
            raise TraceError(
                f"{call.op.name} in {getattr(function, '__name__', 'a function of indices')} "
                "works on more than single elements. Index a tensor in one go, as in x[b, q]."
            )
        varying.update(call.results)
    return result


def vmap(
    tracer: Tracing, func: Any, in_dims: Any, out_dims: Any, args: Any, kwargs: Any, **options: Any
) -> torch.Tensor:
    """Nested `vmap`s, each over one vector of indices, as transformers builds its masks."""
    levels = [(in_dims, out_dims)]
    while inner := vmapped(func):
        func = inner[0]
        levels.append(inner[1:])
    mapped = [
        [
            at
            for at, dim in enumerate(dims if type(dims) is tuple else [dims] * len(args))
            if dim == 0
        ]
        for dims, out in levels
        if out == 0
    ]
    order = [each[0] for each in mapped if len(each) == 1]
    are_indices = all(torch.is_tensor(x) and x.ndim == 1 and x.dtype == torch.int64 for x in args)
    is_each_once = len(order) == len(levels) and sorted(order) == [*range(len(args))]
    if kwargs or not are_indices or not is_each_once:
        raise TraceError(f"{tracer.recorder.place()}{NO_TRANSFORMS}")
    with plain_indexing():
        indices = on_own_dims([args[at] for at in order])
        result = elementwise(tracer, func, [indices[order.index(at)] for at in range(len(args))])
    if not torch.is_tensor(result) or result.ndim not in (0, len(order)):
        raise TraceError(f"{tracer.recorder.place()}{NO_TRANSFORMS}")
    return result.expand([len(args[at]) for at in order])
