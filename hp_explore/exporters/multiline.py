"""Python literals laid out over several lines."""

from collections.abc import Iterable, Mapping
from typing import Any

from hp_explore.codegen.emit.expressions import Unprintable, literal

_WIDTH = 72  # Leaves room for a name in front.


def block(value: Any, indent: str = "") -> str:
    """`literal`, with a line for each item of a container that would not fit on one."""
    inner = indent + "    "
    try:
        text = literal(value)
    except Unprintable:  # Such as a set.
        return repr(value)
    if len(text) + len(indent) <= _WIDTH or not isinstance(value, dict | list | tuple):
        return text
    if isinstance(value, dict):
        items = [f"{literal(key)}: {block(item, inner)}" for key, item in value.items()]
    else:
        items = [block(item, inner) for item in value]
    return spread(text[0], items, text[-1], indent)


def spread(opening: str, items: Iterable[str], closing: str, indent: str = "") -> str:
    """Brackets with each item on a line of its own."""
    lines = "".join(f"{indent}    {item},\n" for item in items)
    return f"{opening}\n{lines}{indent}{closing}" if lines else opening + closing


def assignment(name: str, entries: Mapping[str, Any]) -> str:
    """A constant that is a dict, with each entry on a line of its own."""
    lines = (f"{literal(key)}: {literal(value)}" for key, value in entries.items())
    return f"{name} = {spread('{', lines, '}')}\n"
