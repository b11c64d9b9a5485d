"""Handlers for torch calls: operators, metadata queries, reads of values, devices and refusals."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hp_explore.capture import expert_loops
from hp_explore.capture.calls.autocast import ELIGIBLE, casts_for
from hp_explore.capture.calls.proxies import Proxies
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.idioms import coarser_split, numbers_each_row
from hp_explore.graph.arguments import READS_MEMORY, fill
from hp_explore.graph.known_values import choices_of
from hp_explore.graph.op_names import CASTS, op_name
from hp_explore.graph.program import Placeholder
from hp_explore.graph.properties import AS_FUNCTIONS
from hp_explore.graph.pytree import flat, substitute
from hp_explore.graph.rewrites import count_each, index_each_row
from hp_explore.graph.torch_private import (
    PRIVATE_QUERIES,
    PRIVATE_UTILITIES,
    HigherOrderOperator,
    tree_map_only,
)
from hp_explore.graph.wording import value_words

Kwargs = dict[str, Any]
Handler = Callable[[Proxies, Any, tuple[Any, ...], Kwargs], Any]

_QUERIES = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "len", "stride", "storage_offset"}
    | {"element_size", "is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_conj"}
    | {"is_neg", "is_same_size", "is_inference", "is_pinned", "is_shared", "dim_order", "dir"}
    | {"result_type", "has_names", "dense_dim", "sparse_dim", "is_distributed"}
    | {"sym_size", "sym_numel", "sym_stride", *PRIVATE_QUERIES}
)
_SIZE_QUERIES = frozenset({"size", "numel", "nelement", "len", "stride", "sym_size", "sym_numel"})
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
    """The function that deals with calls of `fn` while tracing."""
    spelling, name = getattr(fn, "__name__", ""), op_name(fn)
    if spelling in _BY_SPELLING:
        return _BY_SPELLING[spelling]
    if isinstance(fn, HigherOrderOperator):
        return _refuse_higher_order
    if name.startswith("profiler::"):
        return _pass_through
    if name in _QUERIES:
        return _query
    if name in _READS or spelling in _CONVERSIONS:
        return _read
    if name in _REFUSED:
        return _refuse
    if name in READS_MEMORY:
        return _address_memory
    if spelling.partition(".")[0] in _RESHAPE_IN_PLACE:  # aten adds the overload's name.
        return _reshape_in_place
    return _factory if name in _FACTORIES else _record


def _record(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if kwargs.get("device") is not None:
        proxies.note_device(kwargs["device"])
        kwargs = {**kwargs, "device": Placeholder.DEVICE}
    if proxies.autocast and op_name(fn) not in CASTS:
        return _record_with_casts(proxies, proxies.autocast, fn, args, kwargs)
    return proxies.call(fn, args, kwargs)


def _record_with_casts(
    proxies: Proxies, dtype: torch.dtype, fn: Any, args: tuple[Any, ...], kwargs: Kwargs
) -> Any:
    """Record a call under autocast to `dtype`, with each of autocast's casts as a call."""
    tensors = [*dict.fromkeys(x for x in flat((args, kwargs)) if isinstance(x, torch.Tensor))]
    data = [proxies.traced(tensor).data for tensor in tensors]
    if not any(each.dtype in ELIGIBLE for each in data):
        return proxies.call(fn, args, kwargs)

    def arguments(others: Sequence[Any]) -> Any:
        new = dict(zip(map(id, tensors), others, strict=True))
        return substitute((args, kwargs), lambda leaf: new.get(id(leaf), leaf))

    def invoke(others: Sequence[torch.Tensor]) -> Any:
        own_args, own_kwargs = fill(arguments(others), (), "meta")
        return fn(*own_args, **own_kwargs)

    def cast(tensor: torch.Tensor, to: torch.dtype) -> torch.Tensor:
        if proxies.traced(tensor).data.dtype == to:
            return tensor
        grad_enabled = torch.is_grad_enabled()
        with proxies.recorder.implicitly(), torch.set_grad_enabled(grad_enabled):
            return proxies.call(torch.Tensor.to, (tensor, to), {})

    key = fn, dtype, repr(arguments([(i, x.shape, x.dtype) for i, x in enumerate(data)]))
    if (casts := proxies.casts.get(key)) is None:
        casts = proxies.casts[key] = casts_for(op_name(fn), invoke, data, proxies.device, dtype)
    result = proxies.call(fn, *arguments([*map(cast, tensors, casts.operands)]))
    if casts.results is None:
        return result
    dtypes = iter(casts.results)
    return tree_map_only(torch.Tensor, lambda tensor: cast(tensor, next(dtypes)), result)


