"""Finds where a mixture of experts sorts its tokens by expert, works on them, and unsorts them.

Call by call, such code needs every token on every rank, since a sort mixes them all. As a group,
its calls treat each token on its own. This file proves that, by following each value's role from
the sort onwards. One use that it does not know, and the calls keep their ordinary rules.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from hp_explore.graph.op_names import CASTS
from hp_explore.graph.program import Call, Operand, Value
from hp_explore.graph.pytree import flat
from hp_explore.inference.solver.localise import local_call
from hp_explore.inference.solver.strategy import realise
from hp_explore.layout import Layout, Mesh
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.per_rank import Positions
from hp_explore.rules.rule import factors_in

_HOLD_IDS = frozenset({torch.int32, torch.int64, torch.float32, torch.float64})
_PROBE = Mesh(probe=2)


class Role(enum.Enum):
    """What a value of a routing holds. A pair is one token with one of its experts."""

    ORDER = "the place of each sorted pair among the unsorted"
    INVERSE = "the place of each unsorted pair among the sorted"
    TOKENS = "the token of each sorted pair"
    KEYS = "the expert of each sorted pair"
    ROWS = "anything else of each sorted pair"
    COUNTS = "how many pairs each expert has"
    OFFSETS = "where each expert's pairs end"


@dataclass(frozen=True)
class RoutedCall:
    """One call of a routing. The first dimension of `carrying` operands is of pairs or tokens."""

    kind: str  # "index", "invert", "pick", "each", "experts" or "unsort".
    carrying: frozenset[int]
    factor: str | None = None  # For "each": the rule's name for the pairs.
    sized: bool = False  # It is told the number of pairs, so that must not depend on the data.


@dataclass(eq=False)
class Routing:
    """The calls of one expert layer, from its sort to its unsort, and their values' roles."""

    ids: Value  # The expert of each pair, a token's pairs side by side.
    parts: dict[Call, RoutedCall] = field(default_factory=dict)
    roles: dict[Value, Role] = field(default_factory=dict)
    tokens: int = 0
    offsets: Value | None = None
    weights: list[Value] = field(default_factory=list)  # With one matrix for each expert.


def find_routings(
    calls: Sequence[Call], users: Mapping[Value, Sequence[Call]], seen_outside: set[Value]
) -> Iterator[Routing]:
    order = {call: index for index, call in enumerate(calls)}
    for call in calls:
        if call.op.name not in ("sort", "argsort") or Bound(call.op).get("descending"):
            continue
        ids = call.operands[0]
        if ids.type.ndim != 1 or ids.type.dtype not in (torch.int32, torch.int64):
            continue
        try:
            routing = _Proof(call, users, order).routing()
        except NoRule:
            continue
        if routing.weights and seen_outside.isdisjoint(routing.roles):
            yield routing


