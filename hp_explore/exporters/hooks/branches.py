"""Finds where a model's own code could go another way than it did in the trace.

Hooks have no guard, and a branch that was never traced may need collectives, or read a shard's size
for the whole one. The branches of installed libraries, such as transformers, compute the same.
"""

from collections.abc import Iterator

from torch import nn

from hp_explore.capture.record import record_like
from hp_explore.capture.state.reads import value_of
from hp_explore.capture.watch import Watch
from hp_explore.codegen.source_index import code_of
from hp_explore.codegen.validate.on_shards import copy_modules
from hp_explore.errors import ExploreError
from hp_explore.graph.program import Program, Region
from hp_explore.graph.spans import is_in_library
from hp_explore.graph.walk import regions_in


def own_branches(program: Program) -> Iterator[str]:
    if program.state.draws:
        yield "It draws random numbers from Python or numpy."
    if not (own := [region for region in regions_in(program.root) if _is_own(region)]):
        return
    reads = list(dict.fromkeys(read for region in own for read in region.state))
    watch, model = Watch(follows_len=True), program.root.callee
    switched = copy_modules(model)[id(model)].train(not model.training)
    try:
        with watch.tracking(reads):
            record_like(program, model, *program.example, make_tracer=watch.tracer)
        in_other_mode = record_like(program, switched, *program.example)
    except ExploreError as error:
        yield f"It cannot be traced again: {error}"
        return
    for decision in watch.log.decisions:
        if not is_in_library(decision.file):
            yield f"{decision.file}:{decision.line} decides by a size."
    for read in reads:
        if read in watch.log.decided_by or isinstance(value_of(read), bool | str | None):
            yield f"It decides by {'.'.join(filter(None, (read.module, read.path)))}."
    if _own_calls(in_other_mode) != _own_calls(program):
        yield "It makes other calls in train() than in eval()."


def _is_own(region: Region) -> bool:
    code = code_of(region.callee.forward) if isinstance(region.callee, nn.Module) else None
    return code is None or not is_in_library(code.co_filename)


def _own_calls(program: Program) -> list[str]:
    return [x.op.name for x in program.calls if _is_own(x.region) and not x.op.random]
