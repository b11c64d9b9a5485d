"""`StandardPlan`: the arguments of a preset, as a value that can be compared and changed."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hp_explore.display import listed
from hp_explore.graph.program import Program
from hp_explore.graph.repeats import numbered_modules
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.layout import Mesh
from hp_explore.plan import Pipeline, Plan
from hp_explore.plan.compress import compress
from hp_explore.plan.plan import pinned_layouts
from hp_explore.plan.precision import Precision
from hp_explore.plan.step import RECOMPUTE_NAMES
from hp_explore.planning.presets import preset, without_warnings
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.stages import split_into_stages
from hp_explore.planning.standard.fewer_layers import with_fewer_layers
from hp_explore.rules.from_plans import as_planned, precision_of

# Outermost first: the roles that send most often get the ranks that share a node.
AXIS_NAMES = {
    "pipeline": "pp",
    "replicate": "rep",
    "data": "dp",
    "expert": "ep",
    "context": "cp",
    "tensor": "tp",
}
SCHEDULE_WORDS = {
    "1f1b": "1F1B",
    "gpipe": "GPipe",
    "interleaved": "interleaved",
    "zero_bubble": "zero-bubble",
}
ATTENTION_WORDS = {"ulysses": "Ulysses", "ring": "ring", "all_gather": "all-gather"}
_LAYER_NUMBER = re.compile(r"(^|[.{,])[0-9]+($|[.:,}])")


class StandardPlan(NamedTuple):
    """Each role names an axis of more than one rank. Experts may share another role's."""

    mesh: Mesh
    pipeline: str | None = None
    replicate: str | None = None
    data: str | None = None
    expert: str | None = None
    context: str | None = None
    tensor: str | None = None
    sequence: bool = False
    attention: str = "ulysses"
    zero: int = 0
    microbatches: int = 1
    schedule: str = "1f1b"
    virtual_stages: int = 1
    starts: tuple[str, ...] = ()  # Of the stages. Without them, the preset's are taken.
    recompute: tuple[str, ...] = ()
    precision: Precision | None = None
    loss_chunks: int = 1

    @classmethod
    def of_degrees(cls, order: Sequence[str] = tuple(AXIS_NAMES), **degrees: int) -> "StandardPlan":
        """Give each role with a degree above 1 an axis under its usual name."""
        roles: dict[str, Any] = {r: AXIS_NAMES[r] for r in order if degrees.get(r, 1) > 1}
        sizes: dict[str, Any] = {name: degrees[role] for role, name in roles.items()}
        return cls(Mesh(**sizes or {"dp": 1}), **roles)

    @property
    def roles(self) -> dict[str, str]:
        return {role: name for role in AXIS_NAMES if (name := getattr(self, role))}

    def degree(self, role: str) -> int:
        name = getattr(self, role)
        return self.mesh.shape[name] if name else 1

    @property
    def experts_share(self) -> bool:
        """Whether experts lie on the tensor or context axis. Their own also splits the batch."""
        return self.expert is not None and self.expert in (self.tensor, self.context)

    @property
    def replicas(self) -> int:
        """Into how many parts the batch is split."""
        names = {self.replicate, self.data, None if self.experts_share else self.expert}
        return math.prod(self.mesh.shape[name] for name in names if name)

    @property
    def holds_copies(self) -> bool:
        """Whether ZeRO has an axis to shard over."""
        return bool(self.data or self.context or (self.expert and self.expert != self.tensor))

    def layout_arguments(self) -> dict[str, Any]:
        """The arguments of `preset` that decide layouts."""
        arguments: dict[str, Any] = {r: n for r, n in self.roles.items() if r != "pipeline"}
        arguments |= {"sequence": self.sequence, "zero": self.zero}
        if self.context and self.attention != "ulysses":
            arguments["attention"] = self.attention
        return arguments

    def plan_for(self, program: Program) -> Plan:
        step = Plan(self.mesh, precision=self.precision)
        program = as_planned(program, step)
        pipeline = None
        if self.pipeline:
            starts = self.starts or split_into_stages(
                DraftPlan(program, self.mesh), self.mesh.axis(self.pipeline), self.virtual_stages
            )
            pipeline = Pipeline(self.pipeline, starts, self.microbatches, self.schedule)
        return _layouts(program, self.mesh, self.layout_arguments()).replace(
            pipeline=pipeline,
            microbatches=self.microbatches,
            recompute=self.recompute,
            precision=self.precision,
            loss_chunks=self.loss_chunks,
        )

    def words(self) -> str:
        """Describe it, as in "data 8 × tensor 8, sequence parallel, ZeRO 1, 4 microbatches"."""
        own = [role for role in self.roles if not (role == "expert" and self.experts_share)]
        degrees = " × ".join(f"{role} {self.degree(role)}" for role in own)
        return ", ".join([degrees or "replicated", *self._extras()])

    def _extras(self) -> Iterator[str]:
        if self.experts_share:
            yield f"experts on the {'tensor' if self.expert == self.tensor else 'context'} axis"
        if self.sequence:
            yield "sequence parallel"
        if self.context:
            yield f"{ATTENTION_WORDS[self.attention]} attention"
        if self.zero:
            yield ("ZeRO 1", "ZeRO 2", "HSDP" if self.replicate else "FSDP")[self.zero - 1]
        if self.pipeline:
            virtual = f" with {self.virtual_stages} virtual stages" * (self.virtual_stages > 1)
            yield SCHEDULE_WORDS[self.schedule] + virtual
        yield from step_words(self.microbatches, self.recompute)


