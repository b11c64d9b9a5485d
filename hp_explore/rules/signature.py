"""Reads a rule that is written in one line: `i k, k j -> i j | linear(0) linear(1)`."""

import math
import re
from dataclasses import dataclass

from hp_explore.errors import LayoutError, suggest
from hp_explore.graph.program import TensorType
from hp_explore.rules.binding import Bound
from hp_explore.rules.dims import broadcast
from hp_explore.rules.means import mean_over
from hp_explore.rules.rule import Dim, Dims, Rule, product

MAX_TEXT = 2000

_NAME = r"(?:_\b|[^\W\d_]\w*)"
_DIM = re.compile(rf"\s*(\.\.\.|{_NAME}|\([^()]*\))")
_CLAUSE = re.compile(r"\s*(\w+)\s*\(([^()]*)\)")
_FACTOR_CLAUSES = ("whole", "sum", "mean", "max", "min", "prod")
_OPERAND_CLAUSES = ("linear", "once")
_REDUCTIONS = _FACTOR_CLAUSES[1:]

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
        whole = self.named_by("whole")
        dims = _fit(self.operands + self.results, op.operands + op.results, whole)
        operands, results = dims[: len(op.operands)], dims[len(op.operands) :]
        made = Rule(op, operands, results, f"its rule is {self.text}")
        read = {factor for each in self.operands for factor in _names(each)}
        kept = {factor for each in self.results for factor in _names(each)}
        made = made.reduces(sorted(read - kept)).whole(whole, "its rule says so")
        for clause, items in self.clauses:
            if clause in ("max", "min", "prod"):
                made = made.reduces(items, clause)
            elif clause == "linear":
                made = made.linear(*(op.operands[int(item)] for item in items))
            elif clause == "once":
                made = made.adding_once(op.operands[int(items[0])])
        averaged = self.named_by("mean")
        return mean_over(call, made, averaged) if averaged else made

    def named_by(self, wanted: str) -> list[str]:
        return [item for clause, items in self.clauses if clause == wanted for item in items]


def read_signature(text: str) -> Signature:
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise LayoutError(f"A rule is one line of text, of at most {MAX_TEXT:,} characters.")
    try:
        body, _, clauses = text.partition("|")
        if body.count("->") != 1:
            raise LayoutError("write operands, one ->, then results, as in 'i k, k j -> i j'.")
        left, right = (tuple(map(_entries, side.split(","))) for side in body.split("->"))
        signature = Signature(text.strip(), left, right, _clauses(clauses, left, right))
        _check(signature)
        return signature
    except LayoutError as error:
        raise LayoutError(f"In the rule {text!r:.120}: {error}") from None


def _check(signature: Signature) -> None:
    """Refuses clauses that contradict each other."""
    reduced = [factor for clause in _REDUCTIONS for factor in signature.named_by(clause)]
    if twice := next((factor for factor in reduced if reduced.count(factor) > 1), None):
        raise LayoutError(f"{twice} is reduced twice; name it in one clause.")
    clauses = {clause for clause, _ in signature.clauses}
    if "once" in clauses and not clauses.isdisjoint(("mean", "max", "min", "prod")):
        raise LayoutError("once adds an operand to a sum, so every reduction must be a sum.")
    if "mean" in clauses and len(signature.results) > 1:
        raise LayoutError("mean needs an operator with one result.")
    kept = {name for entries in signature.results for name in _names(entries)}
    for index in signature.named_by("once"):
        if lost := sorted(set(_names(signature.operands[int(index)])) - kept):
            raise LayoutError(
                f"operand {index} has {lost[0]}, which is summed over, so it cannot be added once."
            )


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
            "a name or ... stands twice in one tensor; write _ for one that is not split."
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
    written: tuple[tuple[_Entry, ...], ...], tensors: tuple[TensorType, ...], whole: list[str]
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
        dims = [_dim(entry, size, sizes, whole) for entry, size in pairs]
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


def _dim(
    entry: tuple[tuple[str, int | None], ...], size: int, sizes: dict[str, int], whole: list[str]
) -> Dim:
    names = [name for name, _ in entry]
    if names == ["_"]:
        return None
    if len(names) == 1 and names[0] in whole:
        return names[0]  # It may change its size, as in `topk`.
    if "_" in names or not all(name in sizes for name in names):
        raise LayoutError(f"name each part of ({' '.join(names)}), and size one: (heads size=64).")
    expected = math.prod(sizes[name] for name in names)
    if size == expected:
        return names[0] if len(names) == 1 else product(*((name, sizes[name]) for name in names))
    if size == 1:
        return None
    raise LayoutError(f"{' '.join(names)} has size {expected} in one place and {size} in another.")
