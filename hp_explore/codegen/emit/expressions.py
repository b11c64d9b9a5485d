"""Python values and operator calls as source text. Users' names are always quoted or escaped."""

import ast
import dataclasses
import enum
import itertools
import keyword
import math
import numbers
import re
import textwrap
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from hp_explore.graph import properties
from hp_explore.graph.program import Placeholder
from hp_explore.layout.split import piece_count, split_text
from hp_explore.rules.per_rank import Extent, Pieces, Positions

WIDTH = 100

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@"}
_DUNDERS = {
    **{f"__{name}__": symbol for name, symbol in _OPERATORS.items()},
    **{"__truediv__": "/", "__floordiv__": "//", "__mod__": "%", "__pow__": "**"},
    **{"__and__": "&", "__or__": "|", "__xor__": "^", "__lshift__": "<<", "__rshift__": ">>"},
}
_REFLECTED = {"__rsub__": "-", "__rdiv__": "/", "__rtruediv__": "/", "__rpow__": "**"}
_LISTS = (torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential)
_ATOM = re.compile(r"[A-Za-z_]\w*(\.\w+|\[\d+\]|\[\"[\w.]*\"\]|\([\w.=]*\))*|\d+(\.\d+)?(e-?\d+)?")

Refer = Callable[[Any], str]
Leaf = Callable[[Any], str | None]


class Unprintable(Exception):
    """An object that source text cannot rebuild."""


class RawSource(str):
    """Source text that `literal` and `repr` pass on as it is."""

    def __repr__(self) -> str:
        return str(self)


