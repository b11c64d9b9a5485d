"""Whether the chosen code is right at other sizes, or in the other mode.

The model is traced and inferred again there, and the same code must do that program's steps.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp_explore.capture.example_inputs import resized, with_example
from hp_explore.capture.record import record
from hp_explore.capture.state.tracked import Decision
from hp_explore.capture.watch import Watch
from hp_explore.codegen.emit.listing import Form, Rewrite
from hp_explore.codegen.emit.reshard_calls import reshard_text
from hp_explore.codegen.file.parallelize import is_random
from hp_explore.codegen.file.storage import StorageLines
from hp_explore.codegen.guards.resize_ir import carried_over
from hp_explore.codegen.guards.size_ranges import ENDS, Sizes
from hp_explore.codegen.modules.containers import leaves
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.select import Forms
from hp_explore.codegen.validate.compare import check
from hp_explore.codegen.validate.on_shards import Rejected, copy_modules
from hp_explore.errors import ExploreError
from hp_explore.graph.program import Operand, Program, StateRead, Value
from hp_explore.graph.pytree import flat
from hp_explore.inference import partition
from hp_explore.inference.analysis.input_dims import input_names
from hp_explore.inference.steps import Compute, RankProgram, Reshard
from hp_explore.layout.split import Split, axes_of, is_even, ways

_MOST_COMPARED_ELEMENTS = 4096


class Watched(NamedTuple):
    program: Program
    watch: Watch
    tracked: set[StateRead]


class OtherSizes:
    def __init__(self, forms: Forms) -> None:
        self.forms, self.ranks, self.program = forms, forms.ranks, forms.ranks.program
        self.names = _named_dimensions(self.program)
        self.served: list[Program] = []  # Those that the code was found to be right for.
        self.ways: Sizes = {}
        self.traced: Sizes = {}
        for name in ENDS:
            cuts = set(self._cuts(name))
            if len(cuts) == 1 and _is_regular(*(cut := cuts.pop())):
                self.ways[name] = ways(cut[1])
                self.traced[name] = cut[0] // self.ways[name]
        self._watch_options = {"hashable": False, "follows_len": False}

    def _cuts(self, name: str) -> Iterator[tuple[int, Split]]:
        for value, names in self.names.items():
            splits = self.ranks.sources[value].local.layout.dims
            dims = zip(names, value.type.shape, splits, strict=True)
            yield from ((size, split) for each, size, split in dims if each == name)

    def _trace(self, example: Any = None, callee: Any = None, **options: Any) -> Program | None:
        """Of the model in the modes that it was traced in, whatever they are now."""
        root = self.program.root
        callee = root.callee if callee is None else callee
        if callee is root.callee and isinstance(callee, torch.nn.Module):
            switched = [x for x in self.forms.outline.frames if x.callee.training != x.training]
            callee = copy_modules(callee, switched)[id(callee)] if switched else callee
        args, kwargs = example or self.program.example
        try:
            return record(callee, args, kwargs, device_type=self.program.device_type, **options)
        except ExploreError:
            return None

    def with_state_tracked(self, reads: Sequence[StateRead]) -> Watched | None:
        """The traced call once more. None if the model now makes other calls."""
        for hashable in (False, True):
            watch = Watch(hashable=hashable)
            with watch.tracking(reads) as tracked:
                again = self._trace(make_tracer=watch.tracer)
            self._watch_options = {"hashable": hashable, "follows_len": watch.called_len}
            if again is not None:
                is_same = _calls_of(again) == _calls_of(self.program)
                return Watched(again, watch, tracked) if is_same else None
        return None

    def is_repeatable(self) -> bool:
        one, other = self._trace(), self._trace()
        return one is None or other is None or _calls_of(one) == _calls_of(other)

    def sample(self, sizes: Sizes) -> list[Decision] | None:
        """What Python decides by sizes when a rank has these. None if the code is wrong there."""
        whole = {name: size * self.ways[name] for name, size in sizes.items()}
        calls = self.program.calls
        reads_values = any(not call.results or call.op.shapes_depend_on_data for call in calls)

        def sized(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            dims = zip(self.names[value], tensor.shape, strict=True)
            tensor = tensor if reads_values else tensor.detach().to("meta")
            tensor = tensor.requires_grad_(value.type.requires_grad)
            return resized(tensor, [whole.get(name or "", size) for name, size in dims])

        watch = Watch(**self._watch_options)
        program = self._trace(with_example(self.program, sized), make_tracer=watch.tracer)
        return watch.log.decisions if self._serves(program, watch) else None

    def other_mode_holds(self) -> bool:
        root = self.forms.outline.root
        if root.module is None:
            return True
        copy = copy_modules(root.module)[id(root.module)]
        if any(region.training != root.region.training for region in self.forms.outline.frames):
            return False
        copy.train(not root.region.training)
        return self._serves(self._trace(callee=copy), Watch(**self._watch_options))

    def _serves(self, program: Program | None, watch: Watch) -> bool:
        if program is None or not self._changes_no_more(program):
            return False
        plan = self.ranks.plan.replace(model=None)
        tries: list[Callable[[Program], RankProgram]] = [
            functools.partial(carried_over, self.ranks),
            lambda again: partition(again, plan),
        ]
        unsharded = len(watch.log.decisions)
        for inferred in tries[bool(self.ranks.pipeline) :]:
            del watch.log.decisions[unsharded:]
            with contextlib.suppress(ExploreError, Rejected):
                other = Forms(inferred(program), self.forms.namespace)
                is_alike = _arrangement(other) == _arrangement(self.forms)
                if is_alike and self._code_serves(other, watch):
                    self.served.append(program)
                    return True
        return False

    def _changes_no_more(self, program: Program) -> bool:
        """Whether it draws or changes no Python state but what the traced call did."""
        changed = {(x.module, x.path) for x in program.state.reads if x.changed}
        return not program.state.draws and changed <= set(self.program.state.writes)

    def _code_serves(self, other: Forms, watch: Watch) -> bool:
        """Raises `Rejected` where a forward does not trace back."""
        forms = self.forms
        ours, theirs = list(forms.outline), list(other.outline)
        if [f.region.name for f in ours] != [f.region.name for f in theirs]:
            return False
        if is_random(other.ranks) and not is_random(self.ranks):
            return False
        twins = dict(zip(ours, theirs, strict=True))
        checked = set()
        for frame, first in forms.in_use():
            twin = twins[frame]
            if frame.parent and other.why_inlined(twin):
                return False
            if (first, other.key(twin)) not in checked:
                checked.add((first, other.key(twin)))
                if not self._forward_serves(first, other, twin, watch):
                    return False
        return True

    def _forward_serves(
        self, frame: ModuleCall, other: Forms, twin: ModuleCall, watch: Watch
    ) -> bool:
        if (ruling := self.forms.rulings.get(frame.region.name)) and ruling.has_body:
            return other.rewrite(twin).text == self.forms.rewrite(frame).text
        verdict = self.forms.verdict(frame)
        if verdict.form is Form.PRINTED:
            return _code(other.printed(twin)) == _code(self.forms.printed(frame))
        if verdict.make is None or other.why_only_printed(twin):
            return False
        if not set(twin.region.named_devices) <= set(frame.region.named_devices):
            return False
        is_same_code = twin.region.training == frame.region.training and not twin.region.reads_size
        if not (is_same_code and _steps_of(twin) == _steps_of(frame)):
            check(twin, verdict.make, make_tracer=watch.tracer)
        return True


def _steps_of(frame: ModuleCall) -> list[Any]:
    """All of a frame but its tensors' sizes. Code that reads none cannot tell such frames apart."""

    def described(item: Any) -> Any:
        if isinstance(item, Compute):
            given = flat((item.local.args, list(item.local.kwargs.values())))
            layouts = [x.layout for x in (*item.operands, *item.results)]
            return item.local.fn, [x for x in given if not isinstance(x, Operand)], layouts
        if isinstance(item, Reshard):
            return reshard_text(item), item.source.layout, item.target.layout
        passed = leaves((item.region.args, item.region.kwargs, item.region.result))
        return [(path, x) for path, x in passed if not isinstance(x, Value)]

    return [*map(described, (frame, *frame.items))]


