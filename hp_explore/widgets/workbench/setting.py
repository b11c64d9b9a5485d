"""The menu for what is estimated: the hardware, the kind of step, and the size of its batch."""

import dataclasses
import math
from typing import Any

from hp_explore.cost import HARDWARE, Hardware
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.scaled_down.resize import trace_at_size
from hp_explore.views.html.markup import Child, choice, do, field, menu, tag
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.state import is_model, labelled, per_plan, setting_of

_STEPS: dict[str, dict[str, Any]] = {
    "training": {"training": True, "recompute": False},
    "training, layers recomputed": {"training": True, "recompute": True},
    "inference": {"training": False, "recompute": False},
}
# A field of `Hardware`, with its label and how much one of its unit is.
_FIGURES = {
    "memory": ("Memory, GB", 1e9),
    "flops": ("Dense TFLOP/s", 1e12),
    "node_size": ("Devices in a node", 1),
    "link_bandwidth": ("In a node, GB/s", 1e9),
    "network_bandwidth": ("Between nodes, GB/s", 1e9),
}


def _steps(session: Session) -> dict[str, dict[str, Any]]:
    """The usual ones, and one with the patterns that the explorer was opened with, if any."""
    steps = session.state.setdefault("steps", dict(_STEPS))
    if isinstance(patterns := setting_of(session).recompute, tuple):
        name = f"training, {', '.join(patterns)} recomputed"
        steps[name] = {"training": True, "recompute": patterns}
    return steps


def _hardware(session: Session) -> dict[str, Hardware]:
    """The user's own figures stay in the list while another cluster is chosen."""
    known, chosen = (
        session.state.setdefault("clusters", dict(HARDWARE)),
        setting_of(session).hardware,
    )
    known[chosen.name] = chosen
    return known


@pane("toolbar", order=40, when=is_model)
def setting_menu(session: Session) -> Child:
    setting = setting_of(session)
    hardware = setting.hardware
    steps, known = _steps(session), _hardware(session)
    step = next(name for name, options in steps.items() if setting._replace(**options) == setting)
    sizes = dict(
        zip(
            ("batch", "tokens"),
            per_plan(session, "sizes", lambda: input_sizes(session.program)),
            strict=True,
        )
    )
    titles = {"batch": "Batch", "tokens": "Sequence length"}
    controls = [
        [
            labelled(
                titles[what],
                field(size, do("resize_inputs", what=what), titles[what], inputmode="numeric"),
            )
            for what, size in sizes.items()
            if size
        ],
        labelled("Step", choice(steps, step, do("choose_step"), "Step")),
        setting.training
        and labelled(
            "Optimizer",
            choice(
                ("adam", "momentum", "sgd"), setting.optimizer, do("choose_optimizer"), "Optimizer"
            ),
        ),
        tag("hr"),
        labelled(
            "Hardware",
            choice(
                known,
                hardware.name,
                do("choose_hardware"),
                "Hardware",
            ),
        ),
        [
            labelled(
                label,
                field(
                    f"{getattr(hardware, name) / unit:g}",
                    do("set_hardware_figure", name=name),
                    label,
                    inputmode="decimal",
                ),
            )
            for name, (label, unit) in _FIGURES.items()
        ],
    ]
    shape = " × ".join(f"{size:,}" for size in sizes.values() if size)
    kind = "inference" if not setting.training else "recomputed" if setting.recompute else ""
    label = " · ".join(filter(None, [hardware.name, shape, kind]))
    return menu(
        label, tag("div", controls, cls="hpx-wb-form", data_place="setting"), name="setting"
    )


def positive_number(text: str, what: str, *, whole: bool = False) -> Any:
    """A comma could mark thousands or decimals, so it is refused."""
    try:
        number = int(text) if whole else float(text)
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        wanted = "a whole number above 0, such as 64" if whole else "a number above 0, such as 40.5"
        raise PlanError(f"{what} must be {wanted}; got {text.strip()!r:.40}.")
    return number


def _change(session: Session, **changes: Any) -> None:
    if setting_of(session)._replace(**changes) != setting_of(session):
        session.set_cost_options(**changes)


@action
def choose_step(session: Session, value: str) -> None:
    _change(session, **_steps(session)[value])


@action
def choose_optimizer(session: Session, value: str) -> None:
    _change(session, optimizer=value)


@action
def choose_hardware(session: Session, value: str) -> None:
    _change(session, hardware=_hardware(session)[value])


@action
def set_hardware_figure(session: Session, name: str, value: str) -> None:
    label, unit = _FIGURES[name]
    figure = positive_number(value, label, whole=unit == 1) * unit
    hardware = setting_of(session).hardware
    if figure != getattr(hardware, name):
        _change(session, hardware=dataclasses.replace(hardware, name="custom", **{name: figure}))


@action
def resize_inputs(session: Session, what: str, value: str) -> None:
    """A size that is still being traced counts, so that both can be changed in a row."""
    program = session.traced
    size = positive_number(value, "Batch" if what == "batch" else "Sequence length", whole=True)
    asked = session.state.get("sizes asked", {}) if "resize" in session.jobs.running else {}
    sizes = session.state["sizes asked"] = asked | {what: size}

    def work(progress: Progress) -> Program:
        def counted(calls: int) -> None:
            progress(min(calls / max(len(program.calls), 1), 1), "")

        return trace_at_size(program, progress=counted, **sizes)

    def done(resized: Program) -> None:
        if session.traced is not program:
            raise PlanError("The model changed while it was traced. Enter the size again.")
        session.adapt(session.plan.replace(model=None), resized, session.origin)

    session.jobs.start(
        "resize",
        work,
        done,
        label="Tracing at the new size",
        failed=lambda error: session.complain(error, "setting"),
        follows_plan=False,
    )
