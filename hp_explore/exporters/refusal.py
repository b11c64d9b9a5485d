"""The error for a plan that a format cannot express."""

from collections.abc import Iterable

from hp_explore.errors import PlanError
from hp_explore.plan.fields import bulleted


class ExportError(PlanError):
    """The format cannot express this plan. `reasons` has a sentence for each thing it lacks."""

    def __init__(self, title: str, reasons: Iterable[str], python_can: bool = True) -> None:
        from hp_explore.graph.wording import sentence  # It loads torch, which --help must not.

        self.reasons, self.python_can = tuple(map(sentence, reasons)), python_can
        super().__init__(title, self.reasons)

    def __str__(self) -> str:
        way_out = (
            "The formats 'torch' and 'python' have none of these limits."
            if self.python_can
            else "A plan file, a notebook or a report holds the entire plan."
        )
        return f"{self.args[0]} cannot express this plan:\n{bulleted(self.reasons)}\n{way_out}"


def refuse(title: str, reasons: Iterable[str], *, python_can: bool = True) -> None:
    """Raises `ExportError` if there are any reasons."""
    if found := tuple(reasons):
        raise ExportError(title, found, python_can)
