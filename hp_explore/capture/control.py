"""Recording `torch.cond` and `torch.while_loop`: each body once, on shapes alone."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hp_explore.capture.calls.functionalize import TensorCell
from hp_explore.capture.calls.proxies import Proxies
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import DependsOn, Traced
from hp_explore.graph.program import Body, Op, Operand, TensorType
from hp_explore.graph.torch_private import tree_flatten, tree_unflatten


@dataclass
class _RecordedBody:
    body: Body
    leaves: list[Any]  # Of what the function returned, with a `Traced` for each tensor.
    structure: Any

    @property
    def results(self) -> list[Traced]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Traced)]


class ControlFlow:
    def __init__(self, proxies: Proxies, unobserved: Callable[..., Any]) -> None:
        self._proxies = proxies
        self._recorder = proxies.recorder
        self._unobserved = unobserved

    def cond(self, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
        inputs, structure = self._unobserved(self._operands, "torch.cond", operands)
        kinds = [traced.value.type for traced in inputs]
        branches = [self._body(fn, kinds, structure) for fn in (true_fn, false_fn)]
        return self._unobserved(self._end_cond, pred, inputs, *branches)

    def while_loop(self, cond_fn: Any, body_fn: Any, carried: Any) -> Any:
        inputs, structure = self._unobserved(self._operands, "torch.while_loop", carried)
        kinds = [traced.value.type for traced in inputs]
        names = self._recorder.names_in_use.copy()
        while True:
            test, step = (self._body(fn, kinds, structure) for fn in (cond_fn, body_fn))
            later = self._unobserved(_after_one_iteration, kinds, step)
            if later == kinds:
                return self._unobserved(self._end_loop, inputs, structure, test, step)
            # A carried value has picked up a gradient, so later iterations begin with one.
            kinds, self._recorder.names_in_use = later, names.copy()

    def _operands(self, name: str, tree: Any) -> tuple[list[Traced], Any]:
        is_sequence = isinstance(tree, tuple | list)
        leaves, structure = tree_flatten(tuple(tree) if is_sequence else tree)
        if not is_sequence or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise Refusal(f"{name} takes its operands as a tuple of tensors, as in (x,).")
        return [self._proxies.traced(leaf) for leaf in leaves], structure

    def _body(self, fn: Any, kinds: Sequence[TensorType], structure: Any) -> _RecordedBody:
        recorder, outer = self._recorder, self._recorder.scope
        body = Body(recorder.new_values("carried", "carried", kinds), [], ())
        arguments = self._unobserved(self._tensors, body.arguments, DependsOn.INPUTS)
        self._unobserved(self._proxies.refresh_views)
        recorder.scope = dataclasses.replace(outer, nodes=body.nodes, in_body=True)
        try:
            with self._proxies.in_body():
                leaves, returned = tree_flatten(fn(*tree_unflatten(arguments, structure)))
                leaves = self._unobserved(self._proxies.with_traced, leaves, [])
        finally:
            recorder.scope = outer
        recorded = _RecordedBody(body, leaves, returned)
        body.results = tuple(traced.value for traced in recorded.results)
        return recorded

    def _tensors(self, values: Any, depends_on: DependsOn) -> list[torch.Tensor]:
        made = []
        for value in values:
            data = torch.empty(value.type.shape, dtype=value.type.dtype, device="meta")
            traced = Traced(value, data.requires_grad_(value.type.requires_grad), depends_on)
            made.append(self._proxies.new(TensorCell(traced)))
        return made

    def _end_cond(
        self, pred: Any, inputs: list[Traced], yes: _RecordedBody, no: _RecordedBody
    ) -> Any:
        condition = self._proxies.traced(pred)
        _check_condition("the predicate of torch.cond", [condition])
        one, other = (list(map(_described, branch.leaves)) for branch in (yes, no))
        if one != other or yes.structure != no.structure:
            raise Refusal(
                f"the branches of torch.cond must give the same structure, shapes and dtypes. One "
                f"gives {tree_unflatten(one, yes.structure)}, and the other "
                f"{tree_unflatten(other, no.structure)}.".replace("'", "")
            )
        kinds = list(map(_either, yes.results, no.results))
        made = iter(self._append(torch.cond, [condition, *inputs], kinds, yes, no))
        leaves = [next(made) if isinstance(leaf, Traced) else leaf for leaf in yes.leaves]
        return tree_unflatten(leaves, yes.structure)

    def _end_loop(
        self, inputs: list[Traced], structure: Any, test: _RecordedBody, step: _RecordedBody
    ) -> Any:
        _check_condition("the condition of torch.while_loop", test.leaves)
        kinds = [value.type for value in step.body.arguments]
        return tree_unflatten(self._append(torch.while_loop, inputs, kinds, test, step), structure)

    def _append(
        self, fn: Any, inputs: list[Traced], kinds: list[TensorType], *parts: _RecordedBody
    ) -> list[torch.Tensor]:
        if not kinds:
            raise Refusal(f"torch.{fn.__name__} must give at least one tensor.")
        tracked = torch.is_grad_enabled()
        slots = tuple(Operand.of(traced.value.type, index) for index, traced in enumerate(inputs))
        results = tuple(TensorType(k.shape, k.dtype, k.requires_grad and tracked) for k in kinds)
        returned = tuple(Operand((), kind.dtype, index=index) for index, kind in enumerate(kinds))
        op = Op(fn, fn.__name__, slots, {}, slots, results, grad_enabled=tracked, returned=returned)
        bodies = tuple(part.body for part in parts)
        call = self._recorder.append(op, [traced.value for traced in inputs], bodies=bodies)
        sources = [*inputs, *(traced for part in parts for traced in part.results)]
        return self._tensors(call.results, max(traced.depends_on for traced in sources))


def _after_one_iteration(kinds: Sequence[TensorType], step: _RecordedBody) -> list[TensorType]:
    before, after = list(map(_described, kinds)), list(map(_described, step.leaves))
    if before != after:
        raise Refusal(
            f"the body of torch.while_loop must give the shapes and dtypes that it takes. It takes "
            f"({', '.join(before)}) and gives ({', '.join(after)})."
        )
    return list(map(_either, kinds, step.results))


def _either(one: Traced | TensorType, other: Traced) -> TensorType:
    """The type of a value that may be either: it has a gradient if one of them has."""
    kind = one.value.type if isinstance(one, Traced) else one
    return TensorType(kind.shape, kind.dtype, kind.requires_grad or other.value.type.requires_grad)


def _check_condition(name: str, leaves: Sequence[Any]) -> None:
    if len(leaves) != 1 or not isinstance(leaves[0], Traced) or leaves[0].value.type.numel != 1:
        found = ", ".join(map(_described, leaves))
        raise Refusal(f"{name} must be a tensor with one element, not {found}.")


def _described(leaf: Any) -> str:
    kind = leaf.value.type if isinstance(leaf, Traced) else leaf
    return kind.text if isinstance(kind, TensorType) else repr(leaf)
