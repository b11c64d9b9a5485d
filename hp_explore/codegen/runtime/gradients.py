"""Gradient reduction in buckets, once for each backward pass, and the ZeRO optimizer."""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from hp_explore.codegen.runtime.autograd import along
from hp_explore.codegen.runtime.install import STORED, stored_as
from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.training.engine import Engine, engine_of, weights_of
from hp_explore.codegen.runtime.training.local_shards import described_shard
from hp_explore.graph.torch_private import after_backward, version_of

Many = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def singly(hop: Callable[..., torch.Tensor], **options: Any) -> Many:
    return lambda tensors: [hop(x, **options) for x in tensors]


def merged(collective: Callable[..., torch.Tensor], **options: Any) -> Many:
    """A hop that makes one collective for all the tensors of a bucket."""

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if "dim" not in options:
            flat = torch.cat([x.reshape(-1) for x in tensors])
            flat = collective(flat, in_place=True, **options)
            parts = flat.split([x.numel() for x in tensors])
            return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]
        dim, scatters = options["dim"], "scatter" in collective.__name__
        count = len(MESH.groups[options["group"]].ranks) if scatters else 1
        turned = [x.movedim(dim, 0) for x in tensors]
        rows = [x.reshape(count, x.numel() // count) for x in turned]
        out = collective(torch.cat(rows, 1), **options | {"dim": 0})
        parts = out.split([row.shape[1] for row in rows], 1)
        return [
            part.reshape(len(x) * len(out) // count, *x.shape[1:]).movedim(0, dim).contiguous()
            for part, x in zip(parts, turned, strict=True)
        ]

    return run


class Reduction(NamedTuple):
    """The routes of some parameters' gradients. Those from `to_param` on serve ZeRO 1 and 2."""

    names: list[str]
    reduce: Sequence[Many] = ()
    to_param: Sequence[Many] = ()  # Of a reduced gradient, to the parameter's layout.
    to_optimizer: Sequence[Many] = ()  # The same, to the layout of the optimizer's state.
    slice: Sequence[Many] = ()  # Of the parameter, to that layout.
    gather: Sequence[Many] = ()  # Of the stepped pieces, back to the parameter's layout.
    splits: Sequence[str] = ()  # Of those pieces.
    joins_stages: bool = False  # Then it waits until the earlier stages have their gradients.
    params: Sequence[torch.Tensor] = ()  # Of one bucket.

    def buckets(self, weights: Mapping[str, torch.Tensor], bucket_bytes: int) -> Iterator[Self]:
        bucket: list[torch.Tensor] = []
        size = 0
        for name in filter(weights.__contains__, reversed(self.names)):
            if bucket and (size >= bucket_bytes or weights[name].dtype != bucket[0].dtype):
                yield self._replace(params=bucket)
                bucket, size = [], 0
            bucket.append(weights[name])
            # Shards may differ in size, and all members of a group must fill the same buckets.
            size += STORED[name].largest * weights[name].itemsize
        if bucket:
            yield self._replace(params=bucket)


class Gradients(Engine):
    """Reduces what each backward pass adds, keeping it apart from the `.grad` reduced before."""

    def __init__(self, reductions: list[Reduction], bucket_bytes: int, zero: int = 0) -> None:
        self.reductions, self.bucket_bytes, self.zero = reductions, bucket_bytes, zero
        self.done, self.deferred = 0, False
        self.splits = {name: each.splits for each in reductions for name in each.names}
        self.spent: dict[torch.Tensor, tuple[int, int]] = {}  # The pieces' gradients at a step.
        self.weights: dict[str, torch.Tensor] = {}
        self.buckets: list[Reduction] = []
        self.earlier: dict[torch.Tensor, torch.Tensor | None] = {}
        self.pieces: dict[torch.Tensor, torch.Tensor] = {}  # What the optimizer steps instead.
        self._nodes: list[Any] = []
        self._hooks: list[Any] = []

    def unattached(self) -> Self:
        return type(self)(self.reductions, self.bucket_bytes, self.zero)

    def attach(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Hooks the weights as they are now: they may have been replaced or unfrozen."""
        self.weights = dict(weights)
        if not torch.is_grad_enabled():
            return
        live = {n: x for n, x in weights.items() if x.requires_grad and STORED[n].is_here}
        # A weight gets another of these nodes when it is replaced, moved or cast.
        nodes = {x: torch.autograd.graph.get_gradient_edge(x).node for x in live.values()}
        if list(nodes.values()) == self._nodes:
            return
        for hook in self._hooks:
            hook.remove()
        self._nodes, self._hooks = list(nodes.values()), []
        order = {param: index for index, param in enumerate(nodes)}
        self.buckets = [
            x for each in self.reductions for x in each.buckets(live, self.bucket_bytes)
        ]
        # Gradients tend to come in the reverse order of the parameters.
        self.buckets.sort(key=lambda bucket: (bucket.joins_stages, -order[bucket.params[-1]]))
        for param in (param for bucket in self.buckets for param in bucket.params):
            self._hooks += [
                nodes[param].register_prehook(functools.partial(self._before_adding, param)),
                nodes[param].register_hook(self._after_adding),
            ]

    def _before_adding(self, param: torch.Tensor, grads: Any) -> None:
        if param not in self.earlier:
            self.earlier[param], param.grad = param.grad, None
        if not self.deferred:
            after_backward(self.finish)

    def _after_adding(self, *_: Any) -> None:
        """Reduces the buckets that are full, always in one order, so that all ranks agree."""
        while not self.deferred and self.done < len(self.buckets):
            bucket = self.buckets[self.done]
            if bucket.joins_stages or any(p not in self.earlier for p in reversed(bucket.params)):
                return
            self._reduce(bucket)
            self.done += 1

    def finish(self) -> None:
        self.done = 0
        for bucket in self.buckets if self.earlier else ():
            self._reduce(bucket)

    @torch.no_grad()
    def _reduce(self, bucket: Reduction) -> None:
        params = [param for param in bucket.params if param in self.earlier]
        if not params:
            return
        if len({param in self.pieces for param in params}) > 1:
            raise RuntimeError("A weight was replaced after sharded_optimizer(). Call that again.")
        onward = bucket.to_optimizer if params[0] in self.pieces else bucket.to_param
        fresh = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        for param, grad in zip(params, along([*bucket.reduce, *onward], fresh), strict=True):
            param.grad = self.earlier.pop(param)
            owner = self.pieces.get(param, param)
            if owner.grad is not None and self.spent.pop(owner, 0) == identity(owner.grad):
                raise RuntimeError(
                    "Under ZeRO the gradients are not on the parameters, and the last step's are "
                    "still there. Call optimizer.zero_grad() or model.zero_grad()."
                )
            self.spent.pop(owner, None)
            owner.grad = grad if owner.grad is None else owner.grad.add_(grad)

    def discard(self) -> None:
        """Drops what has not been reduced yet."""
        self.done = 0
        for param in list(self.earlier):
            param.grad = self.earlier.pop(param)

    @contextlib.contextmanager
    def microbatches(self, model: Any, splits_backward: bool) -> Iterator[Callable[[], None]]:
        # ZeRO 2 and 3 keep no unsharded gradient from one microbatch to the next.
        joins_stages = any(each.joins_stages for each in self.reductions)
        waits = self.zero < 2 or splits_backward or joins_stages
        with accumulating(model) if waits else contextlib.nullcontext():
            # A split backward pass adds to the gradients without a hook's knowledge.
            for param in (p for each in self.buckets for p in each.params if splits_backward):
                self._before_adding(param, ())
            yield lambda: None

    def stepped(self, param: torch.Tensor) -> torch.Tensor:
        return self.pieces.get(param, param)

    def _splits_stepped(self, name: str) -> Sequence[str]:
        return self.splits[name] if self.weights[name] in self.pieces else STORED[name].splits

    def described(self, name: str, tensor: torch.Tensor, of_optimizer: bool = False) -> Any:
        return described_shard(name, tensor, self._splits_stepped(name) if of_optimizer else ())

    def whole_shape(self, name: str, tensor: torch.Tensor) -> Sequence[int]:
        return stored_as(name, tensor).whole

    def copies(self, name: str, param: torch.Tensor) -> int:
        terms = [term for split in self._splits_stepped(name) for term in split.split("*")]
        ways = [MESH.axis(x)[2] for x in terms if x != "_" and not (x.isdigit() or "(" in x)]
        return round(MESH.grid.numel() * STORED[name].share_of_stages / math.prod(ways))

    def optimizer(self, model: Any, make: Callable[..., Any]) -> torch.optim.Optimizer:
        """It steps this rank's piece of each ZeRO parameter, and then all-gathers the pieces."""
        pieces = self.pieces
        # Frozen weights get pieces too, in case they are trained later.
        here = {name: x for name, x in self.weights.items() if STORED[name].is_here}
        split = [each for each in self.reductions if each.slice or each.gather]
        buckets = [bucket for each in split for bucket in each.buckets(here, self.bucket_bytes)]
        if buckets or any({*STORED[n].splits} - {"_"} for n in here if here[n].requires_grad):
            require_elementwise(make)
        for bucket in buckets:
            parts = along(bucket.slice, [param.detach() for param in bucket.params])
            pieces.update(zip(bucket.params, map(torch.nn.Parameter, parts), strict=True))

        def trained() -> Iterator[tuple[Reduction, list[torch.Tensor]]]:
            for bucket in buckets:
                if params := [param for param in bucket.params if param.requires_grad]:
                    yield bucket, params

        @torch.no_grad()
        def take_pieces(*_: Any) -> None:
            """Slices the weights before each step, so that any which were loaded since count."""
            for bucket, params in trained():
                for param, piece in zip(params, along(bucket.slice, params), strict=True):
                    pieces[param].data = piece

        @torch.no_grad()
        def gather(*_: Any) -> None:
            for bucket, params in trained():
                gathered = along(bucket.gather, [pieces[param] for param in params])
                for param, stepped in zip(params, gathered, strict=True):
                    param.copy_(stepped)
            self.spent = {x: identity(x.grad) for x in pieces.values() if x.grad is not None}

        made = make({name: self.stepped(param) for name, param in weights_of(model)})
        made.register_step_pre_hook(take_pieces)
        made.register_step_post_hook(gather)
        model.zero_grad = types.MethodType(zero_grad_of_pieces, model)
        return made


def identity(grad: torch.Tensor) -> tuple[int, int]:
    return id(grad), version_of(grad)


def zero_grad_of_pieces(model: Any, set_to_none: bool = True) -> None:
    type(model).zero_grad(model, set_to_none)
    torch.nn.ParameterList(model.parallel_plan.engine.pieces.values()).zero_grad(set_to_none)


def require_elementwise(make: Callable[..., Any]) -> None:
    """Steps a small matrix whole and in quarters, and raises if that makes a difference."""
    values = torch.arange(1.0, 49, device=MESH.device).reshape(2, 4, 6).square().sin()
    moved = []
    for count in (1, 2):
        parts = [x for rows in values.chunk(count, 1) for x in rows.chunk(count, 2)]
        params = [torch.nn.Parameter(part[0].clone()) for part in parts]
        trial = make(dict(enumerate(params)))
        trial.param_groups[0]["lr"] = trial.param_groups[0].get("lr", 0) * 0 + 0.1
        for param, part in zip(params, parts, strict=True):
            param.grad = part[1].clone()
        with contextlib.suppress(TypeError):  # It wants a closure.
            trial.step()
            moved.append(torch.cat([x.flatten() for x in params]).sort().values)
    if not (moved and torch.allclose(moved[0], moved[1], atol=1e-6)):
        raise ValueError(
            f"{type(trial).__name__} does not update each element on its own, so it would be "
            "wrong on shards. Export with format='torch', whose parameters are DTensors."
        )


@contextlib.contextmanager
def accumulating(model: Any) -> Iterator[None]:
    """Reduces the gradients once, on leaving, and not after each backward pass inside."""
    gradients = engine_of(model)
    outer, gradients.deferred = gradients.deferred, True
    try:
        yield
    except BaseException:
        gradients.discard()
        raise
    finally:
        gradients.deferred = outer
    if not outer:
        gradients.finish()
