"""Random numbers: one stream per shard, recorded so that the unsharded call can draw the same."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hp_explore.graph.program import Program
from hp_explore.graph.torch_private import DispatchMode, written_arguments
from hp_explore.graph.walk import calls_in
from hp_explore.layout import Layout
from hp_explore.layout.split import piece_lengths
from hp_explore.targets.job import Draw
from hp_explore.targets.ranks import boxes, local_shapes, put


def generator_of(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index or 0]


def is_random(program: Program) -> bool:
    return any(call.op.random for call in calls_in(program.root, into_bodies=True))


class _DrawWatcher(DispatchMode):
    """Calls `drew` with each tensor that an operator filled by advancing a generator."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._paused = False
        self._generators = [generator_of(device) for device in {torch.device("cpu"), *devices}]

    def drew(self, tensor: torch.Tensor, name: str, depends_on_data: bool) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # A fused attention kernel never shows its dropout mask.
        with sdpa_kernel(SDPBackend.MATH), self:
            yield

    def unseen(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, whose draws are left alone."""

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
        if self._paused or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if func is torch.ops.aten.native_dropout.default and args[2] is not False:
            return self._dropout(args[0], args[1])
        args = [None if isinstance(arg, torch.Generator) else arg for arg in args]
        if "generator" in kwargs:
            kwargs["generator"] = None
        before = [generator.get_state() for generator in self._generators]
        result = func(*args, **kwargs)
        if all(map(torch.equal, before, (g.get_state() for g in self._generators))):
            return result
        name = func.overloadpacket.__name__
        only_gives_shape = name.endswith(("_", "_like"))
        read = [arg for arg in args[only_gives_shape:] if isinstance(arg, torch.Tensor)]
        returned = result if isinstance(result, tuple) else (result,)
        filled = {id(t): t for t in (*returned, *written_arguments(func, args, kwargs))}
        for tensor in filled.values():
            self.drew(tensor, name, bool(read))
        return result

    def _dropout(self, x: torch.Tensor, p: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The fused dropout in two steps, so that only its mask counts as drawn."""
        kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
        self.drew(kept, "dropout", False)
        return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


class Recorder(_DrawWatcher):
    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__(devices)
        self.drawn: list[torch.Tensor] = []

    def drew(self, tensor: torch.Tensor, name: str, depends_on_data: bool) -> None:
        self.drawn.append(tensor.detach().clone())


class Replayer(_DrawWatcher):
    """Gives the unsharded call what the ranks drew, put together. `complete` says if it could."""

    def __init__(self, draws: Sequence[Draw], devices: Sequence[torch.device]) -> None:
        super().__init__(devices)
        self._left = list(reversed(draws))
        self.failed = False
        self.adopted: set[str] = set()  # Operators whose draws depend on their operands.

    @property
    def complete(self) -> bool:
        return not self.failed and not self._left

    def drew(self, tensor: torch.Tensor, name: str, depends_on_data: bool) -> None:
        shape = tuple(tensor.shape)
        draw = self._left.pop() if self._left else None
        layout = draw and _layout_of(draw, shape)
        if draw is None or layout is None:
            self.failed = True
            return
        # Backwards, so that the first copy wins: a copy that drew otherwise then shows as wrong.
        for shard, box in reversed(list(zip(draw.shards, boxes(layout, shape), strict=True))):
            if shard is not None:
                put(tensor, box, shard.to(tensor.dtype))
        if depends_on_data:
            self.adopted.add(name)


def _layout_of(draw: Draw, shape: tuple[int, ...]) -> Layout | None:
    """How the ranks' draws make up one of `shape`: each dimension is cut like the call's own."""
    held = {place: shard.shape for place, shard in enumerate(draw.shards) if shard is not None}
    if any(len(size) != len(shape) for size in held.values()):
        return None
    layouts = [local.layout for local in (*draw.step.results, *draw.step.operands)]
    mesh, dims = layouts[0].mesh, []
    for dim, size in enumerate(shape):
        cuts = [layout.dims[dim] for layout in layouts if layout.ndim == len(shape)]
        for cut in (*cuts, ()):
            if piece_lengths(size, cut) is None:
                continue
            lengths = local_shapes(Layout(mesh, (cut,)), (size,))
            if all(lengths[place][0] == own[dim] for place, own in held.items()):
                dims.append(cut)
                break
        else:
            return None
    return Layout(mesh, tuple(dims))
