"""Words that are put together when they are first read. Those of a rejected plan never are."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Later(Generic[T]):
    """`make(*arguments)`, which must give the same whenever it is called."""

    __slots__ = ("_arguments", "_made", "_make")

    def __init__(self, make: Callable[..., T], *arguments: Any) -> None:
        self._make, self._arguments = make, arguments
        self._made: T | None = None

    def __call__(self) -> T:
        if self._made is None:
            self._made = self._make(*self._arguments)
        return self._made

    def __reduce__(self) -> tuple[Any, ...]:
        """As the words themselves, since the arguments may hold a rule's lambdas."""
        return now, (self(),)


def now(words: T | Later[T]) -> T:
    return words() if isinstance(words, Later) else words
