"""A search for shapes and dtypes that suit a typed call, where the user has given none.

Each candidate is tried by tracing it. The likeliest come first: what a name was before, what
stood in its place, and what the gallery gives that operator.
"""

import ast
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from hp_explore.display import listed
from hp_explore.errors import TraceError
from hp_explore.graph import Program
from hp_explore.rules.examples import example_of, operators
from hp_explore.widgets.gallery.typed_call import (
    Tensors,
    TypedCall,
    bound_names,
    made_up,
    parsed,
    tensor_names,
)

_MOST_TRIALS = 120
_MOST_SECONDS = 10
_USUAL_SIZE = 8
_MOST_SIZES = 3
_LARGEST_SIZE = 4096


def with_suitable_tensors(
    call: TypedCall,
    untyped: Sequence[str],
    earlier: Sequence[TypedCall],
    progress: Callable[[int], Any],
) -> tuple[TypedCall, Program]:
    """Find tensors for the names in `untyped`, and return the completed call and its program.

    `earlier` has the latest call last. Where nothing suits the call's other tensors, those that
    the user has never resized change too.
    """
    if not untyped:
        return _as_it_is_or_like_the_example(call, earlier[-1], progress)
    search = _ShapeSearch(call, progress)
    spare = tuple(name for name in call.tensors if name in untyped or name not in call.resized_from)
    for names in dict.fromkeys([tuple(untyped), spare]):
        if found := search.solve(list(names), _suggestions(call, list(names), earlier)):
            return call.with_tensors(found).traced(progress)
    one = len(untyped) == 1
    raise TraceError(
        f"{search.first_error or 'No shapes were found in time.'}\n{listed(list(untyped))} "
        f"{'is taken for a tensor' if one else 'are taken for tensors'}, and no type that was "
        f"tried works. Write {'it' if one else 'them'} beside the call."
    )


def _as_it_is_or_like_the_example(
    call: TypedCall, last: TypedCall, progress: Callable[[int], Any]
) -> tuple[TypedCall, Program]:
    """Trace the call. If it fails and has a new operator, try that operator's example shapes."""
    try:
        return call.traced(progress)
    except TraceError as error:
        if call.text == last.text:
            raise
        examples = example_tensors(call.text) if _called(call.text) - _called(last.text) else {}
        spare = {n: t for n, t in examples.items() if n in call.tensors.keys() - call.resized_from}
        with contextlib.suppress(TraceError):
            if spare:
                return call.with_tensors(spare).traced(progress)
        raise TraceError(f"{error}\nChange the types, or empty them to have them chosen.") from None


def example_tensors(text: str) -> dict[str, torch.Tensor]:
    """For each name that is passed straight to an operator, what its example passes there."""
    by_title = {each.title: each.name for each in operators()}
    found: dict[str, torch.Tensor] = {}

    def pair(node: ast.expr, example: Any) -> None:
        if isinstance(node, ast.Name) and isinstance(example, torch.Tensor):
            found.setdefault(node.id, example)
        elif isinstance(node, ast.List | ast.Tuple) and isinstance(example, list | tuple):
            for item, its_example in zip(node.elts, itertools.cycle(example)):
                pair(item, its_example)

    for node in ast.walk(parsed(text)):
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
            continue
        owner, method = node.func.value, node.func.attr
        is_method = not ast.unparse(node.func).startswith(("torch.", "F."))
        titles = (ast.unparse(node.func), *(f"{p}.{method}" for p in ("Tensor", "torch", "F")))
        if name := next(filter(None, map(by_title.get, titles)), None):
            _, args, kwargs = example_of(name)
            pair(ast.Tuple(([owner] * is_method + node.args)[: len(args)]), args)
            for keyword in node.keywords:
                pair(keyword.value, kwargs.get(keyword.arg or ""))
    return found


def _suggestions(call: TypedCall, names: list[str], earlier: Sequence[TypedCall]) -> list[Tensors]:
    """Sets of tensors that belong together, the likeliest first. Each may lack some names."""
    last = earlier[-1]
    new = [name for name in names if name not in last.tensors]
    before = {name: t for each in earlier for name, t in each.tensors.items() if name in new}
    gone = [tensor for name, tensor in last.tensors.items() if name not in call.tensors]
    renamed, examples = dict(zip(new, gone, strict=False)), example_tensors(call.text)
    is_renaming = _called(call.text) == _called(last.text)
    return [before, *([renamed, examples] if is_renaming else [examples, renamed])]


def _called(text: str) -> set[str]:
    calls = (node for node in ast.walk(parsed(text)) if isinstance(node, ast.Call))
    return {ast.unparse(node.func).rpartition(".")[2] for node in calls}


