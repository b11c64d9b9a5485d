"""The tensors that traced code holds, and the cell behind each."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from hp_explore.capture.calls.functionalize import TensorCell, View, current, write
from hp_explore.capture.calls.materialize import compute
from hp_explore.capture.calls.proxy_tensor import mark_of, new_proxy, redeem
from hp_explore.capture.calls.recorder import Recorder
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import CallEffects, Evaluated, Origin
from hp_explore.capture.calls.sources import Sources
from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS, copy_with_strides, on_meta
from hp_explore.errors import TraceError
from hp_explore.graph.program import Operand, Placeholder, TensorType, Value
from hp_explore.graph.pytree import ATOMS, substitute
from hp_explore.graph.torch_private import tree_map_only


class Proxies:
    def __init__(self, recorder: Recorder, sources: Sources) -> None:
        self.recorder = recorder
        self.sources = sources
        self.device = torch.device("cpu")  # Where all tensors say that they are.
        self.source_cells: dict[Value, TensorCell] = {}
        self._own: dict[TensorCell, int] | None = (
            None  # In a body: its cells, and their handles' ids.
        )
        self._escaped: set[int] = set()
        self._cells: dict[int, TensorCell] = {}
        self._watches: dict[int, weakref.ref[torch.Tensor]] = {}

    def new(self, cell: TensorCell) -> torch.Tensor:
        """A tensor for traced code to hold. The cell and its data go when that does."""
        handle = new_proxy(cell.state.data, cell)
        key = id(handle)
        cells, watches, escaped = self._cells, self._watches, self._escaped

        def forget(_: Any) -> None:
            cells.pop(key, None)
            watches.pop(key, None)
            escaped.discard(key)

        cells[key] = cell
        watches[key] = weakref.ref(handle, forget)
        if self._own is not None:
            self._own[cell] = key
        return handle

    def rebind(self, handle: torch.Tensor, cell: TensorCell) -> None:
        self._check_own(self.cell(handle))
        self._cells[id(handle)] = cell
        if self._own is not None:
            self._own[cell] = id(handle)

    def refresh_views(self) -> None:
        """Bring every view up to date, so that no body does it for the code around it."""
        for cell in list(self._cells.values()):
            current(cell, self.recorder)

    @contextlib.contextmanager
    def in_body(self) -> Iterator[None]:
        """Only the tensors that are made inside can be written to, and none is valid after."""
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
            cell = self._cells[id(tensor)] = self.source_cell(self.sources.value_of(tensor))
            cell.is_leaf = tensor.is_leaf
        return cell

    def source_cell(self, value: Value) -> TensorCell:
        assert value.data is not None
        data = value.data.detach()
        if data.is_inference() or not (data.is_cpu or data.is_meta):
            data = data.to("cpu", copy=True) if _is_worth_copying(value) else on_meta(data)
        origin = Origin.WEIGHTS if value.kind == "param" else Origin.INPUTS
        state = Evaluated(value, data.requires_grad_(value.type.requires_grad), origin)
        cell = self.source_cells[value] = TensorCell(state)
        return cell

    def state(self, tensor: torch.Tensor) -> Evaluated:
        return current(self.cell(tensor), self.recorder)

    def follows_from_sizes(self, tensor: torch.Tensor) -> bool:
        cell = self._cells.get(id(tensor))
        return cell is not None and cell.state.origin is Origin.NOTHING

    def with_states(self, tree: Any, tensors: list[torch.Tensor]) -> Any:
        """`tree` with a state for each tensor. Those are added to `tensors`, in order."""
        kind = type(tree)
        if kind is torch.device:
            self.note_device(tree)
            return Placeholder.DEVICE
        if kind in ATOMS:
            return tree
        if isinstance(tree, torch.Tensor):
            tensors.append(tree)
            return self.state(tree)
        if kind is tuple:
            return tuple([self.with_states(item, tensors) for item in tree])
        if kind is slice:
            return substitute(tree, self._number)
        if isinstance(tree, tuple | list | dict):
            return substitute(tree, lambda leaf: self.with_states(leaf, tensors))
        if kind is torch.Generator:
            raise Refusal(
                "ranks cannot share a torch.Generator. Leave generator= out, or draw the numbers "
                "beforehand and pass them in."
            )
        return tree

    def note_device(self, device: Any) -> None:
        """A call is given `device`. The program has the rank's own in its place."""
        region = self.recorder.scope.region
        if device is None:
            region.uses_default_device = True
        elif device is not self.device and device is not Placeholder.DEVICE:
            region.named_devices += (self.recorder.spans(),)

    def _number(self, end: Any) -> Any:
        if isinstance(end, torch.Tensor):
            return self.recorder.read(torch.Tensor.__index__, self.state(end))
        return end

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Record a call on handles, and give what it returns, with handles."""
        tensors: list[torch.Tensor] = []
        state_args = self.with_states(args, tensors)
        state_kwargs = self.with_states(kwargs, tensors) if kwargs else kwargs
        outcome, operands, results = self.recorder.call(fn, state_args, state_kwargs)
        if len(operands) < len(tensors):  # Some were read as numbers.
            by_state = {id(self.state(tensor)): tensor for tensor in tensors}
            tensors = [by_state[id(state)] for state in operands]
        returned = outcome.trial.returned
        if not results:
            if operands and returned is not None:
                return self.recorder.read(fn, *state_args, **state_kwargs)
            return returned
        handles = self._hand_out(outcome, tensors, operands, results)
        if type(returned) is Operand:
            return handles[0]
        return tree_map_only(Operand, lambda slot: handles[slot.index], returned)

    def _hand_out(
        self,
        outcome: CallEffects,
        tensors: list[torch.Tensor],
        operands: list[Evaluated],
        results: list[Evaluated],
    ) -> list[torch.Tensor]:
        trial = outcome.trial
        handles = []
        views: dict[int, View] = {}
        for index, state in enumerate(results):
            same, base = trial.same[index], trial.shared[index]
            if same is not None and same in trial.mutates:
                self._write(self.cell(tensors[same]), state, outcome)
                handles.append(tensors[same])
            elif same is not None and state is operands[same]:
                handles.append(tensors[same])
            elif base is not None and base not in trial.mutates:
                if base not in views:
                    views[base] = View(self.cell(tensors[base]), outcome, operands, base)
                handles.append(self.new(TensorCell(state, views[base], index)))
            else:
                handles.append(self.new(TensorCell(state)))
        return handles

    def _check_own(self, cell: TensorCell) -> None:
        if self._own is not None and cell not in self._own:
            raise Refusal(
                "a body of torch.cond or torch.while_loop may write only to tensors that it made. "
                "Call clone() first."
            )

    def _write(self, cell: TensorCell, state: Evaluated, outcome: CallEffects) -> None:
        root = cell.root or cell
        self._check_own(root)
        tracked = torch.is_grad_enabled() and cell.state.value.type.requires_grad
        if tracked and root.is_leaf and outcome.op.name not in ("embedding", "embedding_bag"):
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation."
            )
        write(cell, state, self.recorder)

    def release(self) -> None:
        """Forget the handles. Those that traced code has kept somewhere get their values."""
        kept = [(watch(), self._cells.get(key)) for key, watch in self._watches.items()]
        self._watches.clear()
        self._cells.clear()
        for handle, cell in kept:
            if handle is not None and cell is not None:
                with contextlib.suppress(TraceError, RuntimeError):
                    redeem(handle, _values_of(cell.state))


def _is_rewrapped(tensor: torch.Tensor) -> bool:
    """As by `Variable(x)`. Some such wrappers pass gradients on and some do not, unseen."""
    cell = mark_of(tensor)
    if cell is None:
        return False
    kind = cell.state.value.type
    if kind != TensorType(tuple(tensor.shape), tensor.dtype) or not tensor.is_contiguous():
        raise Refusal(
            f"this uses {cell.state.value.name} through Variable, Parameter, as_subclass or "
            "another thread, which cannot be recorded. Use the tensor itself, or its detach()."
        )
    return True


def _values_of(state: Evaluated) -> torch.Tensor:
    if state.real or state.origin:
        return copy_with_strides(state.data.detach())
    return compute(state.value, "a tensor that was kept")


def _is_worth_copying(value: Value) -> bool:
    assert value.data is not None
    return (
        value.kind != "param" and not value.data.is_meta and value.type.numel <= MOST_REAL_ELEMENTS
    )
