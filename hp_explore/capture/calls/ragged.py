"""Values with a dimension whose length a router decides, as in a Python loop over experts.

They are traced at their mean length. That holds for any length, because every call on them is also
tried at another, and Python learns of the length only whether it is zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from hp_explore.capture.calls.assumptions import Assumptions
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.graph.arguments import call_op
from hp_explore.graph.known_values import matches_in
from hp_explore.graph.program import Call, Operand, Program, Value
from hp_explore.graph.pytree import substitute

_LONGER_BY = 7
_WRITES = ("index_add", "index_copy", "index_put", "setitem", "scatter_add")


def mark_ragged(call: Call) -> None:
    """Finds which dimension of each result follows the operands' ragged ones."""
    op = call.op
    if op.name == "routed_rows":
        for value in call.results:
            value.ragged = 0
    lengths = {v.type.shape[v.ragged] + _LONGER_BY for v in call.operands if v.ragged is not None}
    if not lengths:
        return

    def longer(value: Value) -> torch.Tensor:
        shape = value.shape_like([size + _LONGER_BY for size in value.type.shape])
        return torch.empty(shape, dtype=value.type.dtype, device="meta")

    fixed = Refusal(
        f"{op.name} does not work alike for any number of rows, and a router decides how many "
        "these are. Keep them along one dimension, and write -1 for its size."
    )
    try:
        with torch.no_grad():
            results = call_op(op, [*map(longer, call.operands)], "meta")
    except (RuntimeError, IndexError, ValueError):
        raise fixed from None
    if len(results) != len(call.results):
        raise fixed
    for value, result in zip(call.results, results, strict=True):
        pairs = enumerate(zip(value.type.shape, result.shape, strict=False))
        changed = [dim for dim, (old, new) in pairs if old != new]
        if (
            changed[1:]
            or result.ndim != value.type.ndim
            or any(result.shape[d] not in lengths for d in changed)
        ):
            raise fixed
        value.ragged = next(iter(changed), None)


class RoutedCount:
    """Stands for such a length, or a multiple of it. It can only be compared with zero."""

    def __init__(
        self, assumed: Assumptions, choices: Value, expert: int, counts: torch.Tensor | None = None
    ) -> None:
        self._assumed, self._choices, self.expert = assumed, choices, expert
        self.counts = counts  # The tensor of all experts' counts, if Python read it from one.

    def __bool__(self) -> bool:
        return not self._assumed.is_empty(self._choices, self.expert)

    def _is_above(self, number: Any, zero: int) -> bool:
        return bool(self) if type(number) is int and number == zero else self._refuse()

    def __eq__(self, number: object) -> bool:
        return not self._is_above(number, 0)

    def __gt__(self, number: Any) -> bool:
        return self._is_above(number, 0)

    def __ge__(self, number: Any) -> bool:
        return self._is_above(number, 1)

    def __lt__(self, number: Any) -> bool:
        return not self._is_above(number, 1)

    def __le__(self, number: Any) -> bool:
        return not self._is_above(number, 0)

    def _refuse(self, *others: Any) -> NoReturn:
        raise Refusal(UNKNOWN_COUNT)

    __index__ = __int__ = __float__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __hash__ = _refuse


UNKNOWN_COUNT = (
    "a router decides how many rows these are, so Python may ask only whether there are any, with "
    "numel() == 0 or shape[0] > 0. Write -1 for that size."
)


def routing_call(value: Value) -> Call:
    """The call that picked the rows of a ragged value."""
    while (call := value.producer) is not None and call.op.name != "routed_rows":
        value = next(each for each in call.operands if each.ragged is not None)
    assert call is not None
    return call


def expert_of(routing: Call) -> tuple[Value, int]:
    """The router's choices among which the call picks, and the expert for which it does."""
    matches = matches_in(routing.operands[0])
    assert matches is not None and matches.expert is not None
    return matches.among, matches.expert


def with_idle_experts(program: Program, asked: set[Value], idle: int) -> list[Any] | None:
    """What it computes if `asked` choose no expert of the parity `idle`; None if unknown."""

    def picks_nothing(call: Call) -> bool:
        choices, expert = expert_of(call)
        return choices in asked and expert % 2 == idle

    known: dict[Value, Any] = {value: value.name for value in program.sources}
    for call in program.calls:
        op, given = call.op, [known.get(value) for value in call.operands]
        if None in given or (op.name == "routed_rows" and picks_nothing(call)):
            if op.name in _WRITES and given[0] is not None:
                known[call.results[-1]] = given[0]
            continue
        arguments = substitute((op.args, op.kwargs), _numbered(given))
        for index, value in enumerate(call.results):
            known[value] = hash((op.name, repr(arguments), index))
    ends = [known.get(value) for value in (*program.outputs.values(), *program.updates.values())]
    return None if None in ends else ends


def _numbered(given: Sequence[Any]) -> Callable[[Any], Any]:
    return lambda leaf: given[leaf.index] if isinstance(leaf, Operand) else leaf
