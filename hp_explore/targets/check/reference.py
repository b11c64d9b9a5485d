"""The unsharded answer: the user's own function or module, which is left unchanged."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hp_explore.capture.calls.sources import Sources
from hp_explore.capture.calls.trial_call import copy_with_strides
from hp_explore.capture.patches import plain_control_flow
from hp_explore.capture.state.snapshot import Snapshot
from hp_explore.errors import TraceError
from hp_explore.graph.autocast_state import autocasting
from hp_explore.graph.program import Program, Value
from hp_explore.graph.pytree import substitute, tensors_in, with_tensors
from hp_explore.graph.replay import run_call
from hp_explore.graph.torch_private import own_tensors
from hp_explore.graph.walk import freeing, reads, regions_in
from hp_explore.targets.common import rounding
from hp_explore.targets.common.gpu import is_device_error
from hp_explore.targets.common.rng_replay import RngReplayer, is_random, seeded
from hp_explore.targets.common.shards import roots_and_seeds
from hp_explore.targets.common.uninitialised import unset_elements
from hp_explore.targets.job import Draw

# ("output", index), ("update", source) or ("gradient", source).
TensorKey = tuple[str, int | Value]
Tensors = dict[Value, torch.Tensor]


@dataclass
class Answer:
    tensors: dict[TensorKey, torch.Tensor]
    not_replayed: str = ""  # Why it did not draw the random numbers that the ranks drew.
    adopted: set[str] = field(default_factory=set)  # As in `RngReplayer`.
    unset: dict[TensorKey, torch.Tensor] = field(
        default_factory=dict
    )  # Masks of uninitialised memory.


@dataclass
class Reference:
    """The unsharded call on `tensors`. `cotangents` has a gradient or None for each output."""

    program: Program
    tensors: Mapping[Value, torch.Tensor]
    cotangents: Sequence[torch.Tensor | None] | None
    device: torch.device
    fits_in_float64: bool = False  # Whether there is memory for a repeat in float64.
    in_float64: bool = False
    _without_draws: Answer | None = field(default=None, init=False)

    def answer(self, draws: Sequence[Draw]) -> Answer:
        if not draws and self._without_draws:
            return self._without_draws
        answer = self._answer(draws)
        answer.unset = unset_elements(
            self.program, answer.tensors, lambda: self._answer(draws).tensors
        )
        if not is_random(self.program):
            self._without_draws = answer
        return answer

    def recorded(
        self, *, device: torch.device | None = None, in_float64: bool = False, shrink: float = 0.0
    ) -> "Reference":
        """The recorded calls, which unlike the user's function run on any device, in any dtype."""
        device, in_float64 = device or self.device, in_float64 or self.in_float64

        def changed(tensor: torch.Tensor) -> torch.Tensor:
            tensor = rounding.shrunk(tensor.detach().to(device), shrink)
            return rounding.cast_floats(tensor) if in_float64 else tensor

        tensors = {value: changed(tensor) for value, tensor in self.tensors.items()}
        cotangents = self.cotangents and [c if c is None else changed(c) for c in self.cotangents]
        fits = self.fits_in_float64 and not in_float64
        return _Recorded(self.program, tensors, cotangents, device, fits, in_float64)

    def _answer(self, draws: Sequence[Draw]) -> Answer:
        with self._computing(draws) as replayer, self._forward() as (leaves, outputs, written):
            tensors: dict[TensorKey, torch.Tensor] = {
                **{("output", index): output for index, output in enumerate(outputs)},
                **{("update", value): tensor for value, tensor in written.items()},
                **{("gradient", v): grad for v, grad in self._gradients(outputs, leaves).items()},
            }
        # A model on Apple's GPU answers there, where nothing can be float64.
        tensors = {key: (t.cpu() if t.is_mps else t).detach() for key, t in tensors.items()}
        return Answer(tensors, replayer.not_replayed, replayer.adopted)

    @contextlib.contextmanager
    def _forward(self) -> Iterator[tuple[Tensors, list[torch.Tensor], Tensors]]:
        """The leaves, the outputs, and the last version of each source that was written to."""
        with _restoring(self.program) as modules:
            leaves, held = self._copies()
            outputs = self._call(held)
            yield leaves, outputs, _written(self.program, held, modules)

    def intermediates(self, draws: Sequence[Draw], backward: bool) -> dict[Value, torch.Tensor]:
        """Every value outside loops and branches, from the recorded calls; `.grad` is kept."""
        known = {value: _leaf(value, t.to(self.device)) for value, t in self.tensors.items()}
        with self._computing(draws) as replayer, torch.set_grad_enabled(backward):
            for call in self.program.calls:
                if self.in_float64 and not call.results:
                    continue
                inner = dict(known) if call.bodies else known
                run_call(call, inner, self.device)
                # A result may be its operand itself; the view gives it a gradient of its own.
                known.update({value: inner[value].view_as(inner[value]) for value in call.results})
                if replayer.failure:  # From here on, the values are not those of the ranks.
                    return {v: tensor for v, tensor in known.items() if v not in call.results}
            if backward:
                for tensor in known.values():
                    if tensor.requires_grad:
                        tensor.retain_grad()
                outputs = [known[value] for value in self.program.outputs.values()]
                torch.autograd.backward(*self._seeds(outputs))
        return known

    @contextlib.contextmanager
    def _computing(self, draws: Sequence[Draw]) -> Iterator[RngReplayer]:
        replayer = RngReplayer(draws, self.device)
        with (
            seeded(self.device, 0),
            rounding.computing_in_float64(self.in_float64),
            replayer.watching() if is_random(self.program) else contextlib.nullcontext(),
        ):
            yield replayer

    def _copies(self) -> tuple[dict[Value, torch.Tensor], dict[Value, torch.Tensor]]:
        """For each source, what the gradient is taken of, and what the function gets."""
        leaves, held = {}, {}
        for value, tensor in self.tensors.items():
            is_written = value in self.program.updates
            is_as_traced = tensor is value.data and tensor.requires_grad == value.type.requires_grad
            if value.kind in ("param", "constant") and is_as_traced and not is_written:
                # Weights are only read, and `autograd.grad` leaves their `.grad` alone.
                leaves[value] = held[value] = tensor if tensor.is_leaf else _leaf(value, tensor)
            else:
                leaves[value] = leaf = _leaf(value, copy_with_strides(tensor.detach()))
                with torch.enable_grad():
                    held[value] = leaf.clone() if is_written and leaf.requires_grad else leaf
        return leaves, held

    def _call(self, held: Mapping[Value, torch.Tensor]) -> list[torch.Tensor]:
        program = self.program
        args, kwargs = with_tensors(program.example, map(held.get, program.inputs.values()))
        swaps = {
            id(value.data): tensor
            for value, tensor in held.items()
            if value.kind != "input" and tensor is not value.data
        }
        # Some modules take another path without gradients, and they were traced with them.
        swapped = _Swapped(swaps) if swaps else contextlib.nullcontext()
        has_control_flow = any(call.bodies for call in program.calls)
        plain = plain_control_flow() if has_control_flow else contextlib.nullcontext()
        autocast = autocasting(program.device_type, program.autocast)
        with torch.enable_grad(), plain, swapped, autocast:
            try:
                result = program.root.callee(*args, **kwargs)
            except Exception as error:
                if is_device_error(error):
                    raise
                raise TraceError(
                    f"The unsharded {program.name} fails on these inputs, so there is nothing to "
                    f"compare with. {type(error).__name__}: {error}"
                ) from error
        outputs = [swaps.get(id(tensor), tensor) for tensor in tensors_in(result)]
        shapes = [tuple(output.shape) for output in outputs]
        traced = [value.type.shape for value in program.outputs.values()]
        if shapes != traced:
            raise TraceError(
                f"{program.name} now gives tensors of shapes {shapes!s:.200}, and gave "
                f"{traced!s:.200} when it was traced. Trace it again with these inputs."
            )
        return outputs

    def _seeds(self, outputs: Sequence[torch.Tensor]) -> tuple[list[Any], list[Any]]:
        return roots_and_seeds(zip(outputs, self.cotangents or (), strict=True))

    def _gradients(
        self, outputs: Sequence[torch.Tensor], leaves: Mapping[Value, torch.Tensor]
    ) -> dict[Value, torch.Tensor]:
        wanted = {value: leaf for value, leaf in leaves.items() if value.type.requires_grad}
        if self.cotangents is None or not wanted:
            return {}
        roots, seeds = self._seeds(outputs)
        try:
            found = torch.autograd.grad(roots, list(wanted.values()), seeds, allow_unused=True)
        except RuntimeError as error:
            if is_device_error(error):
                raise
            raise TraceError(
                f"torch cannot differentiate the unsharded {self.program.name}: {error} "
                "Run it with backward=False."
            ) from error
        return {
            value: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
            for (value, leaf), gradient in zip(wanted.items(), found, strict=True)
        }


