"""Building a scaled-down model, which makes the same calls as the original on smaller tensors."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hp_explore.capture.example_inputs import resized, with_example
from hp_explore.capture.record import record_like
from hp_explore.errors import TraceError
from hp_explore.graph.process_state import GENERATOR_LOCK
from hp_explore.graph.program import Program, Value
from hp_explore.graph.wording import module_words
from hp_explore.inference.analysis.dimension_names import dimension_names
from hp_explore.inference.analysis.input_dims import input_names, input_sizes
from hp_explore.layout.split import ways
from hp_explore.plan import Plan
from hp_explore.scaled_down import init_weights
from hp_explore.scaled_down.drop_layers import leave_out, spare_layers
from hp_explore.scaled_down.init_weights import HALVES, change_tensors, widened
from hp_explore.scaled_down.map_plan import map_plan, pinned_tensors, treatments
from hp_explore.scaled_down.resize import trace_at_size
from hp_explore.scaled_down.shrink_widths import (
    SMALLEST_CHANGED,
    Scale,
    congruent,
    copied,
    narrowest_width,
    rebuilt,
)
from hp_explore.scaled_down.verify import VANISHING_CASTS, other_paths

MOST_ELEMENTS = 200_000_000  # In the weights and inputs together.
_NARROWEST = 4
_SHORTEST = {"batch": 2, "sequence": 8}  # A size of 1 would change which tensors are contiguous.


@dataclass(frozen=True)
class ScaledDown:
    """A scaled-down model and its plan. Modules, parameters and values keep their names."""

    program: Program
    plan: Plan
    note: str  # A sentence that says how it differs.


@dataclass(frozen=True)
class _Candidate:
    program: Program  # With its weights on meta.
    left_out: set[str]
    is_even: bool
    is_widened: bool
    unlike: list[str]  # Modules that take another path than on the traced inputs.


def scale_down(program: Program, plan: Plan, *, seed: int = 0) -> ScaledDown:
    """The smallest model that makes the original's calls, with random weights."""
    with GENERATOR_LOCK, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        found = _Builder(program, plan).best()
        callee = found.program.root.callee
        if isinstance(callee, nn.Module):
            change_tensors(callee, init_weights.random_weight)
        named = dimension_names(found.program)
        words = [v.type.shape[0] for v, names in named.items() if names[0] == "vocabulary"]
        bound = min(words, default=2)
        example = with_example(found.program, lambda _, t: init_weights.random_input(t, bound))
        small = record_like(program, callee, *example)
    mapped, _ = map_plan(plan, program, small, found.left_out)
    return ScaledDown(small, mapped, _note(program, small, found))


