"""A call that the user types, such as `torch.softmax(a @ b, dim=-1)`, with made-up tensors."""

from __future__ import annotations

import ast
import builtins
import contextlib
import hashlib
import linecache
import math
import re
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.capture import trace
from hp_explore.errors import TraceError, suggest
from hp_explore.graph import Program
from hp_explore.views.html.words import dtype_text, type_text
from hp_explore.widgets import kernel

Tensors = Mapping[str, torch.Tensor]

MOST_CHARACTERS = 2000
# A larger tensor has a shape and no numbers.
_MOST_ELEMENTS = 1 << 22
_MODULES = {"torch": torch, "F": torch.nn.functional, "nn": torch.nn, "math": math}
_DTYPES = {
    spelling: getattr(torch, name)
    for name in [
        "float32",
        "bfloat16",
        "float16",
        "float64",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
        "complex64",
        "complex128",
    ]
    for spelling in (name, dtype_text(name))
}
_TYPE = re.compile(r"\s*(?:torch\.)?([a-z]\w*)?\s*[\[(]?([\s\d,x×]*)[\])]?\s*", re.ASCII)


@dataclass(frozen=True, eq=False)
class TypedCall:
    """A Python expression, and the tensors that its free names stand for."""

    text: str
    tensors: Mapping[str, torch.Tensor]
    # The originals of the tensors that the user has retyped. New numbers are drawn from these.
    resized_from: Mapping[str, torch.Tensor] = field(default_factory=dict)

    def edited(self, text: str, typed: Mapping[str, str]) -> TypedCall:
        """The call with other text, and with the types in `typed`, such as "f32[8, 16]"."""
        if isinstance(parsed(text), ast.Name | ast.Constant):
            raise TraceError(f"{text!r:.60} calls no operator. Write a call: torch.relu(x).")
        tensors, resized_from = {}, {}
        for name in tensor_names(text):
            old = self.tensors.get(name, _stand_in(name))
            first = self.resized_from.get(name, old)
            shape, dtype = read_type(name, typed[name], old.dtype) if name in typed else _type(old)
            tensors[name] = _like(first, name, shape, dtype)
            is_given = name in typed and (name not in self.tensors or _type(old) != (shape, dtype))
            if is_given or name in self.resized_from:
                resized_from[name] = first
        return TypedCall(ast.unparse(parsed(text)), tensors, resized_from)

    def with_tensors(self, tensors: Tensors) -> TypedCall:
        resized_from = {name: t for name, t in self.resized_from.items() if name not in tensors}
        return TypedCall(self.text, {**self.tensors, **tensors}, resized_from)

    @property
    def types(self) -> dict[str, str]:
        return {name: type_text(t.dtype, t.shape) for name, t in self.tensors.items()}

    def traced(self, progress: Callable[[int], Any] | None = None) -> tuple[TypedCall, Program]:
        """The call, with its made-up indices brought into range, and its program."""
        try:
            return self, self.trace(progress)
        except TraceError:
            for smaller in self._with_smaller_indices():
                with contextlib.suppress(TraceError):
                    return smaller, smaller.trace(progress)
            raise

    def _with_smaller_indices(self) -> Iterator[TypedCall]:
        indices = {
            name: tensor
            for name, tensor in self.tensors.items()
            if tensor.dtype in (torch.int32, torch.int64) and tensor.numel() and not tensor.is_meta
        }
        largest = max((int(tensor.max()) for tensor in indices.values()), default=0)
        sizes = {size for tensor in self.tensors.values() for size in tensor.shape}
        for size in sorted((size for size in sizes if 0 < size <= largest), reverse=True):
            wrapped = {name: tensor % size for name, tensor in indices.items()}
            yield TypedCall(self.text, {**self.tensors, **wrapped}, indices | {**self.resized_from})

    def trace(self, progress: Callable[[int], Any] | None = None) -> Program:
        """Trace the call, with gradients where torch allows them."""
        forward, plain = self._function(), tuple(self.tensors.values())
        try:
            program = trace(forward, tuple(map(_with_gradient, plain)), progress=progress)
        except TraceError:
            program = self._trace_plainly(forward, progress)
        program.name = self.text
        return program

    def _trace_plainly(
        self, forward: Callable[..., Any], progress: Callable[[int], Any] | None
    ) -> Program:
        try:
            return trace(forward, tuple(self.tensors.values()), progress=progress)
        except TraceError as error:
            # The place that it names is the field itself.
            raise TraceError(re.sub(r"^<call \w+>:\d+: ", "", str(error))) from None

    def _function(self) -> Callable[..., Any]:
        source = f"def forward({', '.join(self.tensors)}):\n    return {self.text}\n"
        file = f"<call {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
        # The Code tab shows this source, which it finds as it would a notebook cell's.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        namespace = {"__name__": "__main__", **_functions(parsed(self.text))}
        exec(compile(source, file, "exec"), namespace)
        return namespace.pop("forward")


