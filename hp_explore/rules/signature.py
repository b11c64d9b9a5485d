"""Rules in one line: `i k, k j -> i j | linear(0) linear(1)`. Read, and printed."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hp_explore.errors import LayoutError, suggest
from hp_explore.graph.program import Op, TensorType
from hp_explore.rules.binding import Bound
from hp_explore.rules.dims import broadcast
from hp_explore.rules.registry import rule_for, set_rule
from hp_explore.rules.rule import Dim, Dims, Product, Rule, Sections, factors_in, product

MAX_TEXT = 2000

_NAME = r"[^\W\d]\w*"
_DIM = re.compile(rf"\s*(\.\.\.|{_NAME}|\([^()]*\))")
_CLAUSE = re.compile(r"\s*(\w+)\s*\(([^()]*)\)")
_FACTOR_CLAUSES = ("whole", "sum", "max", "min", "prod")
_OPERAND_CLAUSES = ("linear", "once")

# Per dimension: "...", or the names of its factors, each with its size if one is written.
_Entry = str | tuple[tuple[str, int | None], ...]


@dataclass(frozen=True)
class Signature:
    text: str
    operands: tuple[tuple[_Entry, ...], ...]
    results: tuple[tuple[_Entry, ...], ...]
    clauses: tuple[tuple[str, tuple[str, ...]], ...]

    def __call__(self, call: Bound) -> Rule:
        try:
            return self._rule(call)
        except LayoutError as error:
            raise LayoutError(f"The rule {self.text!r} of {call.op.name}: {error}") from None

    def _rule(self, call: Bound) -> Rule:
        op = call.op
        if (len(self.operands), len(self.results)) != (len(op.operands), len(op.results)):
            raise LayoutError(
                f"it describes {len(self.operands)} tensor arguments and {len(self.results)} "
                f"results, but the call has {len(op.operands)} and {len(op.results)}."
            )
        dims = _fit(self.operands + self.results, op.operands + op.results)
        operands, results = dims[: len(op.operands)], dims[len(op.operands) :]
        made = Rule(op, operands, results, f"its rule is {self.text}")
        read = {factor for each in self.operands for factor in _names(each)}
        kept = {factor for each in self.results for factor in _names(each)}
        made = made.reduces(sorted(read - kept))
        for clause, items in self.clauses:
            if clause == "whole":
                made = made.whole(items, "its rule says so")
            elif clause in _FACTOR_CLAUSES:
                made = made.reduces(items, clause)
            elif clause == "linear":
                made = made.linear(*(op.operands[int(item)] for item in items))
            else:
                made = made.multilinear(plus=op.operands[int(items[0])])
        return made


def read_signature(text: str) -> Signature:
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise LayoutError(f"A rule is one line of text, of at most {MAX_TEXT:,} characters.")
    try:
        body, _, clauses = text.partition("|")
        if body.count("->") != 1:
            raise LayoutError("write operands, one ->, then results, as in 'i k, k j -> i j'.")
        left, right = (tuple(map(_entries, side.split(","))) for side in body.split("->"))
        return Signature(text.strip(), left, right, _clauses(clauses, left, right))
    except LayoutError as error:
        raise LayoutError(f"In the rule {text!r:.120}: {error}") from None


def _entries(text: str) -> tuple[_Entry, ...]:
    entries: list[_Entry] = []
    while text.strip():
        if not (match := _DIM.match(text)):
            raise LayoutError(f"cannot read {text.strip()!r:.40} as a dimension's name.")
        parts = [
            re.fullmatch(rf"({_NAME})(?:=([1-9][0-9]{{0,14}}))?", part)
            for part in match[1].strip("()").split()
        ]
        if match[1] == "...":
            entries.append("...")
        elif parts and all(parts):
            entries.append(tuple((p[1], int(p[2]) if p[2] else None) for p in parts if p))
        else:
            raise LayoutError(f"write {match[1]} as names with optional sizes: (heads size=64).")
        text = text[match.end() :]
    names = _names(tuple(entries))
    if entries.count("...") > 1 or len(set(names)) < len(names):
        raise LayoutError(
            "a name or ... stands twice in one tensor; write _ for a whole dimension."
        )
    return tuple(entries)


def _names(entries: tuple[_Entry, ...]) -> list[str]:
    sized = [entry for entry in entries if not isinstance(entry, str)]
    return [name for entry in sized for name, _ in entry if name != "_"]


def _clauses(
    text: str, operands: tuple[tuple[_Entry, ...], ...], results: tuple[tuple[_Entry, ...], ...]
) -> tuple[tuple[str, tuple[str, ...]], ...]:
    kept = {name for entries in results for name in _names(entries)}
    read = {name for entries in operands for name in _names(entries)}
    numbers = {str(index) for index in range(len(operands))}
    clauses = []
    while text.strip():
        if not (match := _CLAUSE.match(text)):
            raise LayoutError(f"cannot read {text.strip()!r:.40}; a clause looks like whole(k).")
        clause, items = match[1], tuple(match[2].replace(",", " ").split())
        known = _FACTOR_CLAUSES + _OPERAND_CLAUSES
        if clause not in known:
            raise LayoutError(f"{clause} is none of {', '.join(known)}.{suggest(clause, known)}")
        allowed = numbers if clause in _OPERAND_CLAUSES else read - kept
        allowed = read | kept if clause == "whole" else allowed
        if not items or not allowed.issuperset(items) or (clause == "once" and len(items) > 1):
            choices = ", ".join(sorted(allowed)) or "nothing here"
            raise LayoutError(f"{match[0].strip()} is not possible; {clause} can take {choices}.")
        clauses.append((clause, items))
        text = text[match.end() :]
    return tuple(clauses)


def _fit(
    written: tuple[tuple[_Entry, ...], ...], tensors: tuple[TensorType, ...]
) -> tuple[Dims, ...]:
    """The written dimensions, checked against real shapes, with `...` and sizes filled in."""
    batches, named = [], []
    for entries, tensor in zip(written, tensors, strict=True):
        start = entries.index("...") if "..." in entries else len(entries)
        fixed = [entry for entry in entries if not isinstance(entry, str)]
        spare = tensor.ndim - len(fixed)
        if spare < 0 or (spare and "..." not in entries):
            raise LayoutError(f"{len(fixed)} names do not fit a shape of {list(tensor.shape)}.")
        batches.append((start, tensor.shape[start : start + spare]))
        named.append(
            list(zip(fixed, tensor.shape[:start] + tensor.shape[start + spare :], strict=True))
        )
    sizes = _sizes([pair for pairs in named for pair in pairs])
    full = max((shape for _, shape in batches), key=lambda shape: (len(shape), math.prod(shape)))
    batch: list[Dim] = [f"_{index}" for index in range(len(full))]
    fitted = []
    for (start, shape), pairs in zip(batches, named, strict=True):
        dims = [_dim(entry, size, sizes) for entry, size in pairs]
        fitted.append((*dims[:start], *broadcast(shape, full, batch), *dims[start:]))
    return tuple(fitted)


def _sizes(pairs: list[tuple[tuple[tuple[str, int | None], ...], int]]) -> dict[str, int]:
    sizes = {name: size for entry, _ in pairs for name, size in entry if size}
    for entry, total in sorted(pairs, key=lambda pair: (len(pair[0]), pair[1] == 1)) * 2:
        unknown = [name for name, _ in entry if name not in sizes]
        if len(unknown) == 1 and unknown != ["_"]:
            known = math.prod(sizes.get(name, 1) for name, _ in entry)
            sizes[unknown[0]] = total // max(known, 1)
    return sizes


def _dim(entry: tuple[tuple[str, int | None], ...], size: int, sizes: dict[str, int]) -> Dim:
    names = [name for name, _ in entry]
    if names == ["_"]:
        return None
    if "_" in names or not all(name in sizes for name in names):
        raise LayoutError(f"name each part of ({' '.join(names)}), and size one: (heads size=64).")
    expected = math.prod(sizes[name] for name in names)
    if size == expected:
        return names[0] if len(names) == 1 else product(*((name, sizes[name]) for name in names))
    if size == 1:
        return None
    raise LayoutError(f"{' '.join(names)} has size {expected} in one place and {size} in another.")


def register_rule(op: Callable[..., Any], signature: str | None) -> None:
    """Tell inference how your own operator may be split: `register_rule(op, "i k, k j -> i j")`.

    `op` is a `torch.library` operator, an `autograd.Function` or one of torch's operators. A later
    rule replaces an earlier one, and None removes yours. Check a rule with `Sharded.run`.
    """
    from hp_explore.graph import op_name

    set_rule(op_name(op), None if signature is None else read_signature(signature))


def rule_text(op: Op) -> str | None:
    """The rule of a recorded call in one line, or None if it has none."""
    rule = rule_for(op)
    if not rule.known:
        return None
    sides = (
        ", ".join(" ".join(map(_dim_text, dims)) for dims in side)
        for side in (rule.operands, rule.results)
    )
    read = dict.fromkeys(factor for dims in rule.operands for factor in factors_in(dims))
    whole = [factor for factor in read if factor not in rule.splittable]
    clauses = [f"whole({', '.join(whole)})"] if whole else []
    clauses += [
        f"{how}({f})" for f, how in rule.reductions.items() if how != "sum" and f in rule.splittable
    ]
    groups = [group.operands for group in rule.linear_in if "sum" in group.reductions]
    clauses += [f"linear({', '.join(map(str, sorted(group)))})" for group in groups]
    clauses += [f"once({index})" for index in sorted(rule.addends)]
    return " -> ".join(sides).strip() + (f" | {' '.join(clauses)}" if clauses else "")


def _dim_text(dim: Dim) -> str:
    if isinstance(dim, Product):
        return f"({' '.join(f'{name}={size}' for name, size in dim.factors)})"
    if isinstance(dim, Sections):
        return f"{dim.factor}[{' '.join(f'{start}:{stop}' for start, stop in dim.spans)}]"
    return dim or "_"
