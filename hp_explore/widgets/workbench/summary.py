"""The strip over a model: what the plan costs, what the last edit changed, and the pages."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from hp_explore.cost import Cost
from hp_explore.graph.wording import module_words
from hp_explore.inference.steps import Collective
from hp_explore.plan import Plan
from hp_explore.plan.plan import pinned_layouts
from hp_explore.views.html.markup import Child, button, classes, do, tab_button, tag
from hp_explore.views.html.words import bytes_text, seconds_text
from hp_explore.views.workbench.comparison import CollectiveGroup, change_html, group_of
from hp_explore.views.workbench.headlines import error_badge, rates
from hp_explore.views.workbench.module_index import Module, modules_of
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session, is_model
from hp_explore.widgets.workbench.common import (
    PAGES,
    EstimateOptions,
    cost_or_problem,
    keep,
    kept_plans,
    name_of,
    options_of,
    sent_text,
)
from hp_explore.widgets.workbench.presets import preset_name, usual_roles

_MOST_NEW = 3


@dataclass(frozen=True, eq=False)
class Figures:
    """The part of a plan's cost that the next plan is compared with."""

    plan: Plan
    about: tuple[int, EstimateOptions]  # The program's id and the options, which must be the same.
    seconds: float
    memory: int
    sent: int
    collectives: Counter[object]


@dataclass
class LastFigures:
    now: Figures | None = None
    before: Figures | None = None


def _place(collective: Collective) -> object:
    return collective.module, collective.kind, collective.axes, collective.phase


def _figures(session: Session, cost: Cost) -> tuple[Figures, Figures | None]:
    last, about = session.state(LastFigures), (id(session.traced), options_of(session))
    if last.now is None or (last.now.plan, last.now.about) != (session.plan, about):
        listed = Counter(map(_place, session.index.collectives))
        sent = sum(cost.bytes_by("axis").values())
        last.before = last.now if last.now and last.now.about == about else None
        last.now = Figures(session.plan, about, cost.seconds, cost.total_memory, sent, listed)
    return last.now, last.before


@pane("banner", order=60, when=lambda session: is_model(session) or bool(session.page))
def summary(session: Session) -> Child:
    found = cost_or_problem(session)
    cost = found if isinstance(found, Cost) else None
    now, before = _figures(session, cost) if cost else (None, None)
    news = None
    if not (session.plan.pipeline or next(pinned_layouts(session.plan), None)):
        news = _preset_button(session)
    elif now and before and not session.page:
        news = session.cached(_new_collectives, session, now, before)
    pages = [
        tab_button(title or "Modules", do("open_page", title=title), title == session.page)
        for title in ("", *PAGES)
    ]
    tabs = tag("div", pages, role="tablist", aria_label="Pages", cls="hpx-tabs")
    figures = _figures_html(session, now, before)
    return (
        tag("div", figures, _rates(cost), _kept(session), cls="hpx-wb-summary", data_key="summary"),
        _notes(cost),
        isinstance(found, ErrorMessage) and session.page != "Cost" and found.html("no estimate"),
        tag("div", tabs, news, cls="hpx-wb-pages", data_key="pages"),
    )


def _figures_html(session: Session, now: Figures | None, before: Figures | None) -> Child:
    def figure(
        label: str, field: str, text: Callable[[float], str], meter: Child = None, bad: bool = False
    ) -> Child:
        amount = tag("b", text(getattr(now, field)) if now else "…")
        change = before is not None and change_html(
            getattr(before, field), getattr(now, field), text
        )
        cls = classes("hpx-wb-figure", bad=bad)
        return tag("div", tag("small", label), amount, change, meter, cls=cls, data_key=field)

    capacity = options_of(session).hardware.memory
    share = now.memory / capacity if now else 0
    meter = tag("span", cls="hpx-wb-meter", style=f"--share:{min(share, 1):.1%}")
    memory = f"memory, {'over' if share > 1 else 'of'} {bytes_text(capacity)}"
    return (
        figure("estimated step", "seconds", seconds_text),
        figure(memory, "memory", bytes_text, meter, bad=share > 1),
        figure(sent_text(session.plan), "sent", bytes_text),
    )


def _rates(cost: Cost | None) -> Child:
    return [
        tag("div", tag("small", label), tag("b", text), cls="hpx-wb-figure rate", data_key=label)
        for label, text in (rates(cost) if cost else {}).items()
    ]


def _notes(cost: Cost | None) -> Child:
    """The error to expect and the first note, which opens to the rest."""
    if cost is None:
        return tag("div", cls="hpx-wb-notes", data_key="no notes")
    first, *rest = *cost.notes, cost.accuracy
    line = (
        error_badge(cost),
        tag("span", first, cls=classes("hpx-wb-first", warn=bool(cost.notes))),
        bool(rest) and tag("small", f"{len(rest)} more"),
    )
    others = [tag("p", text) for text in rest]
    return tag("details", tag("summary", line), others, cls="hpx-wb-notes", data_key="notes")


def _kept(session: Session) -> Child:
    if name := name_of(session):
        return tag("span", name, cls="hpx-wb-kept", title=f"Kept as {name}")
    return button("Keep plan", do("keep_plan"), title="Keep this plan, to compare it with others")


def _preset_button(session: Session) -> Child:
    """A button for the preset that the axes' names suggest, while nothing is pinned."""
    mesh = session.plan.mesh
    roles = {role: axis for role, axis in usual_roles(mesh).items() if axis}
    start = button(
        f"Start from {preset_name(mesh, roles)}", do("apply_preset", **roles), cls="primary"
    )
    return mesh.size > 1 and tag("div", start, cls="hpx-wb-news")


def _added(session: Session, now: Figures, before: Figures) -> dict[CollectiveGroup, list[int]]:
    """Numbers of the collectives that an edit has added, repeats together."""
    modules, added = modules_of(session.program), now.collectives - before.collectives
    training, kinds = options_of(session).training, defaultdict(list)
    for number, each in session.index.numbered().items():
        if added[_place(each)] > 0 and (training or each.phase == "forward"):
            kinds[group_of(modules, each)].append(number)
    return kinds


def _new_collectives(session: Session, now: Figures, before: Figures) -> Child:
    """After a small edit, a button for each new collective: forward first, and then by size."""
    listed, kinds = session.index.collective, _added(session, now, before)
    if not kinds or not before.collectives or len(kinds) > 3 * _MOST_NEW:
        return None

    def lineage(name: str) -> set[Module]:
        return set(modules_of(session.program).owner(name).lineage())

    buttons, around = [], lineage(session.region.name)
    for kind in sorted(kinds, key=lambda k: (k.phase != "forward", -listed(kinds[k][0]).bytes)):
        numbers = kinds[kind]
        nearest = max(numbers, key=lambda n: len(around & lineage(listed(n).module)))
        text = kind.what + ("" if kind.phase == "forward" else f", {kind.phase}")
        label = text, len(numbers) > 1 and tag("small", f"×{len(numbers)}")
        tip = f"{text} in {module_words(kind.module)}"
        buttons.append(button(label, do("show_collective", number=nearest), title=tip))
    more = len(buttons) > _MOST_NEW and tag("span", f"+{len(buttons) - _MOST_NEW}")
    return tag("div", tag("span", "New"), buttons[:_MOST_NEW], more, cls="hpx-wb-news")


@action
def open_page(session: Session, title: str) -> None:
    session.page = title if title in PAGES else ""


@action
def keep_plan(session: Session) -> None:
    keep(session, session.plan, f"Plan {len(kept_plans(session)) + 1}")
