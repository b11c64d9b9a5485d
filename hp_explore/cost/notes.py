"""What an estimate says beside its figures: waste, what it leaves out, and how far to trust it."""

from collections import Counter
from collections.abc import Iterator

from hp_explore.cost.calibration import CALIBRATIONS, MEASURED_CARDS
from hp_explore.cost.hardware import HARDWARE
from hp_explore.cost.roofline import shard_elements
from hp_explore.cost.simulate import Totals
from hp_explore.cost.step_costs import StepCosts
from hp_explore.cost.tasks import Task
from hp_explore.display import listed, seconds_text
from hp_explore.inference.steps import Control
from hp_explore.layout import Axis
from hp_explore.layout.split import ways
from hp_explore.plan.plan import sharding_axes
from hp_explore.rules import rule_for
from hp_explore.schedule.on_torch import unlike_the_plan

_MOST = 0.5  # A note is given where it concerns this share of the step or more.


def notes_on(costs: StepCosts, totals: Totals, stall: Task | None) -> Iterator[str]:
    if stall:
        yield (
            "It is just past the memory. If it runs at all, torch must keep freeing its cache: "
            f"the time includes about {seconds_text(stall.seconds)} of that for each microbatch."
        )
    yield from idle_devices(costs)
    if costs.logits_without_loss and not costs.implied_loss:
        yield "The loss is not counted. Trace with labels to include the memory of its logits."
    settings = costs.settings
    asked = costs.ranks.plan.recompute if settings.recompute is None else settings.recompute
    if settings.training and asked and not settings.recomputation:
        yield f"Recomputing {listed(asked)} changes nothing: this model has no such part."
    if totals.host >= _MOST * (totals.compute + totals.communication) > 0:
        yield "The devices mostly wait for the host to launch kernels: a microbatch is too small."
    if settings.training and settings.trainer.name == "torch":
        unlike = " ".join(unlike_the_plan(costs.ranks))
        yield from [f"The exported torch file differs from this estimate. {unlike}"] * bool(unlike)
    widths = Counter[int]()
    for step, work in costs.calls.items():
        widths[work.saved.op.results[0].dtype.itemsize] += rule_for(step.call.op).flops
    if costs.ranks.program.params and widths[4] > _MOST * widths.total():
        yield (
            "Its products are in float32, which torch runs without tensor cores by default. "
            "With the precision bf16, they would use them."
        )


def idle_devices(costs: StepCosts) -> Iterator[str]:
    """Name the axes along which devices repeat each other's products, or have nothing to do."""
    ranks = costs.ranks
    flops = Counter[tuple[Axis, ...]]()
    for step in costs.calls:
        flops[step.split] += rule_for(step.call.op).flops
    for axis in sharding_axes(ranks.plan) if flops.total() else ():
        sharded = sum(n for split, n in flops.items() if any(a.name == axis.name for a in split))
        if sharded < _MOST * flops.total():
            yield (
                f"The {axis.size} devices along {axis.name} repeat the same "
                f"{1 - sharded / flops.total():.0%} of the arithmetic: little is sharded over it."
            )
    for value in ranks.program.inputs.values():
        layout, shape = ranks.sources[value].local.layout, value.type.shape
        busy = value.type.numel / (shard_elements(shape, layout) or 1) / ways(layout.split_axes)
        if value.type.numel and busy <= 0.9:
            yield (
                f"{value.name} has shape {list(shape)}, which {layout} shards unevenly: "
                f"the devices are idle {1 - busy:.0%} of the time."
            )
            return


def outside_calibration(costs: StepCosts) -> Iterator[str]:
    """Say in which ways the step is unlike all the measured runs of its trainer."""
    settings, plan, schedule = costs.settings, costs.ranks.plan, costs.schedule
    known, hardware = CALIBRATIONS.get(settings.trainer.name), settings.hardware
    if not settings.training:
        yield "inference"
        return
    if known is None:
        yield f"the trainer {settings.trainer.name}"
    cards = known.cards if known else MEASURED_CARDS
    if not any(HARDWARE[card].flops == hardware.flops for card in cards):
        yield f"{hardware.name} devices"
    if known and plan.mesh.size > known.devices:
        yield f"more than {known.devices:,} devices"
    if known and schedule.ranks > 1 and schedule.name not in known.schedules:
        yield f"a pipeline with the schedule {schedule.name}"
    names = {step.call.op.name for step in costs.calls}
    dtypes = {value.type.dtype.itemsize for value in costs.ranks.program.params.values()}
    features = {
        "fp8": settings.device.fp8,
        "float32 weights": 2 not in dtypes,
        "a mixture of experts": bool(costs.facts.routings),
        "a model other than a transformer": names.isdisjoint(
            ("softmax", "scaled_dot_product_attention")
        ),
        "branches or loops": any(isinstance(step, Control) for step in costs.steps),
        "all-to-alls": any(each.kind == "all_to_all" for each in costs.collectives),
    }
    yield from (name for name, has in features.items() if has)