class _ShapeSearch:
    def __init__(self, call: TypedCall, progress: Callable[[int], Any]) -> None:
        self._call, self._progress = call, progress
        self._deadline, self._trials_left = time.monotonic() + _MOST_SECONDS, 0
        self.first_error = ""

    def solve(self, names: list[str], suggestions: list[Tensors]) -> Tensors | None:
        self._trials_left = _MOST_TRIALS
        usual = {name: self._usual(name, names) for name in names}
        for suggested in (*filter(None, suggestions), {}):
            tensors = {name: suggested.get(name, usual[name][0]) for name in names}
            if self._works(self._call.text, tensors):
                return tensors
        options = {
            name: _distinct([*(each[name] for each in suggestions if name in each), *usual[name]])
            for name in names
        }
        return self._part_by_part(_parts(self._call.text, names), options, {})

    def _part_by_part(
        self, parts: list[str], options: dict[str, list[torch.Tensor]], chosen: Tensors
    ) -> Tensors | None:
        """Solve the inner calls one at a time: each has few names, and so few combinations."""
        if not parts:
            return chosen
        names = [name for name in tensor_names(parts[0]) if name in options and name not in chosen]
        for more in _combinations({name: options[name] for name in names}):
            if self._trials_left <= 0 or time.monotonic() > self._deadline:
                break
            tensors = {**chosen, **more}
            if self._works(parts[0], tensors) and (
                found := self._part_by_part(parts[1:], options, tensors)
            ):
                return found
        return None

    def _works(self, text: str, tensors: Tensors) -> bool:
        self._trials_left -= 1
        self._progress(0)
        try:
            self._call.with_tensors(tensors).edited(text, {}).traced(self._progress)
        except TraceError as error:
            self.first_error = self.first_error or str(error)
            return False
        return True

    def _usual(self, name: str, untyped: list[str]) -> list[torch.Tensor]:
        """Matrices, vectors, indices and masks in the sizes that the call has elsewhere."""
        call = self._call
        kept = [tuple(t.shape) for other, t in call.tensors.items() if other not in untyped]
        written = [
            node.value
            for node in ast.walk(parsed(call.text))
            if isinstance(node, ast.Constant) and type(node.value) is int
            if 1 < node.value <= _LARGEST_SIZE
        ]
        found = [_USUAL_SIZE, *itertools.chain(*kept), *sorted(written, reverse=True)]
        sizes = list(dict.fromkeys(found))[:_MOST_SIZES]
        matrices = sorted(itertools.product(sizes, repeat=2), key=lambda s: s[1] != _USUAL_SIZE)
        vectors, batches = [(size,) for size in sizes], [(4, 8, 8), (2, 4, 8, 8)]
        flat = [(size,)] if (size := math.prod(written)) <= _LARGEST_SIZE and written else []
        kinds = [
            (torch.float32, [*matrices, *vectors, *kept]),
            (torch.int64, [*vectors, *matrices[:1]]),
            (torch.bool, [*kept, *matrices[:1], *vectors]),
            (torch.float32, [*batches, *flat]),
        ]
        return _distinct(made_up(name, shape, dtype) for dtype, shapes in kinds for shape in shapes)


def _distinct(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    by_type: dict[object, torch.Tensor] = {}
    for tensor in tensors:
        by_type.setdefault((tensor.shape, tensor.dtype), tensor)
    return list(by_type.values())


def _parts(text: str, names: list[str]) -> list[str]:
    """The calls in `text` that first use one of `names`, from the inside out, and then `text`."""
    tree, seen, parts = parsed(text), set[str](), []
    variables = bound_names(tree)

    def visit(node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            visit(child)
        if node is not tree and isinstance(node, ast.Call | ast.BinOp | ast.Subscript):
            used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            if used.isdisjoint(variables) and (fresh := used.intersection(names) - seen):
                seen.update(fresh)
                parts.append(ast.unparse(node))

    visit(tree)
    return [*parts, text]


def _combinations(options: dict[str, list[torch.Tensor]]) -> Iterator[Tensors]:
    """Every choice of a tensor for each name. Of over two names, one type for all goes first."""
    typed = [{(t.shape, t.dtype): t for t in tensors} for tensors in options.values()]
    for kind in typed[0] if len(typed) > 2 else ():
        if all(kind in each for each in typed):
            yield {name: each[kind] for name, each in zip(options, typed, strict=True)}
    for places in _earliest_first([len(tensors) for tensors in options.values()]):
        yield {name: options[name][place] for name, place in zip(options, places, strict=True)}


def _earliest_first(lengths: list[int]) -> Iterator[tuple[int, ...]]:
    """Every choice of one place in each list, by the sum of the places."""

    def adding_up_to(total: int, rest: list[int]) -> Iterator[tuple[int, ...]]:
        if not rest:
            yield from [()] * (total == 0)
            return
        for place in range(max(0, total - sum(rest[1:])), min(total + 1, rest[0])):
            yield from ((place, *more) for more in adding_up_to(total - place, rest[1:]))

    for total in range(sum(lengths) + 1):
        yield from adding_up_to(total, lengths)