def _calls_of(program: Program) -> list[Any]:
    """Equal for two traces that did the same."""
    small = [x.data for x in program.constants.values() if x.type.numel <= _MOST_COMPARED_ELEMENTS]
    ops = dict.fromkeys(call.op for call in program.calls)  # Repeated layers share them.
    texts = {op: repr((op.name, op.args, op.kwargs)) for op in ops}
    numbers = [repr(data.tolist()) for data in small if data is not None and not data.is_meta]
    return [*(texts[call.op] for call in program.calls), *numbers]


def _named_dimensions(program: Program) -> dict[Value, tuple[str | None, ...]]:
    """Where the graph does not show them, the usual places are tried: the probes tell."""
    names = {value: list(named) for value, named in input_names(program).items()}
    for dim, name in enumerate(ENDS):
        if not any(name in named for named in names.values()):
            free = [v for v, named in names.items() if len(named) > dim + 1 and not named[dim]]
            for value in free:
                if value.type.shape[dim] == free[0].type.shape[dim]:
                    names[value][dim] = name
    return {value: tuple(named) for value, named in names.items()}


def _is_regular(size: int, split: Split) -> bool:
    return size > 0 and axes_of(split) == split and is_even(size, split)


def _code(rewrite: Rewrite) -> str:
    """Without a pipeline's first function, whose sizes only a direct call uses, and checks."""
    return rewrite.text.split("\ndef stage_0(")[-1]


def _arrangement(forms: Forms) -> list[Any]:
    """What `parallelize` and its caller do outside the forwards."""
    ranks, storage = forms.ranks, StorageLines(forms.outline)
    ends = [ranks.sources[value].local for value in ranks.program.inputs.values()]
    layouts = [(local.layout, local.grad) for local in (*ends, *ranks.outputs)]
    return [layouts, list(storage.cutting()), storage.reductions()]
