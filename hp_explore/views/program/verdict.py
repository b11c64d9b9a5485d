"""What a run found, in a line."""

from __future__ import annotations

from typing import TYPE_CHECKING

from markupsafe import Markup

from hp_explore.views.html.markup import Child, note, tag
from hp_explore.views.html.words import bytes_text, seconds_text

if TYPE_CHECKING:
    from hp_explore.targets import Run

OUTCOME_MARKS = {
    "matches": ("✓", "good"),
    "wrong": ("✗ Wrong.", "bad"),
    "not checked": ("Not checked.", "warn"),
}


def verdict_html(run: Run, control: Child = None, *, brief: bool = False) -> Markup:
    """With `brief`, the note on how a model was scaled down opens on demand."""
    mark, tone = OUTCOME_MARKS[run.outcome]
    facts = [run.target, seconds_text(run.seconds)]
    if run.peak_memory:
        facts.append(f"{bytes_text(run.peak_memory)} at the peak")
    notes = [note(text) for text in run.notes]
    if brief and run.is_twin:
        notes[0] = tag("details", tag("summary", "how it was scaled"), notes[0])
    line = tag("b", mark), tag("span", run.summary), control, tag("small", ", ".join(facts))
    return tag("div", tag("p", line), notes, cls=f"hpx-verdict {tone}")
