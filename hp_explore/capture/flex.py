"""Records `flex_attention`, whose mask and scores are functions that no torch mode can see into.

A mask that depends on positions alone stays one block-sparse call. Otherwise the functions run
once on broadcast indices, so that the tensors which they read are traced like any others.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from hp_explore.capture.index_functions import Tracing, elementwise, on_own_dims
from hp_explore.errors import TraceError
from hp_explore.graph.rewrites import block_sparse_attention

_MODULE = "torch.nn.attention.flex_attention"


def stand_ins() -> dict[Any, Callable[..., Any]]:
    """What runs in place of torch's functions, once something has imported those."""
    if (module := sys.modules.get(_MODULE)) is None:
        return {}
    return {module.flex_attention: _attention, module.create_block_mask: _block_mask}


def _block_mask(tracer: Tracing, mask_mod: Any, **given: Any) -> Any:
    """A mask without its blocks, since those would need the values of what `mask_mod` reads."""
    shape = (given["B"] or 1, given["H"] or 1, given["Q_LEN"], given["KV_LEN"])
    members = {
        "shape": shape,
        "seq_lengths": shape[2:],
        "is_traced": True,
        "__repr__": object.__repr__,
    }
    mask: Any = object.__new__(type("BlockMask", (sys.modules[_MODULE].BlockMask,), members))
    mask.mask_mod = mask_mod
    return mask


def _attention(
    tracer: Tracing,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    **others: Any,
) -> torch.Tensor:
    if others.get("return_lse") or others.get("return_aux"):
        raise TraceError("flex_attention can be recorded only where it returns its result alone.")
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    is_built = block_mask is not None and not hasattr(block_mask, "is_traced")
    if is_built and tracer.unobserved(_is_of_positions, tracer, block_mask) and score_mod is None:
        return block_sparse_attention(query, key, value, block_mask, **options)
    sizes = (*query.shape[:3], key.size(2))
    indices = on_own_dims([torch.arange(size, device=query.device) for size in sizes])
    mask = None if block_mask is None else elementwise(tracer, block_mask.mask_mod, indices)
    if score_mod is None:
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    if (sharing := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * (query.size(3) ** -0.5 if scale is None else scale)
    scores = elementwise(tracer, score_mod, [scores, *indices])
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    shares = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return shares.to(query.dtype) @ value


def _is_of_positions(tracer: Tracing, block_mask: Any) -> bool:
    """Whether it reads neither the sample, nor the head, nor a tensor of the traced program."""
    if block_mask.mask_mod is sys.modules[_MODULE].noop_mask and block_mask.sparsity():
        raise TraceError("flex_attention can be recorded only where mask_mod says what is masked.")
    read = list(_tensors_in(block_mask.mask_mod))
    if any(x.is_meta or x.requires_grad or tracer.proxies.known_cell(x) is not None for x in read):
        return False
    # Whatever reads the sample or the head takes on their dimensions.
    shapes = [2, 1, 1, 1], [2, 1, 1], [1, 1], [1]
    try:
        result = block_mask.mask_mod(
            *(torch.zeros(x, dtype=torch.int64, device="cpu") for x in shapes)
        )
    except (RuntimeError, IndexError):
        return False
    return result.shape in ((1, 1), (1,), ()) and block_mask.shape[:2] == (1, 1)


def _tensors_in(function: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    """The tensors that a function closes over, through other functions too."""
    if isinstance(function, torch.Tensor):
        yield function
    elif depth and (inspect.isfunction(function) or isinstance(function, tuple | list)):
        held = (
            inspect.getclosurevars(function).nonlocals.values() if callable(function) else function
        )
        for each in held:
            yield from _tensors_in(each, depth - 1)
