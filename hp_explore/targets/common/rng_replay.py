"""Random numbers: one stream per shard, recorded so that the unsharded call gets the same."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hp_explore.graph.op_names import is_users_operator
from hp_explore.graph.process_state import GENERATOR_LOCK
from hp_explore.graph.program import Program
from hp_explore.graph.torch_private import DispatchMode, schemas, written_arguments
from hp_explore.graph.walk import calls_in
from hp_explore.layout import Layout
from hp_explore.layout.split import piece_lengths
from hp_explore.targets.common.compare import tolerance_of, typical, widened
from hp_explore.targets.job import Draw
from hp_explore.targets.ranks import Box, boxes, put, take

_CPU = torch.device("cpu")
_NOT_REPLAYED = "the ranks' random numbers could not be given to the unsharded call"


def generator_of(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index or 0]


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Lock and seed torch's own generators, and restore them on exit."""
    with GENERATOR_LOCK, contextlib.ExitStack() as stack:
        for generator in map(generator_of, {_CPU, device}):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


def is_random(program: Program) -> bool:
    return any(call.op.random for call in calls_in(program.root, into_bodies=True))


class _RngMode(DispatchMode):
    """Reports each kernel that advances a generator: what it read, and then what it filled.

    With `seed`, kernels on the CPU get a generator of their own where they take one, so that no
    other thread's draws come between.
    """

    def __init__(self, device: torch.device, seed: int | None = None) -> None:
        super().__init__()
        self._paused = False
        self._generators = [generator_of(each) for each in {_CPU, device}]
        self._own = None
        if seed is not None and device == _CPU:
            self._own = torch.Generator().manual_seed(seed)

    def read(self, tensor: torch.Tensor, name: str) -> None:
        raise NotImplementedError

    def drew(self, tensor: torch.Tensor) -> None:
        raise NotImplementedError

    def drew_unseen(self, name: str) -> None:
        """A user's kernel drew numbers that it does not show."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # A fused attention kernel never shows its dropout mask.
        with sdpa_kernel(SDPBackend.MATH), self:
            yield

    def unseen(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function`, so that its random numbers are neither recorded nor replayed."""

        def call(*args: Any) -> Any:
            self._paused = True
            try:
                return function(*args)
            finally:
                self._paused = False

        return call

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        is_users = func.namespace != "aten"
        if self._paused or not (is_users or torch.Tag.nondeterministic_seeded in func.tags):
            return func(*args, **kwargs)
        if func is torch.ops.aten.native_dropout.default and args[2] is not False:
            return self._dropout(args[0], args[1])
        args = [None if isinstance(arg, torch.Generator) else arg for arg in args]
        if "generator" in kwargs:
            kwargs["generator"] = None
        result, has_drawn = self._call(func, args, kwargs)
        name = func.overloadpacket.__name__
        if has_drawn and is_users:
            self.drew_unseen(name)
        elif has_drawn:
            written = written_arguments(func, args, kwargs)
            for arg in args[name.endswith("_like") :]:
                if isinstance(arg, torch.Tensor) and not any(arg is each for each in written):
                    self.read(arg, name)
            returned = result if isinstance(result, tuple) else (result,)
            for tensor in {id(t): t for t in (*returned, *written)}.values():
                self.drew(tensor)
        return result

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """The kernel's result, and whether it advanced a generator."""
        generators = self._generators
        if self._own and func.namespace == "aten" and _takes_generator(func):
            func, generators = func.overloadpacket, [self._own]
            kwargs = {**kwargs, "generator": self._own}
        before = [generator.get_state() for generator in generators]
        result = func(*args, **kwargs)
        return result, not all(map(torch.equal, before, (g.get_state() for g in generators)))

    def _dropout(self, x: torch.Tensor, p: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The fused dropout in two steps, so that only its mask counts as drawn."""
        kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=self._own)
        self.drew(kept)
        return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


def _takes_generator(func: Any) -> bool:
    """Whether some overload has the same arguments, and a generator by keyword."""
    (own,) = schemas(func)
    if any(each.name == "generator" and not each.kwarg_only for each in own.arguments):
        return False
    wanted = {each.name for each in own.arguments} | {"generator"}
    return any({each.name for each in s.arguments} == wanted for s in schemas(func.overloadpacket))


class RngRecorder(_RngMode):
    def __init__(self, device: torch.device, seed: int | None = None) -> None:
        super().__init__(device, seed)
        self.drawn: list[torch.Tensor] = []

    def read(self, tensor: torch.Tensor, name: str) -> None:
        self.drew(tensor)

    def drew(self, tensor: torch.Tensor) -> None:
        self.drawn.append(tensor.detach().clone())


class RngReplayer(_RngMode):
    """Gives the unsharded call the ranks' random numbers, assembled from their shards."""

    def __init__(self, draws: Sequence[Draw], device: torch.device) -> None:
        super().__init__(device, seed=0)
        self._left = list(reversed(draws))
        self.failure = ""
        self.adopted: set[str] = set()  # Operators whose draws depend on their operands.

    @property
    def not_replayed(self) -> str:
        """Why the call that has ended did not draw what the ranks drew; empty if it did."""
        return self.failure or (_NOT_REPLAYED if self._left else "")

    def read(self, tensor: torch.Tensor, name: str) -> None:
        """The draws that follow are taken as they are, so what decides them has to match."""
        self.adopted.add(name)
        full, pieces = self._next(tensor)
        rtol = tolerance_of(tensor.dtype)
        floor = rtol * typical(full)
        for shard, box in pieces:
            got, want = widened(shard.to(full.device, full.dtype)), widened(take(full, box))
            if not got.allclose(want, rtol, floor, equal_nan=True):
                self.failure = self.failure or f"{name} draws from other values on the ranks"

    def drew(self, tensor: torch.Tensor) -> None:
        full, pieces = self._next(tensor)
        # Backwards, so that the first replica wins: one that drew other numbers shows as wrong.
        for shard, box in reversed(pieces):
            put(full, box, shard.to(full.dtype))
        if full is not tensor:
            tensor.copy_(full.reshape(tensor.shape))

    def drew_unseen(self, name: str) -> None:
        self.failure = self.failure or f"{name} draws random numbers that it does not show"

    def _next(self, tensor: torch.Tensor) -> tuple[torch.Tensor, list[tuple[torch.Tensor, Box]]]:
        """`tensor` in the shape that the ranks' next draw makes up, and where each shard goes."""
        draw = self._left.pop() if self._left else None
        for shape, pieces in _placements(draw, tuple(tensor.shape)) if draw else ():
            if pieces:
                return tensor if shape == tensor.shape else tensor.reshape(shape).clone(), pieces
        self.failure = self.failure or _NOT_REPLAYED
        return tensor, []


def _placements(
    draw: Draw, shape: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], list[tuple[torch.Tensor, Box]]]]:
    """Each shape that the draw may make up, with its `_pieces` in that."""
    if not (count := len(draw.microbatches)):
        yield from ((each, _pieces(draw, each)) for each in _shapes_for(draw, shape))
        return
    for batch in (dim for dim, size in enumerate(shape) if size % count == 0):
        own = (*shape[:batch], shape[batch] // count, *shape[batch + 1 :])
        for part in _shapes_for(draw, own) if batch == 0 else [own]:
            found = [_pieces(each, part) for each in draw.microbatches]
            pieces = [
                (shard, _moved(box, batch, index * part[batch]))
                for index, each in enumerate(found if all(found) else ())
                for shard, box in each
            ]
            yield (*part[:batch], part[batch] * count, *part[batch + 1 :]), pieces


def _moved(box: Box, dim: int, offset: int) -> Box:
    moved = tuple(range(each.start + offset, each.stop + offset) for each in box[dim])
    return (*box[:dim], moved, *box[dim + 1 :])


def _shapes_for(draw: Draw, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes to try: an expanded call may keep apart the batch and heads that torch merges."""
    kinds = [local.value.type for local in draw.step.results] if draw.step.part_of else []
    return [shape, *(kind.shape for kind in kinds if kind.numel == math.prod(shape))]


def _pieces(draw: Draw, shape: tuple[int, ...]) -> list[tuple[torch.Tensor, Box]]:
    """Where each rank's numbers lie in a tensor of `shape`. Empty if they do not make one up."""
    held = {place: shard for place, shard in enumerate(draw.shards) if shard is not None}
    if any(shard.ndim != len(shape) for shard in held.values()):
        return []
    found: dict[int, Box] = dict.fromkeys(held, ())
    for dim in range(len(shape)):
        for ranges in _splits(draw, shape, dim):
            if all(sum(map(len, ranges[place])) == held[place].shape[dim] for place in held):
                found = {place: (*box, ranges[place]) for place, box in found.items()}
                break
        else:
            return []
    return [(shard, found[place]) for place, shard in held.items()]


def _splits(draw: Draw, shape: tuple[int, ...], dim: int) -> Iterator[list[tuple[range, ...]]]:
    """The ways in which the call's own layouts might split a dimension, as each rank's indices."""
    size, locals_ = shape[dim], (*draw.step.results, *draw.step.operands)
    splits = [(size, each.layout.dims[dim]) for each in locals_ if each.layout.ndim == len(shape)]
    splits.append((size, ()))
    if not is_users_operator(draw.step.call.op.name):
        # torch's layers move the batch to the front, and may merge the heads in behind it.
        for each in locals_:
            splits += zip(each.value.type.shape, each.layout.dims, strict=True)
    for outer, split in splits:
        inner = size // outer if outer else 1
        if outer * inner == size and piece_lengths(outer, split) is not None:
            yield [
                tuple(range(each.start * inner, each.stop * inner) for each in box[0])
                for box in boxes(Layout(locals_[0].layout.mesh, (split,)), (outer,))
            ]
