"""Plans to and from files: the Export menu, loading, and the plan's text.

YAML is imported where it is used, so that the first paint does not wait for it.
"""

import dataclasses
import functools
from pathlib import Path

from hp_explore.errors import PlanError
from hp_explore.plan import Plan
from hp_explore.views.markup import Child, button, do, field, join, menu, menu_item, note, tag
from hp_explore.widgets import gallery
from hp_explore.widgets.panes.subject import is_gallery
from hp_explore.widgets.registry import action, error_text, pane, tab
from hp_explore.widgets.session import Session


@dataclasses.dataclass
class Exported:
    """Text that is ready. It can be downloaded whether or not it could be saved."""

    plan: Plan
    path: Path
    text: str
    is_saved: bool = False
    failure: str = ""


@pane("commands", order=90)
def export_menu(session: Session) -> Child:
    typed = session.state.get("export name", "")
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
    )
    return menu("Load", tag("div", parts, cls="hpx-stack", data_place="load"), name="load")


@action
def name_export(session: Session, value: str) -> None:
    session.state["export name"] = value.strip()


@action
def export(session: Session, format: str) -> None:
    from hp_explore.exporters import FORMATS, export_text

    usual = Path(FORMATS[format].filename)
    path = Path(session.state.get("export name") or usual).expanduser()
    if path.is_dir():
        path /= usual
    elif path.suffix not in {usual.suffix, ".yml" if usual.suffix == ".yaml" else usual.suffix}:
        known = {Path(form.filename).suffix for form in FORMATS.values()}
        path = path.with_name((path.stem if path.suffix in known else path.name) + usual.suffix)
    rank_program, hardware = session.scene.rank_program, session.state.get("hardware", "h100")
    session.state.pop("exported", None)

    def done(text: str) -> None:
        session.state["exported"] = Exported(rank_program.plan, path, text)
        save_export(session, replace=False)

    session.jobs.start(
        "export",
        lambda progress: export_text(rank_program, format, hardware=hardware),
        done,
        label=f"Writing {path.name}",
        follows_plan=False,
    )


@action
def save_export(session: Session, replace: bool) -> None:
    """A file that is not as this explorer left it is replaced only on request."""
    from hp_explore.plan.writing import write_file

    exported: Exported = session.state["exported"]
    path, written = exported.path.resolve(), session.state.setdefault("written", {})
    try:
        if replace or not path.exists() or written.get(path) == _stamp(path):
            write_file(exported.path, exported.text)
            exported.is_saved, exported.failure = True, ""
            written[path] = _stamp(path)
    except OSError as error:
        exported.failure = error_text(error)


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_mtime_ns, path.stat().st_size


@pane("banner", order=90)
def exported_notice(session: Session) -> Child:
    if (exported := session.state.get("exported")) is None:
        return None
    name, again = tag("code", str(exported.path)), do("save_export", replace=True)
    says: Child
    if exported.is_saved:
        says, offer = (
            ("Saved ", name, "." if exported.plan == session.plan else ", before the last edit."),
            None,
        )
    elif exported.failure:
        says, offer = (
            f"Could not save {exported.failure} Nothing was lost.",
            button("Try again", again),
        )
    else:
        says, offer = (name, " exists already, and is unchanged."), button("Replace it", again)
    return tag(
        "div",
        tag("span", says),
        offer,
        button("Download", do("download_export")),
        button("×", do("forget_export"), cls="quiet", aria_label="Dismiss"),
        cls="hpx-notice" + " good" * exported.is_saved,
        role="status",
        data_key="exported",
    )


@action
def download_export(session: Session) -> None:
    exported = session.state["exported"]
    session.on_download(exported.path.name, exported.text)


@action
def forget_export(session: Session) -> None:
    session.state.pop("exported", None)


@action
def load_plan(session: Session, path: str) -> None:
    path = path.strip() or "plan.yaml"
    _take(session, Plan.load(path), path)


@action
def upload_plan(session: Session, value: str, content: bytes = b"") -> None:
    from hp_explore.plan.files import plan_from_text

    _take(session, plan_from_text(content, value), value)


def _take(session: Session, plan: Plan, name: str) -> None:
    """In the gallery, the call that the plan was made for comes back with it."""
    program, origin, record = session.program, session.origin, plan.model
    if is_gallery(session) and record and record.differences(program):
        same = record.name == origin.text
        origin = origin.edited(origin.text, record.inputs) if same else gallery.made_for(plan)
        if origin is None:
            raise PlanError(
                f"{name} was made for {record.name}, and loading a file runs nothing in it. "
                "Type that call or open that model yourself, then load the file again."
            )
        program = origin.trace()
    session.open(program, plan, origin)
    session.message = " ".join(
        [f"Loaded {name}.", *(record.differences(program) if record else ())]
    )


@tab("Plan", order=90)
def plan_text(session: Session) -> Child:
    from hp_explore.plan.files import plan_to_text

    text = plan_to_text(session.plan.replace(model=None))
    rows = min(max(text.count("\n") + 1, 6), 20)
    return tag(
        "form",
        tag(
            "textarea",
            text,
            name="text",
            rows=rows,
            spellcheck="false",
            aria_label="The plan as YAML",
        ),
        tag(
            "div",
            tag("button", "Apply", type="submit"),
            note("What you have pinned, as a plan file holds it."),
            cls="hpx-row",
        ),
        data_do=do("type_plan"),
        cls="hpx-stack",
    )


@action
def type_plan(session: Session, text: str) -> None:
    from hp_explore.plan.files import plan_from_text

    session.set_plan(plan_from_text(text))
