"""The call that a plan file was made for. Text from a file is not run unless it is harmless."""

import ast
import math

import torch

from hp_explore.errors import TraceError
from hp_explore.plan import ModelRecord, Plan
from hp_explore.widgets.gallery import examples
from hp_explore.widgets.gallery.typed_call import TypedCall, parsed, tensor_names

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.MatMult)
# Some operators give tuples, and Python repeats one that is multiplied.
_LARGEST_FACTOR = 100_000


def harmless_call(plan: Plan | None) -> TypedCall | None:
    """The plan's call, if it is the gallery's own or made of built-in operators alone."""
    if known := examples.made_for(plan):
        return known
    record = plan.model if plan else None
    return saved_call(record) if record and is_call(record) and _is_harmless(record) else None


def is_call(record: ModelRecord) -> bool:
    """Whether the record is of a typed call, and not just the name of a model or function."""
    try:
        return not isinstance(parsed(record.name or ""), ast.Name | ast.Constant | ast.Attribute)
    except TraceError:
        return False


def saved_call(record: ModelRecord) -> TypedCall:
    """The record's call, which runs nothing until it is traced."""
    from hp_explore.widgets.gallery.shape_search import example_tensors

    text = record.name or ""
    return TypedCall(text, example_tensors(text)).edited(text, record.inputs)


def _is_harmless(record: ModelRecord) -> bool:
    from hp_explore.rules.examples import operators

    tree, titles = parsed(record.name or ""), {each.title for each in operators()}

    def is_member(node: ast.expr) -> bool:
        return (
            isinstance(node, ast.Attribute)
            and not titles.isdisjoint([f"Tensor.{node.attr}", f"torch.{node.attr}"])
            and is_tensor(node.value)
        )

    def is_tensor(node: ast.expr) -> bool:
        match node:
            case ast.Name(name):
                return name in tensors
            case ast.Call(function, args, keywords):
                given = [*args, *(keyword.value for keyword in keywords)]
                is_operator = ast.unparse(function) in titles or is_member(function)
                return is_operator and all(map(is_argument, given))
            case ast.BinOp(left, operator, right) if isinstance(operator, _ARITHMETIC):
                others = [side for side in (left, right) if not is_tensor(side)]
                return len(others) < 2 and all(_number(side) is not None for side in others)
            case ast.UnaryOp(_, operand):
                return is_tensor(operand)
            case ast.Subscript(value, index):
                return is_tensor(value) and is_argument(index)
        return is_member(node)

    def is_argument(node: ast.expr | None) -> bool:
        match node:
            case None | ast.Constant() | ast.UnaryOp(_, ast.Constant()):
                return True
            case ast.Tuple(items) | ast.List(items):
                return all(map(is_argument, items))
            case ast.Slice(start, stop, step):
                return all(map(is_argument, (start, stop, step)))
            case ast.Attribute(ast.Name("torch"), name):
                return isinstance(vars(torch).get(name), torch.dtype)
        return is_tensor(node)

    try:
        tensors = tensor_names(record.name or "")  # Without names that the notebook gives modules.
        products = [node for node in ast.walk(tree) if isinstance(node, ast.BinOp)]
        factors = [_number(side) for node in products for side in (node.left, node.right)]
        growth = math.prod(max(abs(factor or 0), 1) for factor in factors if type(factor) is int)
        return growth <= _LARGEST_FACTOR and is_tensor(tree)
    except (TraceError, RecursionError):
        return False


def _number(node: ast.expr) -> float | None:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    return None
