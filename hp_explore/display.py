"""The mixin by which objects draw themselves in a notebook, and bytes and seconds as text."""

import importlib
from collections.abc import Iterable
from typing import Any


class Drawn:
    """Draws an object as a cell's result. `views` is imported only when a picture is asked for."""

    __slots__ = ()

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        return importlib.import_module("hp_explore.views.cell").mimebundle(self)


def listed(items: Iterable[object], word: str = "and") -> str:
    """The items as in a sentence: `a, b and c`."""
    *others, last = map(str, items)
    return f"{', '.join(others)} {word} {last}" if others else last


def bytes_text(count: float) -> str:
    """Format a number of bytes in decimal units, as hardware data sheets do."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} PB"


def seconds_text(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale * 0.9995:
            value = seconds / scale
            return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