def quoted(text: str) -> str:
    """A string literal on one line, in double quotes. It is valid YAML too."""
    return '"' + _escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _escaped(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_name(text: Any) -> bool:
    plain = isinstance(text, str) and text.isascii() and text.isidentifier()
    return plain and not keyword.iskeyword(text) and text != "__debug__"


def identifier(text: str) -> str:
    """A valid Python name that resembles `text`."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40] or "value"
    return name if is_name(name) else f"{name}_" if name[0].isalpha() else f"x_{name}"


def snake_case(text: str) -> str:
    return identifier(re.sub(r"(?<=\w)(?=[A-Z][a-z])|(?<=[a-z]{3})(?=[A-Z])", "_", text).lower())


def unused(name: str, *taken: Container[str]) -> str:
    candidate, count = name, 1
    while any(candidate in names for names in taken):
        count += 1
        candidate = f"{name}_{count}"
    return candidate


def in_comment(text: str) -> str:
    """Escapes `text`, so that it cannot end the comment that it is put in."""
    return _escaped(text).rstrip()


def comment_lines(text: str) -> list[str]:
    """Wraps `text` into comment lines that fit in a function's body."""
    return textwrap.wrap(in_comment(text), WIDTH - 4, initial_indent="# ", subsequent_indent="# ")


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def keywords(items: Mapping[str, str]) -> list[str]:
    named = [f"{key}={text}" for key, text in items.items() if is_name(key)]
    others = [f"{quoted(key)}: {text}" for key, text in items.items() if not is_name(key)]
    return named + ([f"**{{{', '.join(others)}}}"] if others else [])


def _bare_name(kind: type) -> str:
    return kind.__name__


def literal(value: Any, refer: Refer = _bare_name, leaf: Leaf = lambda value: None) -> str:
    """An expression for `value`. `leaf` is asked first; `refer` names classes and functions."""

    def to_text(value: Any) -> str:
        if (text := leaf(value) or _scalar(value)) is not None:
            return text
        kind = type(value)
        if kind is list:
            return f"[{', '.join(map(to_text, value))}]"
        if kind is tuple or kind is torch.Size:
            return as_tuple([*map(to_text, value)])
        if kind is dict:
            return "{" + ", ".join(f"{to_text(k)}: {to_text(v)}" for k, v in value.items()) + "}"
        if kind is slice or kind is range:
            ends = ", ".join(map(to_text, (value.start, value.stop, value.step)))
            ends = ends.removesuffix(", 1" if kind is range else ", None")
            return f"{kind.__name__}({ends})"
        if isinstance(value, tuple):
            items = [*map(to_text, value)]
            if hasattr(value, "_fields"):
                return f"{refer(kind)}({', '.join(items)})"
            return f"{refer(kind)}({as_tuple(items)})"
        if isinstance(value, enum.Enum):
            return f"{refer(kind)}[{quoted(value.name)}]"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
            given = value if isinstance(value, Mapping) else fields
            return f"{refer(kind)}({', '.join(keywords({k: to_text(given[k]) for k in given}))})"
        if isinstance(value, dict) and not hasattr(value, "default_factory"):
            return f"{refer(kind)}({to_text(dict(value))})"
        raise Unprintable(kind.__name__)

    return to_text(value)


def _scalar(value: Any) -> str | None:
    if isinstance(value, RawSource):
        return str(value)
    if value is Placeholder.DEVICE or isinstance(value, torch.device):
        return "MESH.device"
    if isinstance(value, Extent | Positions):
        function = "own_extent" if isinstance(value, Extent) else "own_positions"
        return f"{function}({value.size}, {quoted(split_text(value.split))})"
    if isinstance(value, Pieces):
        split = quoted(split_text(value.split))
        return f"[run.start for run in held({piece_count(value.split)}, {split}, MESH.here)]"
    if isinstance(value, enum.Enum):
        return None
    if isinstance(value, bool | bytes | torch.dtype | torch.layout | torch.memory_format | None):
        return repr(value)
    if value is ...:
        return "..."
    if isinstance(value, str):
        return quoted(str(value))
    if isinstance(value, numbers.Integral):
        return repr(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    if isinstance(value, numbers.Complex):
        return f"complex({_scalar(value.real)}, {_scalar(value.imag)})"
    return None


def is_method(fn: Any) -> bool:
    name = getattr(fn, "__name__", "")
    return bool(name) and getattr(torch.Tensor, name, None) is fn


def call_text(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    to_text: Callable[[Any], str],
    refer: Refer,
    around: Callable[[str], str] | None = None,
) -> str:
    """The source of a call, as a person would write it. `around` wraps the function."""
    texts = [*map(to_text, args)]
    named = keywords({key: to_text(value) for key, value in kwargs.items()})
    name = getattr(fn, "__name__", "")
    if around is None and args:
        first = _bracketed(texts[0])
        if getattr(fn, "__module__", None) == properties.__name__:
            return f"{first}.{name}"
        if is_method(fn) and not isinstance(args[0], numbers.Number):
            if len(args) == 2 and not kwargs:
                if name == "__getitem__":
                    return f"{first}[{index_text(args[1], to_text)}]"
                if symbol := _OPERATORS.get(name) or _DUNDERS.get(name):
                    return f"{first} {symbol} {_bracketed(texts[1])}"
                if name in _REFLECTED and isinstance(args[1], int | float):
                    return f"{_bracketed(texts[1])} {_REFLECTED[name]} {first}"
            return f"{first}.{name}({', '.join(texts[1:] + named)})"
    function = around(refer(fn)) if around else refer(fn)
    return f"{function}({', '.join(texts + named)})"


def _bracketed(text: str) -> str:
    return text if _ATOM.fullmatch(text) else f"({text})"


def index_text(index: Any, to_text: Callable[[Any], str]) -> str:
    def part(item: Any) -> str:
        if not isinstance(item, slice):
            return to_text(item)
        ends = ["" if end is None else to_text(end) for end in (item.start, item.stop, item.step)]
        return ":".join(ends if ends[2] else ends[:2])

    if type(index) is tuple and index:
        return ", ".join(map(part, index)) + "," * (len(index) == 1)
    return part(index)


def attribute_text(owner: str, module: Any, path: str) -> str:
    """The expression that leads from `module`, named `owner`, to a qualified name in it."""
    for key in path.split("."):
        inner = getattr(module, key)
        indexed = isinstance(module, _LISTS) and key.isdecimal()
        if indexed and int(key) < len(module) and module[int(key)] is inner:
            owner = f"{owner}[{int(key)}]"
        else:
            owner = f"{owner}.{key}" if is_name(key) else f"getattr({owner}, {quoted(key)})"
        module = inner
    return owner


def wrapped(line: str) -> list[str]:
    """Wraps one generated line, which has no comment, if it is too long."""
    if len(line) <= WIDTH or not (found := _widest_brackets(line)):
        return [line]
    start, commas, end = found
    indent = line[: len(line) - len(line.lstrip())]
    edges = [start, *commas, end]
    items = [line[a + 1 : b].strip() for a, b in itertools.pairwise(edges)]
    lone = not commas and (line[start] != "(" or not line[start - 1].isalnum())
    inside = f"{indent}    {line[start + 1 : end]}"
    if len(inside) <= WIDTH and "lambda" not in inside and line[start] == "(":
        lines = [inside]
    else:
        lines = [
            x for item in items if item for x in wrapped(f"{indent}    {item}{',' * (not lone)}")
        ]
    return [line[: start + 1], *lines, indent + line[end:]]


def _widest_brackets(line: str) -> tuple[int, list[int], int] | None:
    """The positions of the widest outermost brackets, and of the commas directly inside."""
    pairs, depth, start = [], 0, 0
    commas: list[int] = []
    for token in re.finditer(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[][(){},]""", line):
        if token[0] in "([{":
            depth += 1
            if depth == 1:
                start, commas = token.start(), []
        elif token[0] in ")]}":
            depth -= 1
            if depth == 0 and token.start() > start + 1:
                pairs.append((start, commas, token.start()))
        elif token[0] == "," and depth == 1:
            commas.append(token.start())
    return max(pairs, key=lambda pair: pair[2] - pair[0], default=None)


def commented(line: str, comment: str) -> list[str]:
    """The line with the comment beside it or, where that is too long, above it."""
    if not comment:
        return wrapped(line)
    if len(line) + len(comment) + 4 <= WIDTH:
        return [f"{line}  # {comment}"]
    return [f"{line[: len(line) - len(line.lstrip())]}# {comment}", *wrapped(line)]


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
