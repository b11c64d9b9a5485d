"""The player, in the panel of an open collective."""

from hp_explore.views.html.markup import Child, button, do, tag
from hp_explore.widgets.panes.running import last_run
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session


@pane("collective", order=30)
def player(session: Session) -> Child:
    collective, run = session.collective, last_run(session)
    assert collective is not None
    # A small case opens it at once. In a model, most clicks on a collective are after its cause.
    if not session.state.get("player", session.is_small):
        return tag("div", button("Watch it hop by hop", do("open_player")))
    key = ("player", collective.step, collective.hop, collective.phase, id(run))
    if key not in session.results:
        from hp_explore.views.player.from_collective import collective_player

        session.results[key] = collective_player(collective, session.plan.mesh, run)
    return tag("div", session.results[key], data_key=f"player {hash(key)}")


@action
def open_player(session: Session) -> None:
    session.state["player"] = True
