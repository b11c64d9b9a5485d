"""Reads the layout notation: `[dp, 3*tp] sum(cp)`."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from hp_explore.errors import LayoutError, suggest
from hp_explore.layout.layout import REDUCTIONS, Layout, Partials
from hp_explore.layout.mesh import Mesh
from hp_explore.layout.split import ZIGZAG, Axis, Blocks, Split, Term, tidy

MAX_TEXT = 10_000
MAX_DIMS = 64

_NUMBER = r"[0-9]{1,15}"
_LAYOUT = re.compile(r"\[([^\[\]]*)\](.*)", re.DOTALL)
_REDUCTION = re.compile(r"\s*(\w+)\s*\(([^()]*)\)")
_AXIS = re.compile(rf"([^\s/%()]+)\s*(?:/\s*({_NUMBER}))?\s*(?:%\s*({_NUMBER}))?")
_BLOCK_SIZES = re.compile(rf"\(\s*{_NUMBER}\s*(?:\+\s*{_NUMBER}\s*)*\)")
_ZIGZAG = re.compile(r"(?:(.+)\*)?\s*zigzag\s*\((.*)\)", re.DOTALL)
_UNSHARDED = frozenset({"_", "none", "null", "~"})


def read_layout(mesh: Mesh, spec: str | Sequence[Any] | Layout) -> Layout:
    if isinstance(spec, Layout):
        if spec.mesh == mesh:
            return spec
        spec = str(spec)
    if isinstance(spec, list | tuple):
        spec = f"[{', '.join(map(_entry_text, spec))}]"
    if not isinstance(spec, str):
        raise LayoutError(f"A layout is text such as '[dp, _]' or a list, not {spec!r:.80}.")
    if len(spec) > MAX_TEXT:
        raise LayoutError(f"A layout may have at most {MAX_TEXT:,} characters.")
    try:
        return _parse(mesh, spec.strip())
    except LayoutError as error:
        raise LayoutError(f"In the layout {spec!r:.120}: {error}") from None


def _entry_text(entry: Any) -> str:
    terms = entry if isinstance(entry, list | tuple) else [entry]
    if entry is None or not terms:
        return "_"
    if not all(isinstance(term, str | int) and "," not in str(term) for term in terms):
        raise LayoutError(
            f"A layout's entry is an axis name, a tuple of them, or None; not {entry!r:.80}."
        )
    return "*".join(map(str, terms))


def _parse(mesh: Mesh, text: str) -> Layout:
    match = _LAYOUT.fullmatch(text)
    if not match:
        raise LayoutError("Write one entry per dimension in one pair of brackets, as in [dp, _].")
    entries = _items(match[1])
    if len(entries) > MAX_DIMS:
        raise LayoutError(f"A tensor has at most {MAX_DIMS} dimensions.")
    dims = tuple(_split(mesh, entry) for entry in entries)
    layout = Layout(mesh, dims, _partials(mesh, match[2]))
    for first, second in itertools.combinations(layout.axes, 2):
        if first.overlaps(second):
            raise LayoutError(
                f"Axis {first.name} is used twice. An axis can split one dimension or carry one "
                "partial reduction; remove one of the two uses."
            )
    return layout


def _items(text: str) -> list[str]:
    items = [item.strip().strip("'\"").strip() for item in text.split(",")]
    return items if items[-1] else items[:-1]


def _split(mesh: Mesh, entry: str) -> Split:
    if entry.lower() in _UNSHARDED:
        return ()
    if not entry:
        raise LayoutError("An entry is empty; write _ for a dimension that is not split.")
    if zigzag := _ZIGZAG.fullmatch(entry):
        terms = [*(_terms(mesh, zigzag[1]) if zigzag[1] else ()), ZIGZAG, *_terms(mesh, zigzag[2])]
    else:
        terms = _terms(mesh, entry)
    if isinstance(terms[-1], Blocks):
        raise LayoutError(
            f"{entry} ends in blocks that no axis splits. Blocks come before an axis, as in "
            f"3*{list(mesh.shape)[-1]}; write _ for no split."
        )
    return tidy(terms)


def _terms(mesh: Mesh, text: str) -> list[Term]:
    return [_term(mesh, each.strip()) for each in text.split("*")]


def _term(mesh: Mesh, text: str) -> Term:
    if re.fullmatch(_NUMBER, text) or _BLOCK_SIZES.fullmatch(text):
        numbers = tuple(map(int, re.findall(_NUMBER, text)))
        if 0 in numbers:
            raise LayoutError(f"{text} cannot describe blocks: every number must be 1 or more.")
        return Blocks(len(numbers), numbers) if text.startswith("(") else Blocks(numbers[0])
    return _axis(mesh, text)


def _axis(mesh: Mesh, text: str) -> Axis:
    match = _AXIS.fullmatch(text)
    if not match:
        raise LayoutError(
            f"Cannot read {text!r:.60} as an axis. Put commas between dimensions, and * between "
            "the axes of one dimension."
        )
    axis = mesh.axis(match[1])
    if not match[2] and not match[3]:
        return axis
    stride = int(match[2] or 1)
    size = int(match[3] or axis.size // max(stride, 1))
    if not stride * size or axis.size % (stride * size) or size == 1 < axis.size:
        raise LayoutError(
            f"{text} is no part of {axis.name}={axis.size}. In {axis.name}/a%b, a*b must divide "
            f"{axis.size} and at least two positions must remain."
        )
    return axis._replace(size=size, stride=stride)


def _partials(mesh: Mesh, text: str) -> Partials:
    partials: list[tuple[Axis, str]] = []
    while text.strip():
        match = _REDUCTION.match(text)
        if not match or not _items(match[2]):
            raise LayoutError(
                f"Cannot read {text.strip()!r:.60}. Only partial reductions, such as sum(tp), "
                "follow the brackets."
            )
        if match[1] not in REDUCTIONS:
            raise LayoutError(
                f"{match[1]!r:.60} is not a reduction; use {', '.join(REDUCTIONS)}."
                + (" A mean is avg." if match[1] == "mean" else suggest(match[1], REDUCTIONS))
            )
        partials += [(_axis(mesh, name), match[1]) for name in _items(match[2])]
        text = text[match.end() :]
    return tuple(partials)
