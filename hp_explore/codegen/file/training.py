"""The parts of an exported file that run the plan's step: its settings, and `train_step`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from hp_explore.codegen.emit.expressions import literal, wrapped
from hp_explore.codegen.emit.name_lists import names_summary, names_text
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.file.loss import Loss, counts_text, loss_of
from hp_explore.codegen.modules.containers import is_plain, values_in
from hp_explore.graph.program import Region
from hp_explore.graph.spans import place
from hp_explore.inference.analysis.input_dims import microbatch_dims
from hp_explore.inference.steps import RankProgram
from hp_explore.layout import Split
from hp_explore.layout.split import split_text, ways
from hp_explore.schedule.orders import schedule_of
from hp_explore.schedule.recompute import recomputation_of

OFFERED = (
    *("materialize", "sharded_optimizer", "shard_inputs", "clip_grad_norm_", "GradScaler"),
    *("state_dict", "load_state_dict"),
)
FOR_TRANSFORMERS = ("load_pretrained", "save_pretrained")

_TRAIN_STEP = '''\
def train_step(model, batch, loss_fn=None, *, count=None, scaler=None):
    """Adds the gradients of this rank's shard of a batch, and returns the global batch's loss.

    For a model that returns no loss, pass `loss_fn(output)`, or `loss_fn(output, target)` and a
    "target" in the batch. It gets some rows, whole, and gives their mean. If that is a mean over
    something else than rows, `count(batch)` says over how many.
    """
    return {run}(model, TrainingStep(batch, loss_fn, count, scaler))'''


class StepText:
    """`calls` are the programs that the file can run, the traced one first."""

    def __init__(self, calls: Sequence[RankProgram], loss: Loss | None = None) -> None:
        self.calls, self.ranks, self.plan = calls, calls[0], calls[0].plan
        losses = [loss] if loss else [loss_of(each.program) for each in calls]
        self.loss = max(losses, key=lambda each: bool(each.terms))
        self.model = self.ranks.program.root.callee

    def offered(self) -> list[str]:
        is_pretrained = hasattr(self.model, "save_pretrained")
        return [*OFFERED, *FOR_TRANSFORMERS * is_pretrained]

    def functions(self, namespace: Namespace) -> list[str]:
        run = "run_schedule" if self.plan.pipeline else "accumulate"
        return [_TRAIN_STEP.format(run=run), counts_text(self.loss, namespace)]

    def batch_split(self) -> Split:
        dims = microbatch_dims(self.ranks.program).items()
        splits = (self.ranks.sources[value].local.layout.dims[dim] for value, dim in dims)
        return next(splits, ())

    def settings(self, sizes: Mapping[str, range], **others: Any) -> dict[str, Any]:
        """The values of the runtime's `settings`. `sizes` are those that a rank can take."""
        splits, dims = {}, dict[str, int]()
        for ranks in reversed(self.calls):
            batch = microbatch_dims(ranks.program)
            for name, value in ranks.program.inputs.items():
                splits[name] = tuple(map(split_text, ranks.sources[value].local.layout.dims))
                dims |= {name: batch[value]} if value in batch else {}
        keywords = self.ranks.program.root.kwargs.items()
        is_masked = {"attention_mask" in each.program.inputs for each in self.calls}
        stored = getattr(torch, self.plan.precision.stored if self.plan.precision else "float32")
        return {
            "MICROBATCHES": self.plan.microbatches,
            "SCHEDULE": self._schedule(),
            "PIPELINE_AXIS": str(self.ranks.pipeline),
            "MASTER_DTYPE": stored if stored.itemsize > 2 else None,
            "BATCH_SPLIT": split_text(self.batch_split()),
            "BATCH_DIMS": dims,
            "INPUT_SPLITS": splits,
            "OUTPUT_SPLITS": self._output_splits(),
            "DEFAULTS": {k: v for k, v in keywords if is_plain(v) and k != "num_items_in_batch"},
            "PAD_TO": self._padding(sizes),
            "DROPS_FULL_MASK": len(is_masked) == 2,
            "VOCABULARY_AXES": (),
        } | others

    def _schedule(self) -> str:
        schedule = schedule_of(self.plan)
        if schedule.splits_backward:
            return "ScheduleInterleavedZeroBubble"
        if schedule.virtual_stages > 1:
            return "ScheduleLoopedBFS" if schedule.name == "gpipe" else "ScheduleInterleaved1F1B"
        is_gpipe = schedule.name == "gpipe" or schedule.microbatches < schedule.ranks
        return "ScheduleGPipe" if is_gpipe else "Schedule1F1B"

    def _output_splits(self) -> dict[Any, Any]:
        program, found = self.ranks.program, {}
        layouts = {local.value: local.layout for local in self.ranks.outputs}
        for path, value in values_in(program.root.result):
            layout = layouts[value]
            pending = {str(axis): how for axis, how in layout.partials}
            if pending or (value.type.ndim and (layout.axes or self.batch_split())):
                keys = tuple(key if isinstance(key, int) else str(key) for key in path)
                found[keys] = tuple(map(split_text, layout.dims)), pending
        return found

    def _padding(self, sizes: Mapping[str, range]) -> tuple[int, ...]:
        """Rows and tokens without labels change nothing, if no token sees later ones."""
        inputs = self.ranks.program.inputs
        if not self.loss.is_of_causal_lm or "input_ids" not in inputs or self.ranks.updates:
            return ()
        rows, tokens = self.ranks.sources[inputs["input_ids"]].local.layout.dims
        flags = {vars(x)["is_causal"] for x in self.model.modules() if "is_causal" in vars(x)}
        is_causal = flags == {True} and getattr(self.model.config, "is_causal", True)
        batch, lengths = sizes.get("batch", range(1)), sizes.get("sequence", range(1))
        lengths = lengths if is_causal else range(1)
        multiple = ways(rows) * self.plan.microbatches * batch.step
        count = ways(tokens) if is_causal else 1
        return (
            multiple,
            multiple // batch.step * batch.start,
            count * lengths.step,
            count * lengths.start,
        )

    def precision_lines(self) -> list[str]:
        if (precision := self.plan.precision) is None:
            return []
        return [f"mixed_precision(model, torch.{precision.compute}, torch.{precision.stored})"]

    def _recomputed(self, host: Callable[[Region], Region]) -> dict[str, dict[str, Region]]:
        """For each wrapper, the regions that it serves, by the name of the module that gets it."""
        found: dict[str, dict[str, Region]] = {"with_attention_recomputed": {}, "recomputed": {}}
        parts = recomputation_of(self.ranks.program, self.plan.recompute)
        for region in dict.fromkeys(parts.modules.values()):
            found["recomputed"][host(region).name] = region
        for last in dict.fromkeys(parts.cores.values()):
            is_one_call = last.op.name == "scaled_dot_product_attention"
            if last.region not in parts.modules:
                wrapper = "with_attention_recomputed" if is_one_call else "recomputed"
                found[wrapper][host(last.region).name] = last.region
        return found

    def recompute_lines(self, host: Callable[[Region], Region]) -> Iterator[str]:
        """`host` gives the module whose forward does a region's work."""
        for wrapper, regions in self._recomputed(host).items():
            if regions:
                yield f"wrap(model, {names_text(regions)}, {wrapper})"

    def notes(self, host: Callable[[Region], Region]) -> Iterator[str]:
        """Where the step's time, memory or numbers are not quite the plan's."""
        parts = recomputation_of(self.ranks.program, self.plan.recompute)
        regions = self._recomputed(host)["recomputed"].items()
        if wider := [n for n, x in regions if n != x.name or x not in parts.modules]:
            yield f"It recomputes all of {names_summary(wider)}, where the plan recomputes a part."
        unknown = [term.call for term in self.loss.terms if term.kind == "unknown"]
        if unknown and self.plan.microbatches > 1:
            yield (
                f"{place(unknown[0].region.name, unknown[0].spans)}this term of the loss is "
                "averaged over the microbatches, which need not give its value on the whole batch."
            )


def settings_text(settings: Mapping[str, Any], used: set[str]) -> str:
    lines = (f"{name} = {literal(value)}" for name, value in settings.items() if name in used)
    return "\n".join(x for line in lines for x in wrapped(line))


def common_sizes(ranges: Sequence[Mapping[str, range]]) -> dict[str, range]:
    """For each size, a start and a step that all these ranges have."""
    found = {}
    for name in {name for each in ranges for name in each}:
        own = [each[name] for each in ranges if name in each]
        step, start = math.lcm(*(x.step for x in own)), max(x.start for x in own)
        if name == "batch" and any(name not in each for each in ranges):
            start = 1  # Some code is for one microbatch's size alone, which must not be padded.
        found[name] = range(start + -start % step, min(x.stop for x in own), step)
    return found
