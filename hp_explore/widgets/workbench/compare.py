"""The page on which plans are kept, and two of them compared."""

from dataclasses import dataclass, field

from hp_explore.cost import estimate
from hp_explore.errors import PlanError
from hp_explore.inference import partition
from hp_explore.plan import Plan
from hp_explore.views.html import markup
from hp_explore.views.html.markup import Child, button, chart, close_button, do, note, tag
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.workbench.charts import memory_figure
from hp_explore.views.workbench.comparison import Side, code_html, figures_html
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.registry import action, drawn
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.common import (
    KeptPlans,
    busy_note,
    card,
    estimated,
    kept_plans,
    mesh_text,
    name_of,
    options_of,
    page,
)

ON_SCREEN = "On screen"
_LONGEST_NAME = 60


@dataclass
class Compared:
    """The name that was chosen for the left side and the right, if any."""

    names: list[str] = field(default_factory=lambda: ["", ""])


def _plans(session: Session) -> dict[str, Plan]:
    return kept_plans(session) | ({} if name_of(session) else {ON_SCREEN: session.plan})


def _pair(session: Session, plans: dict[str, Plan]) -> tuple[str, str]:
    """The names of the two plans compared: by default, the last kept and the one on screen."""
    left, right = session.state(Compared).names
    if right not in plans:
        right = name_of(session) or ON_SCREEN
    if left not in plans or left == right:
        left = next((name for name in reversed(plans) if name != right), right)
    return left, right


@page("Compare")
def compare(session: Session) -> Child:
    plans = _plans(session)
    pair = _pair(session, plans)
    rows = [_plan_row(session, name, plan, pair) for name, plan in plans.items()]
    listed = card("Kept plans", tag("div", rows, cls="hpx-wb-plans", data_place="kept"), wide=True)
    if len(plans) < 2:
        body: Child = note(
            "Keep this plan and then edit it, or apply a preset: two plans can be compared here."
        )
    else:
        body = drawn(lambda _: _comparison(session, {name: plans[name] for name in pair}), session)
    return tag("div", listed, body, cls="hpx-wb-cards", data_key="compare")


def _plan_row(session: Session, name: str, plan: Plan, pair: tuple[str, str]) -> Child:
    is_kept = name in kept_plans(session)
    sides = [
        button(
            side,
            do("compare_plan", name=name, side=n),
            on=pair[n] == name,
            aria_label=f"Show {name} on the {side}",
        )
        for n, side in enumerate(("left", "right"))
    ]
    return tag(
        "div",
        tag("div", sides, cls="hpx-segmented"),
        markup.field(name, do("rename_plan", name=name), f"Name of {name}")
        if is_kept
        else tag("b", name),
        tag("span", mesh_text(plan.mesh), cls="hpx-muted"),
        button(
            "Open",
            None if plan == session.plan else do("open_kept", name=name),
            aria_label=f"Open {name}",
        )
        if is_kept
        else button("Keep", do("keep_plan")),
        is_kept and close_button(f"Remove {name}", do("forget_plan", name=name)),
        data_key=name,
    )


def _comparison(session: Session, plans: dict[str, Plan]) -> Child:
    index, traced, options = session.index, session.traced, options_of(session)._asdict()

    def work(progress: Progress) -> list[Side]:
        sides: list[Side] = []
        for name, plan in plans.items():
            progress(len(sides) / 2, name)
            ours = index if plan == index.plan else ProgramIndex(partition(traced, plan))
            sides.append(Side(name, ours, estimate(ours.rank_program, **options)))
        return sides

    which = hash(tuple(plans.items()))
    sides = estimated(session, f"sides {which}", work)
    if sides is None:
        return busy_note("Comparing")

    def code(session: Session) -> Child:
        label = "Writing both plans' code"
        written = session.derived(f"code {which}", lambda _: code_html(*sides), label=label)
        return written or busy_note(label)

    memory = memory_figure({side.name: side.cost for side in sides})
    figures = session.cached(figures_html, *sides)
    return (
        card("Memory", chart(memory, "Memory of both plans"), wide=True),
        tag("div", figures, cls="hpx-wb-card wide", data_key="figures"),
        card("Generated code", drawn(code, session), wide=True),
    )


@action
def compare_plan(session: Session, name: str, side: int) -> None:
    pair = list(_pair(session, _plans(session)))
    if pair[1 - side] == name:
        pair.reverse()
    pair[side] = name
    session.state(Compared).names = pair


@action
def open_kept(session: Session, name: str) -> None:
    session.replace(kept_plans(session)[name])


@action
def forget_plan(session: Session, name: str) -> None:
    kept_plans(session).pop(name, None)


@action
def rename_plan(session: Session, name: str, value: str) -> None:
    kept, new = session.state(KeptPlans), " ".join(value.split())
    if not new or len(new) > _LONGEST_NAME:
        raise PlanError(f"A plan's name has from 1 to {_LONGEST_NAME} characters.")
    if new != name and new in (*kept.by_name, ON_SCREEN):
        raise PlanError(f"Another plan is already called {new!r}.")
    kept.by_name = {new if old == name else old: plan for old, plan in kept.by_name.items()}
    compared = session.state(Compared)
    compared.names = [new if old == name else old for old in compared.names]
