"""Prints results to standard output, and progress and errors to standard error."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

NO, NO_ANSWER = 1, 2  # Exit statuses.
# Seconds between reports: a terminal's line is redrawn, and a log gets a line now and then.
_IN_A_TERMINAL, _IN_A_LOG = 0.2, 5.0


def _rank() -> int:
    """This process's rank. Under torchrun every process runs the command, and rank 0 prints."""
    return int(os.environ.get("RANK", 0)) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def show(options: argparse.Namespace, data: dict[str, Any], text: str) -> None:
    if not _rank():
        as_json = getattr(options, "json", False)
        text = json.dumps(data, indent=2, allow_nan=False) if as_json else _harmless(text)
        print(text, flush=True)


def complain(message: str) -> None:
    who = f"hp-explore (rank {_rank()})" if _rank() else "hp-explore"
    print(f"{who}: {_harmless(message)}", file=sys.stderr, flush=True)


def _harmless(text: str) -> str:
    """Escape control characters, so that a name in a file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that reports progress. Quick work leaves nothing on the screen."""
    live, last = sys.stderr.isatty(), time.monotonic()

    def redraw(line: str) -> None:
        line = _harmless(line).replace("\n", " ")[: shutil.get_terminal_size().columns - 1]
        print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)

    def say(detail: str) -> None:
        nonlocal last
        if not _rank() and time.monotonic() - last > (_IN_A_TERMINAL if live else _IN_A_LOG):
            last = time.monotonic()
            (redraw if live else complain)(f"{doing}: {detail}")

    if live and not _rank():
        redraw(f"{doing}...")
    try:
        yield say
    finally:
        if live and not _rank():
            redraw("")
