"""The Step menu's half that is no part of the plan: sizes, trainer, optimizer and hardware."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from hp_explore.cost import HARDWARE, Hardware, hardware_for
from hp_explore.cost.trainers import TRAINERS, trainer_for
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.scaled_down.resize import trace_at_size
from hp_explore.views.html.markup import Child, choice, do, field
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.registry import action
from hp_explore.widgets.session import Session
from hp_explore.widgets.step_edits import with_dividing_microbatches
from hp_explore.widgets.workbench.common import labelled, options_of

_KINDS = {"training": True, "inference": False}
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

    hardware: dict[str, Hardware] = dataclasses.field(default_factory=lambda: dict(HARDWARE))
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)


def _hardware_choices(session: Session) -> tuple[dict[str, Hardware], str]:
    """The list's entries, and the chosen one's name. The user's own never hides a known card."""
    choices, hardware = session.state(_MenuState).hardware, options_of(session).hardware
    name = hardware.name + " (yours)" * (HARDWARE.get(hardware.name, hardware) != hardware)
    choices[name] = hardware
    return choices, name


def size_fields(session: Session) -> Child:
    sizes = zip(_SIZES, session.cached(input_sizes, session.program), strict=True)
    return [
        number_field(_SIZES[what], size, do("resize_inputs", what=what), "numeric")
        for what, size in sizes
        if size
    ]


def estimate_fields(session: Session) -> Child:
    options, (choices, chosen) = options_of(session), _hardware_choices(session)
    kind, trainer = "training" if options.training else "inference", trainer_for(options.trainer)
    optimizers = dict.fromkeys([*_OPTIMIZERS, options.optimizer])
    trainers = dict.fromkeys([*TRAINERS, trainer.name])
    path = field("", do("load_hardware"), "Hardware file", placeholder="cluster.yaml")
    return (
        labelled("Kind of step", choice(_KINDS, kind, do("choose_step"), "Kind of step")),
        labelled("Trainer", choice(trainers, trainer.name, do("choose_trainer"), "Trainer")),
        options.training
        and labelled(
            "Optimizer", choice(optimizers, options.optimizer, do("choose_optimizer"), "Optimizer")
        ),
        labelled("Hardware", choice(choices, chosen, do("choose_hardware"), "Hardware")),
        labelled("Hardware file", path),
        [
            number_field(
                label,
                f"{getattr(options.hardware, name) / unit:g}",
                do("set_hardware_figure", name=name),
            )
            for name, (label, unit) in _FIGURES.items()
        ],
    )


def number_field(label: str, value: object, action: str, keys: str = "decimal") -> Child:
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
    _change(session, training=_KINDS[value])


@action
def choose_trainer(session: Session, value: str) -> None:
    _change(session, trainer=trainer_for(value).name)


@action
def choose_optimizer(session: Session, value: str) -> None:
    _change(session, optimizer=value)


@action
def choose_hardware(session: Session, value: str) -> None:
    _change(session, hardware=_hardware_choices(session)[0][value])


@action
def load_hardware(session: Session, value: str) -> None:
    if typed := value.strip().strip("'\""):
        _change(session, hardware=hardware_for(Path(typed)))
        session.message = f"Loaded {typed}."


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
        plan, why = session.plan.replace(model=None), ""
        before, after = (input_sizes(each)[0] or 1 for each in (program, resized))
        if after > before and (plan.pipeline or plan.microbatches > 1):
            plan = with_dividing_microbatches(plan, resized, plan.microbatches * after // before)
            why = "That keeps a microbatch near its size, and so its memory."
        session.adapt(plan, resized, session.now.call, why=why)

    session.jobs.start(
        "resize",
        work,
        done,
        label="Tracing at the new size",
        place="setting",
        follows_plan=False,
    )
