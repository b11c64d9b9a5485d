"""The player, in the panel of an open collective."""

from hp_explore.views.html.markup import Child, button, do, tag
from hp_explore.widgets.panes.running import last_run
from hp_explore.widgets.registry import pane
from hp_explore.widgets.session import Session


@pane("collective", order=30)
def player(session: Session) -> Child:
    collective, run = session.collective, last_run(session)
    assert collective is not None
    # A small case opens it at once. In a model, most clicks on a collective are after its cause.
    if not (session.view.player or session.is_small):
        return tag("div", button("Watch it hop by hop", do("set_view", player=True)))
    from hp_explore.views.player.from_collective import collective_player

    name, mesh = f"player {id(collective)} {id(run)}", session.plan.mesh
    html = session.derived(name, lambda _: collective_player(collective, mesh, run), now=True)
    return tag("div", html, data_key=name)
