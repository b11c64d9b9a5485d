"""What an operator does besides giving results: writes, random draws and reads of values."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hp_explore.capture.calls.proxy_tensor import mark_of
from hp_explore.graph import torch_private
from hp_explore.graph.program import Operand
from hp_explore.graph.pytree import flat
from hp_explore.graph.torch_private import DispatchMode, tensor_leaves, written_arguments

_SIZED_BY_FIRST = frozenset(
    {"nonzero", "argwhere", "bincount", "unique", "unique_consecutive", "unique_dim"}
    | {"_unique", "_unique2", "unique_dim_consecutive", "nonzero_numpy", "linalg_lstsq"}
)


class EffectsMode(DispatchMode):
    """Collects the effects of the aten kernels beneath one call."""

    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._operands = operands
        self.written: set[int] = set()
        self.read: set[int] = set()  # Operands that were taken as Python numbers.
        self.random = False
        self.dynamic = False  # Some kernel's shapes depend on data.
        self.hidden = False  # It uses a weight or a traced tensor that is no operand.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        (schema,) = torch_private.schemas(func)
        bound = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        for tensor in tensor_leaves((args, kwargs)):
            self.hidden |= isinstance(tensor, torch.nn.Parameter) or bool(mark_of(tensor))
        if func is torch_private.READ_SCALAR:
            self.read.update(i for i, operand in enumerate(self._operands) if operand is args[0])
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.random |= _is_random(schema, bound)
        if torch.Tag.dynamic_output_shape in func.tags:
            self.dynamic |= schema.name != "aten::index" or any(map(_is_mask, args[1]))
        written = written_arguments(func, args, kwargs)
        if "running_mean" in bound and (bound.get("training") or "update_stats" in schema.name):
            # The schema does not declare these writes.
            written += tensor_leaves([bound["running_mean"], bound.get("running_var")])
        for tensor in written:
            self.written.update(sharing_memory(tensor, self._operands))
        return func(*args, **kwargs)


def sharing_memory(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> list[int]:
    if tensor.layout != torch.strided:
        return []
    storage = tensor.untyped_storage()
    return [index for index, other in enumerate(others) if other.untyped_storage() is storage]


def _is_random(schema: Any, bound: Mapping[str, Any]) -> bool:
    """Whether a kernel that is tagged as random is so here. Its dropout may be off."""
    given = {a.name: bound.get(a.name, a.default_value) for a in schema.arguments}
    return not any(given.get(name) == 0 for name in ("dropout_p", "dropout", "train", "training"))


def _is_mask(index: Any) -> bool:
    return getattr(index, "dtype", None) in (torch.bool, torch.uint8)


def shape_deciders(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
    """The operands whose values decide the shapes of the results of one of torch's operators."""

    def argument(position: int, keyword: str) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword)

    everything = [*args, *kwargs.values()]
    deciders: list[Any] = []
    if name in _SIZED_BY_FIRST or (name == "where" and len(everything) == 1):
        deciders = everything[:1]
    elif name in ("getitem", "index"):
        deciders = [index for index in flat(everything[1:]) if _is_mask(index)]
    elif name == "masked_select":
        deciders = [argument(1, "mask")]
    elif name == "repeat_interleave" and kwargs.get("output_size") is None:
        deciders = everything[:1] if len(everything) == 1 else [argument(1, "repeats")]
    elif name == "one_hot" and argument(1, "num_classes") in (None, -1):
        deciders = everything[:1]
    elif name in ("_pack_padded_sequence", "_pad_packed_sequence"):
        deciders = [args[1]]
    return [operand.index for operand in deciders if isinstance(operand, Operand)]
