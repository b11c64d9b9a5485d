"""The error for a plan that a format cannot express."""

from collections.abc import Iterable

from hp_explore.errors import PlanError
from hp_explore.plan import Plan
from hp_explore.plan.fields import bulleted


class ExportError(PlanError):
    """The format cannot express this plan. `reasons` has a sentence for each thing it lacks.

    For a trainer, `nearest` is the most similar plan that it can run, if one was found.
    """

    nearest: Plan | None = None
    nearest_words = ""

    def __init__(self, title: str, reasons: Iterable[str], python_can: bool = True) -> None:
        from hp_explore.graph.wording import sentence  # It loads torch, which --help must not.

        self.reasons, self.python_can = tuple(map(sentence, reasons)), python_can
        super().__init__(title, self.reasons)

    def offer(self, plan: Plan, words: str) -> None:
        self.nearest, self.nearest_words = plan, words
        self.add_note("That plan is this error's attribute `nearest`.")

    def __str__(self) -> str:
        way_out = (
            "The formats 'torch' and 'python' have none of these limits."
            if self.python_can
            else "A plan file, a notebook or a report holds the entire plan."
        )
        if self.nearest:
            way_out = f"The nearest plan that it can run is {self.nearest_words}."
        return f"{self.args[0]} cannot express this plan:\n{bulleted(self.reasons)}\n{way_out}"


def refuse(title: str, reasons: Iterable[str], *, python_can: bool = True) -> None:
    """Raises `ExportError` if there are any reasons."""
    if found := tuple(reasons):
        raise ExportError(title, found, python_can)
