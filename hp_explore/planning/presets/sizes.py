"""The error for a size that a mesh axis does not divide, with the sizes that would work."""

from pathlib import Path

from hp_explore.display import listed
from hp_explore.errors import LayoutError
from hp_explore.graph.program import Call
from hp_explore.graph.wording import module_words
from hp_explore.layout import Axis

_LARGEST_OFFERED = 256


def divisors(number: int) -> list[int]:
    return [size for size in range(2, min(number, _LARGEST_OFFERED) + 1) if number % size == 0]


def does_not_divide(
    call: Call | None, what: str, axis: Axis, sizes: list[int], otherwise: str = ""
) -> LayoutError:
    where = module_words(call.region.name) if call and call.region.name else ""
    if call and call.spans:
        where += f" ({Path(call.spans[0].file).name}:{call.spans[0].line})"
    other_sizes = f"use {axis.name}={listed(sizes, 'or')}" if sizes else ""
    advice = ", or ".join(filter(None, (other_sizes, otherwise)))
    return LayoutError(
        (f"{where.strip()}: cannot" if where else "Cannot")
        + f" split {what} over {axis.name}={axis.size}."
        + (f" {advice[0].upper()}{advice[1:]}." if advice else "")
    )