class _Builder:
    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.plan, self.model = program, plan, program.root.callee
        self.names = input_names(program)
        self.is_module = isinstance(self.model, nn.Module)
        self.spare = spare_layers(program, treatments(program, plan)) if self.is_module else {}
        stages = plan.mesh.axis(plan.pipeline.axis).size if plan.pipeline else 1
        self.ranks = plan.mesh.size // stages
        batch_splits = [
            split
            for pin in pinned_tensors(program, plan)
            for split, name in zip(pin.layout.dims, self.names.get(pin.value, ()), strict=False)
            if name == "batch"
        ]
        batch_ways = math.lcm(*map(ways, batch_splits))
        self.multiples = {
            "batch": batch_ways * plan.microbatches,
            "sequence": max(self.ranks // batch_ways, 1),
        }

    def best(self) -> _Candidate:
        """The first candidate in which even splits stay even, or else the first of all."""
        first, reasons = None, []
        for widen, spare in self._simplifications():
            for build, scale in self._attempts():
                try:
                    found = self._candidate(build, scale, spare, widen)
                except Exception as error:  # The model's own code may reject any guessed size.
                    reasons.append(str(error) or type(error).__name__)
                    continue
                if found and found.is_even:
                    return found
                first = first or found
            if first:
                return first
        raise TraceError(
            f"{self.program.name} cannot be scaled down: {reasons[0]:.400} "
            "Build it with smaller sizes yourself, and run the plan on that."
        )

    def _simplifications(self) -> Iterator[tuple[bool, dict[str, Any]]]:
        """The choices of whether to use float32 and which layers to drop, the boldest first."""
        pins = pinned_tensors(self.program, self.plan)
        makers = (pin.value.producer for pin in pins if pin.section == "values")
        may_widen = (
            (self.is_module or not self.program.params)
            and not (self.plan.precision or self.program.root.has_autocast)
            and any(value.type.dtype in HALVES for value in self.program.sources)
            and not any(
                call.op.name in VANISHING_CASTS for call in makers if call
            )  # They would vanish.
        )
        spares = (self.spare, {}) if self.spare else ({},)
        return ((widen, spare) for spare in spares for widen in dict.fromkeys((may_widen, False)))

    def _attempts(self) -> Iterator[tuple[Callable[[Any, Scale], Any], Scale]]:
        tokens = input_sizes(self.program)[1] or 1
        lengths = (tokens, self._shortened("sequence", tokens))
        if self.program.params:
            width = narrowest_width(self.model) if self.is_module else None
        else:
            sizes = (size for value in self.program.inputs.values() for size in value.type.shape)
            width = min((size for size in sizes if size >= SMALLEST_CHANGED), default=None)
        most = ((width or _NARROWEST) // _NARROWEST).bit_length()
        for build in (rebuilt, copied) if self.is_module else (lambda model, _: model,):
            for power in reversed(range(most)):
                yield build, Scale(2**power, self.ranks, lengths)

    def _shortened(self, name: str, size: int) -> int:
        return congruent(size, self.multiples[name], _SHORTEST[name])

    @functools.cached_property
    def _on_short_inputs(self) -> Program:
        sizes = zip(_SHORTEST, input_sizes(self.program), strict=True)
        batch, tokens = (size and self._shortened(name, size) for name, size in sizes)
        return trace_at_size(self.program, batch=batch, tokens=tokens)

    def _candidate(
        self, build: Any, scale: Scale, spare: dict[str, Any], widen: bool
    ) -> _Candidate | None:
        model = build(self.model, scale)
        if model is None:
            return None
        if spare:
            leave_out(model, spare)
        if widen and self.is_module:
            change_tensors(model, lambda name, tensor: widened(tensor))
        example = with_example(self.program, self._sizing(model, scale, widen))
        small = record_like(self.program, model, *example)
        elements = sum(value.type.numel for value in small.sources)
        if elements > MOST_ELEMENTS:
            raise TraceError(
                f"it would still have {elements:,} weights and inputs, and the limit is "
                f"{MOST_ELEMENTS:,}."
            )
        unlike = other_paths(small, self.program, lambda: self._on_short_inputs, spare, widen)
        _, is_even = map_plan(self.plan, self.program, small, set(spare))
        return _Candidate(small, set(spare), is_even, widen, unlike)

    def _sizing(
        self, model: Any, scale: Scale, widen: bool
    ) -> Callable[[Value, torch.Tensor], torch.Tensor]:
        """A function that resizes an input of the original for the narrowed `model`."""
        weights = dict(model.named_parameters()) if self.is_module else {}
        named = dimension_names(self.program)
        widths: dict[int, int] = {}
        words = []
        for name in weights.keys() & self.program.params.keys():
            value = self.program.params[name]
            sizes = zip(value.type.shape, weights[name].shape, strict=True)
            widths |= {old: new for old, new in sizes if old != new}
            if "vocabulary" in named.get(value, ()):
                words.append(len(weights[name]))
        bound = min(words or widths.values(), default=None)

        def size_of(name: str | None, size: int) -> int:
            if name in _SHORTEST:
                return self._shortened(name, size)
            return widths.get(size, size) if self.program.params else scale.width(size)

        def sized(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            tensor = resized(tensor, list(map(size_of, self.names[value], tensor.shape)))
            if bound and tensor.dtype in (torch.int32, torch.int64):  # Tokens and labels.
                tensor = tensor.where(tensor < 0, tensor % bound)
            tensor = widened(tensor) if widen else tensor
            return tensor if tensor.is_meta else tensor.cpu()

        return sized


def _note(program: Program, small: Program, found: _Candidate) -> str:
    def weights(of: Program) -> int:
        return sum(value.type.numel for value in of.params.values())

    changes = []
    if weights(small) != weights(program):
        changes.append(f"{weights(small):,} random parameters instead of {weights(program):,}")
    if found.is_widened:
        changes.append("float32 instead of 16-bit floats")
    if found.left_out:
        changes.append(f"{len(found.left_out)} of the repeated layers left out")
    changes += [
        f"{name} of shape {list(new.type.shape)} instead of {list(old.type.shape)}"
        for (name, old), new in zip(program.inputs.items(), small.inputs.values(), strict=True)
        if new.type.shape != old.type.shape
    ][:3]
    note = (  # Release 1's manual looks for "scaled-down twin" in this note.
        f"{program.name} is too large to run, so the plan was checked on a scaled-down twin of it"
        f"{': ' if changes else ''}{', '.join(changes)}."
    )
    if not found.is_even:
        note += " Some splits that are even at full size are uneven in it."
    if found.unlike:
        where = module_words(found.unlike[0]) + (" and others" if found.unlike[1:] else "")
        note += f" On full-size inputs, other calls are made in {where}. Those were not checked."
    return note
