"""The one cache for analyses of a program. It is freed with the program."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Analyses(dict[Callable[..., Any], tuple[tuple[Any, ...], Any]]):
    """Each analysis's arguments and result. A pickled or deep copy of its owner starts empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Analyses, ()


def cached_analysis(analyse: F) -> F:
    """Keeps the result of `analyse(owner, *arguments)` in `owner.analyses`.

    Only the result for the latest arguments is kept, so that a run of edits takes no more memory.
    """

    @functools.wraps(analyse)
    def cached(owner: Any, *arguments: Any) -> Any:
        known = owner.analyses.get(analyse)
        if known is None or known[0] != arguments:
            known = owner.analyses[analyse] = arguments, analyse(owner, *arguments)
        return known[1]

    return cast(F, cached)
