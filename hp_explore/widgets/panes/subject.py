"""What is being explored: its name, or the gallery's menu and the call that can be edited."""

import functools
from collections.abc import Callable

from hp_explore.errors import ExploreError
from hp_explore.graph.program import Program
from hp_explore.plan import Plan
from hp_explore.views.markup import Child, do, field, join, menu, menu_item, note, tag
from hp_explore.views.tensors import Site, pin_at
from hp_explore.views.words import counted, type_text
from hp_explore.widgets import gallery
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session
from hp_explore.widgets.typed_call import TypedCall, tensor_names

_MOST_FOUND = 30


def is_gallery(session: Session) -> bool:
    return isinstance(session.origin, TypedCall)


@pane("toolbar", order=10)
def subject(session: Session) -> Child:
    program = session.program
    if not is_gallery(session):
        return tag("b", program.name, cls="hpx-title", title=program.name)
    titles = [entry.title for entry in gallery.FEATURED if entry.text == program.name]
    label = titles[0] if titles else program.calls[-1].op.name if program.calls else "gallery"
    text = session.state.get("operator search", "")
    search = field(
        text,
        do("search_operators"),
        "Search operators",
        data_live=True,
        placeholder="Search all operators",
    )
    found = tag("div", _found(text) if text.strip() else _featured(), cls="hpx-items")
    return menu(tag("b", label, cls="hpx-title"), search, found, name="gallery")


@functools.cache
def _featured() -> Child:
    return join(
        menu_item(entry.title, entry.lesson, do("open_featured", title=entry.title))
        for entry in gallery.FEATURED
    )


def _found(text: str) -> Child:
    from hp_explore.rules.examples import search_operators

    found = search_operators(text)
    items = [
        menu_item(one.title, one.description, do("open_operator", name=one.name))
        for one in found[:_MOST_FOUND]
    ]
    if not items:
        return note("No operator with a rule matches. You can still type any call below.")
    return items, len(found) > _MOST_FOUND and note(
        f"And {counted(len(found) - _MOST_FOUND, 'other')}."
    )


@action
def search_operators(session: Session, value: str) -> None:
    session.state["operator search"] = value


def _open(session: Session, call: TypedCall, plan_for: Callable[[Program], Plan]) -> None:
    """Trace it beside the screen: the user's own function may take its time."""

    def done(program: Program) -> None:
        try:
            session.open(program, plan_for(program), call)
        except ExploreError as error:
            session.open(program, Plan(session.plan.mesh), call)
            session.message = f"The pins were removed, since they no longer fit. {error}"

    session.jobs.start(
        "trace",
        lambda progress: call.trace(lambda calls: progress(None, counted(calls, "call"))),
        done,
        failed=lambda error: session.complain(error, "call"),
        label="Tracing",
    )


@action
def open_featured(session: Session, title: str) -> None:
    entry = next(entry for entry in gallery.FEATURED if entry.title == title)
    _open(session, entry.call(), lambda program: entry.plan(session.plan.mesh))


@action
def open_operator(session: Session, name: str) -> None:
    _open(session, gallery.call_of(name), lambda program: Plan(session.plan.mesh))
    session.state["operator search"] = ""


@pane("banner", order=10, when=is_gallery)
def call_editor(session: Session) -> Child:
    call = session.origin
    types = {name: type_text(tensor.dtype, tensor.shape) for name, tensor in call.tensors.items()}
    # A refused call may bring new tensors, whose types have to be set before it can work.
    types = {
        name: types.get(name, "f32[8, 16]") for name in session.results.get("new names", types)
    }
    plain = {"spellcheck": "false", "autocomplete": "off"}
    fields = [
        tag(
            "label",
            name,
            tag(
                "input",
                name=f"type {name}",
                value=kind,
                aria_label=f"Type of {name}",
                style=f"width:{len(kind) + 3}ch",
                **plain,
            ),
            data_key=name,
        )
        for name, kind in types.items()
    ]
    text = tag(
        "input",
        name="text",
        value=call.text,
        aria_label="Call",
        cls="hpx-call",
        style=f"--length:{len(call.text)}",
        **plain,
    )
    apply = tag("button", "Apply", type="submit")
    return tag(
        "form",
        text,
        fields,
        apply,
        data_do=do("edit_call"),
        cls="hpx-call-editor",
        data_place="call",
    )


@action
def edit_call(session: Session, text: str, **fields: str) -> None:
    """Shapes and arguments change together, since one alone is often a call that torch rejects."""
    session.results["new names"] = tensor_names(text)
    typed = {name.removeprefix("type "): kind for name, kind in fields.items()}
    _open(session, session.origin.edited(text, typed), functools.partial(_pins_that_fit, session))


def _pins_that_fit(session: Session, program: Program) -> Plan:
    sections = {}
    for section in ("inputs", "outputs"):
        old, new = getattr(session.program, section), getattr(program, section)
        pins = {
            name: pin_at(session.plan, session.program, Site(section, name))
            for name in old
            if name in new
        }
        sections[section] = {
            name: pin for name, pin in pins.items() if pin and pin.ndim == new[name].type.ndim
        }
    return Plan(session.plan.mesh, sections["inputs"], sections["outputs"])
