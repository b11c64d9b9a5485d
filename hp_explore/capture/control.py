"""Recording `torch.cond` and `torch.while_loop`: each body once, on shapes alone."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hp_explore.capture.calls.functionalize import TensorCell
from hp_explore.capture.calls.proxies import Proxies
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import Evaluated, Origin
from hp_explore.graph.program import Body, Op, Operand, TensorType
from hp_explore.graph.torch_private import tree_flatten, tree_unflatten


@dataclass
class _RecordedBody:
    body: Body
    leaves: list[Any]  # Of what the function returned, with a `Evaluated` for each tensor.
    structure: Any

    @property
    def states(self) -> list[Evaluated]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Evaluated)]


class ControlFlow:
    def __init__(self, handles: Proxies, unobserved: Callable[..., Any]) -> None:
        self._handles = handles
        self._recorder = handles.recorder
        self._unobserved = unobserved

    def cond(self, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
        states, structure = self._unobserved(self._operands, "torch.cond", operands)
        kinds = [state.value.type for state in states]
        branches = [self._body(fn, kinds, structure) for fn in (true_fn, false_fn)]
        return self._unobserved(self._end_cond, pred, states, *branches)

    def while_loop(self, cond_fn: Any, body_fn: Any, carried: Any) -> Any:
        states, structure = self._unobserved(self._operands, "torch.while_loop", carried)
        kinds = [state.value.type for state in states]
        names = self._recorder.names_in_use.copy()
        while True:
            test, turn = (self._body(fn, kinds, structure) for fn in (cond_fn, body_fn))
            later = self._unobserved(_after_a_turn, kinds, turn)
            if later == kinds:
                return self._unobserved(self._end_loop, states, structure, test, turn)
            # A carried value has picked up a gradient, so later turns begin with one.
            kinds, self._recorder.names_in_use = later, names.copy()

    def _operands(self, name: str, tree: Any) -> tuple[list[Evaluated], Any]:
        is_sequence = isinstance(tree, tuple | list)
        leaves, structure = tree_flatten(tuple(tree) if is_sequence else tree)
        if not is_sequence or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise Refusal(f"{name} takes its operands as a tuple of tensors, as in (x,).")
        return [self._handles.state(leaf) for leaf in leaves], structure

    def _body(self, fn: Any, kinds: Sequence[TensorType], structure: Any) -> _RecordedBody:
        recorder, outer = self._recorder, self._recorder.scope
        body = Body(recorder.new_values("carried", "carried", kinds), [], ())
        arguments = self._unobserved(self._tensors, body.arguments, Origin.INPUTS)
        self._unobserved(self._handles.refresh_views)
        recorder.scope = dataclasses.replace(outer, nodes=body.nodes, in_body=True)
        try:
            with self._handles.in_body():
                leaves, returned = tree_flatten(fn(*tree_unflatten(arguments, structure)))
                leaves = self._unobserved(self._handles.with_states, leaves, [])
        finally:
            recorder.scope = outer
        recorded = _RecordedBody(body, leaves, returned)
        body.results = tuple(state.value for state in recorded.states)
        return recorded

    def _tensors(self, values: Any, origin: Origin) -> list[torch.Tensor]:
        handles = []
        for value in values:
            kind = value.type
            data = torch.empty(kind.shape, dtype=kind.dtype, device="meta")
            state = Evaluated(value, data.requires_grad_(kind.requires_grad), origin)
            handles.append(self._handles.new(TensorCell(state)))
        return handles

    def _end_cond(
        self, pred: Any, states: list[Evaluated], yes: _RecordedBody, no: _RecordedBody
    ) -> Any:
        condition = self._handles.state(pred)
        _check_condition("the predicate of torch.cond", [condition])
        one, other = (list(map(_described, branch.leaves)) for branch in (yes, no))
        if one != other or yes.structure != no.structure:
            raise Refusal(
                f"the branches of torch.cond must give the same structure, shapes and dtypes. One "
                f"gives {tree_unflatten(one, yes.structure)}, and the other "
                f"{tree_unflatten(other, no.structure)}.".replace("'", "")
            )
        kinds = list(map(_either, yes.states, no.states))
        made = iter(self._append(torch.cond, [condition, *states], kinds, yes, no))
        leaves = [next(made) if isinstance(leaf, Evaluated) else leaf for leaf in yes.leaves]
        return tree_unflatten(leaves, yes.structure)

    def _end_loop(
        self, states: list[Evaluated], structure: Any, test: _RecordedBody, turn: _RecordedBody
    ) -> Any:
        _check_condition("the condition of torch.while_loop", test.leaves)
        kinds = [value.type for value in turn.body.arguments]
        return tree_unflatten(self._append(torch.while_loop, states, kinds, test, turn), structure)

    def _append(
        self, fn: Any, states: list[Evaluated], kinds: list[TensorType], *parts: _RecordedBody
    ) -> list[torch.Tensor]:
        if not kinds:
            raise Refusal(f"torch.{fn.__name__} must give at least one tensor.")
        tracked = torch.is_grad_enabled()
        operands = tuple(
            Operand(kind.shape, kind.dtype, kind.requires_grad, index)
            for index, kind in enumerate(state.value.type for state in states)
        )
        results = tuple(TensorType(k.shape, k.dtype, k.requires_grad and tracked) for k in kinds)
        returned = tuple(Operand((), kind.dtype, index=index) for index, kind in enumerate(kinds))
        op = Op(
            fn,
            fn.__name__,
            operands,
            {},
            operands,
            results,
            grad_enabled=tracked,
            returned=returned,
        )
        bodies = tuple(part.body for part in parts)
        call = self._recorder.append(op, [state.value for state in states], bodies=bodies)
        sources = [*states, *(state for part in parts for state in part.states)]
        return self._tensors(call.results, max(state.origin for state in sources))


def _after_a_turn(kinds: Sequence[TensorType], turn: _RecordedBody) -> list[TensorType]:
    before, after = list(map(_described, kinds)), list(map(_described, turn.leaves))
    if before != after:
        raise Refusal(
            f"the body of torch.while_loop must give the shapes and dtypes that it takes. It takes "
            f"({', '.join(before)}) and gives ({', '.join(after)})."
        )
    return list(map(_either, kinds, turn.states))


def _either(one: Evaluated | TensorType, other: Evaluated) -> TensorType:
    """The type of a value that may be either: it has a gradient if one of them has."""
    kind = one.value.type if isinstance(one, Evaluated) else one
    return TensorType(kind.shape, kind.dtype, kind.requires_grad or other.value.type.requires_grad)


def _check_condition(name: str, leaves: Sequence[Any]) -> None:
    if len(leaves) != 1 or not isinstance(leaves[0], Evaluated) or leaves[0].value.type.numel != 1:
        found = ", ".join(map(_described, leaves))
        raise Refusal(f"{name} must be a tensor with one element, not {found}.")


def _described(leaf: Any) -> str:
    kind = leaf.value.type if isinstance(leaf, Evaluated) else leaf
    return kind.text if isinstance(kind, TensorType) else repr(leaf)
