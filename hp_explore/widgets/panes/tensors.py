"""The cards of the chosen module's or call's tensors, or of their gradients."""

from hp_explore.graph.program import Call
from hp_explore.views.html.markup import Child, button, do, note, tag
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.program.cards import MOST_CARDS, equation_html, legend_html
from hp_explore.views.program.tensors import ShownTensor
from hp_explore.widgets.panes.pickers import card, is_pinned
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session, is_model

_MOST_CHIPS = 120


def with_cards(session: Session) -> tuple[list[ShownTensor], list[ShownTensor]]:
    """The tensors that get a card. Of many: one input, one parameter and one result."""
    before, after = session.tensors()
    if len(before) + len(after) <= MOST_CARDS or session.view.every_card:
        return before[:_MOST_CHIPS], after[:_MOST_CHIPS]
    chosen = session.view.chosen_tensors
    stored = [tensor for tensor in before if tensor.value.kind == "param"]
    given = [tensor for tensor in before if tensor.value.kind != "param"]

    def latest(group: list[ShownTensor], count: int) -> list[ShownTensor]:
        def age(tensor: ShownTensor) -> int:
            return chosen.index(tensor.name) if tensor.name in chosen else len(chosen)

        kept = sorted(group, key=age)[:count]
        return [tensor for tensor in group if tensor in kept]

    count = 1 if stored and given else 2
    return latest(given, count) + latest(stored, count), latest(after, 1)


@pane("tensors", when=lambda session: session.collective is None)
def tensors(session: Session) -> Child:
    before, after = with_cards(session)
    cards = [[card(session, tensor) for tensor in side] for side in (before, after)]
    equation = equation_html(session.focus, cards[0], cards[1], session.phase)
    if not before and not after:
        equation = note("No gradient passes through here.")
    # A card is wide enough for a row of pickers.
    least = min(max(176, 112 + sum(18 + 7 * len(name) for name in session.plan.mesh.shape)), 340)
    return (
        tag("div", _way_back(session), _phases(session), cls="hpx-tensors-head"),
        legend_html([*before, *after]),
        tag(
            "div",
            _chips(session, [*before, *after]),
            equation,
            cls="hpx-cards",
            style=f"--least:{least}px",
        ),
    )


def _chips(session: Session, drawn: list[ShownTensor]) -> Child:
    """Every tensor's layout at a glance, where there are too many for cards."""
    every = [tensor for side in session.tensors() for tensor in side[:_MOST_CHIPS]]
    if len(every) <= MOST_CARDS:
        return None
    chips = [
        button(
            (
                tag("span", tensor.name),
                layout_html(tensor.layout, pinned=is_pinned(session, tensor)),
            ),
            do("choose_tensor", name=tensor.name),
            on=tensor in drawn,
        )
        for tensor in every
    ]
    is_all = session.view.every_card
    more = button(
        "Fewer cards" if is_all else "All cards",
        do("set_view", every_card=not is_all),
        cls="quiet",
    )
    return tag("div", more, chips, cls="hpx-chips", data_key="chips")


@action
def choose_tensor(session: Session, name: str) -> None:
    earlier = [other for other in session.view.chosen_tensors if other != name]
    session.view.chosen_tensors = [name, *earlier[:15]]


def _way_back(session: Session) -> Child:
    """A button from one call back to all calls. A model has its tree for this."""
    if not isinstance(focus := session.focus, Call) or is_model(session):
        return None
    return tag(
        "span",
        button("← All calls", do("focus_module", name="")),
        tag("b", focus.op.name),
        cls="hpx-row",
    )


def _phases(session: Session) -> Child:
    learns = session.index.has_gradients
    return tag(
        "div",
        button("Forward", do("choose_phase", phase="forward"), on=session.phase == "forward"),
        button(
            "Backward",
            do("choose_phase", phase="backward") if learns else None,
            on=session.phase == "backward",
            title="The gradients' layouts" if learns else "No input or parameter gets a gradient",
        ),
        cls="hpx-segmented",
        data_key="phases",
    )


@action
def choose_phase(session: Session, phase: str) -> None:
    session.phase, session.collective = phase, None
