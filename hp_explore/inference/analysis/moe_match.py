"""Finds where a mixture of experts sorts its tokens by expert, works on them, and unsorts them.

Call by call, such code needs every token on every rank, since a sort mixes them all. As a group,
its calls treat each token on its own. This file proves that, by following each value's role from
the sort onwards. One use that it does not know, and the calls keep their ordinary rules.
"""

import contextlib
import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from hp_explore.graph.known_values import is_range
from hp_explore.graph.op_names import RESHAPES
from hp_explore.graph.program import Call, Operand, Value
from hp_explore.graph.pytree import flat
from hp_explore.inference.analysis.moe_counts import count_in, is_exact_cast, original
from hp_explore.inference.solver.localise import local_call
from hp_explore.inference.solver.strategy import realise
from hp_explore.layout import Layout, Mesh
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.per_rank import Positions
from hp_explore.rules.rule import factors_in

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

    kind: str  # "index", "invert", "widen", "pick", "each", "experts" or "unsort".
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
    token_dim: int = 0  # Of `ids`, which in a loop over experts is one expert's mask.
    token_dims: dict[Value, int] = field(default_factory=dict)  # Of the tensors that are counted.
    offsets: Value | None = None
    totals: set[Value] = field(default_factory=set)  # Counts that need no sorted value.
    counted: list[int] = field(default_factory=list)  # The first sizes of the ids that those count.
    counts_all: bool = False  # Whether other calls read those, and mean the sum over all ranks.
    weights: list[Value] = field(default_factory=list)  # With one matrix for each expert.


def find_routings(
    calls: Sequence[Call], users: Mapping[Value, Sequence[Call]], seen_outside: set[Value]
) -> Iterator[Routing]:
    order = {call: index for index, call in enumerate(calls)}
    counts: dict[Value, list[Call]] = defaultdict(list)
    for call in calls:
        if count := count_in(call):
            counts[original(count.ids)].append(call)
    for call in calls:
        if call.op.name == "routed_rows":
            yield from _loop_routing(call, users, order)
        if call.op.name not in ("sort", "argsort") or Bound(call.op).get("descending"):
            continue
        ids = call.operands[0]
        if ids.type.ndim != 1 or ids.type.dtype not in (torch.int32, torch.int64):
            continue
        try:
            routing = _Proof(call, users, order).of_sort(counts[original(ids)])
        except NoRule:
            continue
        if routing.weights and seen_outside.isdisjoint(routing.roles.keys() - routing.totals):
            yield routing


def _loop_routing(
    call: Call, users: Mapping[Value, Sequence[Call]], order: Mapping[Call, int]
) -> Iterator[Routing]:
    """One turn of a loop over experts. Any dimension of its mask may be that of the tokens."""
    for dim in range(len(call.results)):
        with contextlib.suppress(NoRule):
            routing = _Proof(call, users, order).of_mask(dim)
            if not any(part.sized for part in routing.parts.values()):
                yield routing
                return


