"""The shell's arithmetic on whole numbers."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

_LARGEST = 2**63
_LONGEST = 1000  # Characters.


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: lambda left, right: left ** min(right, 64),
    ast.LShift: lambda left, right: left << min(right, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def evaluate(expression: str) -> int | None:
    """Work out an expression of numbers alone; None if it has anything else."""
    if len(expression) > _LONGEST:
        return None
    if choice := re.fullmatch(r"\s*\(?([^?:]*)\?([^?:]*):([^?:]*?)\)?\s*", expression):
        condition = evaluate(choice[1])
        return None if condition is None else evaluate(choice[2 if condition else 3])
    python = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    try:
        return _value(ast.parse(python, mode="eval").body) if "#" not in python else None
    except (SyntaxError, ValueError, KeyError, ArithmeticError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            pass
        case ast.UnaryOp(op, operand):
            value = _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op_, right) | ast.Compare(left, [op_], [right]):
            value = _OPERATORS[type(op_)](_value(left), _value(right))
        case ast.BoolOp(connective, values):
            value = (all if isinstance(connective, ast.And) else any)(map(_value, values))
        case _:
            raise ValueError(node)
    if abs(value) >= _LARGEST:
        raise OverflowError(value)
    return int(value)
