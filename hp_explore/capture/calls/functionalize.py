"""In-place writes as new values: carried from a view to its base, and on to the other views."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.capture.calls.recorder import Recorder
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import CallEffects, Traced
from hp_explore.capture.calls.trial_call import copy_with_strides, on_meta
from hp_explore.graph.arguments import fill
from hp_explore.graph.op_names import RESHAPES
from hp_explore.graph.program import Placeholder

_SELF_INVERSE = frozenset(
    {"t", "T", "mT", "H", "mH", "adjoint", "conj", "transpose", "swapaxes", "swapdims"}
)
_DETACHES = frozenset({"detach", "data"})
_PIECES = frozenset(
    {"split", "split_with_sizes", "chunk", "tensor_split", "hsplit", "vsplit", "dsplit"}
    | {"unbind", "narrow", "select", "slice"}
)


@dataclass(eq=False, slots=True)
class View:
    """The call that made one or several views of `base`."""

    base: TensorCell
    effects: CallEffects
    operands: list[Traced]
    position: int  # Of `base` among the operands.
    results: list[Traced] = field(default_factory=list)  # As last derived again,
    writes: int = 0  # which was after this many writes to the memory.


class TensorCell:
    """A tensor as Python sees it: one object, whose value changes with each write."""

    __slots__ = ("index", "is_leaf", "root", "traced", "view", "writes")

    def __init__(self, traced: Traced, view: View | None = None, index: int = 0) -> None:
        self.traced, self.view, self.is_leaf = traced, view, False
        self.index = index  # Among the results of `view`.
        # The cell that owns the memory, and the number of writes to it that `traced` includes.
        self.root: TensorCell | None = (view.base.root or view.base) if view else None
        self.writes: int = self.root.writes if self.root else 0


def current(cell: TensorCell, recorder: Recorder) -> Traced:
    """The cell's value now. A view whose memory was written since is derived again."""
    root = cell.root
    if root is None or cell.writes == root.writes:
        return cell.traced
    stale = []
    link = cell
    while link.view is not None and link.writes != root.writes:
        stale.append((link, link.view))
        link = link.view.base
    with recorder.implicitly():
        for link, view in reversed(stale):
            if view.writes != root.writes:
                view.results = _apply(view, view.base.traced, recorder)
                view.writes = root.writes
            link.traced, link.writes = view.results[link.index], root.writes
    return cell.traced


def write(cell: TensorCell, traced: Traced, recorder: Recorder) -> None:
    """Give `cell` a new value, and so each tensor that it is a view of."""
    root = cell.root or cell
    tracked = torch.is_grad_enabled()
    current(cell, recorder)
    changes = [(cell, traced)]
    with recorder.implicitly():
        while cell.view is not None:
            view = cell.view
            if not tracked and cell.traced.value.type.requires_grad:
                changes[-1] = (cell, _with_gradient_of(cell.traced, traced, recorder))
            if view.effects.op.name in _DETACHES or not view.effects.op.grad_enabled:
                traced, tracked = recorder.result(torch.Tensor.detach, traced), False
            traced = _write_back(view, cell.index, traced, recorder)
            cell = view.base
            changes.append((cell, traced))
        if not tracked and root.traced.value.type.requires_grad:
            changes[-1] = (root, _with_gradient_of(root.traced, traced, recorder))
    count = root.writes + 1
    for cell, traced in changes:
        cell.traced, cell.writes = _with_strides_of(cell.traced, traced), count


def _with_gradient_of(old: Traced, new: Traced, recorder: Recorder) -> Traced:
    """`new`, whose gradient goes to `old`, since autograd does not see a write under `no_grad`."""
    nothing = recorder.result(torch.sub, old, recorder.result(torch.Tensor.detach, old))
    return recorder.result(torch.add, recorder.result(torch.Tensor.detach, new), nothing)


def _with_strides_of(old: Traced, new: Traced) -> Traced:
    if old.data.stride() == new.data.stride() or old.data.shape != new.data.shape:
        return new
    if new.real and old.real and 0 not in old.data.stride():
        data = copy_with_strides(old.data.detach()).copy_(new.data.detach())
    else:
        data = on_meta(old.data).detach()
    return Traced(new.value, data.requires_grad_(new.data.requires_grad), new.depends_on)


