"""The proxy tensors that traced code holds, and the cell behind each."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from hp_explore.capture.calls.assumptions import Assumptions
from hp_explore.capture.calls.autocast import Casts
from hp_explore.capture.calls.functionalize import TensorCell, View, current, write
from hp_explore.capture.calls.materialize import compute
from hp_explore.capture.calls.proxy_tensor import give_values, mark_of, new_proxy
from hp_explore.capture.calls.recorder import Recorder
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import CallEffects, DependsOn, Traced
from hp_explore.capture.calls.sources import Sources
from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS, copy_with_strides, on_meta
from hp_explore.errors import TraceError
from hp_explore.graph.program import Operand, Placeholder, TensorType, Value
from hp_explore.graph.pytree import ATOMS, substitute
from hp_explore.graph.torch_private import tree_map_only
from hp_explore.graph.wording import value_words

_MOST_CAST_ELEMENTS = 1 << 20  # A larger weight is cast on meta: Python cannot read it anyway.


class Proxies:
    def __init__(self, recorder: Recorder, sources: Sources) -> None:
        self.recorder = recorder
        self.sources = sources
        self.device = torch.device("cpu")  # What every proxy reports.
        self.is_on_meta = False  # Whether the model has no device of its own.
        self.autocast: torch.dtype | None = None  # In force for the call that is being recorded.
        self.assumed = Assumptions()
        self.routed: dict[Hashable, tuple[torch.Tensor, ...]] = {}  # The rows that masks pick.
        self.expert_lists: set[Value] = set()  # Each stands for the experts that have rows.
        self.casts: dict[Hashable, Casts] = {}
        self.source_cells: dict[Value, TensorCell] = {}
        self._own: dict[TensorCell, int] | None = None  # A body's cells, to their proxies' ids.
        self._escaped: set[int] = set()
        self._cells: dict[int, TensorCell] = {}
        self._refs: dict[int, weakref.ref[torch.Tensor]] = {}

    def new(self, cell: TensorCell) -> torch.Tensor:
        """A proxy for `cell`. The cell and its data are freed when the proxy is."""
        proxy = new_proxy(cell.traced.data, cell)
        key = id(proxy)
        cells, refs, escaped = self._cells, self._refs, self._escaped

        def forget(_: Any) -> None:
            cells.pop(key, None)
            refs.pop(key, None)
            escaped.discard(key)

        cells[key] = cell
        refs[key] = weakref.ref(proxy, forget)
        if self._own is not None:
            self._own[cell] = key
        return proxy

    def rebind(self, proxy: torch.Tensor, cell: TensorCell) -> None:
        self._check_own(self.cell(proxy))
        self._cells[id(proxy)] = cell
        if self._own is not None:
            self._own[cell] = id(proxy)

    def refresh_views(self) -> None:
        """Bring every view up to date, so that no body does it for the code around it."""
        for cell in list(self._cells.values()):
            current(cell, self.recorder)

    @contextlib.contextmanager
    def in_body(self) -> Iterator[None]:
        """Trace a branch or loop. It may write only to its own tensors, and none outlives it."""
        own: dict[TensorCell, int] = {}
        outer, self._own = self._own, own
        try:
            yield
        finally:
            self._own = outer
            for cell, key in own.items():
                if self._cells.get(key) is cell:
                    del self._cells[key]
                    self._escaped.add(key)

    def cell(self, tensor: torch.Tensor) -> TensorCell:
        cell = self._cells.get(id(tensor))
        if cell is None:
            if id(tensor) in self._escaped:
                raise Refusal(
                    "this uses a tensor that a body of torch.cond or torch.while_loop made and "
                    "did not return. Return it from the body."
                )
            if _is_rewrapped(tensor):
                return mark_of(tensor)
            value = self.sources.value_of(tensor)
            cell = self._cells[id(tensor)] = self.source_cell(value, tensor.is_leaf)
        return cell

    def source_cell(self, value: Value, is_leaf: bool) -> TensorCell:
        assert value.data is not None
        data = value.data.detach()
        if data.is_inference() or not (data.is_cpu or data.is_meta):
            is_worth_copying = value.kind != "param" and data.numel() <= MOST_REAL_ELEMENTS
            is_copied = is_worth_copying and not data.is_meta
            data = data.to("cpu", copy=True) if is_copied else on_meta(data)
        if data.dtype != value.type.dtype:
            data = (on_meta(data) if data.numel() > _MOST_CAST_ELEMENTS else data).to(
                value.type.dtype
            )
        depends_on = DependsOn.WEIGHTS if value.kind == "param" else DependsOn.INPUTS
        traced = Traced(value, data.requires_grad_(value.type.requires_grad), depends_on)
        cell = self.source_cells[value] = TensorCell(traced)
        cell.is_leaf = is_leaf
        return cell

    def traced(self, tensor: torch.Tensor) -> Traced:
        return current(self.cell(tensor), self.recorder)

    def known_cell(self, tensor: torch.Tensor) -> TensorCell | None:
        """The cell of a proxy, or of a tensor that the traced code has used."""
        return self._cells.get(id(tensor))

    def follows_from_sizes(self, tensor: torch.Tensor) -> bool:
        cell = self._cells.get(id(tensor))
        return cell is not None and cell.traced.depends_on is DependsOn.NOTHING

    def with_traced(self, tree: Any, tensors: list[torch.Tensor]) -> Any:
        """`tree` with a `Traced` for each tensor. Those are added to `tensors`, in order."""
        kind = type(tree)
        if kind is torch.device:
            self.note_device(tree)
            return Placeholder.DEVICE
        if kind in ATOMS:
            return tree
        if isinstance(tree, torch.Tensor):
            tensors.append(tree)
            return self.traced(tree)
        if kind is tuple:
            return tuple([self.with_traced(item, tensors) for item in tree])
        if kind is slice:
            return substitute(tree, self._number)
        if isinstance(tree, tuple | list | dict):
            return substitute(tree, lambda leaf: self.with_traced(leaf, tensors))
        if kind is torch.Generator:
            raise Refusal(
                "ranks cannot share a torch.Generator. Leave generator= out, or draw the numbers "
                "beforehand and pass them in."
            )
        return tree

    def note_device(self, device: Any) -> None:
        """Note that a call names `device`. The program has the rank's own in its place."""
        region = self.recorder.scope.region
        if device is None:
            region.uses_default_device = True
        elif device is not self.device and device is not Placeholder.DEVICE:
            region.named_devices += (self.recorder.spans(),)

    def _number(self, end: Any) -> Any:
        if isinstance(end, torch.Tensor):
            return self.recorder.read(torch.Tensor.__index__, self.traced(end))
        return end

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Record a call on proxies, and give what it returns, with proxies."""
        tensors: list[torch.Tensor] = []
        traced_args = self.with_traced(args, tensors)
        traced_kwargs = self.with_traced(kwargs, tensors) if kwargs else kwargs
        effects, operands, results = self.recorder.call(fn, traced_args, traced_kwargs)
        if len(operands) < len(tensors):  # Some were read as numbers.
            by_id = {id(self.traced(tensor)): tensor for tensor in tensors}
            tensors = [by_id[id(traced)] for traced in operands]
        returned = effects.trial.returned
        if not results:
            if operands and returned is not None:
                return self.recorder.read(fn, *traced_args, **traced_kwargs)
            return returned
        made = self._proxies_for(effects, tensors, operands, results)
        if type(returned) is Operand:
            return made[0]
        return tree_map_only(Operand, lambda slot: made[slot.index], returned)

    def _proxies_for(
        self,
        effects: CallEffects,
        tensors: list[torch.Tensor],
        operands: list[Traced],
        results: list[Traced],
    ) -> list[torch.Tensor]:
        trial = effects.trial
        made = []
        views: dict[int, View] = {}
        for index, traced in enumerate(results):
            same, base = trial.same[index], trial.shared[index]
            if same is not None and same in trial.mutates:
                self._write(self.cell(tensors[same]), traced, effects)
                made.append(tensors[same])
            elif same is not None and traced is operands[same]:
                made.append(tensors[same])
            elif base is not None and base not in trial.mutates:
                if base not in views:
                    views[base] = View(self.cell(tensors[base]), effects, operands, base)
                made.append(self.new(TensorCell(traced, views[base], index)))
            else:
                made.append(self.new(TensorCell(traced)))
        return made

    def _check_own(self, cell: TensorCell) -> None:
        if self._own is not None and cell not in self._own:
            raise Refusal(
                "a body of torch.cond or torch.while_loop may write only to tensors that it made. "
                "Call clone() first."
            )

    def _write(self, cell: TensorCell, traced: Traced, effects: CallEffects) -> None:
        root = cell.root or cell
        self._check_own(root)
        tracked = torch.is_grad_enabled() and cell.traced.value.type.requires_grad
        if tracked and root.is_leaf and effects.op.name not in ("embedding", "embedding_bag"):
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation."
            )
        write(cell, traced, self.recorder)

    def release(self) -> None:
        """Forget the proxies. Those that traced code has kept somewhere get their values."""
        self.routed.clear()
        kept = [(ref(), self._cells.get(key)) for key, ref in self._refs.items()]
        self._refs.clear()
        self._cells.clear()
        for proxy, cell in kept:
            if proxy is not None and cell is not None:
                with contextlib.suppress(TraceError, RuntimeError):
                    give_values(proxy, _values_of(cell.traced))


def _is_rewrapped(tensor: torch.Tensor) -> bool:
    """Whether `tensor` wraps a proxy, as `Variable(x)` does. It must not need a gradient."""
    cell = mark_of(tensor)
    if cell is None:
        return False
    kind = cell.traced.value.type
    if kind != TensorType(tuple(tensor.shape), tensor.dtype) or not tensor.is_contiguous():
        raise Refusal(
            f"this uses {value_words(cell.traced.value)} through Variable, Parameter, as_subclass "
            "or another thread, which cannot be recorded. Use the tensor itself, or its detach()."
        )
    return True


def _values_of(traced: Traced) -> torch.Tensor:
    if traced.real or traced.depends_on:
        return copy_with_strides(traced.data.detach())
    return compute(traced.value, "a tensor that was kept")
