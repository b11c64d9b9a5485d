"""Plain data as Python source. Whatever a name holds, it stays a string."""

from collections.abc import Iterable, Mapping
from typing import Any

_WIDTH = 72  # Leaves room for a name in front.


class RawSource(str):
    """Source text that `literal` passes on as it is."""


def literal(value: Any) -> str:
    """Like `repr`, with double quotes. Its strings are valid YAML too."""
    match value:
        case RawSource():
            return value
        case str():
            escaped = (each if each.isprintable() else ascii(each)[1:-1] for each in _quoted(value))
            return f'"{"".join(escaped)}"'
        case dict():
            return f"{{{', '.join(f'{literal(k)}: {literal(v)}' for k, v in value.items())}}}"
        case list():
            return f"[{', '.join(map(literal, value))}]"
        case tuple():
            return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    return repr(value)


def _quoted(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')


def block(value: Any, indent: str = "") -> str:
    """`literal`, with a line for each item of a container that would not fit on one."""
    text, inner = literal(value), indent + "    "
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
