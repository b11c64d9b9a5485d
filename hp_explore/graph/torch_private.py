"""The one place that touches torch's private API. It must work from torch 2.11 to 2.14."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DisableTorchFunction, FunctionSchema
from torch._functorch.vmap import vmap_impl
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    SUPPORTED_NODES,
    _get_node_type,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "DisableTorchFunction",
    "FunctionSchema",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

# Up to torch 2.13, `Function.apply` ends in `super().apply`, which is looked up here even if it was
# bound earlier. From 2.14 it is native: it reads `CONTEXT_CLASS` of its class, and then `forward`.
FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction
APPLY_IS_NATIVE = inspect.isbuiltin(torch.autograd.Function.apply)
CONTEXT_CLASS = "_backward_cls"
RUN_VMAP = vmap_impl  # What the function that `torch.vmap` returns calls.
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
# Private functions that reach a function mode: those that ask for metadata, and that use no tensor.
PRIVATE_QUERIES = frozenset({"_is_view", "_is_zerotensor"})
PRIVATE_UTILITIES = ("_set_grad_enabled", "_parse_to")
DYNAMO, INDUCTOR = "torch._dynamo", "torch._inductor.compile_fx"  # Each takes seconds to import.

TorchOperator = OpOverload | OpOverloadPacket | CustomOpDef


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class ReportedOnDevice(torch.Tensor):
    """A meta tensor that torch takes for one on a device. It needs a dispatch mode to compute."""

    meta: torch.Tensor

    @staticmethod
    def __new__(cls, meta: torch.Tensor, device: torch.device) -> "ReportedOnDevice":
        made = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), dtype=meta.dtype, device=device
        )
        made.meta = meta
        return made

    @classmethod
    def __torch_dispatch__(cls, *call: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def vmapped(fn: Any) -> tuple[Any, Any, Any] | None:
    """If `torch.vmap` made `fn`: the function that it maps, and its `in_dims` and `out_dims`."""
    if getattr(fn, "__code__", None) not in inspect.unwrap(torch.vmap).__code__.co_consts[1:]:
        return None
    held = inspect.getclosurevars(fn).nonlocals if inspect.isfunction(fn) else {}
    return (held["func"], held["in_dims"], held["out_dims"]) if held else None


def plain_indexing() -> contextlib.AbstractContextManager[Any]:
    """Sets aside the mode with which code makes subscripts work under `vmap`."""
    mode = torch.overrides._get_current_function_mode()
    is_for_vmap = type(mode).__name__ == "TransformGetItemToIndex"
    return torch.overrides._pop_mode_temporarily() if is_for_vmap else contextlib.nullcontext()


def schemas(op: TorchOperator) -> list[FunctionSchema]:
    """The schema of each overload."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    return [op._schema] if isinstance(op, OpOverload) else list(op._schemas.values())


def qualified_name(op: TorchOperator) -> str:
    """The operator's `namespace::name`, without the overload."""
    if isinstance(op, CustomOpDef):
        return op._qualname
    return op._schema.name if isinstance(op, OpOverload) else op._qualified_op_name


def tree_children(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a pytree container and a way to rebuild it; None for a leaf."""
    if isinstance(node, tuple) and hasattr(node, "_make"):  # Its `__new__` may check the items.
        return list(node), node._make
    kind = SUPPORTED_NODES.get(_get_node_type(node))
    if kind is None:
        return None
    children, context = kind.flatten_fn(node)
    return list(children), lambda new: kind.unflatten_fn(new, context)


def call_module(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """Call `module` with its hooks, but never through `torch.compile`."""
    return module._call_impl(*args, **kwargs)


def is_removed(name: str) -> bool:
    """Whether `torch.<name>` is only a stub that raises, and names what has replaced it."""
    return getattr(vars(torch).get(name), "__module__", "") == "torch._linalg_utils"


def in_transform() -> bool:
    """Whether this runs under `torch.vmap` or another function transform."""
    return torch._C._are_functorch_transforms_active()


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def after_backward(callback: Callable[[], None]) -> None:
    """From a gradient hook, queue `callback` for the end of the backward pass, as DDP does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version_of(tensor: torch.Tensor) -> int:
    """A number that changes when the tensor is written in place."""
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers, some of which may be None."""
    return module._parameters, module._buffers


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that this call of `op` writes to."""
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return tensor_leaves(written)


def tensor_leaves(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def schemas_of(fn: Any, name: str) -> list[FunctionSchema]:
    """The schemas that a call of `fn`, whose operator is called `name`, may follow."""
    if not isinstance(fn, TorchOperator):
        fn = getattr(torch.ops.aten, name, None)
    return schemas(fn) if isinstance(fn, TorchOperator) else []