def tensor_names(text: str) -> list[str]:
    """The names in an expression that stand for tensors, from left to right."""
    tree = parsed(text)
    taken = {*_functions(tree), *bound_names(tree)}
    names = sorted(_names(tree), key=lambda node: (node.lineno, node.col_offset))
    return list(dict.fromkeys(node.id for node in names if node.id not in taken))


def read_type(name: str, text: str, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    """Reads "f32[8, 16]"; and "8, 16" or "8x16" as a shape for the same `dtype`."""
    match = _TYPE.fullmatch(text.lower()) if len(text) < 200 and text.strip() else None
    if match is None or not (match[2].strip() or "]" in text or ")" in text):
        raise TraceError(
            f"{name}: write a dtype and integer sizes, as in f32[8, 16]; not {text!r:.60}."
        )
    if match[1] and match[1] not in _DTYPES:
        raise TraceError(f"{name}: {match[1]} is no dtype.{suggest(match[1], _DTYPES)}")
    shape = tuple(map(int, re.findall("[0-9]+", match[2])))
    if math.prod(size or 1 for size in shape) >= 1 << 50 or len(shape) > 16:
        raise TraceError(f"{name}: the limits are 16 dimensions and 2**50 elements.")
    return shape, _DTYPES.get(match[1], dtype)


def made_up(name: str, shape: tuple[int, ...], dtype: torch.dtype, spread: int = 3) -> torch.Tensor:
    """A tensor of small integer values, so that a reader can check a sum by eye."""
    if math.prod(shape) > _MOST_ELEMENTS:
        return torch.empty(shape, dtype=dtype, device="meta")
    low = -spread if dtype.is_floating_point or dtype.is_complex else 0
    numbers = torch.randint(low, spread + 1, shape, generator=_generator(name), device="cpu")
    return numbers % 2 == 1 if dtype == torch.bool else numbers.to(dtype)


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(sum(name.encode()))


def _stand_in(name: str) -> torch.Tensor:
    return made_up(name, (8, 16), torch.float32)


def _type(tensor: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.dtype


def _like(old: torch.Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A tensor of the new type, drawn from `old` if possible, so that indices stay in range."""
    if (shape, dtype) == _type(old):
        return old
    count = math.prod(shape)
    alike = dtype == old.dtype or (dtype.is_floating_point and old.is_floating_point())
    if count > _MOST_ELEMENTS or old.is_meta or not old.numel() or not alike:
        return made_up(name, shape, dtype)
    # Each number comes once before any comes again.
    order = torch.randperm(max(count, old.numel()), generator=_generator(name), device="cpu")
    return old.flatten()[order[:count] % old.numel()].view(shape).to(dtype)


def _with_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def parsed(text: str) -> ast.expr:
    if len(text) > MOST_CHARACTERS:
        raise TraceError(f"The call is longer than the limit of {MOST_CHARACTERS:,} characters.")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise TraceError(
            f"Cannot read the call ({reason}). Write one expression, as in torch.matmul(a, b)."
        ) from None


def _names(tree: ast.expr) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name)]


def bound_names(tree: ast.expr) -> set[str]:
    """The variables of lambdas and comprehensions."""
    stored = {node.id for node in _names(tree) if isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}


def _functions(tree: ast.expr) -> dict[str, Any]:
    """What the expression takes from torch and the notebook: modules, classes, what it calls."""
    known = vars(builtins) | kernel.notebook_names() | _MODULES
    called = {getattr(node.func, "id", "") for node in ast.walk(tree) if isinstance(node, ast.Call)}
    found = {}
    for name in {node.id for node in _names(tree)} - bound_names(tree):
        if name in called and not callable(known.get(name)):
            spellings = [f"{prefix}.{name}" for prefix, m in _MODULES.items() if hasattr(m, name)]
            hint = f" Write {spellings[0]}." if spellings else " Define it in a cell first."
            raise TraceError(f"There is no function {name}.{hint}")
        if name in called or isinstance(known.get(name), types.ModuleType | type):
            found[name] = known[name]
    return found
