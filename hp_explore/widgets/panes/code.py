"""The original and the generated forward of the module in focus, linked to the other panes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hp_explore.graph.program import Call
from hp_explore.views.html.markup import Child, do, tag, waiting
from hp_explore.views.program.code import forward_html
from hp_explore.widgets.changes import added
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.registry import tab
from hp_explore.widgets.session import Session

if TYPE_CHECKING:
    from hp_explore.codegen import Forward, Line


@tab("Code", order=10)
def code(session: Session) -> Child:
    rank_program, region = session.index.rank_program, session.region

    def work(progress: Progress) -> Forward:
        from hp_explore.codegen import generate

        return generate(rank_program).preview(region)

    if (forward := session.derived(f"code {id(region)}", work)) is None:
        return waiting()
    lines = (*forward.generated, *forward.original)
    lit = [line for line in lines if _is_lit(session, line)]
    changed = [line for line in forward.generated if line.mark]
    new = added(session, "code", id(region), changed, lambda line: line.text.partition("  # ")[0])
    # With nothing chosen or changed, the listing opens past its decorators and docstring.
    first = next(iter(lit or new or changed or (line for line in lines if line.calls)), None)

    def linked(line: Line) -> dict[str, Any]:
        action = _action(session, line)
        return {
            "data_do": action,
            "tabindex": action and -1,
            "aria_current": _is_lit(session, line) and "true",
            "data_reveal": line is first and line.text,
        }

    listing = tag("div", forward_html(forward, linked), cls="hpx-forward", data_key=region.name)
    return tag("div", listing)


def _is_lit(session: Session, line: Line) -> bool:
    if session.collective is not None:
        return session.collective.step in line.steps
    return session.focus is not session.region and session.focus in line.calls


def _action(session: Session, line: Line) -> str | None:
    """The action of a click on a line: choose its collective, or else its outermost call."""
    index = session.index
    sent = [number for step in line.steps for number in index.sent_by(step)]
    for number in sent:
        if index.collective(number).phase == session.phase:
            return do("open_collective", number=number)
    for node in reversed(line.calls) if len(session.program.calls) > 1 else ():
        if not isinstance(node, Call):
            return do("focus_module", name=node.name)
        if node.results:
            return do("focus_call", value=node.results[0].name)
    return do("open_collective", number=sent[0]) if sent else None
