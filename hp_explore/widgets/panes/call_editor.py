"""The program's name; in the gallery, the menu of operators and the editable call."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from hp_explore.errors import TraceError
from hp_explore.graph.program import Program
from hp_explore.layout import Mesh
from hp_explore.plan import Pins, Plan
from hp_explore.views.html.markup import Child, do, field, join, menu, menu_item, note, tag
from hp_explore.views.html.words import counted
from hp_explore.views.program.tensors import PinSite, pin_at
from hp_explore.widgets.gallery import examples
from hp_explore.widgets.gallery.typed_call import TypedCall, tensor_names
from hp_explore.widgets.plan_edits import on_program
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session

_MOST_FOUND = 30


@dataclass
class _UnappliedCall:
    """The tensor names of a call that is being traced, or was refused."""

    names: list[str] | None = None


@pane("toolbar", order=10)
def program_title(session: Session) -> Child:
    program = session.program
    if session.now.call is None:  # In the gallery, the menu of models has the name.
        return not session.is_gallery and tag(
            "b", program.name, cls="hpx-title", title=program.name
        )
    titles = [entry.title for entry in examples.FEATURED if entry.text == program.name]
    label = titles[0] if titles else program.calls[-1].op.name if program.calls else "gallery"
    text = session.view.operator_search
    search = field(
        text,
        do("search_operators"),
        "Search operators",
        data_live=True,
        data_enter=do("open_first_found"),
        placeholder="Search all operators",
    )
    found = tag("div", _found(text) if text.strip() else _featured(), cls="hpx-items")
    return menu(tag("b", label, cls="hpx-title"), search, found, name="gallery")


@functools.cache
def _featured() -> Child:
    return join(
        menu_item(entry.title, entry.lesson, do("open_featured", title=entry.title))
        for entry in examples.FEATURED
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
    session.view.operator_search = value


def trace_in_background(
    session: Session,
    work: Callable[[Callable[[int], Any]], tuple[TypedCall, Program]],
    done: Callable[[TypedCall, Program], None],
) -> None:
    """Trace in a job, since the user's function may be slow. `work` gets a progress callback."""
    session.jobs.start(
        "trace",
        lambda progress: work(lambda calls: progress(None, counted(calls, "call") * bool(calls))),
        lambda traced: done(*traced),
        place="call",
        label="Tracing",
    )


def _mesh_for_an_operator(session: Session) -> Mesh:
    """The last that an operator had. A model's is too large to draw one on."""
    edits = (session.now, *reversed(session.past))
    return next((edit.plan.mesh for edit in edits if edit.call), examples.MESH)


@action
def open_featured(session: Session, title: str) -> None:
    entry = next(entry for entry in examples.FEATURED if entry.title == title)

    def done(call: TypedCall, program: Program) -> None:
        plan, reasons = on_program(entry.plan(_mesh_for_an_operator(session)), program, program)
        session.replace(plan, program, call)
        if reasons:
            session.notice += ["Some of the example's pins do not fit this mesh.", *reasons]

    trace_in_background(session, entry.call().traced, done)


@action
def open_operator(session: Session, name: str) -> None:
    def done(call: TypedCall, program: Program) -> None:
        session.replace(Plan(_mesh_for_an_operator(session)), program, call)

    trace_in_background(session, examples.call_of(name).traced, done)
    session.view.operator_search = ""


@action
def open_first_found(session: Session, value: str) -> None:
    """Open the first match on Enter. It searches again, since the list on screen may be stale."""
    from hp_explore.rules.examples import search_operators

    if not value.strip():
        return
    if not (found := search_operators(value)):
        raise TraceError(f"No operator with a rule matches {value!r:.60}. You can type any call.")
    open_operator(session, found[0].name)


@pane("banner", order=10)
def call_editor(session: Session) -> Child:
    call, unapplied = session.now.call, session.results(_UnappliedCall)
    if call is None:
        return None
    # A refused call may bring new tensors, whose fields stay for as long as its message does.
    is_refused = session.problem is not None and session.problem.place == "call"
    if not is_refused and "trace" not in session.jobs.running:
        unapplied.names = None
    names = call.tensors if unapplied.names is None else unapplied.names
    fields = [_type_field(name, call.types.get(name, "")) for name in names]
    length = f"--length:{len(call.text)}"
    text = field(call.text, None, "Call", name="text", cls="hpx-call", style=length)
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


def _type_field(name: str, text: str) -> Child:
    typed = field(
        text,
        None,
        f"Type of {name}",
        name=f"type {name}",
        placeholder="automatic",
        title="Leave it empty to have a type chosen",
        style=f"width:{len(text or 'automatic') + 1.5}ch",
    )
    return tag("label", name, typed, data_key=name)


@action
def edit_call(session: Session, text: str, **fields: str) -> None:
    """Apply the call's text and types together, since torch often rejects either change alone."""
    session.results(_UnappliedCall).names = tensor_names(text)
    typed = {name.removeprefix("type "): kind for name, kind in fields.items() if kind.strip()}
    earlier = [edit.call for edit in (*session.past, session.now) if edit.call]
    call = earlier[-1].edited(text, typed)
    untyped = [name for name in call.tensors if name not in typed]

    def work(count: Callable[[int], Any]) -> tuple[TypedCall, Program]:
        from hp_explore.widgets.gallery.shape_search import with_suitable_tensors

        return with_suitable_tensors(call, untyped, earlier, count)

    def done(found: TypedCall, program: Program) -> None:
        resized = [name for name in typed if found.types.get(name) != call.types.get(name)]
        plan, reasons = on_program(session.plan, session.traced, program)
        plan = _with_an_input_sharded(session, plan, found, program, {*untyped, *resized})
        why = reasons[0] if reasons else "The new call has no such tensor."
        session.adapt(plan, program, found, why=why)
        session.notice[:0] = [
            f"{name} is now {found.types[name]}, since {call.types[name]} does not suit this call."
            for name in resized
        ]

    trace_in_background(session, work, done)


def _with_an_input_sharded(
    session: Session, plan: Plan, call: TypedCall, program: Program, chosen: set[str]
) -> Plan:
    """The plan with the earlier pins of tensors that return, or else with one input sharded."""
    inputs, history = dict(cast(Pins, plan.inputs)), [*session.past, session.now]
    unpinned = [
        name
        for name in call.tensors
        if name in chosen and not pin_at(plan, program, PinSite("inputs", name))
    ]
    for name, edit in itertools.product(unpinned, history):
        for old_name, tensor in edit.call.tensors.items() if edit.call else ():
            if tensor is call.tensors[name] and edit.plan.mesh == plan.mesh:
                inputs[name] = pin_at(edit.plan, edit.program, PinSite("inputs", old_name))
    inputs = {name: layout for name, layout in inputs.items() if layout}
    axes = [name for name in plan.mesh.shape if not plan.pipeline or name != plan.pipeline.axis]
    first = next((name for name in unpinned if call.tensors[name].ndim), None)
    if first and axes and not any(layout.axes for layout in inputs.values()):
        ndim = call.tensors[first].ndim
        inputs[first] = [*axes[:2], *[None] * ndim][:ndim]
    return plan.replace(inputs=inputs)
