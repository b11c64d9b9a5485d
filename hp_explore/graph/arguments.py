"""Putting tensors back into an `Op`'s arguments, and calling it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hp_explore.graph.program import Call, Op, Operand, Placeholder
from hp_explore.graph.pytree import substitute
from hp_explore.graph.torch_private import tensor_leaves

# These address memory, so they were recorded only on contiguous tensors.
READS_MEMORY = frozenset({"as_strided", "as_strided_copy", "as_strided_scatter"})


def fill(tree: Any, tensors: Sequence[Any], device: torch.device | str | None = None) -> Any:
    """`tree` with a tensor for each `Operand` and, if it is given, `device` for each device."""
    own = Placeholder.DEVICE if device is None else torch.device(device)

    def filled(leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return tensors[leaf.index]
        return own if leaf is Placeholder.DEVICE else leaf

    return substitute(tree, filled)


def results_of(returned: Any, written: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
    """The returned tensors in pytree order, then each written one that is not among them."""
    results = [returned] if isinstance(returned, torch.Tensor) else tensor_leaves(returned)
    return results + [copy for copy in written if not any(copy is seen for seen in results)]


def call_op(
    op: Op,
    tensors: Sequence[torch.Tensor],
    device: torch.device | str,
    *,
    fn: Callable[..., Any] | None = None,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> list[torch.Tensor]:
    """Run `op` on `tensors`, which stay as they are, and give its results.

    `fn`, `args` and `kwargs` replace the operator's own, for a call adapted to one rank.
    """
    fn = op.fn if fn is None else fn
    tensors = list(tensors)
    with torch.set_grad_enabled(op.grad_enabled and torch.is_grad_enabled()):
        for index in op.mutates:
            tensors[index] = tensors[index].clone()
        if op.name in READS_MEMORY or op.name == "view_as_complex":
            tensors[0] = tensors[0].clone(memory_format=torch.contiguous_format)
        args = op.args if args is None else args
        args, kwargs = fill((args, dict(op.kwargs if kwargs is None else kwargs)), tensors, device)
        try:
            returned = fn(*args, **kwargs)
        except RuntimeError:
            if fn is not op.fn or op.name not in ("view", "view_as", "_unsafe_view"):
                raise
            # A shard's strides need not be those of the traced tensor, so a view may need a copy.
            returned = fn(args[0].clone(memory_format=torch.contiguous_format), *args[1:], **kwargs)
    return results_of(returned, [tensors[index] for index in op.mutates])


def observe(op: Op, tensors: Sequence[torch.Tensor]) -> Any:
    """What Python reads from `tensors` at a guard."""
    args, kwargs = fill((op.args, dict(op.kwargs)), [t.detach() for t in tensors], "cpu")
    return op.fn(*args, **kwargs)


def guard_holds(call: Call, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether Python would read from the unsharded `tensors` what it read when traced."""
    seen = observe(call.op, tensors)
    return bool(seen == call.observed) or repr(seen) == repr(call.observed)  # NaN equals NaN.
