"""Which other sizes, and whether the other mode, the chosen code is right for.

The model is traced and inferred again, small and large, and the same code must do those programs'
steps. A branch on a size shows at one of the two ends, and a size written into the code at both.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hp_explore.codegen.carrying_over import carried_over
from hp_explore.codegen.forms import Forms
from hp_explore.codegen.frames import Frame
from hp_explore.codegen.listing import PRINTED, Rewrite
from hp_explore.codegen.rehearsal import Unproved, copy_of
from hp_explore.codegen.set_up import Leeway, is_random
from hp_explore.codegen.storage import Storage
from hp_explore.codegen.trace_back import check
from hp_explore.errors import ExploreError
from hp_explore.graph import trace
from hp_explore.graph.capture import is_operator
from hp_explore.graph.program import Program, Value
from hp_explore.graph.resize import input_names, resized, with_example
from hp_explore.inference import partition
from hp_explore.inference.steps import RankProgram
from hp_explore.layout.split import Split, axes_of, is_even, ways

# On a rank: the least size tried, and the largest unless eight times the traced one is more.
_ENDS = {"batch": (1, 256), "sequence": (2, 8192)}

Sizes = dict[str, int]


def leeway_of(forms: Forms) -> Leeway:
    if is_operator(forms.ranks.program.root.callee):
        return Leeway()
    probes = _Probes(forms)
    sizes = probes.ranges()
    names = {
        value: {dim: name for dim, name in enumerate(named) if name in sizes}
        for value, named in probes.names.items()
    }
    return Leeway(names, sizes, any_mode=probes.other_mode_holds())  # type: ignore[arg-type]


class _Probes:
    def __init__(self, forms: Forms) -> None:
        self.forms, self.ranks, self.program = forms, forms.ranks, forms.ranks.program
        self.names = _named_dimensions(self.program)
        self.ways: Sizes = {}
        self.traced: Sizes = {}
        for name in _ENDS:
            cuts = set(self._cuts(name))
            if len(cuts) == 1 and _is_regular(*(cut := cuts.pop())):
                self.ways[name] = ways(cut[1])
                self.traced[name] = cut[0] // self.ways[name]
        self._holds = functools.cache(self._holds_at)

    def _cuts(self, name: str) -> Iterator[tuple[int, Split]]:
        for value, names in self.names.items():
            dims = zip(
                names, value.type.shape, self.ranks.sources[value].local.layout.dims, strict=True
            )
            yield from ((size, split) for each, size, split in dims if each == name)

    def holds(self, sizes: Sizes) -> bool:
        return self._holds(tuple(sorted((self.traced | sizes).items())))

    def ranges(self) -> dict[str, range]:
        """Both sizes at once where that holds, as it mostly does; else each on its own."""
        whole = {name: self._widest(name, 1) for name in self.traced}
        if self._corners_hold(whole):
            return whole
        found = {name: each for name in self.traced if len(each := self._range(name)) > 1}
        return found if self._corners_hold(found) else dict([*found.items()][:1])

    def _corners_hold(self, ranges: dict[str, range]) -> bool:
        return all(self.holds({name: r[end] for name, r in ranges.items()}) for end in (0, -1))

    def _widest(self, name: str, step: int) -> range:
        least, most = _ENDS[name]
        most = max(most, 8 * self.traced[name]) // step * step
        # The top is an odd number of steps, which shows code that needs a multiple of something.
        top = most if most // step % 2 else most + step
        return range(min(-(-least // step) * step, self.traced[name]), top + 1, step)

    def _range(self, name: str) -> range:
        size = self.traced[name]
        steps = dict.fromkeys((1, math.gcd(size, self.ranks.mesh.size), size))
        step = next((n for n in steps if self.holds({name: size + n})), None)
        if step is None:
            return range(size, size + 1)
        widest = self._widest(name, step)
        low = widest[0]
        while low < size and not self.holds({name: low}):
            low = min(2 * low, size)
        # Limits in models, such as a table of positions, are mostly powers of two.
        tops = [step << n for n in range(64) if size + step < step << n < widest[-1] - step]
        tops = [size + step, *tops, widest[-1]]
        if not self.holds({name: tops[-1]}):
            del tops[bisect.bisect(tops, False, 1, key=lambda top: not self.holds({name: top})) :]
        return range(low, tops[-1] + 1, step)

    def _holds_at(self, sizes: tuple[tuple[str, int], ...]) -> bool:
        if dict(sizes) == self.traced:
            return True
        whole = {name: size * self.ways[name] for name, size in sizes}
        calls = self.program.calls
        reads_values = any(not call.results or call.op.shapes_depend_on_data for call in calls)

        def sized(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            dims = zip(self.names[value], tensor.shape, strict=True)
            tensor = tensor if reads_values else tensor.detach().to("meta")
            tensor = tensor.requires_grad_(value.type.requires_grad)
            return resized(tensor, [whole.get(name or "", size) for name, size in dims])

        callee = self.program.root.callee
        return self._serves(lambda: trace(callee, *with_example(self.program, sized)))

    def other_mode_holds(self) -> bool:
        root = self.forms.outline.root
        if root.module is None:
            return True
        copy = copy_of(root.module, lambda tensor: tensor)[id(root.module)]
        if any(region.training != root.region.training for region in self.forms.outline.frames):
            return False
        copy.train(not root.region.training)
        return self._serves(lambda: trace(copy, *self.program.example))

    def _serves(self, traced_again: Callable[[], Program]) -> bool:
        try:
            program = traced_again()
        except ExploreError:
            return False
        plan = self.ranks.plan.replace(model=None)
        tries: list[Callable[[Program], RankProgram]] = [
            functools.partial(carried_over, self.ranks),
            lambda again: partition(again, plan),
        ]
        for inferred in tries[bool(self.ranks.pipeline) :]:
            with contextlib.suppress(ExploreError, Unproved):
                other = Forms(inferred(program), self.forms.namespace)
                if _arrangement(other) == _arrangement(self.forms) and self._code_serves(other):
                    return True
        return False

    def _code_serves(self, other: Forms) -> bool:
        """Raises `Unproved` where a forward does not trace back."""
        forms = self.forms
        ours, theirs = (list(each.outline.frames.values()) for each in (forms, other))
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
                if not self._forward_serves(first, other, twin):
                    return False
        return True

    def _forward_serves(self, frame: Frame, other: Forms, twin: Frame) -> bool:
        if (ruling := self.forms.rulings.get(frame.region.name)) and ruling.has_body:
            return other.rewrite(twin).text == self.forms.rewrite(frame).text
        verdict = self.forms.verdict(frame)
        if verdict.form == PRINTED:
            return _code(other.printed(twin)) == _code(self.forms.printed(frame))
        if verdict.make is None or other.why_only_printed(twin):
            return False
        check(other.outline, twin, verdict.make)
        return True


def _named_dimensions(program: Program) -> dict[Value, tuple[str | None, ...]]:
    """Where the graph does not show them, the usual places are tried: the probes tell."""
    names = {value: list(named) for value, named in input_names(program).items()}
    for dim, name in enumerate(_ENDS):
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
    ranks: RankProgram = forms.ranks
    storage = Storage(forms.outline)
    ends = [ranks.sources[value].local for value in ranks.program.inputs.values()]
    layouts = [(local.layout, local.grad) for local in (*ends, *ranks.outputs)]
    return [layouts, list(storage.cutting()), storage.reductions()]
