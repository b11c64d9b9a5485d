"""The strip over a model: what the plan costs, what the last edit changed, and the pages."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from hp_explore.cost import Cost
from hp_explore.plan import Plan
from hp_explore.views.markup import Child, button, classes, do, tag
from hp_explore.views.steps import collective_text
from hp_explore.views.words import bytes_text, seconds_text
from hp_explore.views.workbench.comparison import change_html
from hp_explore.views.workbench.outline import outline_of
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.bench import (
    PAGES,
    Setting,
    bench_of,
    cost_of,
    is_model,
    keep,
    name_of,
    per_plan,
    state_of,
)

_MOST_NEWS = 3


class Figures(NamedTuple):
    """As much of a plan's cost as the next plan is measured against."""

    plan: Plan
    about: tuple[int, Setting]  # The program and setting: figures compare only if these agree.
    seconds: float
    memory: int
    sent: int
    collectives: Counter[tuple[str, str, tuple[str, ...], str]]


@dataclass
class LastFigures:
    now: Figures | None = None
    before: Figures | None = None


def _figures(session: Session, cost: Cost) -> tuple[Figures, Figures | None]:
    last, about = state_of(session, LastFigures), (id(session.program), bench_of(session).setting)
    if last.now is None or (last.now.plan, last.now.about) != (session.plan, about):
        listed = Counter((c.module, c.kind, c.axes, c.phase) for c in session.scene.collectives)
        sent = sum(cost.bytes_by("axis").values())
        last.before = last.now if last.now and last.now.about == about else None
        last.now = Figures(session.plan, about, cost.seconds, cost.total_memory, sent, listed)
    return last.now, last.before


@pane("banner", order=60, when=is_model)
def summary(session: Session) -> Child:
    cost, name = cost_of(session), name_of(session)
    now, before = _figures(session, cost) if cost else (None, None)
    capacity = bench_of(session).setting.hardware.memory

    def figure(label: str, field: str, text: object, *more: Child, bad: bool = False) -> Child:
        assert callable(text)
        amount = getattr(now, field, None)
        return tag(
            "div",
            tag("small", label),
            tag("b", "…" if amount is None else text(amount)),
            now and before and change_html(getattr(before, field), getattr(now, field), text),
            more,
            cls=classes("hpx-wb-figure", bad=bad),
            data_key=field,
        )

    over = now is not None and now.memory > capacity
    meter = tag(
        "span",
        cls="hpx-wb-meter",
        style=f"--share:{min(now.memory / capacity, 1) if now else 0:.1%}",
    )
    kept = (
        tag("span", name, cls="hpx-wb-kept", title=f"Kept as {name}")
        if name
        else button("Keep plan", do("keep_plan"), title="Keep this plan, to compare it with others")
    )
    return (
        tag(
            "div",
            figure("estimated step", "seconds", seconds_text),
            figure(
                f"memory, {'over' if over else 'of'} {bytes_text(capacity)}",
                "memory",
                bytes_text,
                meter,
                bad=over,
            ),
            figure("sent by a device", "sent", bytes_text),
            kept,
            cls="hpx-wb-summary",
            data_key="summary",
        ),
        tag(
            "div",
            tag(
                "div",
                [_page_button(session, title) for title in ("", *PAGES)],
                role="tablist",
                aria_label="Pages",
                cls="hpx-tabs",
            ),
            now
            and before
            and not session.page
            and per_plan(session, "news", lambda: _news(session, now, before)),
            cls="hpx-wb-pages",
            data_key="pages",
        ),
    )


def _page_button(session: Session, title: str) -> Child:
    chosen = session.page == title
    return button(
        title or "Modules",
        do("open_page", title=title),
        role="tab",
        aria_selected=str(chosen).lower(),
        tabindex=0 if chosen else -1,
    )


def _news(session: Session, now: Figures, before: Figures) -> Child:
    """The collectives that a small edit has added, repeats together, the largest first."""
    outline, added = outline_of(session.program), now.collectives - before.collectives
    kinds: dict[tuple[str, str, str], list[int]] = {}
    listed, training = session.scene.collectives, now.about[1].training
    for index, each in enumerate(listed):
        key = (each.module, each.kind, each.axes, each.phase)
        if added[key] > 0 and (training or each.phase == "forward"):
            added[key] -= 1
            kinds.setdefault(
                (outline.folded_name(each.module), collective_text(each), each.phase), []
            ).append(index)
    if not kinds or not before.collectives or len(kinds) > 3 * _MOST_NEWS:
        return None
    ranked = sorted(
        kinds.items(), key=lambda kind: (kind[0][2] != "forward", -listed[kind[1][0]].bytes)
    )
    buttons = []
    for (module, what, phase), indices in ranked[:_MOST_NEWS]:
        here = [index for index in indices if listed[index].module.startswith(session.region.name)]
        label = (
            what,
            phase != "forward" and f", {phase}",
            len(indices) > 1 and tag("small", f"×{len(indices)}"),
        )
        buttons.append(
            button(
                label,
                do("show_collective", index=(here or indices)[0]),
                title=f"In {module or 'the model'}",
            )
        )
    more = len(ranked) - len(buttons)
    return tag(
        "div",
        tag("span", "New", cls="hpx-muted"),
        buttons,
        more > 0 and tag("span", f"+{more}", cls="hpx-muted"),
        cls="hpx-wb-news",
    )


@action
def open_page(session: Session, title: str) -> None:
    session.page = title if title in PAGES else ""


@action
def keep_plan(session: Session) -> None:
    keep(session, session.plan, f"Plan {len(bench_of(session).kept) + 1}")
