"""Checks whether the chosen code is right at other sizes, or in the other of train and eval.

The model is traced and inferred again there, and the same code must do that program's steps.
"""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp_explore.capture.example_inputs import resized, with_example
from hp_explore.capture.record import record_like
from hp_explore.capture.state.tracked import Decision, rounds
from hp_explore.capture.watch import Watch
from hp_explore.codegen.emit.listing import Form
from hp_explore.codegen.emit.reshard_calls import reshard_text
from hp_explore.codegen.file.loss import counts_text, loss_of
from hp_explore.codegen.file.parallelize import is_random
from hp_explore.codegen.file.storage import StorageLines
from hp_explore.codegen.guards.resize_ir import can_be_resized, resize_ir
from hp_explore.codegen.guards.size_formulas import SizeFormulas
from hp_explore.codegen.guards.size_ranges import ENDS, Sizes
from hp_explore.codegen.modules.containers import leaves
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.select import Selector
from hp_explore.codegen.validate.compare import validate
from hp_explore.codegen.validate.on_shards import Rejected, copy_modules
from hp_explore.errors import ExploreError
from hp_explore.graph.mask_shortcuts import holds_for_any_values
from hp_explore.graph.program import Operand, Program, StateRead, Value
from hp_explore.graph.pytree import flat
from hp_explore.graph.spans import is_in_library
from hp_explore.graph.walk import ancestors
from hp_explore.inference import partition
from hp_explore.inference.analysis.dimension_names import dimension_names
from hp_explore.inference.analysis.input_dims import input_names
from hp_explore.inference.steps import Compute, RankProgram, Reshard, all_steps
from hp_explore.layout.split import ZIGZAG, Split, axes_of, is_even, piece_count, ways

_MOST_COMPARED_ELEMENTS = 4096
# What Python decided in each forward that passed validation. A file's calls share most modules.
Validated = dict[object, list[Decision]]


class Watched(NamedTuple):
    program: Program
    watch: Watch
    tracked: set[StateRead]


