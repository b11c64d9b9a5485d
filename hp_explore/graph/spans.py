"""Where in the user's source a call is made."""

import os
import sysconfig
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType

import torch

from hp_explore.graph.program import Span

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules") + os.sep
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRACER = tuple(PACKAGE + part + os.sep for part in ("capture", "graph", "scaled_down"))
_LIBRARIES = (PACKAGE, *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def is_in_library(file: str) -> bool:
    """Whether `file` belongs to an installed package, and not to the user."""
    return file.startswith(_LIBRARIES)


def is_shown(file: str) -> bool:
    """Whether calls are attributed to `file`: users' code and torch's layers, but no internals."""
    if file.startswith(_LAYERS):
        return file != f"{_LAYERS}module.py"
    return not file.startswith((_TORCH, *_TRACER))


class SpanReader:
    """Reads source positions from the stack, and caches each that it has seen."""

    def __init__(self) -> None:
        self._spans: dict[tuple[int, int], Span | None] = {}
        self._positions: dict[int, tuple[CodeType, list[tuple[int | None, ...]]]] = {}

    def between(
        self, boundary: FrameType | None, frame: FrameType | None, forward: CodeType | None
    ) -> tuple[Span, ...]:
        """The frames from below `boundary` down to `frame`, less decorators around `forward`."""
        spans: list[Span] = []
        keep = None
        while frame is not None and frame is not boundary:
            code = frame.f_code
            key = (id(code), frame.f_lasti)
            try:
                span = self._spans[key]
            except KeyError:
                span = self._spans[key] = self._read(code, frame.f_lasti)
            if span is not None:
                spans.append(span)
                if code is forward:
                    keep = len(spans)
            frame = frame.f_back
        return tuple(reversed(spans[:keep]))

    def _read(self, code: CodeType, offset: int) -> Span | None:
        shown = is_shown(code.co_filename)
        if id(code) not in self._positions:  # Holding the code keeps its id from being reused.
            self._positions[id(code)] = (code, list(code.co_positions()) if shown else [])
        if not shown:
            return None
        line, end_line, column, end_column = self._positions[id(code)][1][offset // 2]
        line = line or code.co_firstlineno
        return Span(code.co_filename, code.co_name, line, end_line or line, column, end_column)


def place(module: str, spans: Sequence[Span]) -> str:
    """The start of a message, `module (file.py:12): `, less either part that is unknown."""
    if not spans:
        return f"{module}: " if module else ""
    line = f"{os.path.basename(spans[-1].file)}:{spans[-1].line}"
    return f"{module} ({line}): " if module else f"{line}: "


def raised_at(error: BaseException) -> list[Span]:
    """The user's frames that `error` passed through."""
    return [
        Span(frame.f_code.co_filename, frame.f_code.co_name, line, line, None, None)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_shown(frame.f_code.co_filename)
    ]
