"""Tracing Llama 3 8B beside `torch.export`, and how tracing grows with the model."""

import sys
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import torch
from measure import Row, best_of, in_turns, show

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import hp_explore as hp
from tests.support.models import llama3

BATCH, TOKENS = 8, 2048


def tracing(model: torch.nn.Module) -> Callable[[], object]:
    """Nothing is cached from one trace to the next, so each does all of the work."""
    inputs = {"input_ids": torch.zeros(BATCH, TOKENS, dtype=torch.long), "use_cache": False}
    return lambda: hp.trace(model, (), inputs)


def exporting(model: torch.nn.Module) -> Callable[[], object]:
    ids = torch.zeros(BATCH, TOKENS, dtype=torch.long, device="meta")
    return lambda: torch.export.export(model, (), {"input_ids": ids, "use_cache": False})


def chain(calls: int) -> Callable[[], object]:
    def fn(x: torch.Tensor) -> torch.Tensor:
        for _ in range(calls):
            x = x.sin()
        return x

    return lambda: hp.trace(fn, torch.empty(8, 8, device="meta"))


def peak_megabytes(work: Callable[[], object]) -> float:
    """Of Python's allocations: the tensors are on meta, and have none of their own."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def growth(what: str, small: Callable[[], object], large: Callable[[], object]) -> list[Row]:
    # Ten in a row, since the quickest of short runs is luckier than that of long ones.
    once, ten = in_turns(large, lambda: [small() for _ in range(10)], repeat=7)
    return [
        Row(f"Trace {what}", "a tenth of them", once, ten / 10, 10),
        Row("The same, memory", "the same", peak_megabytes(large), peak_megabytes(small), 10, "MB"),
    ]


def rows() -> list[Row]:
    model = llama3("8b")
    ours, peer = best_of(tracing(model)), best_of(exporting(model), repeat=2)
    return [
        Row("Trace Llama 3 8B", "torch.export", ours, peer, 1 / 8),
        *growth("320 layers", tracing(model), tracing(llama3("8b", layers=320))),
        *growth("20,000 calls", chain(2_000), chain(20_000)),
    ]


if __name__ == "__main__":
    show(rows())
