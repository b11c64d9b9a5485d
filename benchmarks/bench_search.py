"""Search for Llama 3 8B on an 8×8 mesh, and the estimate on few and on many devices."""

import sys
import time
from pathlib import Path

from measure import Row, best_of, show

import hp_explore as hp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.models import llama3, llama3_program

SEARCH_LIMIT_SECONDS = 5  # Of CPU time: short enough to wait for in a notebook.


def search_seconds(batch: int, tokens: int) -> float:
    """CPU seconds of one search on a new trace with new shapes, so that nothing is remembered."""
    program, search = hp.trace(llama3("8b"), batch=batch, tokens=tokens), hp.search
    start = time.process_time()
    plans = search(program, hp.Mesh(dp=8, tp=8), time_limit=600)
    assert not plans.timed_out
    return time.process_time() - start


def estimate_seconds(dp: int) -> float:
    program = llama3_program("8b", batch=4096, tokens=128)
    plan = hp.preset(program, hp.Mesh(dp=dp, tp=4), data="dp", tensor="tp")
    return best_of(hp.infer(program, plan).cost, repeat=9)


def rows() -> list[Row]:
    slowest = max(search_seconds(16, 4096), search_seconds(32, 8192))
    return [
        Row("Search Llama 3 8B on 8×8", "a stated limit", slowest, SEARCH_LIMIT_SECONDS, 1),
        Row(
            "Estimate on 16,384 devices",
            "ours on 8",
            estimate_seconds(4096),
            estimate_seconds(2),
            1.5,
        ),
    ]


if __name__ == "__main__":
    show(rows())
