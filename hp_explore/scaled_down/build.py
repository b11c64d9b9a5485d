"""A scaled-down twin of a model that is too large to run: the same calls on smaller tensors."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hp_explore.capture.example_inputs import resized, with_example
from hp_explore.capture.record import record
from hp_explore.errors import TraceError
from hp_explore.graph.process_state import GENERATOR_LOCK
from hp_explore.graph.program import Program, Value
from hp_explore.inference.analysis.dimension_names import dimension_names
from hp_explore.inference.analysis.input_dims import input_names, input_sizes
from hp_explore.layout.split import ways
from hp_explore.plan import Plan
from hp_explore.scaled_down.drop_layers import leave_out, spare_layers
from hp_explore.scaled_down.init_weights import (
    HALVES,
    change_tensors,
    random_input,
    random_weight,
    widened,
)
from hp_explore.scaled_down.map_plan import carry, pinned_tensors, treatments
from hp_explore.scaled_down.resize import trace_at_size
from hp_explore.scaled_down.shrink_widths import (
    SMALLEST_CHANGED,
    Scale,
    congruent,
    copied,
    narrowest_width,
    rebuilt,
)
from hp_explore.scaled_down.verify import CASTS, other_paths

MOST_ELEMENTS = 200_000_000  # In the weights and inputs of a twin.
_NARROWEST = 4
_SHORTEST = {"batch": 2, "sequence": 8}  # A size of 1 would change which tensors are contiguous.


@dataclass(frozen=True)
class ScaledDown:
    """Modules, parameters and values have the original's names."""

    program: Program
    plan: Plan
    note: str  # A sentence that says how it differs.


@dataclass(frozen=True)
class _Draft:
    program: Program  # With its weights on meta.
    left_out: set[str]
    is_even: bool
    is_widened: bool
    unlike: list[str]  # Modules that take another path than on the traced inputs.


def scale_down(program: Program, plan: Plan, *, seed: int = 0) -> ScaledDown:
    """The smallest twin that makes the original's calls, with random weights."""
    with GENERATOR_LOCK, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        draft = _Drafter(program, plan).best()
        callee = draft.program.root.callee
        if isinstance(callee, nn.Module):
            change_tensors(callee, random_weight)
        named = dimension_names(draft.program)
        words = [v.type.shape[0] for v, names in named.items() if names[0] == "vocabulary"]
        example = with_example(draft.program, lambda _, t: random_input(t, min(words, default=2)))
        twin = record(callee, *example)
    carried, _ = carry(plan, program, twin, draft.left_out)
    return ScaledDown(twin, carried, _note(program, twin, draft))


class _Drafter:
    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.plan, self.model = program, plan, program.root.callee
        self.names = input_names(program)
        self.is_module = isinstance(self.model, nn.Module)
        self.spare = spare_layers(program, treatments(program, plan)) if self.is_module else {}
        self.ranks = plan.mesh.size // (
            plan.mesh.axis(plan.pipeline.axis).size if plan.pipeline else 1
        )
        batch_ways = math.lcm(
            *(
                ways(split)
                for pin in pinned_tensors(program, plan)
                for split, name in zip(pin.layout.dims, self.names.get(pin.value, ()), strict=False)
                if name == "batch"
            )
        )
        self.multiples = {
            "batch": batch_ways * (plan.pipeline.microbatches if plan.pipeline else 1),
            "sequence": max(self.ranks // batch_ways, 1),
        }

    def best(self) -> _Draft:
        """The first draft in which even splits stay even, or else the first of all."""
        first, reasons = None, []
        for widen, spare in self._liberties():
            for build, scale in self._attempts():
                try:
                    draft = self._draft(build, scale, spare, widen)
                except Exception as error:  # The model's own code may reject any guessed size.
                    reasons.append(str(error) or type(error).__name__)
                    continue
                if draft and draft.is_even:
                    return draft
                first = first or draft
            if first:
                return first
        raise TraceError(
            f"{self.program.name} has no scaled-down twin: {reasons[0]:.400} "
            "Build it with smaller sizes yourself, and run the plan on that."
        )

    def _liberties(self) -> Iterator[tuple[bool, dict[str, Any]]]:
        """Whether to compute in float32, and which layers to leave out; the boldest first."""
        makers = (
            pin.value.producer
            for pin in pinned_tensors(self.program, self.plan)
            if pin.section == "values"
        )
        may_widen = (
            (self.is_module or not self.program.params)
            and any(value.type.dtype in HALVES for value in self.program.sources)
            and not any(call.op.name in CASTS for call in makers if call)  # They would vanish.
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

    def _draft(self, build: Any, scale: Scale, spare: dict[str, Any], widen: bool) -> _Draft | None:
        model = build(self.model, scale)
        if model is None:
            return None
        if spare:
            leave_out(model, spare)
        if widen and self.is_module:
            change_tensors(model, lambda name, tensor: widened(tensor))
        twin = record(model, *with_example(self.program, self._sizing(model, scale, widen)))
        elements = sum(value.type.numel for value in twin.sources)
        if elements > MOST_ELEMENTS:
            raise TraceError(
                f"it would still have {elements:,} weights and inputs, and the limit is "
                f"{MOST_ELEMENTS:,}."
            )
        unlike = other_paths(twin, self.program, lambda: self._on_short_inputs, spare, widen)
        _, is_even = carry(self.plan, self.program, twin, set(spare))
        return _Draft(twin, set(spare), is_even, widen, unlike)

    def _sizing(
        self, model: Any, scale: Scale, widen: bool
    ) -> Callable[[Value, torch.Tensor], torch.Tensor]:
        """What makes an input of the original into one of the narrowed `model`."""
        weights = dict(model.named_parameters()) if self.is_module else {}
        named = dimension_names(self.program)
        widths: dict[int, int] = {}
        words = []
        for name in weights.keys() & self.program.params.keys():
            value = self.program.params[name]
            widths |= {
                a: b for a, b in zip(value.type.shape, weights[name].shape, strict=True) if a != b
            }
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


def _note(program: Program, twin: Program, draft: _Draft) -> str:
    def weights(of: Program) -> int:
        return sum(value.type.numel for value in of.params.values())

    changes = []
    if weights(twin) != weights(program):
        changes.append(f"{weights(twin):,} random parameters for {weights(program):,}")
    if draft.is_widened:
        changes.append("float32 for 16-bit floats")
    if draft.left_out:
        changes.append(f"{len(draft.left_out)} of the repeated layers left out")
    changes += [
        f"{name} of shape {list(small.type.shape)} for {list(large.type.shape)}"
        for (name, large), small in zip(program.inputs.items(), twin.inputs.values(), strict=True)
        if small.type.shape != large.type.shape
    ][:3]
    note = (
        f"{program.name} is too large to run, so the plan was checked on a scaled-down twin"
        f"{': ' if changes else ''}{', '.join(changes)}."
    )
    if not draft.is_even:
        note += " Some splits that are even at full size are uneven in it."
    if draft.unlike:
        more = " and others" if len(draft.unlike) > 1 else ""
        note += (
            f" On inputs of the full size, other calls are made in "
            f"{draft.unlike[0] or program.name}{more}. Those were not checked."
        )
    return note
