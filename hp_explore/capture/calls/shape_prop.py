"""Shape propagation: a call gives real values while they are small, and meta tensors otherwise."""

import contextlib
import copy
import enum
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hp_explore.capture.calls.effects import shape_deciders
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.trial_call import (
    MOST_REAL_ELEMENTS,
    CallTemplate,
    NeedsNumbers,
    TrialResult,
    copy_with_strides,
    memory_span,
    on_meta,
    real_zeros_if_meta,
    try_call,
)
from hp_explore.graph.arguments import results_of
from hp_explore.graph.op_names import is_users_operator, op_name
from hp_explore.graph.process_state import GENERATOR_LOCK
from hp_explore.graph.program import Op, Operand, Span, TensorType, Value
from hp_explore.graph.pytree import substitute
from hp_explore.graph.spans import SpanReader
from hp_explore.graph.torch_private import tree_map_only

_KEPT_REAL = 1 << 18  # Larger results go to meta, until Python asks for their values.
_LARGEST_REAL_OPERAND = 1 << 22
_AS_THEY_ARE = frozenset({int, str, type(None), torch.dtype, type(...)})
_NEEDS_A_GPU = re.compile(r"(?i)'CPU' backend|cuda|\bgpu\b|triton")


class DependsOn(enum.IntEnum):
    """The most variable thing that a tensor depends on."""

    NOTHING = 0
    INPUTS = 1  # Also buffers, closed-over tensors and random draws.
    WEIGHTS = 2


class Traced:
    """A value of the program with its data, real or on meta. Neither is ever written to."""

    __slots__ = ("data", "depends_on", "key", "real", "value")

    def __init__(
        self, value: Value, data: torch.Tensor, depends_on: DependsOn, key: Hashable = None
    ) -> None:
        self.value = value
        self.data = data
        self.depends_on = depends_on
        self.real = not data.is_meta
        self.key = key or _key_of(data)


def _key_of(data: torch.Tensor) -> Hashable:
    return (tuple(data.shape), data.stride(), data.dtype, data.requires_grad, data.is_conj())


def type_of(data: torch.Tensor) -> TensorType:
    return TensorType(tuple(data.shape), data.dtype, data.requires_grad)


@dataclass(frozen=True)
class CallEffects:
    """What all calls with the same arguments, shapes and strides have in common."""

    op: Op
    template: CallTemplate
    trial: TrialResult  # Its results are on meta, and `returned` has an `Operand` for each.
    keys: tuple[Hashable, ...]
    stays_real: bool


@dataclass
class _Trials:
    known: dict[Hashable, CallEffects] = field(default_factory=dict)
    ops: dict[Hashable, Op] = field(default_factory=dict)
    unhashable: list[Any] = field(default_factory=list)
    folding: set[tuple[Span, ...]] = field(default_factory=set)  # See `Program.folding_loops`.
    spans: SpanReader = field(default_factory=SpanReader)  # Generated code is keyed by their ids.


_shared: ContextVar[_Trials | None] = ContextVar("shared", default=None)


@contextlib.contextmanager
def trials_shared() -> Iterator[None]:
    """Lets the traces inside try each distinct call once among them. Meta kernels are slow."""
    token = _shared.set(_shared.get() or _Trials())
    try:
        yield
    finally:
        _shared.reset(token)


def shared_trials() -> _Trials:
    return _shared.get() or _Trials()


