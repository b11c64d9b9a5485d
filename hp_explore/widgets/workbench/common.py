"""What the workbench's pages share: the estimate and its options, kept plans, and markup."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from hp_explore.cost import HARDWARE, Cost, Hardware, estimate
from hp_explore.errors import PlanError
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.views.html.markup import Child, tag
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.jobs import Progress, Stopped
from hp_explore.widgets.plan_edits import with_rules_of
from hp_explore.widgets.registry import Draw, pane
from hp_explore.widgets.session import Session

T = TypeVar("T")

PAGES = ("Cost", "Devices", "Advice", "Compare", "Search")
MOST_KEPT = 12
# Up to this many calls the estimate is part of the paint; past it, the paint does not wait.
_CALLS_ESTIMATED_AT_ONCE = 400


class EstimateOptions(NamedTuple):
    """The options of `estimate` that the screen's menu sets."""

    hardware: Hardware = HARDWARE["h100"]
    training: bool = True
    recompute: tuple[str, ...] | None = None  # From `explore(cost=...)`, in place of the plan's.
    optimizer: str = "adam"
    trainer: str = "torch"


@dataclass
class KeptPlans:
    by_name: dict[str, Plan] = field(default_factory=dict)


def kept_plans(session: Session) -> dict[str, Plan]:
    return session.state(KeptPlans).by_name


def options_of(session: Session) -> EstimateOptions:
    return EstimateOptions(**session.cost_options)


def page(title: str) -> Callable[[Draw], Draw]:
    return pane("page", when=lambda session: session.page == title)


def estimated(session: Session, name: str, work: Callable[[Progress], T], **how: Any) -> T | None:
    """`Session.derived`, once for each choice of options too. It waits for no run or trace."""
    how = {"exclusive": False} | how
    return session.derived(f"{name} {hash(options_of(session))}", work, **how)


def effective_plan(session: Session) -> Plan:
    """The plan, with the recomputation that its estimate has."""
    recompute = options_of(session).recompute
    return session.plan if recompute is None else session.plan.replace(recompute=recompute)


def is_quick(session: Session, microbatches: int = 1) -> bool:
    """Whether the paint can wait for work on every call of this many microbatches."""
    return len(session.program.calls) * microbatches <= _CALLS_ESTIMATED_AT_ONCE


def cost_of(session: Session) -> Cost | None:
    """The plan's estimated cost, or None while it is being estimated."""
    ranks, options = session.index.rank_program, options_of(session)._asdict()

    def work(progress: Progress) -> Cost:
        cost = estimate(ranks, **options)
        _ = cost.mfu, cost.notes, cost.accuracy, cost.sent  # Cached here, so that no paint waits.
        return cost

    return estimated(session, "cost", work, now=is_quick(session))


def cost_or_problem(session: Session) -> Cost | ErrorMessage | None:
    try:
        return cost_of(session)
    except Stopped:
        return None
    except Exception as error:
        return ErrorMessage.of(error)


def cost_if_any(session: Session) -> Cost | None:
    """The cost, or None for any reason. The strip at the top shows that reason."""
    return found if isinstance(found := cost_or_problem(session), Cost) else None


def keep(session: Session, plan: Plan, name: str) -> None:
    """Keep a plan for Compare. A number is added to a name that is taken."""
    kept = kept_plans(session)
    if plan in kept.values():
        return
    if len(kept) >= MOST_KEPT:
        raise PlanError(
            f"{MOST_KEPT} plans are kept, which is the limit. Remove one under Compare."
        )
    names = (name, *(f"{name} ({number})" for number in range(2, MOST_KEPT + 2)))
    kept[next(each for each in names if each not in kept)] = plan


def open_and_keep(session: Session, plan: Plan, name: str) -> None:
    """Open what a preset or a search has made. The user's rules stay."""
    session.replace(with_rules_of(session.plan, plan))
    try:
        keep(session, session.plan, name)
    except PlanError as error:
        session.notice.append(f"This plan is not kept for Compare. {error}")


def name_of(session: Session) -> str | None:
    """The name under which the plan on screen is kept."""
    return next((name for name, plan in kept_plans(session).items() if plan == session.plan), None)


def mesh_text(mesh: Mesh) -> str:
    return " × ".join(f"{axis} {size}" for axis, size in mesh.shape.items())


def sent_text(plan: Plan) -> str:
    """The heading of the bytes sent, which in a pipeline are added up over the stages."""
    return "sent, all stages" if plan.pipeline else "sent by a device"


def busy_note(what: str) -> Child:
    return tag("p", f"{what}…", cls="hpx-note", role="status")


def card(
    title: Child, *body: Child, more: Child = None, wide: bool = False, key: str = ""
) -> Child:
    return tag(
        "section",
        tag("header", tag("span", title, cls="hpx-heading"), more),
        body,
        cls="hpx-wb-card wide" if wide else "hpx-wb-card",
        data_key=key or str(title),
    )


def labelled(label: str, control: Child) -> Child:
    return tag("label", tag("span", label), control)