def step_words(microbatches: int, recompute: tuple[str, ...]) -> Iterator[str]:
    if microbatches > 1:
        yield f"{microbatches:,} microbatches"
    if recompute:
        parts = (name if name in RECOMPUTE_NAMES else "some modules" for name in recompute)
        yield f"recomputes {listed(dict.fromkeys(parts))}"


@without_warnings()
def _layouts(program: Program, mesh: Mesh, arguments: dict[str, Any]) -> Plan:
    """Make the preset on fewer layers. Its patterns hold for all, unless one names a layer."""
    short = with_fewer_layers(program).program
    plan = preset(short, mesh, precision=precision_of(short), **arguments)
    keys = (str(at[1]) for at, _ in pinned_layouts(plan) if at[0] not in ("inputs", "outputs"))
    if short is not program and any(map(_LAYER_NUMBER.search, keys)):
        return preset(program, mesh, precision=precision_of(program), **arguments)
    return plan


def layer_names(program: Program) -> list[str]:
    """Name the layers of the model's longest stack, in the order in which they run."""
    longest = max(numbered_modules(program).values(), key=len, default=[])
    return list(dict.fromkeys(layer.name for layer in longest))


def layers_by_stage(program: Program, starts: Sequence[str]) -> list[list[str]]:
    """List the layers that each stage starts."""
    layers, stages = set(layer_names(program)), [list[str]()]
    for name in facts_of(program).modules:
        if name in starts:
            stages.append([])
        if name in layers:
            stages[-1].append(name)
    return stages


def recomputing(program: Program, layers: Sequence[str]) -> tuple[str, ...]:
    """Give the `recompute` for exactly these layers."""
    if len(layers) == len(layer_names(program)):
        return ("layers",)
    return tuple(compress(dict.fromkeys(layers, True), facts_of(program).modules)) if layers else ()


def recomputing_first(program: Program, starts: Sequence[str], count: int) -> tuple[str, ...]:
    """Give the `recompute` for the first `count` layers of each stage."""
    firsts = (layers[:count] for layers in layers_by_stage(program, starts))
    return recomputing(program, list(itertools.chain(*firsts)))


def recomputing_every(
    program: Program, starts: Sequence[str], ranks: int, every: int
) -> tuple[str, ...]:
    """Give the `recompute` for each `every`-th layer of each rank of the pipeline."""
    stages = layers_by_stage(program, starts)
    own = (list(itertools.chain(*stages[rank::ranks])) for rank in range(ranks))
    return recomputing(program, [name for layers in own for name in layers[every - 1 :: every]])
