"""The error for a plan that a format cannot express."""

from collections.abc import Iterable

from hp_explore.errors import PlanError
from hp_explore.plan.fields import bulleted


class ExportError(PlanError):
    """The format cannot express this plan. `reasons` has a sentence for each thing it lacks."""

    def __init__(self, title: str, reasons: Iterable[str]) -> None:
        from hp_explore.graph.wording import sentence  # It loads torch, which --help must not.

        self.reasons = tuple(map(sentence, reasons))
        super().__init__(title, self.reasons)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} cannot express this plan:\n{bulleted(self.reasons)}\n"
            "The standalone Python file (format 'python') has none of these limits."
        )


def refuse(title: str, reasons: Iterable[str]) -> None:
    """Raises `ExportError` if there are any reasons."""
    if found := tuple(reasons):
        raise ExportError(title, found)
