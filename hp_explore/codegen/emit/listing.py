"""Generated code for the preview: lines, each linked to the calls and steps behind it."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hp_explore.graph.program import Call, Region
    from hp_explore.inference.steps import Step


class Form(enum.Enum):
    """How a module's forward is produced, from the simplest way to the most general."""

    UNTOUCHED = "untouched"  # The module's own forward already does each rank's part.
    EDITED = "edited"  # A copy of its source, with collectives and local sizes.
    WRAPPED = "wrapped"  # The original forward, between reshards of its arguments and results.
    PRINTED = "printed"  # Its steps from the per-rank program, one a line.


@dataclass(frozen=True, slots=True)
class Line:
    """One line of code. `mark` is "", "added" or "changed". Lines with a common call are linked."""

    text: str
    mark: str = ""
    calls: tuple[Call | Region, ...] = ()
    steps: tuple[Step, ...] = ()


def text_of(lines: Iterable[Line]) -> str:
    return "\n".join(line.text for line in lines)


@dataclass(frozen=True)
class Rewrite:
    """The code that runs for one call of a module. An untouched one has no lines."""

    form: Form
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
    form: Form
    why: str
    original: tuple[Line, ...]
    generated: tuple[Line, ...]

    @property
    def original_text(self) -> str:
        return text_of(self.original)

    @property
    def generated_text(self) -> str:
        return text_of(self.generated)