def _apply(view: View, base: Traced, recorder: Recorder) -> list[Traced]:
    """Make the same views of another base."""
    op = view.effects.op
    operands = [*view.operands]
    operands[view.position] = base
    args, kwargs = fill((op.args, op.kwargs), operands)
    with torch.set_grad_enabled(op.grad_enabled):
        return recorder.call(op.fn, args, kwargs)[2]


def _write_back(view: View, index: int, new: Traced, recorder: Recorder) -> Traced:
    """The base, once its view number `index` holds `new`."""
    op, base = view.effects.op, view.base.traced
    shape, kind = base.value.type.shape, new.value.type
    if kind.shape != op.results[index].shape or kind.dtype != base.value.type.dtype:
        raise Refusal(
            f"this writes through a view ({op.name}) and changes the size or dtype of what it "
            "views. Make a new tensor instead."
        )
    if op.name in _DETACHES or view.effects.trial.same[index] is not None:
        return new
    if op.name in RESHAPES:
        return recorder.result(torch.reshape, new, shape)
    if op.name in _SELF_INVERSE:
        return _apply(view, new, recorder)[0]
    if op.name == "getitem":
        key = fill(op.args[1], view.operands)
        return recorder.result(torch.Tensor.__setitem__, base, key, new)
    if op.name in ("permute", "movedim", "moveaxis"):
        order = _marked_view(view, index)[0].stride()
        back = sorted(range(len(shape)), key=lambda dim: order[dim])
        return recorder.result(torch.permute, new, tuple(back))
    if op.name in _PIECES and kind.numel and (key := _piece_key(view, index)) is not None:
        return recorder.result(torch.Tensor.__setitem__, base, key, new)
    return _write_by_position(view, index, new, recorder)


def _marked_view(view: View, index: int) -> tuple[torch.Tensor, list[int]]:
    """The same view of a meta tensor whose strides tell its dimensions apart, and those strides."""
    shape = view.base.traced.value.type.shape
    strides = [1]
    for size in shape[:-1]:
        strides.append(strides[-1] * (size + 1))
    data = [traced.data for traced in view.operands]
    data[view.position] = torch.empty_strided(shape, strides[: len(shape)], device="meta")
    args, kwargs = fill((view.effects.op.args, view.effects.op.kwargs), data, "meta")
    returned = view.effects.op.fn(*args, **kwargs)
    return returned if isinstance(returned, torch.Tensor) else returned[index], strides


def _piece_key(view: View, index: int) -> tuple[Any, ...] | None:
    """The index that takes the same piece, read from where the piece lies in memory."""
    piece, strides = _marked_view(view, index)
    sizes = dict(zip(piece.stride(), piece.shape, strict=True))
    if not sizes.keys() <= set(strides):
        return None
    key: list[Any] = []
    for size, stride in zip(view.base.traced.value.type.shape, strides, strict=True):
        start = int(piece.storage_offset()) // stride % (size + 1)
        if stride not in sizes:
            key.append(start)
        elif sizes[stride] == size:
            key.append(slice(None))
        else:
            key.append(slice(start, start + sizes[stride]))
    return tuple(key)


def _write_by_position(view: View, index: int, new: Traced, recorder: Recorder) -> Traced:
    """Write through any view, by taking the same view of the elements' flat indices."""
    base = view.base.traced
    kind = base.value.type
    if _overlaps(view.effects.trial.results[index]):
        raise Refusal(
            f"this writes through a view ({view.effects.op.name}) in which several elements "
            "share memory. Call clone() on the view first."
        )
    positions = recorder.result(torch.arange, kind.numel, device=Placeholder.DEVICE)
    positions = _apply(view, recorder.result(torch.reshape, positions, kind.shape), recorder)[index]
    flat = recorder.result(torch.reshape, base, (kind.numel,))
    flat = recorder.result(torch.index_put, flat, (positions,), new)
    return recorder.result(torch.reshape, flat, kind.shape)


def _overlaps(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False
