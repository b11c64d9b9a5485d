"""Code as the preview shows it: lines, each with what it stands for."""

from collections.abc import Iterable
from dataclasses import dataclass

from hp_explore.graph.program import Call, Region
from hp_explore.inference.steps import Step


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
class Forward:
    """One distinct forward: the modules that it serves, and its code before and after.

    `form` is 1 (untouched), 2 (edited), 3 (wrapped) or 4 (printed from the graph).
    """

    title: str
    modules: tuple[str, ...]
    form: int
    why: str
    original: tuple[Line, ...]
    generated: tuple[Line, ...]

    @property
    def original_text(self) -> str:
        return text_of(self.original)

    @property
    def generated_text(self) -> str:
        return text_of(self.generated)
