"""Turns the sizes that a printed forward has written in into formulas of the call's sizes.

The forward is printed again at each size that is tried. The texts must differ only in integers, and
each integer must follow one small formula at all of those sizes.
"""

import ast
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from hp_explore.codegen.guards.size_ranges import Ranges, Sizes

Term = tuple[str, ...]  # A product of sizes.
Formula = dict[Term, Fraction]
Sample = tuple[Sizes, Sequence[int]]

_B, _S = "batch", "sequence"
_SHAPES: list[tuple[Term, ...]] = [
    *(((),), ((_B,),), ((_S,),), ((_B, _S),), ((_S, _S),), ((_B, _S, _S),)),
    *(((_B,), ()), ((_S,), ()), ((_B, _S), (_B,)), ((_B, _S), ())),
]
_NEEDS_NO_BRACKETS = (ast.Call, ast.Tuple, ast.List, ast.keyword, ast.Slice)


class _Parsed(NamedTuple):
    skeleton: str
    numbers: list[int]
    places: list[tuple[int, int, int, bool]]  # Line, columns, and whether brackets are needed.


class _Normaliser(ast.NodeTransformer):
    """Numbers the variables by their assignments, and leaves out copies to contiguous memory.

    For one row, torch has no such copy to make, and the variables after it get other names.
    """

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.count = itertools.count()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.names = {}
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        node.value = self.visit(node.value)
        match node:
            case ast.Assign(
                [ast.Name(new)], ast.Call(ast.Attribute(ast.Name(old), "contiguous"), [], [])
            ):
                self.names[new] = old
                return None
        node.targets = [self.visit(target) for target in node.targets]
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Store):
            self.names[node.id] = str(next(self.count))
        return ast.Name(self.names.get(node.id, node.id), node.ctx)


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> _Parsed:
    tree, numbers, places = ast.parse(text), [], []
    if not any(isinstance(node, ast.While | ast.If) for node in ast.walk(tree)):
        tree = _Normaliser().visit(tree)
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Constant) and type(node.value) is int:
                is_bare = isinstance(parent, _NEEDS_NO_BRACKETS)
                numbers.append(node.value)
                places.append((node.lineno, node.col_offset, node.end_col_offset or 0, not is_bare))
                node.value = 0
    return _Parsed(ast.dump(tree), numbers, places)


def _at(term: Term, sizes: Sizes) -> int:
    return math.prod(sizes.get(name, 1) for name in term)


def _value(formula: Formula, sizes: Sizes) -> Fraction:
    return sum((factor * _at(term, sizes) for term, factor in formula.items()), Fraction())


def _candidates(points: Sequence[tuple[Sizes, int]]) -> Iterator[Formula]:
    (here, number), *others = points
    for first, *rest in _SHAPES:
        if not rest:
            yield {first: Fraction(number, _at(first, here))}
        for (there, other), second in itertools.product(others, rest):
            a, b, c, d = (_at(term, at) for at in (here, there) for term in (first, second))
            if determinant := a * d - b * c:
                solved = number * d - b * other, a * other - number * c
                yield dict(zip((first, second), (Fraction(n, determinant) for n in solved)))  # noqa: B905
                break


def _fit(samples: Sequence[Sample]) -> list[Formula] | None:
    known: dict[tuple[int, ...], Formula | None] = {}
    columns = list(zip(*(numbers for _, numbers in samples), strict=True))
    for column in dict.fromkeys(columns):
        points = [(sizes, number) for (sizes, _), number in zip(samples, column, strict=True)]
        fitting = (x for x in _candidates(points) if all(_value(x, at) == n for at, n in points))
        if known.setdefault(column, next(fitting, None)) is None:
            return None
    return [known[column] or {} for column in columns]


class SizeFormulas:
    def __init__(self, traced: Sizes) -> None:
        self.traced = traced
        self._samples: dict[str, list[Sample]] = {}

    def admit(self, texts: Sequence[tuple[str, str]], sizes: Sizes) -> bool:
        """Takes each traced text with its counterpart at `sizes`, if formulas cover them all."""
        extended: dict[str, list[Sample]] = {}
        for text, other in texts:
            ours, theirs = _parsed(text), _parsed(other)
            before = extended.get(text) or self._samples.get(text, [(self.traced, ours.numbers)])
            extended[text] = [*before, (sizes, theirs.numbers)]
            if ours.skeleton != theirs.skeleton or _fit(extended[text]) is None:
                return False
        self._samples |= extended
        return True

    def _formulas(self, text: str) -> list[Formula]:
        return _fit(self._samples[text]) or [] if text in self._samples else []

    def varying(self) -> set[str]:
        """The sizes that some formula has in it."""
        formulas = (formula for text in self._samples for formula in self._formulas(text))
        return {name for formula in formulas for term in formula for name in term}

    def are_whole(self, ranges: Ranges) -> bool:
        """Whether every formula gives integers. Three steps show that for a quadratic one."""
        corners = itertools.product(*(each[:3] for each in ranges.values()))
        sizes = [self.traced | dict(zip(ranges, each, strict=True)) for each in corners]
        formulas = [formula for text in self._samples for formula in self._formulas(text)]
        return all(_value(x, at).denominator == 1 for x in formulas if any(x) for at in sizes)

    def for_any_size(self, text: str, ranges: Ranges) -> str:
        """`text` with a formula in place of each number that depends on a size in `ranges`."""
        lines = [line.encode() for line in text.split("\n")]
        fixed = {name: size for name, size in self.traced.items() if name not in ranges}
        placed = zip(_parsed(text).places, self._formulas(text), strict=False)
        for (line, start, end, brackets), formula in sorted(placed, key=lambda x: x[0])[::-1]:
            if any(name not in fixed for term in formula for name in term):
                written = _written(formula, fixed)
                written = f"({written})" if brackets and " " in written else written
                lines[line - 1] = lines[line - 1][:start] + written.encode() + lines[line - 1][end:]
        return b"\n".join(lines).decode()


def _written(formula: Formula, fixed: Mapping[str, int]) -> str:
    divisor, parts = math.lcm(*(factor.denominator for factor in formula.values())), []
    for term, factor in formula.items():
        number = int(factor * divisor) * math.prod(fixed.get(name, 1) for name in term)
        names = [f"CALL.{name}" for name in term if name not in fixed]
        shown = [str(abs(number))] * (abs(number) != 1 or not names)
        parts.append(f"{'-' if number < 0 else '+'} {' * '.join(shown + names)}")
    total = " ".join(parts).removeprefix("+ ")
    return (
        total
        if divisor == 1
        else f"({total}) // {divisor}"
        if parts[1:]
        else f"{total} // {divisor}"
    )
