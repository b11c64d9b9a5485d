"""The program as a plan has it: with the plan's own rules, and in its precision.

Every pass finds a call's rule by its `Op`. So a plan with rules is inferred on a copy of the
program whose `Op`s have them, and whatever reads the per-rank program later finds the same. Under
a precision it is inferred on a second trace, in which parameters and inputs have the compute dtype.
"""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.capture.retrace import retrace
from hp_explore.errors import PlanError, TraceError, suggest
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Body, Call, Op, Program, Region, Span, TensorType, Value
from hp_explore.graph.pytree import ATOMS, entries
from hp_explore.plan import Plan
from hp_explore.plan.fields import at, saying_where, short
from hp_explore.plan.precision import Precision
from hp_explore.rules.signature import Signature, read_signature

_LINKED = (Region, Call, Value, Body)
_SHARED = ATOMS | {Span, TensorType}


@dataclass(frozen=True, eq=False)
class _OpWithRule(Op):
    plans_rule: Signature = field(kw_only=True)


@dataclass(eq=False, repr=False)
class _ProgramWithRules(Program):
    traced: Program = field(kw_only=True)
    rules: Mapping[str, str] = field(kw_only=True)


@dataclass(eq=False, repr=False)
class _CastProgram(Program):
    uncast: Program = field(kw_only=True)


# By the traced program and the rules, for as long as something uses the copy.
_copies: weakref.WeakValueDictionary[object, Program] = weakref.WeakValueDictionary()


def as_traced(program: Program) -> Program:
    """The program that the user holds, without any plan's rules or precision."""
    program = _without_rules(program)
    return program.uncast if isinstance(program, _CastProgram) else program


def as_planned(program: Program, plan: Plan) -> Program:
    """The program that `plan` is inferred on; `program` itself if the plan does not change it."""
    traced = as_traced(program)
    cast = _in_dtype(traced, getattr(torch, plan.precision.compute)) if plan.precision else traced
    rules = plan.rules or (program.rules if isinstance(program, _ProgramWithRules) else {})
    return with_rules(cast, rules)


def precision_of(program: Program) -> Precision | None:
    """A precision under which `as_planned` gives this program, and not the one that was traced."""
    is_cast = isinstance(_without_rules(program), _CastProgram)
    return Precision(str(program.compute_dtype).removeprefix("torch.")) if is_cast else None


def _without_rules(program: Program) -> Program:
    return program.traced if isinstance(program, _ProgramWithRules) else program


@cached_analysis
def _in_dtype(program: Program, dtype: torch.dtype) -> Program:
    """`program` on casts of its parameters and inputs, as under FSDP's `MixedPrecisionPolicy`."""
    dtypes = {value.type.dtype for value in (*program.params.values(), *program.inputs.values())}
    if not any(each.is_floating_point for each in dtypes - {dtype}):
        return program
    try:
        again = retrace(program, *program.example, compute_dtype=dtype)
    except TraceError as error:
        raise PlanError(
            f"precision: {program.name} cannot be traced with its parameters and inputs in "
            f"{dtype}, while its buffers stay as they are. {error}"
        ) from error
    return _CastProgram(**_fields(again), uncast=program)


def with_rules(program: Program, rules: Mapping[str, str]) -> Program:
    """`program` with these signatures, by operator name; itself if there are none."""
    if not rules:
        return program
    traced = _without_rules(program)
    key = traced, frozenset(rules.items())
    if (found := _copies.get(key)) is None:
        found = _copies[key] = _with_rules(traced, rules)
    return found


def _with_rules(traced: Program, rules: Mapping[str, str]) -> Program:
    signatures: dict[str, Signature] = {}
    for name, text in rules.items():
        with saying_where(), at("rules", name):
            signatures[name] = read_signature(text)
    ops: dict[Op, Op] = {}

    def with_its_rule(op: Op) -> Op:
        if op not in ops:
            rule = signatures.get(op.name)
            ops[op] = _OpWithRule(**_fields(op), plans_rule=rule) if rule else op
        return ops[op]

    fields = _copied(_fields(traced, Program), with_its_rule)
    called = {op.name for op in ops}
    for name in rules:
        if name not in called:
            raise PlanError(
                f"rules: {traced.name} calls no operator {short(name)}.{suggest(name, called)}"
            )
    return _ProgramWithRules(**fields, traced=traced, rules=rules)


def _fields(record: Any, kind: Any = None) -> dict[str, Any]:
    return {f.name: getattr(record, f.name) for f in dataclasses.fields(kind or record) if f.init}


def _copied(tree: Any, new_op: Callable[[Op], Op]) -> Any:
    """`tree` with a copy of each region, call and value. Tensors and modules are shared."""
    copies: dict[Any, Any] = {}
    unfilled: list[Any] = []  # A queue, since a chain of calls is deeper than Python's stack.

    def copied(node: Any) -> Any:
        if type(node) in _SHARED:
            return node
        if isinstance(node, Op):
            return new_op(node)
        if isinstance(node, _LINKED):
            if node not in copies:
                unfilled.append(copies.setdefault(node, copy.copy(node)))
            return copies[node]
        if type(node) is dict:
            return {copied(key): copied(child) for key, child in node.items()}
        if type(node) in (tuple, list, set, frozenset):
            return type(node)(map(copied, node))
        if (container := entries(node)) is not None:
            children, rebuild = container
            return rebuild([copied(child) for child in children.values()])
        return node

    result = copied(tree)
    while unfilled:
        part = unfilled.pop()
        for name, old in _fields(part).items():
            setattr(part, name, old if name == "callee" else copied(old))
    return result
