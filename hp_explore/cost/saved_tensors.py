"""The tensors that autograd saves for each call, found by running the call on meta tensors.

This holds under every plan, so it is worked out once for a program. Strides are followed from call
to call, because they decide whether an operator saves its operand or a copy of it.
"""

import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hp_explore.cost.attended import FLEX, SDPA, VARLEN
from hp_explore.errors import warn_of_bug
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.arguments import call_op
from hp_explore.graph.op_names import is_users_operator
from hp_explore.graph.program import Call, Op, Program, Value
from hp_explore.inference.analysis.program_facts import facts_of

Strides = tuple[int, ...] | None  # None for a contiguous tensor.


@dataclass(frozen=True, eq=False)
class SavedTensors:
    """What one call saves and aliases. Tensors are numbered as in `op.operands + op.results`."""

    op: Op
    views: tuple[int | None, ...]  # Per result, the operand whose memory it shares.
    strides: tuple[Strides, ...]  # Of the results.
    indices: tuple[int, ...] = ()  # The operands and results that are saved.
    # Saved tensors that are neither: their bytes, and the tensor that each is sharded like.
    internal: tuple[tuple[int, int | None], ...] = ()


class SavedByCall(dict[Call, SavedTensors]):
    """The saved tensors of each call. The calls of an expansion are found on demand."""

    def __init__(self, program: Program) -> None:
        self._known: dict[Hashable, SavedTensors] = {}
        strides: dict[Value, Strides] = {}
        for call in facts_of(program).calls:
            if call.results and not call.bodies:
                key = (call.op, tuple(map(strides.get, call.operands)))
                if key not in self._known:
                    self._known[key] = _saved_by(*key)
                self[call] = found = self._known[key]
                strides.update(zip(call.results, found.strides, strict=True))

    def __missing__(self, call: Call) -> SavedTensors:
        op = call.op
        key = (op.fn, repr((op.args, op.kwargs)), op.grad_enabled)
        if key not in self._known:
            self._known[key] = _saved_by(op, (None,) * len(op.operands))
        return self._known[key]


@cached_analysis
def saved_by_call(program: Program) -> SavedByCall:
    return SavedByCall(program)


def is_fused_attention(op: Op) -> bool:
    """Whether a GPU runs it in one kernel, which never stores the scores."""
    if op.name != SDPA:
        return op.name in (FLEX, VARLEN)
    if any(each.ndim != 4 or each.dtype == torch.float64 for each in op.operands[:3]):
        return False
    # Only flash attention takes fewer KV heads, and it takes no mask and no float32.
    query, key = op.operands[:2]
    return query.shape[1] == key.shape[1] or (len(op.operands) == 3 and query.dtype.itemsize == 2)


def _saved_by(op: Op, strides: Sequence[Strides]) -> SavedTensors:
    count = len(op.results)
    views, contiguous = (op.aliases,) * count, (None,) * count
    if not any(result.requires_grad for result in op.results):
        return SavedTensors(op, views, contiguous)
    try:
        return _observed(op, strides)
    except Exception as error:
        if not _refuses_meta(op, error):
            what = f"Finding what {op.name} saves for backward raised, so the most is assumed."
            warn_of_bug(what, error)
        # At worst it saves every operand and result.
        touched = range(len(op.operands) + count) if op.aliases is None else ()
        return SavedTensors(op, views, contiguous, tuple(touched))


def _refuses_meta(op: Op, error: Exception) -> bool:
    """Whether the operator needs values, or torch's meta kernel takes less than its real one."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return (
        isinstance(error, NotImplementedError)
        or "meta" in str(error).lower()
        or any(file.endswith("_meta_registrations.py") for file in files)
        or op.shapes_depend_on_data
        or is_users_operator(op.name)
    )


def _observed(op: Op, strides: Sequence[Strides]) -> SavedTensors:
    seen: list[torch.Tensor] = []
    with torch.inference_mode(False), torch.enable_grad(), torch.device("meta"):
        operands = [
            torch.empty(each.shape, dtype=each.dtype)
            if stride is None
            else torch.empty_strided(each.shape, stride, dtype=each.dtype)
            for each, stride in zip(op.operands, strides, strict=True)
        ]
        for tensor, each in zip(operands, op.operands, strict=True):
            tensor.requires_grad_(each.requires_grad)
        with torch.autograd.graph.saved_tensors_hooks(seen.append, lambda nothing: nothing):
            results = call_op(op, operands, "meta", fn=_as_on_a_gpu(op))
    tensors = [*operands, *results]
    owners: dict[torch.UntypedStorage, int] = {}
    for index, tensor in enumerate(tensors):
        owners.setdefault(tensor.untyped_storage(), index)
    bases = [owners[result.untyped_storage()] for result in results]
    held = {tensor.untyped_storage(): tensor for tensor in seen}
    return SavedTensors(
        op,
        tuple(base if base < len(operands) else None for base in bases),
        tuple(None if result.is_contiguous() else result.stride() for result in results),
        tuple(sorted(owners[storage] for storage in held if storage in owners)),
        tuple(
            (storage.nbytes(), _sharded_like(tensor, tensors))
            for storage, tensor in held.items()
            if storage not in owners
        ),
    )


def _sharded_like(internal: torch.Tensor, tensors: Sequence[torch.Tensor]) -> int | None:
    """Guess which tensor `internal` is a copy or a mask of."""
    alike = [index for index, tensor in enumerate(tensors) if tensor.numel() == internal.numel()]
    return min(alike, key=lambda index: tensors[index].is_contiguous(), default=None)


def _as_on_a_gpu(op: Op) -> Callable[..., Any] | None:
    """Return a stand-in for the fused GPU kernel. Meta tensors take a path that saves more."""
    if op.name == FLEX:
        return lambda query, key, value, *_, **__: _fused_attention(query, key, value)
    if op.name == SDPA and is_fused_attention(op):
        return _fused_attention
    return _fused_dropout if op.fn in (torch.nn.functional.dropout, torch.dropout) else None


def _fused_dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, *_: Any, **options: Any
) -> torch.Tensor:
    active = options.get("train", training) and p > 0
    return torch.native_dropout(input, p, True)[0] if active else input


def _fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.empty(attn_mask.shape, dtype=query.dtype)
    return _FusedAttention.apply(query, key, value, attn_mask)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> torch.Tensor:
        query, value = operands[0], operands[2]
        # The result is laid out like the query, which often spares the next transpose a copy.
        order = sorted(range(4), key=query.stride, reverse=True)
        out = torch.empty_permuted((*query.shape[:3], value.shape[3]), order, dtype=query.dtype)
        log_sums = torch.empty(query.shape[:3], dtype=torch.float32)
        ctx.save_for_backward(*operands, out, log_sums)
        return out
