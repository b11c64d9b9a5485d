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
from hp_explore.widgets.session import Session, is_model
from hp_explore.widgets.workbench.common import labelled, options_of

_STEPS: dict[str, dict[str, Any]] = {
    "training": {"training": True, "recompute": False},
    "training, layers recomputed": {"training": True, "recompute": True},
    "inference": {"training": False, "recompute": False},
}
_OPTIMIZERS = ("adam", "momentum", "sgd")
_SIZES = {"batch": "Batch", "tokens": "Sequence length"}
# A field of `Hardware`, with its label and how much one of its unit is.
_FIGURES = {
    "memory": ("Memory, GB", 1e9),
    "flops": ("Dense TFLOP/s", 1e12),
    "node_size": ("Devices in a node", 1),
    "link_bandwidth": ("In a node, GB/s", 1e9),
    "network_bandwidth": ("Between nodes, GB/s", 1e9),
}


@dataclasses.dataclass
class _MenuState:
    """The menu's choices, among which the user's own stay, and the sizes that are being traced."""

    steps: dict[str, dict[str, Any]] = dataclasses.field(default_factory=_STEPS.copy)
    hardware: dict[str, Hardware] = dataclasses.field(default_factory=lambda: dict(HARDWARE))
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)


def _choices(session: Session) -> _MenuState:
    state, options = session.state(_MenuState), options_of(session)
    state.hardware[options.hardware.name] = options.hardware
    if isinstance(patterns := options.recompute, tuple):
        name = f"training, {', '.join(patterns)} recomputed"
        state.steps[name] = {"training": True, "recompute": patterns}
    return state


@pane("toolbar", order=40, when=is_model)
def estimate_menu(session: Session) -> Child:
    options, choices = options_of(session), _choices(session)
    hardware, steps = options.hardware, choices.steps
    step = next(name for name, changes in steps.items() if options._replace(**changes) == options)
    sizes = dict(zip(_SIZES, session.cached(input_sizes, session.program), strict=True))
    optimizer = choice(_OPTIMIZERS, options.optimizer, do("choose_optimizer"), "Optimizer")
    controls = [
        [
            _number_field(_SIZES[what], size, do("resize_inputs", what=what), "numeric")
            for what, size in sizes.items()
            if size
        ],
        labelled("Step", choice(steps, step, do("choose_step"), "Step")),
        options.training and labelled("Optimizer", optimizer),
        tag("hr"),
        labelled(
            "Hardware", choice(choices.hardware, hardware.name, do("choose_hardware"), "Hardware")
        ),
        [
            _number_field(
                label, f"{getattr(hardware, name) / unit:g}", do("set_hardware_figure", name=name)
            )
            for name, (label, unit) in _FIGURES.items()
        ],
    ]
    shape = " × ".join(f"{size:,}" for size in sizes.values() if size)
    kind = "inference" if not options.training else "recomputed" if options.recompute else ""
    label = " · ".join(filter(None, [hardware.name, shape, kind]))
    return menu(
        label, tag("div", controls, cls="hpx-wb-form", data_place="setting"), name="setting"
    )


def _number_field(label: str, value: object, action: str, keys: str = "decimal") -> Child:
    return labelled(label, field(value, action, label, inputmode=keys))


def positive_number(text: str, what: str, *, integer: bool = False) -> Any:
    """Read a number above 0. A comma could mark thousands or decimals, so it is refused."""
    try:
        number = int(text) if integer else float(text)
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        wanted = "an integer above 0, such as 64" if integer else "a number above 0, such as 40.5"
        raise PlanError(f"{what} must be {wanted}; got {text.strip()!r:.40}.")
    return number


def _change(session: Session, **changes: Any) -> None:
    if options_of(session)._replace(**changes) != options_of(session):
        session.set_cost_options(**changes)


@action
def choose_step(session: Session, value: str) -> None:
    _change(session, **_choices(session).steps[value])


@action
def choose_optimizer(session: Session, value: str) -> None:
    _change(session, optimizer=value)


@action
def choose_hardware(session: Session, value: str) -> None:
    _change(session, hardware=_choices(session).hardware[value])


@action
def set_hardware_figure(session: Session, name: str, value: str) -> None:
    label, unit = _FIGURES[name]
    figure = positive_number(value, label, integer=unit == 1) * unit
    hardware = options_of(session).hardware
    if figure != getattr(hardware, name):
        _change(session, hardware=dataclasses.replace(hardware, name="custom", **{name: figure}))


@action
def resize_inputs(session: Session, what: str, value: str) -> None:
    """Trace again at another batch or length, keeping a size that is still being traced."""
    program, state = session.traced, session.state(_MenuState)
    size = positive_number(value, _SIZES[what], integer=True)
    sizes = state.sizes = (state.sizes if "resize" in session.jobs.running else {}) | {what: size}

    def work(progress: Progress) -> Program:
        def counted(calls: int) -> None:
            progress(min(calls / max(len(program.calls), 1), 1), "")

        return trace_at_size(program, progress=counted, **sizes)

    def done(resized: Program) -> None:
        if session.traced is not program:
            raise PlanError("The model changed while it was traced. Enter the size again.")
        session.adapt(session.plan.replace(model=None), resized, session.now.call)

    session.jobs.start(
        "resize",
        work,
        done,
        label="Tracing at the new size",
        place="setting",
        follows_plan=False,
    )