class Evaluator:
    def __init__(self, make_real: Callable[[Traced, str], torch.Tensor], is_one_op: bool) -> None:
        self._make_real = make_real
        self._is_one_op = is_one_op  # Then it runs on real tensors up to a larger size.
        trials = _Trials() if is_one_op else shared_trials()
        self._known, self._ops, self._unhashable = trials.known, trials.ops, trials.unhashable

    def evaluate(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        may_not_run: bool,
    ) -> tuple[CallEffects, list[Traced], list[torch.Tensor]]:
        """The effects, operands and result data of a call that has a `Traced` for each tensor.

        A call in a branch `may_not_run`, and could fail on these values, so it gets shapes alone.
        """
        operands: list[Traced] = []
        frozen = self._freeze(args, operands), kwargs and self._freeze(kwargs, operands)
        real = not may_not_run and all(traced.real for traced in operands)
        key = (fn, frozen[0], frozen[1] or None, real, torch.is_grad_enabled())
        if effects := self._known.get(key):
            if effects.stays_real:
                return effects, operands, _run_again(effects, operands)
            return effects, operands, effects.trial.results
        template = template_of(fn, args, kwargs)
        with GENERATOR_LOCK:
            trial, depends = self._first_try(template, operands, real)
        results = [_leaf(result, trial, index) for index, result in enumerate(trial.results)]
        stays_real = real and not any(result.is_meta for result in results)
        shapes = [on_meta(result) for result in results]
        trial = _without_data(trial, shapes)
        op = self._intern(template, trial, depends)
        effects = CallEffects(op, template, trial, (*map(_key_of, shapes),), stays_real)
        if not depends and results:
            self._known[key] = effects
        return effects, operands, results if stays_real else shapes

    def _first_try(
        self, template: CallTemplate, operands: list[Traced], real: bool
    ) -> tuple[TrialResult, bool]:
        """A trial, and whether the shapes of its results depend on data."""
        data = [traced.data for traced in operands]
        deciders = shape_deciders(template.name, template.args, template.kwargs)
        for index in deciders:
            data[index] = self._make_real(operands[index], f"the shape of {template.name}'s result")
        is_users = is_users_operator(template.name)
        trial = None
        depends = bool(deciders)
        if not real or is_users or template.size_bound > MOST_REAL_ELEMENTS:
            trial, dynamic = _try_on_meta(template, data, deciders, real)
            depends |= dynamic and is_users
        if trial is None or (real and self._is_cheap(trial, data)):
            if not real and sum(memory_span(t) for t in data if t.is_meta) > MOST_REAL_ELEMENTS:
                raise Refusal(
                    f"{template.name} cannot run on meta tensors, and its operands are too large "
                    "to make up. Give it a meta kernel with torch.library.register_fake."
                )
            on_meta_failed = trial is None
            trial = _try_on_the_cpu(template, data, trial)
            depends |= is_users and on_meta_failed and trial.dynamic
        if depends and not deciders:
            for traced in operands:
                self._make_real(traced, f"the shape of {template.name}'s result")
        return trial, depends

    def _is_cheap(self, trial: TrialResult, operands: Sequence[torch.Tensor]) -> bool:
        made = [r for r, base in zip(trial.results, trial.shared, strict=True) if base is None]
        if self._is_one_op:
            return all(result.numel() <= MOST_REAL_ELEMENTS for result in made)
        return all(result.numel() <= _KEPT_REAL for result in made) and all(
            memory_span(operand) <= _LARGEST_REAL_OPERAND for operand in operands
        )

    def _intern(self, template: CallTemplate, trial: TrialResult, depends: bool) -> Op:
        bases = {base for base in trial.shared if base is not None and base not in trial.mutates}
        facts = (
            tuple(map(type_of, trial.results)),
            trial.mutates,
            bases.pop() if len(bases) == 1 else None,
            trial.random,
            depends,
            torch.is_grad_enabled(),
        )
        key = (template.fn, self._freeze((template.args, template.kwargs), []), facts)
        if key not in self._ops:
            made = template.operands, *facts, trial.returned
            self._ops[key] = Op(template.fn, template.name, template.args, template.kwargs, *made)
        return self._ops[key]

    def _freeze(self, tree: Any, operands: list[Traced]) -> Hashable:
        """A key that tells 1 from 1.0 and True, and 0.0 from -0.0. It fills `operands` too."""
        kind: Any = type(tree)
        if kind is Traced:
            operands.append(tree)
            return tree.key
        if kind in _AS_THEY_ARE:
            return tree
        if isinstance(tree, tuple | list):
            return (kind is list, *[self._freeze(item, operands) for item in tree])
        if kind is dict:
            return (kind, *[(name, self._freeze(item, operands)) for name, item in tree.items()])
        if kind is slice:
            return (kind, self._freeze((tree.start, tree.stop, tree.step), operands))
        if isinstance(tree, float | complex):
            return (kind, repr(tree))
        try:
            hash(tree)
        except TypeError:
            self._unhashable.append(tree)
            return (kind, len(self._unhashable))
        return (kind, tree)


