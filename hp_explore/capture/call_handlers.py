"""The tensor calls that are not plain operators: questions, reads, moves and refusals."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from hp_explore.capture.calls.proxies import Proxies
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.graph.arguments import READS_MEMORY
from hp_explore.graph.op_names import op_name
from hp_explore.graph.program import Placeholder
from hp_explore.graph.properties import AS_FUNCTIONS
from hp_explore.graph.pytree import substitute
from hp_explore.graph.torch_private import HigherOrderOperator

Kwargs = dict[str, Any]
Handler = Callable[[Proxies, Any, tuple[Any, ...], Kwargs], Any]

_QUESTIONS = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "len", "stride", "storage_offset"}
    | {"element_size", "is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_conj"}
    | {"is_neg", "is_same_size", "is_inference", "is_pinned", "is_shared", "dim_order", "dir"}
    | {"result_type", "has_names", "dense_dim", "sparse_dim", "_is_view", "is_distributed"}
    | {"sym_size", "sym_numel", "sym_stride", "_is_zerotensor"}
)
_READS = frozenset(
    {"item", "tolist", "is_nonzero", "equal", "allclose", "contains", "_local_scalar_dense"}
)
_CONVERSIONS = frozenset({"__bool__", "__int__", "__float__", "__complex__", "__index__"})
_FACTORIES = frozenset(
    {"zeros", "ones", "empty", "full", "eye", "arange", "range", "linspace", "logspace", "tensor"}
    | {"as_tensor", "asarray", "scalar_tensor", "rand", "randn", "randint", "randperm"}
    | {"empty_strided", "empty_permuted", "tril_indices", "triu_indices", "fft_fftfreq"}
    | {"fft_rfftfreq", "bartlett_window", "blackman_window", "hamming_window", "hann_window"}
    | {"kaiser_window"}
)
_RESHAPE_IN_PLACE = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "detach_"}
)
_ON_A_DEVICE = {f"is_{kind}": kind for kind in ("cpu", "cuda", "mps", "xpu", "meta")}
_GRADIENTS_INSIDE = "gradients are taken inside the traced code. Trace the forward pass alone."
_HOOK = "a gradient hook would not run on shards. Remove it, or use an autograd.Function."
_MEMORY = "this works on a tensor's memory, which shards do not have. Use tensor operators."
_REFUSED = {
    **dict.fromkeys(("backward", "grad"), _GRADIENTS_INSIDE),
    **dict.fromkeys(("register_hook", "register_post_accumulate_grad_hook"), _HOOK),
    **dict.fromkeys(("set", "resize", "resize_as", "storage", "untyped_storage"), _MEMORY),
    **dict.fromkeys(("dlpack", "reduce_ex", "apply", "map", "map2", "is_set_to"), _MEMORY),
}


def handler_for(fn: Any) -> Handler:
    """How to deal with calls of `fn`."""
    spelling, name = getattr(fn, "__name__", ""), op_name(fn)
    if spelling in _BY_SPELLING:
        return _BY_SPELLING[spelling]
    if isinstance(fn, HigherOrderOperator):
        return _refuse_higher_order
    if name.startswith("profiler::"):
        return _pass_through
    if name in _QUESTIONS:
        return _ask
    if name in _READS or spelling in _CONVERSIONS:
        return _read
    if name in _REFUSED:
        return _refuse
    if name in READS_MEMORY:
        return _address_memory
    if spelling.partition(".")[0] in _RESHAPE_IN_PLACE:  # aten adds the overload's name.
        return _reshape_in_place
    return _make if name in _FACTORIES else _record


def _record(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise Refusal(
            "autocast picks dtypes by device, so the trace would not hold on another. "
            "Cast the model and inputs instead, as in model.to(torch.bfloat16)."
        )
    if kwargs.get("device") is not None:
        handles.note_device(kwargs["device"])
        kwargs = {**kwargs, "device": Placeholder.DEVICE}
    return handles.call(fn, args, kwargs)


def _make(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    handles.note_device(kwargs.get("device"))
    return _record(handles, fn, args, {**kwargs, "device": Placeholder.DEVICE})


def _normal(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    has_tensor = any(isinstance(arg, torch.Tensor) for arg in (*args, *kwargs.values()))
    return (_record if has_tensor else _make)(handles, fn, args, kwargs)


def _pass_through(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    return fn(*args, **kwargs)


def _ask(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    def data(leaf: Any) -> Any:
        return handles.cell(leaf).state.data if isinstance(leaf, torch.Tensor) else leaf

    handles.recorder.scope.region.reads_size = True
    return fn(*map(data, args), **substitute(kwargs, data))


def _read(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    args, kwargs = handles.with_states((args, kwargs), [])
    return handles.recorder.read(fn, *args, **kwargs)


def _to_numpy(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    state = handles.state(args[0])
    handles.recorder.read(torch.Tensor.tolist, state)
    array = fn(
        handles.recorder.make_real(state, "this array").detach().clone(), *args[1:], **kwargs
    )
    array.flags.writeable = False  # A write to it would not reach the program.
    return array


def _show(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> str:
    kind = handles.cell(args[0]).state.value.type
    return f"tensor(..., size={kind.shape}, dtype={kind.dtype})"


def _refuse(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    raise Refusal(f"{fn.__name__}: {_REFUSED[op_name(fn)]}")


def _refuse_higher_order(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    raise Refusal(
        f"{fn.name()} runs a function of its own, which cannot be recorded. Of such operators, "
        "only torch.cond and torch.while_loop can. Write it with those, or with plain operators."
    )


def _look_up(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """A table on meta would take any index, and so a sequence longer than the model allows."""
    if fn is F.embedding and len(args) > 1 and not handles.recorder.scope.in_body:
        indices, table = handles.state(args[0]), handles.state(args[1])
        if indices.real and indices.data.numel() and table.data.ndim == 2:
            for index in map(int, indices.data.aminmax()):
                if not 0 <= index < len(table.data):
                    raise Refusal(
                        f"index {index:,} is out of range for {table.value.name}, which has "
                        f"{len(table.data):,} rows."
                    )
    return _record(handles, fn, args, kwargs)


def _address_memory(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    cell = handles.cell(args[0] if args else kwargs["input"])
    data = cell.state.data
    whole = cell.root is None or cell.root.state.value.type.numel == data.numel()
    if not (data.is_contiguous() and whole) or fn.__name__.endswith("_"):
        raise Refusal(
            f"{fn.__name__} addresses memory, and this tensor does not fill its own in order. "
            "Call clone(memory_format=torch.contiguous_format) first, or use unfold or indexing."
        )
    return _record(handles, fn, args, kwargs)


def _reshape_in_place(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    view = handles.call(getattr(torch.Tensor, op_name(fn)), args, kwargs)
    handles.rebind(args[0], handles.cell(view))
    return args[0]


def _set_requires_grad(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """Turning it on makes a new leaf, whose gradient reaches nothing that the program has."""
    wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    if not wanted and handles.state(args[0]).value.type.requires_grad:
        _reshape_in_place(handles, torch.Tensor.detach_, args[:1], {})
    return args[0]


def _get_property(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    name = _property_name(fn)
    region = handles.recorder.scope.region
    region.reads_size |= name in ("shape", "nbytes")
    region.reads_dtype |= name == "dtype"
    region.reads_device |= name == "device" or name in _ON_A_DEVICE
    if name in _ON_A_DEVICE:
        return handles.device.type == _ON_A_DEVICE[name]
    if name in ("device", "grad"):
        return handles.device if name == "device" else None
    if name in AS_FUNCTIONS:
        return _record(handles, AS_FUNCTIONS[name], args, {})
    state = handles.state(args[0]) if name == "requires_grad" else handles.cell(args[0]).state
    return None if name == "_base" else getattr(state.data, name)


def _set_property(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> None:
    name = _property_name(fn)
    if name == "requires_grad":
        _set_requires_grad(handles, fn, args, kwargs)
    elif name == "data" and _have_one_type(handles, *args):
        target = handles.call(torch.Tensor.detach, args[:1], {})
        handles.call(torch.Tensor.copy_, (target, args[1]), {})
    else:
        raise Refusal(f"setting a tensor's .{name} cannot be recorded. Make a new tensor instead.")


def _have_one_type(handles: Proxies, *tensors: torch.Tensor) -> bool:
    kinds = [handles.state(tensor).value.type for tensor in tensors]
    return len({(kind.shape, kind.dtype) for kind in kinds}) == 1


def _property_name(accessor: Any) -> str:
    descriptor = accessor.__self__
    return getattr(descriptor, "fget", descriptor).__name__


def _to(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if len(args) > 1 and type(args[1]) in (str, int):
        handles.note_device(args[1])
        args = (args[0], Placeholder.DEVICE, *args[2:])
    return _record(handles, fn, args, kwargs)


def _move(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    handles.note_device(fn.__name__)
    return _record(handles, torch.Tensor.to, (args[0], Placeholder.DEVICE), {})


def _type(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """`x.type()` asks, and `x.type(torch.FloatTensor)` names a device along with the dtype."""
    wanted = args[1] if len(args) > 1 else kwargs.get("dtype")
    if isinstance(wanted, torch.dtype):
        return _record(handles, fn, args, kwargs)
    sample = torch.empty(0, dtype=handles.cell(args[0]).state.value.type.dtype, device="cpu")
    if wanted is None:
        return sample.type()
    handles.note_device(wanted)
    if isinstance(wanted, str):
        wanted = getattr(torch, wanted.rpartition(".")[2])
    dtype = torch.get_default_dtype() if wanted is torch.Tensor else wanted.dtype
    return _record(handles, fn, (args[0], dtype), {})


def _tensor_split(handles: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    def numbers(arg: Any) -> Any:
        is_tensor = isinstance(arg, torch.Tensor)
        return handles.recorder.read(torch.Tensor.tolist, handles.state(arg)) if is_tensor else arg

    if (points := kwargs.get("tensor_indices_or_sections")) is not None:
        args, kwargs = (*args, points), {k: v for k, v in kwargs.items() if v is not points}
    return _record(handles, fn, (*args[:1], *map(numbers, args[1:])), kwargs)


_BY_SPELLING: dict[str, Handler] = {
    **dict.fromkeys(("_set_grad_enabled", "device", "_parse_to", "__hash__"), _pass_through),
    **dict.fromkeys(("cpu", "cuda", "xpu", "pin_memory"), _move),
    **dict.fromkeys(("numpy", "__array__"), _to_numpy),
    **dict.fromkeys(("__repr__", "__format__"), _show),
    "__get__": _get_property,
    "__set__": _set_property,
    "__deepcopy__": lambda handles, fn, args, kwargs: handles.call(
        torch.Tensor.clone, (handles.call(torch.Tensor.detach, args[:1], {}),), {}
    ),
    "data_ptr": lambda handles, fn, args, kwargs: id(handles.cell(args[0])),
    "get_device": lambda handles, fn, args, kwargs: (
        -1 if handles.device.index is None else handles.device.index
    ),
    "retain_grad": lambda handles, fn, args, kwargs: None,
    "requires_grad_": _set_requires_grad,
    "embedding": _look_up,
    "normal": _normal,
    "tensor_split": _tensor_split,
    "to": _to,
    "type": _type,
}