class OtherSizes:
    def __init__(
        self, selector: Selector, validated: Validated, fixed: Collection[str] = ()
    ) -> None:
        self.validated = validated
        self.selector, self.ranks, self.program = selector, selector.ranks, selector.ranks.program
        self.names = _named_dimensions(self.program)
        self.accepted: list[Program] = []  # Those that the code was found to be right for.
        self.ways: Sizes = {}
        self.traced: Sizes = {}
        for name in (name for name in ENDS if name not in fixed):
            splits = set(self._splits(name))
            if len(splits) == 1 and _is_regular(*(dim := splits.pop())):
                self.ways[name] = ways(dim[1])
                self.traced[name] = dim[0] // self.ways[name]
        self._watch_options = {"hashable": False, "follows_len": False}
        self.formulas = SizeFormulas(self.traced)
        self._is_weighed = self.ranks.plan.microbatches > 1  # Then `loss_counts` must hold too.
        self._samples: dict[object, list[Decision] | None] = {}
        self._longer: OtherSizes | None = None
        self.decided: set[object] | None = None  # The places where the traced call does, by size.
        self._arrangement = _arrangement(selector, self._is_weighed)

    def _splits(self, name: str) -> Iterator[tuple[int, Split]]:
        for value, names in self.names.items():
            splits = self.ranks.sources[value].local.layout.dims
            dims = zip(names, value.type.shape, splits, strict=True)
            yield from ((size, split) for each, size, split in dims if each == name)

    def _trace(self, example: Any = None, callee: Any = None, **options: Any) -> Program | None:
        """Traces the model again in the modes that it was traced in, whatever they are now."""
        root = self.program.root
        callee = root.callee if callee is None else callee
        if callee is root.callee and isinstance(callee, torch.nn.Module):
            switched = [x for x in self.selector.calls.by_region if x.callee.training != x.training]
            callee = copy_modules(callee, switched)[id(callee)] if switched else callee
        args, kwargs = example or self.program.example
        try:
            options["device_type"] = self.program.device_type
            return record_like(self.program, callee, args, kwargs, **options)
        except ExploreError:
            return None

    def with_state_tracked(self, reads: Sequence[StateRead]) -> Watched | None:
        """Retraces the call with its Python state tracked. None if it makes other calls."""
        for hashable in (False, True):
            watch = Watch(hashable=hashable)
            with watch.tracking(reads) as tracked:
                again = self._trace(make_tracer=watch.tracer)
            self._watch_options = {"hashable": hashable, "follows_len": watch.called_len}
            if again is not None:
                is_same = _calls_of(again) == _calls_of(self.program)
                self.decided = {each[:3] for each in watch.log.decisions}
                return Watched(again, watch, tracked) if is_same else None
        return None

    def is_repeatable(self) -> bool:
        one, other = self._trace(), self._trace()
        return one is None or other is None or _calls_of(one) == _calls_of(other)

    def follow(self, longer: "OtherSizes") -> None:
        """Takes the samples of a call that runs the same code and then goes on, as to a loss."""
        ours, theirs = (_steps_made(each.selector.ranks) for each in (self, longer))
        root = self.selector.calls.root
        if (
            theirs[: len(ours)] == ours
            and not (root.region.reads_size or self.selector.is_printed(root))
            and (self.traced, self.ways) == (longer.traced, longer.ways)
            and _texts(self.selector) == _texts(longer.selector)
            and self.decided is not None
            and self.decided <= (longer.decided or set())
        ):
            self._longer, self.formulas, self.accepted = longer, longer.formulas, longer.accepted

    def sample(self, sizes: Sizes) -> list[Decision] | None:
        """Python's decisions by size when a rank has `sizes`, or None if the code is wrong."""
        if (key := tuple(sizes.items())) not in self._samples:
            known = self._longer._samples.get(key) if self._longer else None
            self._samples[key] = self._sample(sizes) if known is None else known
        return self._samples[key]

    def _sample(self, sizes: Sizes) -> list[Decision] | None:
        unsharded = {name: size * self.ways[name] for name, size in sizes.items()}
        calls = self.program.calls
        guards = [call for call in calls if not call.results and not holds_for_any_values(call)]
        readers = [*ancestors(x for guard in guards for x in guard.operands), *guards]
        read = {x for call in readers for x in call.operands}
        read |= {*self.names} if any(call.op.shapes_depend_on_data for call in calls) else set()

        def sized(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            dims = zip(self.names[value], tensor.shape, strict=True)
            tensor = tensor if value in read else tensor.detach().to("meta")
            tensor = tensor.requires_grad_(value.type.requires_grad)
            return resized(tensor, [unsharded.get(name or "", size) for name, size in dims])

        gc.collect(0)  # The last sample's garbage, while the collector is paused.
        watch = Watch(**self._watch_options)
        program = self._trace(with_example(self.program, sized), make_tracer=watch.tracer)
        decisions, count = watch.log.decisions, len(watch.log.decisions)
        if not self._holds(program, watch, sizes):
            return None
        # Where the shards round the same numbers as the unsharded model, they get the same.
        on_model, on_shards = (
            {each.divisions for each in part if each.test is rounds}
            for part in (decisions[:count], decisions[count:])
        )
        alike = on_model & on_shards
        # A library's chunks give the same calls however many there are.
        chunking = {place for place in self.program.chunk_loops if is_in_library(place[0])}
        return [
            each
            for each in decisions
            if each.test is not rounds or each.divisions not in alike
            if (each.file, each.function) not in chunking
        ]

    def other_mode_holds(self) -> bool:
        root = self.selector.calls.root
        if root.module is None:
            return True
        copy = copy_modules(root.module)[id(root.module)]
        if any(region.training != root.region.training for region in self.selector.calls.by_region):
            return False
        copy.train(not root.region.training)
        return self._holds(self._trace(callee=copy), Watch(**self._watch_options), self.traced)

    def _holds(self, program: Program | None, watch: Watch, sizes: Sizes) -> bool:
        if program is None or not self._changes_no_more(program):
            return False
        plan = self.ranks.plan.replace(model=None, microbatches=1)  # A call is one microbatch.
        tries: list[Callable[[Program], RankProgram]] = [
            functools.partial(resize_ir, self.ranks),
            lambda again: partition(again, plan),
        ]
        before = len(watch.log.decisions)
        for inferred in tries[not can_be_resized(self.ranks) :]:
            del watch.log.decisions[before:]
            with contextlib.suppress(ExploreError, Rejected):
                other = Selector(inferred(program), self.selector.namespace)
                is_alike = _arrangement(other, self._is_weighed) == self._arrangement
                self._printed: list[tuple[str, str]] = []
                is_same_code = is_alike and self._code_holds(other, watch)
                if is_same_code and self.formulas.admit(self._printed, sizes):
                    self.accepted.append(program)
                    return True
        return False

    def _changes_no_more(self, program: Program) -> bool:
        """Whether `program` draws no Python random numbers, and writes no further state."""
        changed = {(x.module, x.path) for x in program.state.reads if x.changed}
        return not program.state.draws and changed <= set(self.program.state.writes)

    def _code_holds(self, other: Selector, watch: Watch) -> bool:
        """Whether our forwards do the steps of `other`. Validation may raise `Rejected`."""
        selector = self.selector
        ours, theirs = list(selector.calls), list(other.calls)
        if [x.region.name for x in ours] != [x.region.name for x in theirs]:
            return False
        if is_random(other.ranks) and not is_random(self.ranks):
            return False
        counterparts = dict(zip(ours, theirs, strict=True))
        checked = set()
        for call, first in selector.in_use():
            resized_call = counterparts[call]
            if call.parent and other.why_inlined(resized_call):
                return False
            if (first, other.key(resized_call)) not in checked:
                checked.add((first, other.key(resized_call)))
                if not self._forward_holds(first, other, resized_call, watch):
                    return False
        return True

    def _forward_holds(
        self, call: ModuleCall, other: Selector, resized_call: ModuleCall, watch: Watch
    ) -> bool:
        if (rules := self.selector.source_rules.get(call.region.name)) and rules.has_body:
            return other.rewrite(resized_call).text == self.selector.rewrite(call).text
        selection = self.selector.select(call)
        if selection.form is Form.PRINTED:
            texts = self.selector.printed(call).text, other.printed(resized_call).text
            self._printed.append(texts)
            return (
                texts[0] == texts[1] or not rules
            )  # A rule's wrapper leaves no place for formulas.
        if selection.make is None or other.why_only_printed(resized_call):
            return False
        ours, theirs = call.region, resized_call.region
        if not set(theirs.named_devices) <= set(ours.named_devices):
            return False
        is_same_code = theirs.training == ours.training and not theirs.reads_size
        steps, decisions = steps_of(resized_call), watch.log.decisions
        if is_same_code and steps == steps_of(call):
            return True
        code = id(call.module), self.selector.rewrite(call).text, theirs.training
        key = *code, repr(steps), _data_flow(resized_call), *self._watch_options.values()
        if key in self.validated:
            decisions += self.validated[key]
        else:
            before = len(decisions)
            validate(resized_call, selection.make, make_tracer=watch.tracer)
            self.validated[key] = decisions[before:]
        return True


def _steps_made(ranks: RankProgram) -> list[object]:
    steps = (step for step in all_steps(ranks.steps) if isinstance(step, Compute | Reshard))
    return [[(x.value.name, x.value.type, x.layout) for x in step.makes] for step in steps]


def _texts(selector: Selector) -> list[tuple[str, str]]:
    """The code of each module but the model's own."""
    inner = ((call, first) for call, first in selector.in_use() if call.parent)
    return [(call.region.name, selector.rewrite(first).text) for call, first in inner]


def _data_flow(call: ModuleCall) -> tuple[object, ...]:
    """The type and layout of each tensor that a call's steps take and give, and which are one."""
    numbers: dict[object, int] = {}
    held = [*call.arguments.values(), *call.results.values()]
    held += [local for item in call.items for local in (*item.reads, *item.makes)]
    return tuple((numbers.setdefault(x, len(numbers)), x.value.type, x.layout) for x in held)


def steps_of(call: ModuleCall) -> list[Any]:
    """A call's steps without their tensors' sizes: all that matters to code that reads none."""

    def described(item: Any) -> Any:
        if isinstance(item, Compute):
            given = flat((item.local.args, list(item.local.kwargs.values())))
            layouts = [x.layout for x in (*item.operands, *item.results)]
            return item.local.fn, [x for x in given if not isinstance(x, Operand)], layouts
        if isinstance(item, Reshard):
            return reshard_text(item), item.source.layout, item.target.layout
        passed = leaves((item.region.args, item.region.kwargs, item.region.result))
        return [(path, x) for path, x in passed if not isinstance(x, Value)]

    return [*map(described, (call, *call.items))]


def _calls_of(program: Program) -> list[Any]:
    """A summary of a program that is equal for two traces which did the same."""
    small = [x.data for x in program.constants.values() if x.type.numel <= _MOST_COMPARED_ELEMENTS]
    ops = dict.fromkeys(call.op for call in program.calls)  # Repeated layers share them.
    texts = {op: repr((op.name, op.args, op.kwargs)) for op in ops}
    numbers = [repr(data.tolist()) for data in small if data is not None and not data.is_meta]
    return [*(texts[call.op] for call in program.calls), *numbers]


def _named_dimensions(program: Program) -> dict[Value, tuple[str | None, ...]]:
    """Names the batch and sequence dimensions, by guess if need be: validation then tells."""
    names = {value: list(named) for value, named in input_names(program).items()}
    for dim, name in enumerate(ENDS):
        if not any(name in named for named in names.values()):
            free = [v for v, named in names.items() if len(named) > dim + 1 and not named[dim]]
            for value in free:
                if value.type.shape[dim] == free[0].type.shape[dim]:
                    names[value][dim] = name
    return {value: tuple(named) for value, named in names.items()}


def steps_of_sizes(ranks: RankProgram) -> Sizes:
    """What each size on a rank must be a multiple of, to be sharded evenly throughout."""
    given, found = _named_dimensions(ranks.program), dict.fromkeys(ENDS, 1)
    inputs = [ranks.sources[value].local for value in given]
    firsts = {
        name: (size, split)
        for local in reversed(inputs)
        for name, size, split in zip(
            given[local.value], local.value.type.shape, local.layout.dims, strict=True
        )
    }
    names = dimension_names(ranks.program) | given
    for local in (*inputs, *(x for step in all_steps(ranks.steps) for x in step.makes)):
        dims = zip(
            names.get(local.value, ()), local.value.type.shape, local.layout.dims, strict=False
        )
        for name, size, split in dims:
            if split and name in found and name in firsts and size == firsts[name][0]:
                pieces = piece_count(split) if _is_regular(size, split) else 1
                found[name] = math.lcm(
                    found[name], pieces // math.gcd(pieces, ways(firsts[name][1]))
                )
    return found


def _is_regular(size: int, split: Split) -> bool:
    return (
        size > 0 and len(axes_of(split)) + (ZIGZAG in split) == len(split) and is_even(size, split)
    )


def _arrangement(selector: Selector, is_weighed: bool) -> list[Any]:
    """The layouts, sharding and reductions that lie outside the forwards."""
    ranks, storage = selector.ranks, StorageLines(selector.calls)
    ends = [ranks.sources[value].local for value in ranks.program.inputs.values()]
    layouts = [(local.layout, local.grad) for local in (*ends, *ranks.outputs)]
    counts = is_weighed and counts_text(loss_of(ranks.program), selector.namespace)
    return [layouts, storage.arrangement(), counts]
