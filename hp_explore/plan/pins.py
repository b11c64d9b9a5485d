"""The immutable mapping in which a plan keeps its pins."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Pins(Mapping[K, V]):
    """A hashable mapping whose order counts in equality, since the last match wins."""

    __slots__ = ("_pins",)

    def __init__(self, pins: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        self._pins: dict[K, V] = dict(pins)

    def __getitem__(self, key: K) -> V:
        return self._pins[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._pins)

    def __len__(self) -> int:
        return len(self._pins)

    def items(self) -> ItemsView[K, V]:
        return self._pins.items()  # Ten times as quick as the inherited one.

    def __or__(self, later: Mapping[K, Any]) -> dict[K, Any]:
        """These pins and then `later`. A key in both moves to the end, where it wins."""
        return {key: pin for key, pin in self._pins.items() if key not in later} | dict(later)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self._pins.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self._pins.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Pins, (self._pins,)

    def __repr__(self) -> str:
        return repr(self._pins)
