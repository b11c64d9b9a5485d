"""Plans to and from files: the Export menu, loading, and the plan's text.

YAML is imported where it is used, so that the first paint does not wait for it.
"""

import dataclasses
import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.plan import Plan
from hp_explore.views.html.markup import (
    Child,
    badge,
    button,
    close_button,
    do,
    field,
    join,
    menu,
    menu_item,
    note,
    notice,
    tag,
)
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.gallery.saved_calls import harmless_call, is_call, saved_call
from hp_explore.widgets.gallery.typed_call import TypedCall
from hp_explore.widgets.panes.call_editor import trace_in_background
from hp_explore.widgets.panes.trainer_jobs import opens_job, paste_form
from hp_explore.widgets.registry import action, pane, tab
from hp_explore.widgets.session import Session, UndoPoint


@dataclasses.dataclass
class Exported:
    """An export's text. It can be downloaded whether or not it could be saved."""

    edit: UndoPoint
    path: Path
    text: str
    may_replace: bool = False
    is_saved: bool = False
    failure: str = ""


class UnappliedText(NamedTuple):
    """Text in the Plan tab that has not been applied, and the plan that it started from."""

    text: str
    plan: Plan


@dataclasses.dataclass
class FileState:
    export_name: str = ""
    exported: Exported | None = None
    draft: UnappliedText | None = None
    # For an export that a trainer refused: the edit, the nearest plan, and the format.
    nearest: tuple[UndoPoint, Plan, str] | None = None


@dataclasses.dataclass
class _CallToAllow:
    """A plan file whose call is Python, which runs only once the user allows it."""

    plan: Plan | None = None
    file_name: str = ""


@pane("commands", order=90)
def export_menu(session: Session) -> Child:
    typed = session.state(FileState).export_name
    name = field(typed, do("name_export"), "File name", placeholder="File name (optional)")
    formats = session.watched and tag("div", _formats(), cls="hpx-items")
    return menu("Export", name, formats, name="export")


@functools.cache
def _formats() -> Child:
    from hp_explore.exporters import FORMATS

    return join(
        menu_item(form.title, form.description, do("export", format=name), aside=form.filename)
        for name, form in FORMATS.items()
    )


@pane("commands", order=95)
def load_menu(session: Session) -> Child:
    path = tag("input", name="path", aria_label="Path of a plan file", placeholder="plan.yaml")
    opening = tag("button", "Open", type="submit")
    upload = tag("input", type="file", data_do=do("upload_plan"), aria_label="Upload a plan file")
    parts = (
        note("A plan file beside the notebook:"),
        tag("form", path, opening, data_do=do("load_plan"), cls="hpx-row"),
        note("Or from your computer:"),
        upload,
        paste_form(session),
    )
    choices = tag("div", parts, cls="hpx-stack", data_place="load")
    return menu("Load", choices, _call_to_allow(session), name="load")


@action
def name_export(session: Session, value: str) -> None:
    session.state(FileState).export_name = value.strip()


@action
def export(session: Session, format: str) -> None:
    from hp_explore.exporters import FORMATS, export_text

    state, usual = session.state(FileState), Path(FORMATS[format].filename)
    path = Path(state.export_name or usual).expanduser()
    if path.is_dir():
        path /= usual
    elif path.suffix not in {usual.suffix, ".yml" if usual.suffix == ".yaml" else usual.suffix}:
        known = {Path(form.filename).suffix for form in FORMATS.values()}
        path = path.with_name((path.stem if path.suffix in known else path.name) + usual.suffix)
    rank_program, options = session.index.rank_program, session.cost_options
    edit = session.now
    if earlier := session.jobs.running.get("export"):
        raise PlanError(f"{earlier.label} is not finished. Wait for it, or cancel it.")
    state.exported = state.nearest = None

    def failed(error: Exception) -> None:
        if nearest := getattr(error, "nearest", None):
            state.nearest = edit, nearest, format
        session.complain(error)

    def done(text: str) -> None:
        state.exported = Exported(edit, path, text)
        save_export(session)

    session.jobs.start(
        "export",
        lambda progress: export_text(rank_program, format, **options),
        done,
        label=f"Writing {path.name}",
        failed=failed,
        follows_plan=False,
    )


