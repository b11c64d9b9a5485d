"""The gallery's models: a list of well-known ones, and a field for any Hugging Face id."""

import weakref
from collections.abc import Callable

from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.views.html.markup import Child, button, do, field, menu, menu_item, note, tag
from hp_explore.views.html.words import counted
from hp_explore.widgets.gallery.examples import FEATURED
from hp_explore.widgets.gallery.models import WELL_KNOWN, traced_by_id, well_known
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session

_Opened = tuple[Program, Plan, list[str]]


class _Titles:
    def __init__(self) -> None:
        self.by_model = weakref.WeakKeyDictionary[object, str]()


@pane("toolbar", order=11, when=lambda session: session.is_gallery)
def model_menu(session: Session) -> Child:
    name = field("", None, "Hugging Face id", name="name", placeholder="Any Hugging Face id")
    opening = tag("button", "Open", type="submit", aria_label="Open the model")
    form = tag("form", name, opening, data_do=do("open_model"), cls="hpx-row")
    items = [
        menu_item(each.title, f"On {each.mesh.size:,} H100s", do("open_model", name=each.title))
        for each in WELL_KNOWN
    ]
    listed = tag("div", items, cls="hpx-items")
    below = note("These are built from their published sizes. Nothing is downloaded.")
    if session.now.call:
        return menu("Models", form, listed, below, name="models")
    program, titles = session.traced, session.state(_Titles).by_model
    title = titles.get(program.root.callee) or program.origin or program.name
    back = button("Back to the operators", do("open_featured", title=FEATURED[0].title))
    return menu(tag("b", title, cls="hpx-title"), form, listed, below, back, name="models")


@action
def open_model(session: Session, name: str) -> None:
    known = well_known(name)

    def work(progress: Progress) -> _Opened:
        def count(calls: int) -> None:
            progress(None, counted(calls, "call") * bool(calls))

        if known is None:
            return _searched(*traced_by_id(name.strip(), count), progress)
        program = known.traced(count)
        progress(None, "planning")
        return program, known.plan_for(program), []

    def done(opened: _Opened) -> None:
        program, plan, notes = opened
        session.replace(plan, program)
        session.focus, session.page = session.program.root, ""
        session.notice += notes
        session.state(_Titles).by_model[program.root.callee] = known.title if known else ""

    label = f"Opening {known.title if known else 'the model'}"
    session.jobs.start("trace", work, done, label=label, place="call")


def _searched(program: Program, devices: int, progress: Callable[..., None]) -> _Opened:
    from hp_explore.planning.search import search

    try:
        plans = search(program, devices, precision="bf16", progress=progress)
    except PlanError as error:
        return program, Plan(Mesh(dp=devices)), [f"It opens without a plan. {error}"]
    first = plans.order[0]
    said = f"Search chose this plan for {devices:,} H100s: {plans.labels[first]}."
    return program, plans[first], [said, *plans.notes]