def template_of(fn: Callable[..., Any], args: Any, kwargs: Any) -> CallTemplate:
    """The call with an `Operand` for each `Traced`."""
    count = itertools.count()

    def placed(leaf: Any) -> Any:
        if isinstance(leaf, Traced):
            return Operand.of(leaf.value.type, next(count))
        return copy.copy(leaf) if hasattr(leaf, "__array_interface__") else leaf

    return CallTemplate(fn, op_name(fn), *substitute((args, kwargs), placed))


def _try_on_meta(
    template: CallTemplate, data: Sequence[torch.Tensor], deciders: Sequence[int], real: bool
) -> tuple[TrialResult | None, bool]:
    """A trial, or None if only real tensors can tell; and whether data decides the shapes."""
    shapes = [tensor if i in deciders else on_meta(tensor) for i, tensor in enumerate(data)]
    try:
        return try_call(template, shapes, "meta"), False
    except (NeedsNumbers, Refusal):
        raise
    except Exception as error:
        text = str(error)
        lacks_data = isinstance(error, NotImplementedError) or "meta" in text.lower()
        small = sum(map(memory_span, data)) <= _LARGEST_REAL_OPERAND
        if real or lacks_data or small or deciders:
            return None, "get_ctx" in text
        raise


def _try_on_the_cpu(
    template: CallTemplate, data: Sequence[torch.Tensor], on_meta: TrialResult | None
) -> TrialResult:
    """A trial on real tensors. For an operator that runs only on a GPU, the one on meta stands."""
    try:
        return try_call(template, [real_zeros_if_meta(tensor) for tensor in data], "cpu")
    except (NeedsNumbers, Refusal):
        raise
    except Exception as error:
        if not is_users_operator(template.name) or not _NEEDS_A_GPU.search(str(error)):
            raise
        if on_meta is None:
            raise Refusal(
                f"{template.name} runs neither on the CPU nor on meta tensors, and tracing uses no "
                "GPU. Make it a torch.library operator, with register_fake for its shapes."
            ) from error
        return on_meta


def _leaf(result: torch.Tensor, trial: TrialResult, index: int) -> torch.Tensor:
    """The result without its history. A view made under `no_grad` passes no gradient on."""
    if result.layout != torch.strided or result.is_nested or result.is_quantized:
        raise Refusal("only dense tensors can be sharded, and this call gives another kind.")
    unchanged = trial.same[index] is not None and trial.same[index] not in trial.mutates
    tracked = result.requires_grad and (torch.is_grad_enabled() or unchanged)
    return result.detach().requires_grad_(tracked)


def _without_data(trial: TrialResult, shapes: list[torch.Tensor]) -> TrialResult:
    numbers = iter(range(len(shapes)))
    returned = tree_map_only(
        torch.Tensor, lambda t: Operand((), t.dtype, index=next(numbers)), trial.returned
    )
    return replace(trial, returned=returned, results=shapes)


def _run_again(effects: CallEffects, operands: Sequence[Traced]) -> list[torch.Tensor]:
    op = effects.op
    data = [traced.data for traced in operands]
    for index in op.mutates:
        data[index] = copy_with_strides(data[index])
    with contextlib.ExitStack() as stack:
        if op.random:
            stack.enter_context(GENERATOR_LOCK)
            stack.enter_context(torch.random.fork_rng(devices=[]))
        results = results_of(effects.template.call(data, "cpu"), [data[i] for i in op.mutates])
    if [result.shape for result in results] != [kind.shape for kind in op.results]:
        raise Refusal(
            f"{op.name} gave other shapes than before for operands of the same shapes. Register "
            "a fake kernel that says so, with torch.library.get_ctx().new_dynamic_size()."
        )
    kinds = zip(results, op.results, strict=True)
    return [result.detach().requires_grad_(kind.requires_grad) for result, kind in kinds]