@pane("banner", order=6)
def nearest_notice(session: Session) -> Child:
    offered = session.state(FileState).nearest
    if not (offered and session.problem and offered[0] == session.now):
        return None
    return notice(button("Open the nearest plan", do("open_nearest")), key="nearest")


@action
def open_nearest(session: Session) -> None:
    offered = session.state(FileState).nearest
    if not offered or offered[0] != session.now:
        raise PlanError("The plan has changed since. Export it again.")
    session.replace(offered[1], trainer=offered[2])


def _exported(session: Session) -> Exported:
    if (exported := session.state(FileState).exported) is None:
        raise PlanError("That export has been dismissed. Export the plan again.")
    return exported


@action
def save_export(session: Session, replace: bool = False) -> None:
    """Write the export. A file with other content is replaced only on request."""
    from hp_explore.plan.writing import write_file

    exported = _exported(session)
    path, content = exported.path, exported.text.encode()
    exported.may_replace, exported.failure = exported.may_replace or replace, ""
    try:
        if not path.exists():
            write_file(path, exported.text)
        elif not path.is_file():  # Reading or writing it could hold up the kernel for good.
            exported.failure = f"{path}: It is a folder, a pipe or a device."
            return
        elif path.stat().st_size != len(content) or path.read_bytes() != content:
            if not exported.may_replace:
                return
            write_file(path, exported.text)
        exported.is_saved = True
    except OSError as error:
        exported.failure = ErrorMessage.of(error).text


@action
def save_export_beside(session: Session) -> None:
    exported = _exported(session)
    names = (exported.path.with_stem(f"{exported.path.stem}_{n}") for n in itertools.count(2))
    exported.path = next(path for path in names if not os.path.lexists(path))
    save_export(session)


@pane("banner", order=5)
def exported_notice(session: Session) -> Child:
    if job := session.jobs.running.get("export"):  # A model's code can take a minute.
        doing = tag("progress", aria_label=job.label), tag("span", f"{job.label}…")
        return notice(doing, key="exported")
    if (exported := session.state(FileState).exported) is None:
        return None
    name = tag("code", str(exported.path))
    says: Child
    offer: Child = None
    if exported.is_saved:
        says = "Saved ", name, "." if exported.edit == session.now else ", before the last edit."
    elif exported.failure:
        says = f"Could not save {exported.failure} Nothing was lost."
        offer = button("Try again", do("save_export"))
    else:
        says = tag("b", "Not saved: "), name, " exists already, with other content."
        offer = (
            button("Replace it", do("save_export", replace=True)),
            button("Keep both", do("save_export_beside")),
        )
    return notice(
        tag("span", says),
        offer,
        button("Download", do("download_export")),
        close_button("Dismiss", do("forget_export")),
        key="exported",
        good=exported.is_saved,
    )


@action
def download_export(session: Session) -> None:
    exported = _exported(session)
    session.on_download(exported.path.name, exported.text)


@action
def forget_export(session: Session) -> None:
    session.state(FileState).exported = None


@action
def load_plan(session: Session, path: str) -> None:
    """Load a plan file or a trainer's job. A plan's suffix may be left out, as under Export."""
    from hp_explore.plan.files import read_file

    typed = path.strip() or "plan.yaml"
    names = (typed + ending for ending in ("", ".yaml", ".yml", ".json"))
    name = next((name for name in names if Path(name).expanduser().is_file()), typed)
    if (file := Path(name).expanduser()).exists() and not file.is_file():
        raise PlanError(f"{name} is a folder, a pipe or a device. Name a plan file.")
    if not opens_job(session, read_file(name), name, file.parent):
        _take(session, Plan.load(name), name)


@action
def upload_plan(session: Session, value: str, content: bytes = b"") -> None:
    from hp_explore.plan.files import plan_from_text

    if not opens_job(session, content, value):
        _take(session, plan_from_text(content, value), value)


