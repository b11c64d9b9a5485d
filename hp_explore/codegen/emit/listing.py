"""Code as the preview shows it: lines, each with what it stands for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hp_explore.graph.program import Call, Region
    from hp_explore.inference.steps import Step

UNTOUCHED, EDITED, WRAPPED, PRINTED = 1, 2, 3, 4
FORM_NAMES = {UNTOUCHED: "untouched", EDITED: "edited", WRAPPED: "wrapped", PRINTED: "printed"}


@dataclass(frozen=True, slots=True)
class Line:
    """`mark` is "", "added" or "changed". Lines of both panes that share a call belong together."""

    text: str
    mark: str = ""
    calls: tuple[Call | Region, ...] = ()
    steps: tuple[Step, ...] = ()


def text_of(lines: Iterable[Line]) -> str:
    return "\n".join(line.text for line in lines)


@dataclass(frozen=True)
class Rewrite:
    """The code that runs for one call of a module. An untouched one has no lines."""

    form: int
    why: str
    lines: tuple[Line, ...] = ()
    wrapper: str = ""  # The name of a function that goes around it when it is installed.

    @property
    def text(self) -> str:
        return text_of(self.lines)


@dataclass(frozen=True)
class Forward:
    """One distinct forward: the modules that it serves, and its code before and after."""

    title: str
    modules: tuple[str, ...]
    form: int
    why: str
    original: tuple[Line, ...]
    generated: tuple[Line, ...]

    @property
    def form_name(self) -> str:
        return FORM_NAMES[self.form]

    @property
    def original_text(self) -> str:
        return text_of(self.original)

    @property
    def generated_text(self) -> str:
        return text_of(self.generated)