class _Proof:
    def __init__(
        self, first: Call, users: Mapping[Value, Sequence[Call]], order: Mapping[Call, int]
    ) -> None:
        self.first, self.users, self.order = first, users, order
        self.found = Routing(first.operands[0])
        self.pairs = self.found.tokens = first.results[0].type.shape[0]
        self.waiting: set[Call] = set()

    def of_mask(self, dim: int) -> Routing:
        self.found.tokens, self.found.token_dim = self.found.ids.type.shape[dim], dim
        roles = [Role.TOKENS if at == dim else Role.ROWS for at in range(len(self.first.results))]
        self._accept(self.first, RoutedCall("index", frozenset({0})), *roles)
        return self._followed()

    def of_sort(self, counts: Sequence[Call]) -> Routing:
        """`counts` are the calls that count the unsorted ids."""
        roles = (Role.KEYS, Role.ORDER)[-len(self.first.results) :]
        self._accept(self.first, RoutedCall("index", frozenset({0})), *roles)
        for call in counts:
            count = count_in(call)
            if count and not count.is_cumulative and self._leads_to_offsets(call):
                entries = [call.operands[index] for index in count.carrying]
                self.found.counted += [each.type.shape[count.dim] for each in entries]
                self.found.token_dims |= dict.fromkeys(entries, count.dim)
                self._accept(call, RoutedCall("index", count.carrying), Role.COUNTS)
                self.found.totals.add(call.results[0])
        return self._followed()

    def _followed(self) -> Routing:
        while self.waiting:
            call = min(self.waiting, key=self.order.__getitem__)
            self.waiting.remove(call)
            if self._reads_totals(call):
                continue
            if call.bodies or call.op.random or not call.results:
                raise NoRule("a use that cannot be followed")
            self._follow(call, [self.found.roles.get(value) for value in call.operands])
        return self.found

    def _leads_to_offsets(self, call: Call) -> bool:
        users = self.users.get(call.results[0], ())
        return any(
            each.op.name == "cumsum" or (is_exact_cast(each) and self._leads_to_offsets(each))
            for each in users
        )

    def _reads_totals(self, call: Call) -> bool:
        """Whether it wants the counts of all ranks' tokens, as a balance loss does."""
        routed = [value for value in call.operands if value in self.found.roles]
        if not self.found.totals.issuperset(routed) or call.op.name == "cumsum":
            return False
        if is_exact_cast(call) and self._leads_to_offsets(call):
            self.found.totals.add(call.results[0])
            return False
        self.found.counts_all = True
        return True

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
        if len(given) == 1 and first not in (None, Role.ROWS) and is_exact_cast(call):
            assert first is not None
            self._accept(call, on_first, first)
        elif (count := count_in(call)) and self.found.roles.get(original(count.ids)) is Role.KEYS:
            role = Role.OFFSETS if count.is_cumulative else Role.COUNTS
            self._accept(call, RoutedCall("index", count.carrying), role)
        elif given == [Role.TOKENS] and (_widens(call) or _is_same_column(call)):
            self._accept(call, RoutedCall("widen", frozenset({0})), Role.TOKENS)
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
        elif self.first.op.name == "routed_rows" and name in ("getitem", "setitem"):
            self._subscript(call, given)
        elif len(given) == 2:
            self._pick(call, given)
        else:
            self._write(call, given)

    def _tokens(self, call: Call) -> None:
        bound = Bound(call.op)
        floors = call.op.name == "floor_divide" or (
            call.op.name == "div" and bound.get("rounding_mode") in ("floor", "trunc")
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
        if not _indexes_rows(call) or call.op.name not in ("getitem", "index_select", "gather"):
            raise NoRule("not a choice of rows")
        source, both = call.operands[0], frozenset({0, 1})
        if given[0] in (Role.ROWS, Role.KEYS) and given[1] is Role.INVERSE:
            self._accept(call, RoutedCall("unsort", both))
        elif given[0] is None and source.type.shape[0] == self._range_of(given[1]):
            keys = original(source) is original(self.found.ids) and given[1] is Role.ORDER
            plain = call.results[0].type.ndim == 1
            self._accept(call, RoutedCall("pick", both), Role.KEYS if keys and plain else Role.ROWS)
        else:
            raise NoRule("rows of something else")

    def _subscript(self, call: Call, given: list[Role | None]) -> None:
        """`x[tokens, slots, None]` in a loop: read, or written with a value for each row."""
        index, tensor = call.op.args[1], call.operands[0]
        entries = index if isinstance(index, tuple) else (index,)
        if call.op.name == "getitem" and entries[0] is None:
            entries = entries[1:]
        count = sum(isinstance(entry, Operand) for entry in entries)
        wanted = [None, Role.TOKENS, *[Role.ROWS] * (len(given) - 2)]
        rest = all(x in (None, Ellipsis) or isinstance(x, slice | int) for x in entries[count:])
        flat = all(value.type.ndim == 1 for value in call.operands[1 : count + 1])
        if given != wanted or not (rest and flat) or tensor.type.shape[0] != self.found.tokens:
            raise NoRule("rows of something else")
        every = frozenset(range(len(given)))
        if call.op.name == "getitem":
            self._accept(call, RoutedCall("pick", every), Role.ROWS)
        else:
            self._accept(call, RoutedCall("unsort", every))

    def _range_of(self, index: Role | None) -> int | None:
        return {Role.ORDER: self.pairs, Role.TOKENS: self.found.tokens}.get(index)  # type: ignore[arg-type]

    def _write(self, call: Call, given: list[Role | None]) -> None:
        name = call.op.name
        if len(given) != 3 or not _indexes_rows(call):
            raise NoRule("not a write to rows")
        base, _, values = call.operands
        # Writing by the order covers every row, so what the tensor held before does not matter.
        covers = name in ("index_copy", "setitem") and given[1] is Role.ORDER
        adds = name in ("index_add", "scatter_add") and given[0] is None
        if not (covers or adds) or base.type.shape[0] != self._range_of(given[1]):
            raise NoRule("a write that depends on the order")
        if given[0] not in (None, Role.ROWS):
            raise NoRule("a write to an index")
        if covers and is_range(values, self.pairs) and base.type == call.operands[1].type:
            self._accept(call, RoutedCall("invert", frozenset({0, 1})), Role.INVERSE)
        elif given[2] is Role.ROWS and values.type.shape[1:] == base.type.shape[1:]:
            self._accept(call, RoutedCall("unsort", frozenset({0, 1, 2})))
        else:
            raise NoRule("values in another order")

    def _each(self, call: Call, given: list[Role | None]) -> None:
        """Accepts a call that does the same with each row, whatever its place."""
        rule = rule_for(call.op)
        carrying = frozenset(index for index, role in enumerate(given) if role)
        values = [*(call.operands[index] for index in carrying), *call.results]
        described = [*(rule.operands[index] for index in carrying), *rule.results]
        # In a loop, the rows may come after a dimension of size 1.
        tensors = [dims[rows_dim(value) :] for value, dims in zip(values, described, strict=True)]
        factor = next(iter(tensors[0]), None)
        others = [dims for index, dims in enumerate(rule.operands) if index not in carrying]
        if (
            not {Role.ROWS, Role.KEYS, None}.issuperset(given)
            or not isinstance(factor, str)
            or factor not in rule.splittable
            or factor in rule.reductions
            or any(dims[:1] != (factor,) or factor in factors_in(dims[1:]) for dims in tensors)
            or any(factor in factors_in(dims) for dims in others)
            or any(value.type.shape[rows_dim(value)] != self.pairs for value in call.results)
            or any(math.prod(value.type.shape[: rows_dim(value)]) != 1 for value in values)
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


def rows_dim(value: Value) -> int:
    return value.ragged or 0


def _widens(call: Call) -> bool:
    """Whether it repeats each entry along a new last dimension, as for `gather`."""
    before, after = call.operands[0].type.shape, call.results[0].type.shape
    moves = call.op.name in RESHAPES or (call.op.name == "getitem" and after == (*before, 1))
    return (moves or call.op.name == "expand") and len(after) == 2 and after[0] == before[0]


def _is_same_column(call: Call) -> bool:
    """Whether it only adds or drops a last dimension of size 1, as after `nonzero`."""
    before, after = call.operands[0].type.shape, call.results[0].type.shape
    is_column = all(shape in (before[:1], (before[0], 1)) for shape in (before, after))
    if call.op.name == "getitem":
        return is_column and call.op.args[1] in ((slice(None), 0), (Ellipsis, 0))
    return is_column and call.op.name in RESHAPES | {"stack"}


def _indexes_rows(call: Call) -> bool:
    """Whether its second operand, and nothing else, indexes the first dimension of its first."""
    op = call.op
    if op.name in ("index_select", "index_copy", "index_add", "gather", "scatter_add"):
        bound = Bound(op)
        in_order = bound.first.index == 0 and bound.index.index == 1
        is_wide = op.name in ("gather", "scatter_add")
        in_order &= not is_wide or bound.index.shape[1:] == bound.first.shape[1:]
        return in_order and bound.dim % bound.first.ndim == 0
    if op.name not in ("getitem", "setitem") or len(op.args) < 2:
        return False
    first, *rest = op.args[1] if isinstance(op.args[1], tuple) and op.args[1] else (op.args[1],)
    harmless = (Ellipsis, slice(None), *([None] if op.name == "getitem" else []))
    return isinstance(first, Operand) and all(entry in harmless for entry in rest)
