"""The original and the generated forward of the module in focus, linked to the other panes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hp_explore.graph.program import Call
from hp_explore.views.markup import Child, do, tag, waiting
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.registry import tab
from hp_explore.widgets.session import Session

if TYPE_CHECKING:
    from hp_explore.codegen import Forward, Line


@tab("Code", order=10)
def code(session: Session) -> Child:
    rank_program, region = session.scene.rank_program, session.region

    def work(progress: Progress) -> Forward:
        from hp_explore.codegen import generate

        return generate(rank_program).preview(region)

    if (forward := session.derived(f"code {id(region)}", work)) is None:
        return waiting()
    from hp_explore.views.code import forward_html

    return tag("div", forward_html(forward, lambda line: _linked(session, line)))


def _linked(session: Session, line: Line) -> dict[str, Any]:
    """A line is lit when it holds what is chosen, and a click chooses what it holds."""
    opened, action = session.collective, _action(session, line)
    is_lit = opened.step in line.steps if opened else session.focus in line.calls
    is_lit &= opened is not None or len(session.program.calls) > 1
    return {
        "data_do": action,
        "tabindex": action and -1,
        "aria_current": is_lit and "true",
        "data_reveal": is_lit,
    }


def _action(session: Session, line: Line) -> str | None:
    scene = session.scene
    sent = [index for step in line.steps for index in scene.collectives_by_step.get(step, ())]
    for index in sent:
        if scene.collectives[index].phase == session.phase:
            return do("open_collective", index=index)
    for node in reversed(line.calls) if len(session.program.calls) > 1 else ():
        if not isinstance(node, Call):
            return do("focus_module", name=node.name)
        if node.results:
            return do("focus_call", value=node.results[0].name)
    return do("open_collective", index=sent[0]) if sent else None
