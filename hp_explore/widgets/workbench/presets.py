"""The preset menu: give each mesh axis a role, and the plan is read off the graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hp_explore.graph.program import Program
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.planning.standard.record import ATTENTION_WORDS
from hp_explore.views.html.markup import Child, button, do, menu, tag
from hp_explore.widgets.plan_edits import with_rules_of
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session, is_model
from hp_explore.widgets.step_edits import virtual_stages, with_dividing_microbatches, with_step_of
from hp_explore.widgets.workbench.common import labelled, open_and_keep

# Each role, with the names by which its axis usually goes.
_ROLES = {
    "data": ("dp", "data", "fsdp", "dp_shard", "batch"),
    "replicate": ("rep", "replicate", "dp_replicate", "replica"),
    "tensor": ("tp", "tensor", "mp", "model"),
    "context": ("cp", "context"),
    "expert": ("ep", "expert"),
    "pipeline": ("pp", "pipeline", "stage"),
}
_LABELS = {"replicate": "Replicate (HSDP)"}
_ZERO = ("off", "1: optimizer", "2: and gradients", "3: and parameters (FSDP)")


@dataclass
class PresetForm:
    mesh_axes: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    applied: int = 0


def usual_roles(mesh: Mesh) -> dict[str, str | None]:
    """Each role's axis, going by their names. Of the rest, the first is data, the last tensor."""
    roles = {
        role: next((n for n in mesh.shape if n.lower() in names), None)
        for role, names in _ROLES.items()
    }
    unnamed = [name for name in mesh.shape if name not in roles.values()]
    if unnamed and not roles["data"]:
        roles["data"] = unnamed.pop(0)
    if unnamed and not roles["tensor"]:
        roles["tensor"] = unnamed.pop()
    return roles


def preset_name(mesh: Mesh, options: Mapping[str, Any]) -> str:
    parts = [f"{role} {mesh.shape[options[role]]}" for role in _ROLES if options.get(role)]
    extras = ["sequence"] if options.get("sequence") else []
    if options.get("attention", "ulysses") != "ulysses":
        extras.append(f"{ATTENTION_WORDS[options['attention']]} attention")
    if zero := options.get("zero"):
        extras.append("FSDP" if zero == 3 else f"ZeRO-{zero}")
    return ", ".join([" × ".join(parts) or "no roles", *extras])


def _select(name: str, options: Mapping[str, str], chosen: str) -> Child:
    return tag(
        "select",
        [
            tag("option", text, value=value, selected=value == chosen)
            for value, text in options.items()
        ],
        name=name,
    )


@pane("toolbar", order=30, when=is_model)
def preset_menu(session: Session) -> Child:
    mesh, form = session.plan.mesh, session.state(PresetForm)
    options = form.options if form.mesh_axes == tuple(mesh.shape) else usual_roles(mesh)
    axes = {"": "none"} | {name: f"{name} ({size})" for name, size in mesh.shape.items()}
    stages = {str(stage): text for stage, text in enumerate(_ZERO)}
    attention = options.get("attention") or "ulysses"
    sequence = tag(
        "input", type="checkbox", name="sequence", checked=options.get("sequence", False)
    )
    fields = tag(
        "form",
        [
            labelled(_LABELS.get(role, role.capitalize()), _select(role, axes, options[role] or ""))
            for role in _ROLES
        ],
        labelled("ZeRO stage", _select("zero", stages, str(options.get("zero", 0)))),
        labelled("Sequence parallel", sequence),
        labelled("Context's attention", _select("attention", ATTENTION_WORDS, attention)),
        tag("button", "Apply preset", type="submit", cls="primary"),
        data_do=do("apply_preset"),
        data_place="preset",
        cls="hpx-wb-form",
    )
    has_stock = bool(getattr(session.program.root.callee, "_tp_plan", None))
    others = tag(
        "div",
        has_stock and button("The model's own tp_plan", do("apply_stock_plan"), cls="quiet"),
        button("Remove every pin", do("clear_pins"), cls="quiet"),
        cls="hpx-wb-others",
    )
    # Under a new key the menu is made anew, and so closes once a preset has worked.
    return menu("Preset", fields, others, name=f"preset {form.applied}")


def _open_when_made(session: Session, name: str, make: Callable[[], Plan], place: str = "") -> None:
    def done(plan: Plan) -> None:
        before = session.plan.microbatches
        open_and_keep(session, plan, name)
        if 1 < before != plan.microbatches and "microbatches" not in " ".join(session.notice):
            session.notice.append(f"Changed the microbatches from {before} to {plan.microbatches}.")
        session.state(PresetForm).applied += 1

    session.jobs.start(
        "preset",
        lambda progress: make(),
        done,
        label=f"Planning {name}",
        place=place,
    )


@action
def apply_preset(
    session: Session, zero: str = "0", sequence: bool = False, attention: str = "", **roles: str
) -> None:
    from hp_explore.planning.presets import preset, without_warnings

    program, mesh, form = session.program, session.plan.mesh, session.state(PresetForm)
    options: dict[str, Any] = {role: roles.get(role) or None for role in _ROLES}
    options |= {"zero": int(zero), "sequence": sequence}
    options |= {"attention": attention} if attention and options["context"] else {}
    form.mesh_axes, form.options = tuple(mesh.shape), options
    old, step = session.plan, dict[str, Any](precision=session.plan.precision)
    if old.pipeline and options["pipeline"]:
        step |= {"schedule": old.pipeline.schedule, "virtual_stages": virtual_stages(old)}
        if step["virtual_stages"] == 1 and step["schedule"] == "interleaved":
            step["schedule"] = "1f1b"

    @without_warnings()  # Advice lists what stays replicated.
    def make() -> Plan:
        return _keeping_step(old, preset(program, mesh, **options, **step), program)

    _open_when_made(session, preset_name(mesh, options), make, "preset")


def _keeping_step(old: Plan, plan: Plan, program: Program) -> Plan:
    """`plan` with the step's settings. A pipeline's microbatches go when the pipeline does."""
    if old.microbatches > 1 and (plan.pipeline or not old.pipeline):
        plan = with_dividing_microbatches(plan, program, old.microbatches)
    return with_step_of(old, plan)


@action
def apply_stock_plan(session: Session) -> None:
    from hp_explore.importers import import_plan

    program, mesh = session.program, session.plan.mesh
    axis = usual_roles(mesh)["tensor"] or list(mesh.shape)[-1]
    old = session.plan

    def make() -> Plan:
        return _keeping_step(old, import_plan(program, mesh=mesh, tensor=axis), program)

    _open_when_made(session, "stock tp_plan", make)


@action
def clear_pins(session: Session) -> None:
    old = session.plan
    session.adapt(with_rules_of(old, _keeping_step(old, Plan(old.mesh), session.program)))
