"""How an exporter says what its format cannot."""

from collections.abc import Iterable

from hp_explore.errors import PlanError
from hp_explore.plan.fields import bulleted


class ExportError(PlanError):
    """The format cannot say this plan. `reasons` has a sentence for each thing that it lacks."""

    def __init__(self, form: str, reasons: Iterable[str]) -> None:
        self.reasons = tuple(reasons)
        super().__init__(form, self.reasons)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} cannot say this plan:\n{bulleted(self.reasons)}\n"
            "The standalone Python file (format 'python') has none of these limits."
        )


def refuse(form: str, reasons: Iterable[str]) -> None:
    """Raise `ExportError` if there is any reason to."""
    if found := tuple(reasons):
        raise ExportError(form, found)
