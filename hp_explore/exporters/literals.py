"""Plain data as Python source. Whatever a name holds, it stays a string."""

from typing import Any


class Code(str):
    """Source text that `literal` passes on as it is."""


def literal(value: Any) -> str:
    """Like `repr`, with double quotes. Its strings are valid YAML too."""
    match value:
        case Code():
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