def _take(session: Session, plan: Plan, name: str) -> None:
    """Open a loaded plan, and in the gallery restore the call that it was made for."""
    record, shown, waiting = plan.model, session.now.call, session.results(_CallToAllow)
    waiting.plan = None
    if not (shown and record and record.differences(session.traced)):
        _show(session, plan, name, shown, session.traced)
    elif record.name in (None, shown.text):
        _show(session, plan, name, *shown.edited(shown.text, record.inputs).traced())
    elif call := harmless_call(plan):
        _show(session, plan, name, *call.traced())
    elif is_call(record):
        waiting.plan, waiting.file_name = plan, name
        raise PlanError(
            f"{name} was made for a call that is more than torch's own operators, and loading a "
            "file runs nothing of yours."
        )
    else:
        raise PlanError(
            f"{name} was made for {record.name}, and loading a file runs nothing in it. "
            f"Open that model in a cell: hp.explore(model, args, plan={name!r})."
        )


def _show(
    session: Session, plan: Plan, name: str, call: TypedCall | None, program: Program
) -> None:
    """Show a loaded plan. Differences from its model record are a notice, not a warning."""
    differences = plan.model.differences(program) if plan.model else []
    session.replace(plan.replace(model=None) if differences else plan, program, call)
    session.message = f"Loaded {name}."
    session.notice += differences


def _call_to_allow(session: Session) -> Child:
    waiting = session.results(_CallToAllow)
    if not (record := waiting.plan and waiting.plan.model):
        return None
    types = [tag("div", tag("code", f"{each}: {kind}")) for each, kind in record.inputs.items()]
    return tag(
        "div",
        note(f"The call in {waiting.file_name}. It is Python, so run it only if you trust it:"),
        tag("div", tag("b", tag("code", record.name)), types, cls="hpx-saved-call"),
        tag("div", button("Run it, and load the plan", do("allow_call", text=record.name))),
        cls="hpx-stack",
    )


@action
def allow_call(session: Session, text: str) -> None:
    """Run a plan file's call. The button sends its text, so no later file can run unseen."""
    waiting = session.results(_CallToAllow)
    if (plan := waiting.plan) is None or plan.model is None or plan.model.name != text:
        raise PlanError("The screen has changed since. Load the file again.")
    show = functools.partial(_show, session, plan, waiting.file_name)
    trace_in_background(session, saved_call(plan.model).traced, show)


@tab("Plan", order=90)
def plan_text(session: Session) -> Child:
    draft = session.state(FileState).draft
    text = draft.text if draft else _text_of(session.plan)
    rows = min(max(text.count("\n") + 1, 6), 20)
    says: Child = note("What you have pinned, as a plan file holds it.")
    if draft:
        is_stale = draft.plan != session.plan
        says = (
            button("Discard", do("discard_draft"), type="button"),
            badge("not applied", "warn"),
            is_stale and note("The plan on screen has changed since you typed this."),
        )
    return tag(
        "form",
        tag(
            "textarea",
            text,
            name="text",
            rows=rows,
            spellcheck="false",
            aria_label="The plan as YAML",
            data_draft=do("keep_draft"),
        ),
        tag("div", tag("button", "Apply", type="submit"), says, cls="hpx-row"),
        data_do=do("type_plan"),
        cls="hpx-stack",
    )


def _text_of(plan: Plan) -> str:
    from hp_explore.plan.files import plan_to_text

    return plan_to_text(plan.replace(model=None))


@action
def keep_draft(session: Session, value: str) -> None:
    """Keep the Plan tab's text, which the next redraw would otherwise overwrite."""
    state = session.state(FileState)
    begun_on = state.draft.plan if state.draft else session.plan
    state.draft = UnappliedText(value, begun_on) if value != _text_of(session.plan) else None


@action
def discard_draft(session: Session) -> None:
    session.state(FileState).draft = None


@action
def type_plan(session: Session, text: str) -> None:
    from hp_explore.plan.files import plan_from_text

    keep_draft(session, text)
    draft = session.state(FileState).draft
    is_stale = draft is not None and draft.plan != session.plan
    (session.adapt if is_stale else session.set_plan)(plan_from_text(text))
    discard_draft(session)
