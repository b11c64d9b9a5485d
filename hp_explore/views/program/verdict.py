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


def verdict_html(run: Run, control: Child = None) -> Markup:
    mark, tone = OUTCOME_MARKS[run.outcome]
    facts = [run.target, seconds_text(run.seconds)]
    if run.peak_memory:
        facts.append(f"{bytes_text(run.peak_memory)} at the peak")
    return tag(
        "div",
        tag(
            "p",
            tag("b", mark),
            tag("span", run.summary),
            control,
            tag("small", ", ".join(facts)),
        ),
        map(note, run.notes),
        cls=f"hpx-verdict {tone}",
    )
