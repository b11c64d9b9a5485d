"""Retraces the hooked model on one rank's shapes, and compares it with the per-rank program.

Hooks fail in silence where a module's code knows the unsharded sizes: a stored head count,
positions from a sharded sequence, a mean that divides by the local batch. The entire model is
traced, since masks pass between modules, and its calls are matched to the plan's by position.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp_explore.codegen.validate.on_shards import Rejected, call_key, local_shape, trace_on_shards
from hp_explore.exporters.hooks import stubs
from hp_explore.exporters.hooks.extract import Hook
from hp_explore.exporters.hooks.masks import evaluate, mask_values
from hp_explore.exporters.hooks.stubs import Attributes, CollectiveStub, ModuleStub, with_stubs
from hp_explore.graph import op_name
from hp_explore.graph.arguments import fill, results_of
from hp_explore.graph.program import Call, Operand, Program, Region, Value
from hp_explore.graph.pytree import map_named
from hp_explore.graph.spans import place
from hp_explore.graph.walk import ancestors, calls_in
from hp_explore.graph.wording import module_words, value_words
from hp_explore.inference import RankProgram
from hp_explore.inference.steps import Compute, Enter, Leave, ShardedValue
from hp_explore.layout import Layout
from hp_explore.layout.split import is_even
from hp_explore.rules import rule_for

_MOST_ELEMENTS = 1 << 30


class _StubbedCall(NamedTuple):
    """A call of a module that a parallel style runs, and how the plan reads its inputs."""

    region: Region
    operands: dict[Value, ShardedValue]


def validate_hooks(
    rank_program: RankProgram, hooks: dict[Region, Hook], masks: set[Value], attributes: Attributes
) -> None:
    """Raises `Rejected` unless the model's own code, given shards, makes the plan's local calls."""
    program, mesh = rank_program.program, rank_program.mesh
    expected = list(_expected(rank_program, hooks, masks))
    for operand in (x for step in expected for x in _operands(step) if x):
        shape = operand.value.type.shape
        if not all(map(is_even, shape, operand.layout.dims)):
            raise Rejected(
                f"{operand.layout} shards {value_words(operand.value)}, of shape {list(shape)}, "
                "unevenly. Between modules, these libraries take all shards to be equal."
            )
    shards = iter(_input_shards(rank_program, mesh.ranks[0]))
    args, kwargs = map_named(program.example, "", lambda path, tensor: next(shards))
    try:
        model = with_stubs(rank_program, hooks, attributes)
    except (TypeError, RuntimeError) as error:
        raise Rejected(f"The model cannot be copied to try it on shards: {error}") from None
    local = trace_on_shards(model, args, kwargs, located=True, compute_dtype=program.compute_dtype)
    local_masks = mask_values(local, opaque=(op_name(CollectiveStub), op_name(ModuleStub)))
    calls = [
        call
        for call in _live_calls(local)
        if not local_masks.issuperset(call.results) and call.op.name != op_name(CollectiveStub)
    ]
    pairs: list[tuple[ShardedValue, Value, str]] = []
    for step, call in itertools.zip_longest(expected, calls):
        spans = [span for span in call.spans if span.file != stubs.__file__] if call else []
        where = place(call.region.name, spans) if call else ""
        if step is None or call is None or not _is_same(step, call):
            does = f"the model's code {_words(call)}"
            raise Rejected(f"{where}on shards, {does}; the plan {_needs(step)}.")
        ignored = rule_for(step.call.op).shape_only if isinstance(step, Compute) else ()
        for index, (planned, value) in enumerate(zip(_operands(step), call.operands, strict=True)):
            if planned is not None and planned.value in masks and index not in ignored:
                pairs.append((planned, value, where))
    outputs = zip(rank_program.outputs, local.outputs.values(), strict=True)
    pairs += [(planned, value, "") for planned, value in outputs if planned.value in masks]
    _compare_masks(rank_program, local, local_masks, pairs)


def _expected(
    rank_program: RankProgram, hooks: dict[Region, Hook], masks: set[Value]
) -> Iterator[Compute | _StubbedCall]:
    inside: _StubbedCall | None = None
    live = {
        call for call in _live_calls(rank_program.program) if not masks.issuperset(call.results)
    }
    for step in rank_program.steps:
        if inside is None and isinstance(step, Enter) and hooks[step.region].kind:
            inside = _StubbedCall(step.region, {})
            if not live.isdisjoint(calls_in(step.region)):
                yield inside
        elif inside is not None and isinstance(step, Leave) and step.region is inside.region:
            inside = None
        elif isinstance(step, Compute) and inside is not None:
            inside.operands.update({local.value: local for local in step.operands})
        elif isinstance(step, Compute) and step.recorded_call in live:
            yield step


def _live_calls(program: Program) -> list[Call]:
    """The calls that the outputs depend on. The plan has no step for some of the others."""
    live = set(ancestors([*program.outputs.values(), *program.updates.values()]))
    return [call for call in program.calls if call in live]


def _operands(step: Compute | _StubbedCall) -> Sequence[ShardedValue | None]:
    if isinstance(step, Compute):
        return step.operands
    return [step.operands.get(value) for value in step.region.inputs.values()]


def _shard(tensor: torch.Tensor, layout: Layout, rank: int) -> torch.Tensor:
    for dim, held in enumerate(layout.indices(tensor.shape, rank)):
        if layout.dims[dim]:
            index = torch.tensor(held, dtype=torch.long, device=tensor.device)
            tensor = tensor.index_select(dim, index)
    return tensor


def _input_shards(rank_program: RankProgram, rank: int) -> list[torch.Tensor]:
    return [
        _shard(value.data, rank_program.sources[value].local.layout, rank)
        for value in rank_program.program.inputs.values()
        if value.data is not None
    ]


def _is_same(step: Compute | _StubbedCall, call: Call) -> bool:
    if isinstance(step, _StubbedCall):
        return call.op.name == op_name(ModuleStub) and len(call.operands) == len(step.region.inputs)
    op = call.op
    if step.part_of or op.name != step.call.op.name or len(call.operands) != len(step.operands):
        return False
    if [*map(local_shape, step.results)] != [result.shape for result in op.results]:
        return False
    numbers = range(len(op.operands))
    if call_key(step.local, numbers) == call_key(op, numbers):
        return True
    return op.aliases is not None and _views(step.local, op.operands) == _views(op, op.operands)


def _views(call: Any, operands: Sequence[Operand]) -> Any:
    """The elements that a view picks. Two calls that agree on them are the same."""
    tensors = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in operands]
    args, kwargs = fill((call.args, dict(call.kwargs)), tensors, "meta")
    try:
        views = results_of(call.fn(*args, **kwargs))
    except (RuntimeError, TypeError, IndexError):  # An argument that differs from rank to rank.
        return call
    steps = [[s if n > 1 else 0 for n, s in zip(v.shape, v.stride(), strict=True)] for v in views]
    return [(view.shape, view.storage_offset()) for view in views], steps


def _words(call: Call | None) -> str:
    if call is None or call.op.name == op_name(ModuleStub):
        return "goes another way"
    numbers = [arg for arg in call.op.args if isinstance(arg, int | float)]
    with_numbers = f" with {', '.join(map(str, numbers))}" if numbers else ""
    return f"makes {list(call.op.results[0].shape)} by {call.op.name}{with_numbers}"


def _needs(step: Compute | _StubbedCall | None) -> str:
    if not isinstance(step, Compute):
        return f"calls {module_words(step.region.name)}" if step else "ends there"
    name, result = step.recorded_call.op.name, step.results[0]
    return f"needs {name} to make the {result.layout} shard of {list(result.value.type.shape)}"


def _compare_masks(
    rank_program: RankProgram,
    local: Program,
    local_masks: set[Value],
    pairs: list[tuple[ShardedValue, Value, str]],
) -> None:
    """Compares masks on the first and the last rank, which differ on every axis."""
    compared = {planned.value for planned, _, _ in pairs}
    if sum(v.type.numel for call in ancestors(compared) for v in call.results) > _MOST_ELEMENTS:
        raise Rejected("Its masks are too large to compare. Trace a smaller batch or sequence.")
    unsharded = evaluate(compared, {})
    for rank in (rank_program.mesh.ranks[0], rank_program.mesh.ranks[-1]):
        shards = zip(local.inputs.values(), _input_shards(rank_program, rank), strict=True)
        given = {value: shard.cpu() for value, shard in shards if value in local_masks}
        own = evaluate({value for _, value, _ in pairs if value in local_masks}, given)
        for planned, value, where in {pair[:2]: pair for pair in reversed(pairs)}.values():
            wanted = _shard(unsharded[planned.value], planned.layout, rank)
            if planned.layout.partials or value not in own or not torch.equal(own[value], wanted):
                raise Rejected(
                    f"{where}the plan needs the {planned.layout} shard of "
                    f"{value_words(planned.value)}, and on rank {rank} the model's own code "
                    "makes something else of its local sizes."
                )
