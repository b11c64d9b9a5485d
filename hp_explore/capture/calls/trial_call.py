"""Trying a call once, on real or meta tensors, to learn its results and its effects."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hp_explore.capture.calls.effects import EffectsMode, sharing_memory
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.graph.arguments import fill, results_of
from hp_explore.graph.op_names import is_users_operator
from hp_explore.graph.program import Operand
from hp_explore.graph.pytree import flat

MOST_REAL_ELEMENTS = 1 << 26  # In one tensor that tracing makes, when it cannot do without.

# These take a tensor's number as a value, never as a size.
_TAKE_VALUES = frozenset({"getitem", "setitem", "masked_fill", "fill", "index_fill", "index_put"})


class NeedsNumbers(Exception):
    """The call takes these operands as Python numbers, such as sizes."""

    def __init__(self, operands: set[int]) -> None:
        self.operands = operands


@dataclass(frozen=True)
class CallTemplate:
    """A call whose tensors are still to be filled in."""

    fn: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(leaf for leaf in flat((self.args, self.kwargs)) if isinstance(leaf, Operand))

    @property
    def size_bound(self) -> float:
        """More elements than any result of the call has. It spares small calls a try on meta."""
        factors: list[float] = [max(operand.numel, 1) for operand in self.operands]
        for leaf in flat((self.args, self.kwargs)):
            if isinstance(leaf, int | float) and leaf and math.isfinite(leaf):
                steps = 1 / abs(leaf) if self.name in ("arange", "range") else 1
                factors.append(max(abs(leaf), steps, 1))
        return math.prod(map(float, factors))

    def call(self, tensors: Sequence[torch.Tensor], device: str) -> Any:
        args, kwargs = fill((self.args, self.kwargs), tensors, device)
        if device == "meta" and self.name in ("grouped_mm", "_grouped_mm"):
            return _grouped_mm_on_meta(kwargs.get("out_dtype"), *tensors[:3])
        if device == "meta" and self.name == "scaled_dot_product_attention":
            return _attention_on_meta(self.fn, args, kwargs)
        if device == "meta" and self.name == "block_sparse_attention":
            return _attention_on_meta(
                torch.nn.functional.scaled_dot_product_attention, args[:3], kwargs
            )
        return self.fn(*args, **kwargs)


@dataclass(frozen=True)
class TrialResult:
    returned: Any
    results: list[torch.Tensor]
    mutates: tuple[int, ...]
    same: tuple[int | None, ...]  # For each result, the operand that it is,
    shared: tuple[int | None, ...]  # and the operand whose memory it shares.
    random: bool
    dynamic: bool


def try_call(template: CallTemplate, operands: Sequence[torch.Tensor], device: str) -> TrialResult:
    """Run `template` on copies of `operands`. The random generator is left as it was."""
    copies = [copy_with_strides(operand) for operand in operands]
    effects = EffectsMode(copies)
    generator_state = torch.get_rng_state()
    try:
        with effects:
            returned = template.call(copies, device)
    finally:
        drew = not torch.equal(generator_state, torch.get_rng_state())
        random = effects.random or (drew and is_users_operator(template.name))
        if random:
            torch.set_rng_state(generator_state)
        if effects.hidden:
            raise Refusal(
                f"{template.name} uses a weight or an intermediate value that is not among its "
                "arguments, so that could not be sharded. Pass it as an argument."
            )
        if sizes := {index for index in effects.read if _may_be_size(template.name, copies[index])}:
            raise NeedsNumbers(sizes)
    mutates = tuple(sorted(effects.written))
    results = results_of(returned, [copies[index] for index in mutates])
    same = tuple(next((i for i, copy in enumerate(copies) if copy is r), None) for r in results)
    shared = tuple(next(iter(sharing_memory(result, copies)), None) for result in results)
    return TrialResult(returned, results, mutates, same, shared, random, effects.dynamic)


def _may_be_size(name: str, tensor: torch.Tensor) -> bool:
    if name in _TAKE_VALUES or is_users_operator(name):
        return False
    return name in ("arange", "range") or not (tensor.is_floating_point() or tensor.is_complex())


def memory_span(tensor: torch.Tensor) -> int:
    """How many elements lie between a tensor's first and its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which decide whether `reshape` copies and `view` fails."""
    if tensor.is_meta and not tensor.requires_grad and not tensor.is_conj():
        return on_meta(tensor)
    if tensor.is_conj():
        return copy_with_strides(tensor.conj()).conj()
    with torch.enable_grad():
        memory = tensor.as_strided((memory_span(tensor),), (1,)).clone()
        return memory.as_strided(tensor.shape, tensor.stride())


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A new meta tensor with the same shape, strides, dtype and `requires_grad`."""
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return (meta.conj() if tensor.is_conj() else meta).requires_grad_(tensor.requires_grad)


def real_zeros_if_meta(tensor: torch.Tensor) -> torch.Tensor:
    """Real zeros in place of a meta tensor, for an operator that has no meta kernel."""
    if not tensor.is_meta:
        return tensor
    memory = torch.zeros(memory_span(tensor), dtype=tensor.dtype, device="cpu")
    return memory.as_strided(tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)


def _attention_on_meta(fn: Callable[..., Any], args: Any, kwargs: Any) -> torch.Tensor:
    """Attention with the strides of the fused kernel, where the CPU would choose that kernel.

    On meta, torch takes the unfused path, whose result would need a copy in the next reshape.
    """
    result = fn(*args, **kwargs)
    names = ("query", "key", "value", "attn_mask", "dropout_p")
    given = dict(zip(names, args, strict=False)) | kwargs
    query, learns_mask = given["query"], getattr(given.get("attn_mask"), "requires_grad", False)
    fits = query.ndim == 4 and query.shape == result.shape
    is_fused = fits and not (learns_mask or given.get("dropout_p"))
    return torch.empty_like(query).copy_(result) if is_fused else result


def _grouped_mm_on_meta(
    out_dtype: torch.dtype | None,
    left: torch.Tensor,
    right: torch.Tensor,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """The result of `grouped_mm` in any float dtype. torch's meta kernel takes only bfloat16."""
    if left.shape[-1] != right.shape[-2]:
        raise RuntimeError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    groups: tuple[int, ...] = ()
    if left.ndim == right.ndim:
        groups = (len(left if offsets is None else offsets),)
    result = left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype)
    tracked = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    return result.requires_grad_(tracked)
