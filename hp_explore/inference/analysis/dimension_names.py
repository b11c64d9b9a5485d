"""Names for dimensions: attention, embeddings and norms show some, and calls pass them on."""

import functools
from collections.abc import Iterator, Sequence

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.op_names import RESHAPES
from hp_explore.graph.program import Call, Op, Program, Value
from hp_explore.inference.analysis.program_facts import ProgramFacts, facts_of
from hp_explore.rules import rule_for
from hp_explore.rules.rule import Product

Names = tuple[str | None, ...]
Dim = tuple[Value, int]
Place = tuple[int, int]  # A tensor's index among a call's operands and results, and a dimension.

_ATTENTION = (None, "heads", "sequence", "head size")
_AFTER_SOFTMAX = frozenset({"to", "type", "type_as", "dropout"})
_BEFORE_WEIGHTS = _AFTER_SOFTMAX | {"softmax", "add", "mul", "div", "masked_fill"}


def dimension_names(program: Program) -> dict[Value, Names]:
    """A name or None for each dimension of each value that has a named one.

    The names are batch, sequence, heads, head size, hidden and vocabulary, and products of those
    for merged dimensions, as in `batch×sequence`. A dimension that would have two has none.
    """
    return _name(facts_of(program))


class DimClasses:
    """Dimensions that are the same, by union and find."""

    def __init__(self) -> None:
        self._parent: dict[Dim, Dim] = {}
        self.parts: dict[Dim, Sequence[Dim]] = {}

    def find(self, dim: Dim) -> Dim:
        root = dim
        while root in self._parent:
            root = self._parent[root]
        while dim != root:
            self._parent[dim], dim = root, self._parent[dim]
        return root

    def join(self, one: Dim, other: Dim) -> None:
        one, other = self.find(one), self.find(other)
        if one != other:
            self._parent[other] = one
            if other in self.parts:
                self.parts.setdefault(one, self.parts.pop(other))

    def compose(self, merged: Dim, parts: Sequence[Dim]) -> None:
        known = self.parts.setdefault(self.find(merged), parts)
        if list(map(_size, known)) == list(map(_size, parts)):
            for one, other in zip(known, parts, strict=True):
                self.join(one, other)


def _size(dim: Dim) -> int:
    return dim[0].type.shape[dim[1]]


def _links(op: Op) -> list[tuple[Place, list[Place]]]:
    """Each dimension of a call with those that it equals or merges, as the call's rule says."""
    rule, shapes = rule_for(op), [each.shape for each in op.operands + op.results]
    first: dict[tuple[object, int], Place] = {}
    links = []
    for tensor, dims in enumerate(rule.operands + rule.results):
        for dim, (factor, size) in enumerate(zip(dims, shapes[tensor], strict=True)):
            # A 1 is there for broadcasting, unless it is a batch of one or a view moves it.
            if factor and (size > 1 or dim == 0 or op.aliases is not None):
                links.append(((tensor, dim), [first.setdefault((factor, size), (tensor, dim))]))
    for (merged, _), place in first.items():
        if isinstance(merged, Product) and all(part in first for part in merged.factors):
            links.append((place, [first[part] for part in merged.factors]))
    if op.name in RESHAPES and shapes[0][:1] == shapes[-1][:1] == (1,):
        links.append(((0, 0), [(len(shapes) - 1, 0)]))
    return links


@cached_analysis
def dim_classes(facts: ProgramFacts) -> DimClasses:
    classes, links = DimClasses(), functools.cache(_links)
    for call in facts.calls:
        values = (*call.operands, *call.results)
        for (place, dim), parts in () if call.bodies or not call.results else links(call.op):
            merged, dims = (values[place], dim), [(values[at], d) for at, d in parts]
            if len(dims) == 1:
                classes.join(merged, dims[0])
            else:
                classes.compose(merged, dims)
    return classes


@cached_analysis
def _name(facts: ProgramFacts) -> dict[Value, Names]:
    program, calls, classes = facts.program, facts.calls, dim_classes(facts)
    seen: dict[Dim, str | None] = {}
    for value, names in (shown for call in calls for shown in _shown_by(call)):
        for dim, name in enumerate(names):
            if name and seen.setdefault(root := classes.find((value, dim)), name) != name:
                seen[root] = None
    first = next((value for value in program.inputs.values() if value.type.ndim > 1), None)
    if first and program.params:
        # By torch's convention, unless the graph has shown that this input has it elsewhere.
        roots = [classes.find((first, dim)) for dim in range(first.type.ndim)]
        if "batch" not in map(seen.get, roots):
            seen.setdefault(roots[0], "batch")

    words = {_size(root) for root, name in seen.items() if name == "vocabulary"}
    for value in program.outputs.values():
        if value.type.ndim == 3 and value.type.shape[2] in words:
            seen.setdefault(classes.find((value, 2)), "vocabulary")

    @functools.cache
    def name_of(root: Dim) -> str | None:
        if root in seen:
            return seen[root]
        parts = [seen.get(classes.find(part)) for part in classes.parts.get(root, ())]
        return "×".join(filter(None, parts)) if parts and all(parts) else None

    found = {}
    for value in (*program.sources, *(value for call in calls for value in call.results)):
        names = tuple(name_of(classes.find((value, dim))) for dim in range(value.type.ndim))
        if any(names):
            found[value] = names
    return found


def _shown_by(call: Call) -> Iterator[tuple[Value, Names]]:
    name, operands = call.op.name, call.operands
    ndim = operands[0].type.ndim if operands else 0
    if name == "scaled_dot_product_attention" and ndim == 4:
        yield from ((value, _ATTENTION) for value in operands[:3] if value.type.ndim == 4)
    elif name == "multi_head_attention_forward" and ndim == 3:
        yield from ((value, ("sequence", "batch", "hidden")) for value in operands[:3])
    elif name == "matmul" and ndim == 4 and _is_softmax(operands[0]):
        scores = _behind(operands[0], _BEFORE_WEIGHTS).producer
        if scores and scores.op.name == "matmul" and scores.operands[0].type.ndim == 4:
            yield scores.operands[0], _ATTENTION
        yield operands[0], (None, "heads", "sequence", "sequence")
        yield call.results[0], _ATTENTION
    elif name == "embedding" and ndim == 2 and _is_input(operands[0]):
        yield operands[0], ("batch", "sequence")
        yield operands[1], ("vocabulary", "hidden")
    elif name in ("layer_norm", "rms_norm") and ndim == 3:
        yield operands[0], (None, None, "hidden")


def _behind(value: Value, names: frozenset[str]) -> Value:
    while value.producer and value.producer.op.name in names:
        value = value.producer.operands[0]
    return value


def _is_softmax(value: Value) -> bool:
    maker = _behind(value, _AFTER_SOFTMAX).producer
    return maker is not None and maker.op.name == "softmax"


def _is_input(value: Value) -> bool:
    return _behind(value, frozenset({"to", "view", "reshape"})).kind == "input"
