"""What every benchmark shares: a timer and the row that it reports."""

import gc
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """Our figure beside a peer's, from one run. `goal` is the largest `ours / peer` that passes."""

    work: str
    beside: str
    ours: float
    peer: float
    goal: float
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def holds(self) -> bool:
        return self.ratio <= self.goal


def best_of(work: Callable[[], object], repeat: int = 5) -> float:
    """Seconds of the quickest of `repeat` calls: the one that other work disturbed least."""
    seconds = []
    for _ in range(repeat):
        gc.collect()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def in_turns(*works: Callable[[], object], repeat: int = 5) -> list[float]:
    """`best_of` for each. They take turns, since a shared machine's speed drifts."""
    rounds = [[best_of(work, 1) for work in works] for _ in range(repeat)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    """So that it finds no earlier caches or process group."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def show(rows: list[Row]) -> None:
    """Print rows as lines of a Markdown table."""
    for row in rows:
        cells = (
            row.work,
            row.beside,
            _amount(row.ours, row.unit),
            _amount(row.peer, row.unit),
            _times(row.ratio),
            _times(row.goal),
            "yes" if row.holds else "no",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def _amount(figure: float, unit: str) -> str:
    return f"{figure * 1e3:.3g} ms" if unit == "s" and figure < 1 else f"{_short(figure)} {unit}"


def _short(figure: float) -> str:
    return f"{figure:.3g}" if figure < 1000 else f"{figure:,.0f}"


def _times(ratio: float) -> str:
    return f"{1 / ratio:,.0f}× faster" if ratio <= 0.2 else f"{ratio:.2f}×"