def _factory(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    proxies.note_device(kwargs.get("device"))
    return _record(proxies, fn, args, {**kwargs, "device": Placeholder.DEVICE})


def _normal(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    has_tensor = any(isinstance(arg, torch.Tensor) for arg in (*args, *kwargs.values()))
    return (_record if has_tensor else _factory)(proxies, fn, args, kwargs)


def _pass_through(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    return fn(*args, **kwargs)


def _query(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    def data(leaf: Any) -> Any:
        return proxies.cell(leaf).traced.data if isinstance(leaf, torch.Tensor) else leaf

    proxies.recorder.scope.region.reads_size = True
    if proxies.recorder.has_ragged and (name := op_name(fn)) in _SIZE_QUERIES:
        value = proxies.cell(args[0]).traced.value
        if value.ragged is not None:
            return expert_loops.ragged_size(proxies, value, name, *args[1:], **kwargs)
    return fn(*map(data, args), **substitute(kwargs, data))


def _read(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if args and (load := expert_loops.read_load(proxies, fn.__name__, args[0])) is not None:
        return load
    args, kwargs = proxies.with_traced((args, kwargs), [])
    return proxies.recorder.read(fn, *args, **kwargs)


def _to_numpy(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    traced = proxies.traced(args[0])
    proxies.recorder.read(torch.Tensor.tolist, traced)
    real = proxies.recorder.make_real(traced, "this array")
    array = fn(real.detach().clone(), *args[1:], **kwargs)
    array.flags.writeable = False  # A write to it would not reach the program.
    return array


def _repr(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> str:
    kind = proxies.cell(args[0]).traced.value.type
    return f"tensor(..., size={kind.shape}, dtype={kind.dtype})"


def _refuse(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    raise Refusal(f"{fn.__name__}: {_REFUSED[op_name(fn)]}")


def _refuse_higher_order(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    raise Refusal(
        f"{fn.name()} runs a function of its own, which cannot be recorded. Of such operators, "
        "only torch.cond and torch.while_loop can. Write it with those, or with plain operators."
    )


def _embedding(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """Record an embedding, and check its indices: a table on meta would accept any."""
    if fn is F.embedding and len(args) > 1 and not proxies.recorder.scope.in_body:
        indices, table = proxies.traced(args[0]), proxies.traced(args[1])
        if indices.real and indices.data.numel() and table.data.ndim == 2:
            for index in map(int, indices.data.aminmax()):
                if not 0 <= index < len(table.data):
                    raise Refusal(
                        f"index {index:,} is out of range for {value_words(table.value)}, which "
                        f"has {len(table.data):,} rows."
                    )
    return _record(proxies, fn, args, kwargs)


def _getitem(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if ndim := numbers_each_row(proxies, *args):
        return _record(proxies, index_each_row, (args[0], ndim, *args[1][1:]), {})
    return _record(proxies, fn, (args[0], _with_routed_rows(proxies, args[1])), kwargs)


def _setitem(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    tensor, index, values = args
    if isinstance(values, torch.Tensor) and proxies.traced(values).value.ragged is not None:
        index = _with_routed_rows(proxies, index)
    return _record(proxies, fn, (tensor, index, values), kwargs)


def _with_routed_rows(proxies: Proxies, index: Any) -> Any:
    """The subscript with positions in place of a router's mask at its start."""
    if proxies.expert_lists:
        index = substitute(index, lambda entry: expert_loops.as_expert_number(proxies, entry))
    first, *rest = index if type(index) is tuple and index else (index,)
    is_mask = isinstance(first, torch.Tensor) and proxies.traced(first).data.dtype == torch.bool
    return (*rows, *rest) if is_mask and (rows := expert_loops.rows_of(proxies, first)) else index


def _nonzero(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if (
        len(args) != 1
        or kwargs.keys() - {"as_tuple"}
        or not (rows := expert_loops.rows_of(proxies, args[0]))
    ):
        return _record(proxies, fn, args, kwargs)
    if fn.__name__ == "where" or kwargs.get("as_tuple"):
        return rows
    return _record(proxies, torch.stack, (rows, 1), {})


def _split(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    dim = args[2] if args[2:] else kwargs.get("dim", 0)
    if args[1:] and (pieces := expert_loops.split_by_expert(proxies, args[0], args[1], dim)):
        return pieces
    if size := coarser_split(proxies, args, kwargs):
        pieces = _record(proxies, fn, (args[0], size, *args[2:]), kwargs)
        proxies.assumed.coarse_splits.append(proxies.recorder.calls[-1])
        return pieces
    return _record(proxies, fn, args, kwargs)


def _cat(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if proxies.recorder.has_ragged and args and kwargs.keys() <= {"dim"}:
        dim = args[1] if args[1:] else kwargs.get("dim", 0)
        if (joined := expert_loops.join_by_expert(proxies, args[0], dim)) is not None:
            return joined
    return _record(proxies, fn, args, kwargs)


def _unique(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    is_plain = len(args) == 1 and not any(x for name, x in kwargs.items() if name != "sorted")
    is_plain &= kwargs.get("dim") is None
    experts = expert_loops.chosen_experts(proxies, args[0]) if is_plain else None
    return _record(proxies, fn, args, kwargs) if experts is None else experts


def _equal(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if proxies.expert_lists and len(args) == 2 and isinstance(args[0], torch.Tensor):
        number = expert_loops.as_expert_number(proxies, args[1])
        if type(number) is list and proxies.traced(args[0]).data.ndim:
            (number,) = number
        args = (args[0], number if type(number) is int else args[1])
    return _record(proxies, fn, args, kwargs)


def _bincount(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """A router's choices cannot exceed `minlength`, so the result's shape is known."""
    bins = kwargs.get("minlength")
    if len(args) == 1 and kwargs.keys() == {"minlength"} and type(bins) is int:
        ids = proxies.traced(args[0]).value
        if ids.type.ndim == 1 and (choices_of(ids) or bins + 1) <= bins:
            return _record(proxies, count_each, (args[0], bins), {})
    return _record(proxies, fn, args, kwargs)


def _address_memory(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    cell = proxies.cell(args[0] if args else kwargs["input"])
    data = cell.traced.data
    fills_base = cell.root is None or cell.root.traced.value.type.numel == data.numel()
    if not (data.is_contiguous() and fills_base) or fn.__name__.endswith("_"):
        raise Refusal(
            f"{fn.__name__} addresses memory, and this tensor does not fill its own in order. "
            "Call clone(memory_format=torch.contiguous_format) first, or use unfold or indexing."
        )
    return _record(proxies, fn, args, kwargs)


def _reshape_in_place(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    view = proxies.call(getattr(torch.Tensor, op_name(fn)), args, kwargs)
    proxies.rebind(args[0], proxies.cell(view))
    return args[0]


def _set_requires_grad(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """Turning it off detaches. Turning it on makes a leaf that no gradient of ours needs."""
    wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    if not wanted and proxies.traced(args[0]).value.type.requires_grad:
        _reshape_in_place(proxies, torch.Tensor.detach_, args[:1], {})
    return args[0]


def _get_property(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    name = _property_name(fn)
    region = proxies.recorder.scope.region
    region.reads_size |= name in ("shape", "nbytes")
    region.reads_dtype |= name == "dtype"
    region.reads_device |= name == "device" or name in _ON_A_DEVICE
    if name in _ON_A_DEVICE:
        return proxies.device.type == _ON_A_DEVICE[name]
    if name in ("device", "grad"):
        return proxies.device if name == "device" else None
    if name in AS_FUNCTIONS:
        return _record(proxies, AS_FUNCTIONS[name], args, {})
    traced = proxies.traced(args[0]) if name == "requires_grad" else proxies.cell(args[0]).traced
    if name in ("shape", "nbytes") and traced.value.ragged is not None:
        return expert_loops.ragged_size(proxies, traced.value, name)
    return None if name == "_base" else getattr(traced.data, name)


def _set_property(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> None:
    name = _property_name(fn)
    if name == "requires_grad":
        _set_requires_grad(proxies, fn, args, kwargs)
    elif name == "data" and _have_one_type(proxies, *args):
        target = proxies.call(torch.Tensor.detach, args[:1], {})
        proxies.call(torch.Tensor.copy_, (target, args[1]), {})
    else:
        raise Refusal(f"setting a tensor's .{name} cannot be recorded. Make a new tensor instead.")


def _have_one_type(proxies: Proxies, *tensors: torch.Tensor) -> bool:
    kinds = [proxies.traced(tensor).value.type for tensor in tensors]
    return len({(kind.shape, kind.dtype) for kind in kinds}) == 1


def _property_name(accessor: Any) -> str:
    descriptor = accessor.__self__
    return getattr(descriptor, "fget", descriptor).__name__


def _to(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if len(args) > 1 and type(args[1]) in (str, int):
        proxies.note_device(args[1])
        args = (args[0], Placeholder.DEVICE, *args[2:])
    return _record(proxies, fn, args, kwargs)


def _to_device(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    proxies.note_device(fn.__name__)
    return _record(proxies, torch.Tensor.to, (args[0], Placeholder.DEVICE), {})


def _type(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """Handle `x.type()`, a query, and `x.type(torch.FloatTensor)`, which names a device too."""
    wanted = args[1] if len(args) > 1 else kwargs.get("dtype")
    if isinstance(wanted, torch.dtype):
        return _record(proxies, fn, args, kwargs)
    sample = torch.empty(0, dtype=proxies.cell(args[0]).traced.value.type.dtype, device="cpu")
    if wanted is None:
        return sample.type()
    proxies.note_device(wanted)
    if isinstance(wanted, str):
        wanted = getattr(torch, wanted.rpartition(".")[2])
    dtype = torch.get_default_dtype() if wanted is torch.Tensor else wanted.dtype
    return _record(proxies, fn, (args[0], dtype), {})


def _tensor_split(proxies: Proxies, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    def numbers(arg: Any) -> Any:
        is_tensor = isinstance(arg, torch.Tensor)
        return proxies.recorder.read(torch.Tensor.tolist, proxies.traced(arg)) if is_tensor else arg

    if (points := kwargs.get("tensor_indices_or_sections")) is not None:
        args, kwargs = (*args, points), {k: v for k, v in kwargs.items() if v is not points}
    return _record(proxies, fn, (*args[:1], *map(numbers, args[1:])), kwargs)


_BY_SPELLING: dict[str, Handler] = {
    **dict.fromkeys(("device", "__hash__", *PRIVATE_UTILITIES), _pass_through),
    **dict.fromkeys(("cpu", "cuda", "xpu", "pin_memory"), _to_device),
    **dict.fromkeys(("numpy", "__array__"), _to_numpy),
    **dict.fromkeys(("__repr__", "__format__"), _repr),
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    **dict.fromkeys(("where", "nonzero", "argwhere"), _nonzero),
    "split": _split,
    **dict.fromkeys(("cat", "concat"), _cat),
    **dict.fromkeys(("eq", "__eq__"), _equal),
    "unique": _unique,
    "__get__": _get_property,
    "__set__": _set_property,
    "__deepcopy__": lambda proxies, fn, args, kwargs: proxies.call(
        torch.Tensor.clone, (proxies.call(torch.Tensor.detach, args[:1], {}),), {}
    ),
    "data_ptr": lambda proxies, fn, args, kwargs: id(proxies.cell(args[0])),
    "get_device": lambda proxies, fn, args, kwargs: (
        -1 if proxies.device.index is None else proxies.device.index
    ),
    "retain_grad": lambda proxies, fn, args, kwargs: None,
    "requires_grad_": _set_requires_grad,
    "bincount": _bincount,
    "embedding": _embedding,
    "normal": _normal,
    "tensor_split": _tensor_split,
    "to": _to,
    "type": _type,
}
