"""Arguments bound to the operator's real signature, once, so that rules read them by name."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch

from hp_explore.graph.program import Op, Operand, TensorType
from hp_explore.graph.torch_private import schemas_of
from hp_explore.rules.dims import letters
from hp_explore.rules.per_rank import LocalCall
from hp_explore.rules.rule import Dim, Rule

_RENAMED = {"self": "input", "axis": "dim", "keepdims": "keepdim"}
_NOT_IN_SCHEMAS = frozenset({"requires_grad", "return_indices"})
_ENUMS = ("dtype", "layout", "memory_format", "generator", "device")

# Where an argument was written: its position, its keyword, or the span of `view(2, 3)`.
Slot = int | str | slice
Binding = tuple[dict[str, Any], dict[str, Slot]]


class NoRule(Exception):
    """This form of the call is not covered, so it is gathered. Its text names the form."""


class Bound:
    """A call as a rule sees it. Arguments are attributes: `call.input`, `call.dim`."""

    def __init__(self, op: Op) -> None:
        self.op = op

    @functools.cached_property
    def _binding(self) -> Binding:
        return _bind(self.op)

    def __getattr__(self, name: str) -> Any:
        if name in self._binding[0]:
            return self._binding[0][name]
        if not self._binding[0]:
            raise NoRule("arguments that fit no known signature")
        if any(name == each[0] for form in _overloads(self.op.fn, self.op.name) for each in form):
            raise NoRule(f"an overload without {name}")
        raise AttributeError(f"{self.op.name} has no argument {name!r}")

    def get(self, *names: str, default: Any = None) -> Any:
        """The first of the named arguments that is there and is not None."""
        given = (self._binding[0].get(name) for name in names)
        return next((value for value in given if value is not None), default)

    def has(self, name: str) -> bool:
        return name in self._binding[0]

    @property
    def first(self) -> Operand:
        """The tensor that the operator acts on."""
        if self.op.args and isinstance(self.op.args[0], Operand):
            return self.op.args[0]
        named = self.get("input", "tensor", "A", "x", "theta")
        if not isinstance(named, Operand):
            raise NoRule("no tensor as its input")
        return named

    @property
    def result(self) -> TensorType:
        return self.op.results[0]

    def name_of(self, operand: Operand) -> str | None:
        return next((name for name, value in self._binding[0].items() if value == operand), None)

    def rule(
        self, operands: Mapping[Any, Sequence[Dim]], *results: Sequence[Dim], because: str
    ) -> Rule:
        """A rule with these dimensions. Others stay unsharded; one result stands for all."""
        op = self.op
        given = tuple([tuple(operands.get(one, (None,) * len(one.shape))) for one in op.operands])
        made = tuple(map(tuple, results * len(op.results) if len(results) == 1 else results))
        ranks = [len(tensor.shape) for tensor in op.operands + op.results]
        if list(map(len, given + made)) != ranks:
            raise NoRule("an unusual number of dimensions")
        return Rule(op, given, made, because)

    def gathered(self, because: str) -> Rule:
        """A rule under which every operand is unsharded."""
        names = iter(letters(sum(each.ndim for each in self.op.operands)))
        operands = {each: list(itertools.islice(names, each.ndim)) for each in self.op.operands}
        made = self.rule(operands, *([None] * each.ndim for each in self.op.results), because="")
        return made.whole(itertools.chain(*operands.values()), because)

    def replace(self, **changes: Any) -> LocalCall:
        """The same call with other values for these arguments, written where they were."""
        args, kwargs = list(self.op.args), dict(self.op.kwargs)
        for name, value in changes.items():
            slot = self._binding[1].get(name, name)
            if isinstance(slot, str):
                kwargs[slot] = value
            else:
                args[slot] = value
        return LocalCall(self.op.fn, tuple(args), kwargs)

    def through(self, kernel: Callable[..., Any], *leading: Any) -> LocalCall:
        """`kernel(operator, *leading, *args, **kwargs)`."""
        return LocalCall(kernel, (self.op.fn, *leading, *self.op.args), self.op.kwargs)


def _bind(op: Op) -> Binding:
    if inspect.isfunction(op.fn):
        signature = inspect.signature(op.fn)
        if not all(
            p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()
        ):
            return _bind_signature(op, signature)
    for numbers_are_tensors in (False, True):
        for parameters in _overloads(op.fn, op.name):
            if binding := _bind_schema(op, parameters, numbers_are_tensors):
                return binding
    return {}, {}


def _bind_signature(op: Op, signature: inspect.Signature) -> Binding:
    bound = signature.bind(*op.args, **op.kwargs)
    bound.apply_defaults()
    values: dict[str, Any] = {}
    slots: dict[str, Slot] = {}
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        slot: Slot = position if position < len(op.args) else name
        if parameter.kind == parameter.VAR_POSITIONAL:
            slot = slice(position, None)
        elif parameter.kind == parameter.KEYWORD_ONLY:
            slot = name
        values[_RENAMED.get(name, name)] = bound.arguments[name]
        slots[_RENAMED.get(name, name)] = slot
    return values, slots


# Name, type, whether it is keyword-only, and its default in a tuple that may be empty.
_Parameter = tuple[str, str, bool, tuple[Any, ...]]


@functools.lru_cache(maxsize=4096)
def _overloads(fn: Callable[..., Any], name: str) -> list[list[_Parameter]]:
    overloads = []
    for schema in schemas_of(fn, name):
        parameters = [
            (
                _RENAMED.get(argument.name, argument.name),
                str(argument.type),
                argument.kwarg_only,
                (argument.default_value,) if argument.has_default_value() else (),
            )
            for argument in schema.arguments
        ]
        if inspect.ismethoddescriptor(fn):
            # `x.where(condition, y)`: a method's tensor comes first wherever the schema has it.
            parameters.sort(key=lambda parameter: parameter[0] != "input")
        overloads.append(parameters)
    return overloads


def _bind_schema(op: Op, parameters: list[_Parameter], numbers_are_tensors: bool) -> Binding | None:
    positional = [parameter for parameter in parameters if not parameter[2]]
    slots: dict[str, Slot] = {p[0]: i for i, p in enumerate(positional[: len(op.args)])}
    last = len(positional) - 1
    spread = op.args[last:] if positional and "List[int]" in positional[last][1] else ()
    if spread and all(type(size) is int for size in spread) and last <= 1:
        slots[positional[last][0]] = slice(last, None)
    elif len(op.args) > len(positional):
        return None
    for keyword in op.kwargs.keys() - _NOT_IN_SCHEMAS:
        if slots.setdefault(_RENAMED.get(keyword, keyword), keyword) != keyword:
            return None
    if not slots.keys() <= {parameter[0] for parameter in parameters}:
        return None
    values = {}
    for name, kind, _, default in parameters:
        if name in slots:
            slot = slots[name]
            values[name] = op.kwargs[slot] if isinstance(slot, str) else op.args[slot]
            if values[name] is None and default == ([],):  # As a pooling's stride.
                values[name] = []
            if not name.endswith(_ENUMS) and not _fits(values[name], kind, numbers_are_tensors):
                return None
        elif default or kind.startswith("Optional["):
            values[name] = default[0] if default else None
        else:
            return None
    return values, slots


def _fits(value: Any, kind: str, numbers_are_tensors: bool) -> bool:
    outer, _, inner = kind.partition("[")
    if outer == "Optional":
        return value is None or _fits(value, inner[:-1], numbers_are_tensors)
    if outer == "List":
        if isinstance(value, list | tuple):
            return all(_fits(item, inner[:-1], False) for item in value)
        return "Tensor" not in inner and _fits(value, inner[:-1], False)
    if outer == "Tensor":
        return isinstance(value, Operand) or (numbers_are_tensors and isinstance(value, Number))
    if outer in ("int", "SymInt"):
        return type(value) is int
    if outer in ("float", "number", "complex"):
        return isinstance(value, Number)
    return isinstance(value, {"bool": bool, "str": str}.get(outer, torch.dtype))