class _Recorded(Reference):
    @contextlib.contextmanager
    def _forward(self) -> Iterator[tuple[Tensors, list[torch.Tensor], Tensors]]:
        program = self.program
        leaves = {value: _leaf(value, tensor) for value, tensor in self.tensors.items()}
        # Guards are left out: Python would read slightly different numbers.
        calls, known = [call for call in program.calls if call.results], dict(leaves)
        kept = {*program.outputs.values(), *program.updates.values()}
        for call in freeing(calls, reads, known, kept):
            try:
                with torch.set_grad_enabled(self.cotangents is not None):
                    run_call(call, known, self.device)
            except Exception as error:
                if is_device_error(error):
                    raise
                raise TraceError(f"The recorded {call.op.name} fails: {error}") from error
        outputs = [known[value] for value in program.outputs.values()]
        yield leaves, outputs, {value: known[last] for value, last in program.updates.items()}


def _leaf(value: Value, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(value.type.requires_grad)


class _Swapped(TorchFunctionMode):
    """Gives operators a copy in place of some of the user's tensors, wherever those are kept."""

    def __init__(self, swaps: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.swaps = swaps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = substitute((args, kwargs or {}), lambda leaf: self.swaps.get(id(leaf), leaf))
        return func(*args, **kwargs)


@contextlib.contextmanager
def _restoring(program: Program) -> Iterator[Mapping[str, nn.Module]]:
    """Undo what the call assigns to modules, closures and arguments. Yields the modules by name."""
    snapshot = Snapshot()
    sources = Sources(snapshot)
    sources.discover(program.root.callee)
    args, kwargs = program.example
    for name, argument in (*enumerate(args), *kwargs.items()):
        sources.look_into(str(name), argument)
    for region in regions_in(program.root):
        if isinstance(region.callee, nn.Module):
            sources.module_name(region.callee)
    try:
        yield sources.modules
    finally:
        snapshot.restore()


def _written(
    program: Program, held: Mapping[Value, torch.Tensor], modules: Mapping[str, nn.Module]
) -> dict[Value, torch.Tensor]:
    """The last version of each source that was written to, or replaced in its module."""
    written = {}
    for value in program.updates:
        path, _, key = value.name.rpartition(".")
        is_buffer = value.kind == "buffer" and path in modules
        now = own_tensors(modules[path])[1].get(key) if is_buffer else None
        written[value] = held[value] if now is None or now is value.data else now
    return written