class _Proof:
    def __init__(
        self, sort: Call, users: Mapping[Value, Sequence[Call]], order: Mapping[Call, int]
    ) -> None:
        self.users, self.order = users, order
        self.found = Routing(sort.operands[0])
        self.pairs = self.found.tokens = sort.operands[0].type.shape[0]
        self.waiting: set[Call] = set()
        roles = (Role.KEYS, Role.ORDER)[-len(sort.results) :]
        self._accept(sort, RoutedCall("index", frozenset({0})), *roles)

    def routing(self) -> Routing:
        ids = self.found.ids
        casts = [call.results[0] for call in self.users.get(ids, ()) if _is_cast(call)]
        for value in (ids, *casts):
            for call in self.users.get(value, ()):
                if _counts(call):
                    self._accept(call, RoutedCall("index", frozenset({0})), Role.COUNTS)
        while self.waiting:
            call = min(self.waiting, key=self.order.__getitem__)
            self.waiting.remove(call)
            if call.bodies or call.op.random or not call.results:
                raise NoRule("a use that cannot be followed")
            self._follow(call, [self.found.roles.get(value) for value in call.operands])
        return self.found

    def _accept(self, call: Call, part: RoutedCall, *roles: Role) -> None:
        self.found.parts[call] = part
        for value, role in zip(call.results, roles, strict=False):
            self.found.roles[value] = role
            self.waiting.update(self.users.get(value, ()))

    def _follow(self, call: Call, given: list[Role | None]) -> None:
        name, first = call.op.name, given[0]
        on_first = RoutedCall("index", frozenset({0}))
        rule = rule_for(call.op)
        if len(given) == 1 and rule.shape_only and not any(rule.operands[0]):
            return  # As in `rows.new_zeros(size)`, which reads only the dtype.
        if len(given) == 1 and first not in (None, Role.ROWS) and _is_cast(call):
            assert first is not None
            self._accept(call, on_first, first)
        elif given == [Role.KEYS] and _counts(call):
            self._accept(call, on_first, Role.COUNTS)
        elif given == [Role.COUNTS] and name == "cumsum":
            self._accept(call, on_first, Role.OFFSETS)
        elif given == [Role.ORDER] and name == "empty_like":
            self._accept(call, on_first, Role.ROWS)
        elif given == [Role.ORDER] and name == "argsort":
            if Bound(call.op).get("descending"):
                raise NoRule("not the inverse")
            self._accept(call, on_first, Role.INVERSE)
        elif given == [Role.ORDER]:
            self._tokens(call)
        elif name in ("_grouped_mm", "grouped_mm"):
            self._experts(call, given)
        elif {Role.ORDER, Role.TOKENS, Role.INVERSE}.isdisjoint(given):
            self._each(call, given)
        elif len(given) == 2:
            self._pick(call, given)
        else:
            self._write(call, given)

    def _tokens(self, call: Call) -> None:
        bound = Bound(call.op)
        floors = call.op.name == "floor_divide" or (
            call.op.name == "div" and bound.get("rounding_mode") == "floor"
        )
        each = call.op.args[1] if len(call.op.args) > 1 else None
        if not floors or type(each) is not int or each < 1 or self.pairs % each:
            raise NoRule("not the tokens of the pairs")
        if self.found.tokens not in (self.pairs, self.pairs // each):
            raise NoRule("two numbers of tokens")
        self.found.tokens = self.pairs // each
        self._accept(call, RoutedCall("index", frozenset({0})), Role.TOKENS)

    def _experts(self, call: Call, given: list[Role | None]) -> None:
        if given != [Role.ROWS, None, Role.OFFSETS] or not rule_for(call.op).known:
            raise NoRule("other groups")
        if self.found.offsets not in (None, call.operands[2]):
            raise NoRule("two sets of groups")
        self.found.offsets = call.operands[2]
        self.found.weights.append(call.operands[1])
        self._accept(call, RoutedCall("experts", frozenset({0, 2})), Role.ROWS)

    def _pick(self, call: Call, given: list[Role | None]) -> None:
        if not _indexes_rows(call) or call.op.name not in ("getitem", "index_select"):
            raise NoRule("not a choice of rows")
        source, both = call.operands[0], frozenset({0, 1})
        if given[0] in (Role.ROWS, Role.KEYS) and given[1] is Role.INVERSE:
            self._accept(call, RoutedCall("unsort", both))
        elif given[0] is None and source.type.shape[0] == self._range_of(given[1]):
            keys = source is self.found.ids and given[1] is Role.ORDER
            plain = call.results[0].type.ndim == 1
            self._accept(call, RoutedCall("pick", both), Role.KEYS if keys and plain else Role.ROWS)
        else:
            raise NoRule("rows of something else")

    def _range_of(self, index: Role | None) -> int | None:
        return {Role.ORDER: self.pairs, Role.TOKENS: self.found.tokens}.get(index)  # type: ignore[arg-type]

    def _write(self, call: Call, given: list[Role | None]) -> None:
        name = call.op.name
        if len(given) != 3 or not _indexes_rows(call):
            raise NoRule("not a write to rows")
        base, _, values = call.operands
        # Writing by the order covers every row, so what the tensor held before does not matter.
        covers = name in ("index_copy", "setitem") and given[1] is Role.ORDER
        adds = name == "index_add" and given[0] is None
        if not (covers or adds) or base.type.shape[0] != self._range_of(given[1]):
            raise NoRule("a write that depends on the order")
        if given[0] not in (None, Role.ROWS):
            raise NoRule("a write to an index")
        if covers and _is_range(values, self.pairs) and base.type == call.operands[1].type:
            self._accept(call, RoutedCall("invert", frozenset({0, 1})), Role.INVERSE)
        elif given[2] is Role.ROWS and values.type.shape[1:] == base.type.shape[1:]:
            self._accept(call, RoutedCall("unsort", frozenset({0, 1, 2})))
        else:
            raise NoRule("values in another order")

    def _each(self, call: Call, given: list[Role | None]) -> None:
        """Accepts a call that does the same with each row, whatever its place."""
        rule = rule_for(call.op)
        carrying = frozenset(index for index, role in enumerate(given) if role)
        factor = rule.operands[min(carrying)][0]
        tensors = [*(rule.operands[index] for index in carrying), *rule.results]
        others = [dims for index, dims in enumerate(rule.operands) if index not in carrying]
        if (
            not {Role.ROWS, Role.KEYS, None}.issuperset(given)
            or not isinstance(factor, str)
            or factor not in rule.splittable
            or factor in rule.reductions
            or any(dims[:1] != (factor,) or factor in factors_in(dims[1:]) for dims in tensors)
            or any(factor in factors_in(dims) for dims in others)
            or any(value.type.shape[0] != self.pairs for value in call.results)
        ):
            raise NoRule("rows are mixed")
        replicated = [Layout.replicated(_PROBE, value.type.ndim) for value in call.operands]
        strategy = realise(rule, _PROBE, {factor: (_PROBE.axis("probe"),)}, {}, replicated)
        if strategy is None:
            raise NoRule("rows cannot be split")
        local = local_call(strategy)
        if any(isinstance(leaf, Positions) for leaf in flat((local.args, dict(local.kwargs)))):
            raise NoRule("a row's place matters")
        sized = (local.args, dict(local.kwargs)) != (call.op.args, dict(call.op.kwargs))
        part = RoutedCall("each", carrying, factor, sized)
        self._accept(call, part, *[Role.ROWS] * len(call.results))


def _is_cast(call: Call) -> bool:
    if call.op.name not in CASTS or len(call.operands) != 1 or len(call.results) != 1:
        return False
    return call.results[0].type.dtype in _HOLD_IDS


def _counts(call: Call) -> bool:
    """Whether it counts integers from 0 up, each in its own bin."""
    if call.op.name != "histc" or len(call.operands) != 1:
        return False
    bound = Bound(call.op)
    return bound.get("min") == 0 and bound.get("max") == call.results[0].type.shape[0] - 1 > 0


def _is_range(value: Value, length: int) -> bool:
    call = value.producer
    return call is not None and call.op.name == "arange" and call.op.args == (length,)


def _indexes_rows(call: Call) -> bool:
    """Whether its second operand, and nothing else, indexes the first dimension of its first."""
    op = call.op
    if op.name in ("index_select", "index_copy", "index_add"):
        bound = Bound(op)
        in_order = bound.first.index == 0 and bound.index.index == 1
        return in_order and bound.dim % bound.first.ndim == 0
    if op.name not in ("getitem", "setitem") or len(op.args) < 2:
        return False
    first, *rest = op.args[1] if isinstance(op.args[1], tuple) and op.args[1] else (op.args[1],)
    harmless = (Ellipsis, slice(None), *([None] if op.name == "getitem" else []))
    return isinstance(first, Operand) and all(entry in harmless for entry in rest)
