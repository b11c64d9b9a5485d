"""What the jobs share: the standard plan or the refusal, the batch, and the header."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hp_explore.codegen.emit.expressions import in_comment
from hp_explore.cost.trainers import trainer_for
from hp_explore.errors import ExploreError
from hp_explore.exporters.refusal import ExportError
from hp_explore.graph.program import Program
from hp_explore.inference import RankProgram
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.plan.precision import ITEMSIZES, Precision
from hp_explore.planning.standard.decoder import Decoder, decoder_of, weights_dtype
from hp_explore.planning.standard.limits import LIMITS, Limits, global_batch, nearest, reasons
from hp_explore.planning.standard.recognise import recognise
from hp_explore.planning.standard.record import StandardPlan, layer_names, layers_by_stage

_DEVICES_IN_A_NODE = 8


class Runnable(NamedTuple):
    """A plan that a trainer can run."""

    standard: StandardPlan
    program: Program
    precision: Precision  # The plan's, or else the one that its estimate assumes.

    @property
    def batch(self) -> int:
        return global_batch(self.program)

    @property
    def microbatch(self) -> int:
        return self.batch // self.standard.replicas // self.standard.microbatches

    @property
    def tokens(self) -> int:
        return input_sizes(self.program)[1] or 0

    @property
    def stage_layers(self) -> list[int]:
        return list(map(len, layers_by_stage(self.program, self.standard.starts)))

    @property
    def nodes(self) -> tuple[int, int]:
        """Count the nodes, and the devices in each."""
        size = self.standard.mesh.size
        each = max(count for count in range(1, _DEVICES_IN_A_NODE + 1) if size % count == 0)
        return size // each, each

    @property
    def data_degree(self) -> int:
        """Trainers count the experts' own axis as data parallelism."""
        return self.standard.replicas // self.standard.degree("replicate")

    @property
    def expert_tensor_degree(self) -> int:
        return 1 if self.standard.expert == self.standard.tensor else self.standard.degree("tensor")

    def header(self, title: str, lines: Sequence[str], notes: Sequence[str]) -> str:
        """Write the file's first comment. Its `notes` are warnings too."""
        about = f"{self.program.name}, {self.standard.words()}"
        paragraphs = [f"Written by hp-explore for {title}: {about}.", *notes]
        wrapped = [line for text in paragraphs for line in textwrap.wrap(in_comment(text), 98)]
        if notes:
            warnings.warn("\n".join(notes), stacklevel=6)
        return "".join(f"# {line}".rstrip() + "\n" for line in (*wrapped, *lines))


def runnable(ranks: RankProgram, trainer: str, limits: Limits | None = None) -> Runnable:
    """Raise an `ExportError`, with the nearest plan, unless the trainer can run this one."""
    limits, program = limits or LIMITS[trainer], ranks.program
    standard, differences = recognise(ranks)
    found = [*differences, *reasons(limits, standard, program), *_other_reasons(ranks, standard)]
    if found:
        error = ExportError(limits.title, found)
        with contextlib.suppress(ExploreError):
            if other := nearest(LIMITS[trainer], standard, program):
                error.offer(other.plan_for(program), other.words())
        raise error
    dtype = weights_dtype(program)
    usual = trainer_for(trainer).precision if dtype == "bfloat16" else Precision(dtype)
    return Runnable(standard, program, standard.precision or usual or Precision(dtype))


def _other_reasons(ranks: RankProgram, standard: StandardPlan) -> Iterator[str]:
    if ranks.plan.injections or ranks.plan.module_overrides:
        yield "Its settings have no place for source rules."
    if global_batch(ranks.program) % (standard.replicas * standard.microbatches):
        yield f"Its microbatches are equal, and these {standard.microbatches} are not."
    if not standard.precision and (dtype := weights_dtype(ranks.program)) not in ITEMSIZES:
        yield f"It does not train in {dtype}."


def language_model(program: Program, title: str) -> Decoder:
    decoder = decoder_of(program)
    if not decoder or len(layer_names(program)) != decoder.layers or not input_sizes(program)[1]:
        reason = (
            f"It builds a language model from its sizes, and {program.name} is no transformers "
            "decoder with a config that gives them."
        )
        raise ExportError(title, [reason])
    return decoder
