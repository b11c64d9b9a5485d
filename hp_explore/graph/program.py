"""A recorded program: immutable values, the calls between them, and the modules around those."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.graph.analysis_cache import Analyses


class Placeholder(enum.Enum):
    DEVICE = "the device of the rank that runs the call"


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def text(self) -> str:
        """The type for messages, as in `float32[8, 16]`."""
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class Operand(TensorType):
    """The placeholder for a tensor among a call's arguments: `Call.operands[index]`."""

    index: int = 0

    @classmethod
    def of(cls, kind: TensorType, index: int) -> Operand:
        return cls(kind.shape, kind.dtype, kind.requires_grad, index)


@dataclass(frozen=True, slots=True)
class Span:
    """A range of source as `co_positions` gives it: lines from 1, columns in UTF-8 bytes."""

    file: str
    function: str
    line: int
    end_line: int
    column: int | None
    end_column: int | None


@dataclass(frozen=True, eq=False)
class Op:
    """A call without its data. Calls that differ only in their tensors share one `Op`.

    `args` and `kwargs` are as the caller wrote them, with an `Operand` for each occurrence of a
    tensor (numbered in pytree order) and `Placeholder.DEVICE` for each device.

    Values are immutable. An operator that writes to operands lists them in `mutates`; it is run
    on copies of those, and its results are the tensors that it returns, in pytree order, and
    then each written copy that it did not return.
    """

    fn: Callable[..., Any]
    name: str  # One name for all spellings: "add" for torch.add, +, add_ and aten.add.Tensor.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    operands: tuple[Operand, ...]
    results: tuple[TensorType, ...]
    mutates: tuple[int, ...] = ()
    aliases: int | None = None  # The operand whose memory the results share, for a view.
    random: bool = False
    shapes_depend_on_data: bool = False
    grad_enabled: bool = True
    returned: Any = None  # What the call returns, with an `Operand` for each of `results` in it.


@dataclass(eq=False, slots=True)
class Value:
    """One version of one tensor.

    `kind` is "input", "param", "buffer", "constant" (closed over), "result" (of `producer`), or
    "carried" (an argument of a `Body`). Results are named `module:op`, with `#1`, `#2` on later
    calls of that operator in that module and `.0`, `.1` where a call has several results.
    """

    name: str
    kind: str
    type: TensorType
    producer: Call | None = field(default=None, repr=False)
    data: torch.Tensor | None = field(default=None, repr=False)  # Of sources; may be on meta.
    other_names: tuple[str, ...] = ()  # Of tied weights.
    ragged: int | None = None  # The dimension whose length a router decides; `type` has its mean.

    @property
    def is_stored(self) -> bool:
        """Whether a module reads the value from itself, not from its arguments."""
        return self.kind in ("param", "buffer", "constant")

    def shape_like(
        self, actual: Sequence[int], shape: Sequence[int] | None = None
    ) -> tuple[int, ...]:
        """Its shape, or that `shape` of a shard, with a ragged dimension as long as in `actual`."""
        sizes = list(self.type.shape if shape is None else shape)
        if self.ragged is not None and len(actual) == len(sizes):
            sizes[self.ragged] = actual[self.ragged]
        return tuple(sizes)


@dataclass(eq=False, slots=True)
class Body:
    """A branch of `torch.cond`, or the condition or body of `torch.while_loop`.

    It may also read any value that was made before the call that owns it.
    """

    arguments: tuple[Value, ...]
    nodes: list[Call | Region]
    results: tuple[Value, ...]


@dataclass(eq=False, slots=True)
class Call:
    """One recorded call.

    A call without results is a guard: Python read a value (`item`, `bool`, `tolist`) that comes
    from inputs or buffers and got `observed`, so the program holds only where it gets that again.

    "cond" has operands (predicate, *arguments) and bodies (true, false); "while_loop" has the
    carried values as operands and bodies (condition, body).
    """

    op: Op
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    region: Region = field(repr=False)
    # From the frame of the region's `forward` inwards, through helpers, to the call itself.
    spans: tuple[Span, ...] = field(default=(), repr=False)
    observed: Any = None
    bodies: tuple[Body, ...] = field(default=(), repr=False)
    implicit: bool = False  # Not in the source: it carries an in-place write between views.


@dataclass(eq=False, slots=True)
class StateRead:
    """An attribute, closure variable or global that traced code read, and what it held then."""

    module: str
    path: str  # From that module, or from the traced function, as `state_at` takes it.
    value: Any  # As `state_values.summary` gives it.
    holder: Any = field(repr=False)  # The object, cell or globals that have it under `key`.
    key: str = field(repr=False)
    changed: bool = False  # By the traced code.
    is_cache: bool = False  # It was empty, and was filled with what follows from sizes alone.


@dataclass(frozen=True)
class PythonState:
    reads: Sequence[StateRead] = ()
    writes: Sequence[tuple[str, str]] = ()  # The module and the path of each.
    draws: bool = False  # Whether random numbers came from Python or numpy.


@dataclass(frozen=True)
class KVCache:
    """The keys and values that a cache, passed or returned, holds before and after the call."""

    before: tuple[Value, ...] = ()
    after: tuple[Value, ...] = ()


@dataclass(eq=False, slots=True)
class Region:
    """One call of a module, or of the traced function at the root.

    `args`, `kwargs` and `result` are the Python objects with a `Value` for each tensor. `inputs`
    and `outputs` list those values in pytree order, by name: an input by its parameter's name, an
    output by its index or key ("0" for a lone tensor), with dotted paths into containers.
    """

    name: str  # The module's qualified name; "" at the root.
    callee: Any = field(repr=False)
    parent: Region | None = field(default=None, repr=False)
    nodes: list[Call | Region] = field(default_factory=list, repr=False)
    args: tuple[Any, ...] = field(default=(), repr=False)
    kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    result: Any = field(default=None, repr=False)
    inputs: dict[str, Value] = field(default_factory=dict, repr=False)
    outputs: dict[str, Value] = field(default_factory=dict, repr=False)
    spans: tuple[Span, ...] = field(default=(), repr=False)  # Where the parent calls it.
    training: bool | None = None  # The module's mode at the time.
    # What the module's own Python code read, and how it chose the devices of new tensors.
    state: dict[StateRead, None] = field(default_factory=dict, repr=False)
    reads_size: bool = field(default=False, repr=False)
    reads_device: bool = field(default=False, repr=False)
    reads_dtype: bool = field(default=False, repr=False)
    uses_default_device: bool = field(default=False, repr=False)
    named_devices: tuple[tuple[Span, ...], ...] = field(default=(), repr=False)
    has_autocast: bool = field(default=False, repr=False)  # Some of it ran under `torch.autocast`.


@dataclass(eq=False, repr=False)
class Program:
    """What `trace` recorded of a function or module. Pass it to `infer`, `preset` or `explore`."""

    name: str
    root: Region
    calls: list[Call]  # In order, without those inside a `Body`.
    params: dict[str, Value]  # Used or not; a tied weight stands once, under its first name.
    buffers: dict[str, Value]
    constants: dict[str, Value]
    example: tuple[tuple[Any, ...], dict[str, Any]]  # A copy of the arguments that were traced.
    updates: dict[Value, Value] = field(default_factory=dict)  # Written source -> last version.
    origin: str | None = None  # The id or path of a Hugging Face model that was opened by one.
    from_config: bool = False  # Its model and inputs were made from a Hugging Face config.
    state: PythonState = field(default_factory=PythonState)
    device_type: str = "cpu"  # What its tensors reported while it was traced.
    autocast: torch.dtype | None = None  # Of a `torch.autocast` around the trace.
    # What a plan's precision casts parameters and inputs to. A parameter's `data` stays as it is.
    compute_dtype: torch.dtype | None = None
    kv_cache: KVCache = KVCache()
    # The files and functions whose loops over chunks were recorded as one pass.
    chunk_loops: frozenset[tuple[str, str]] = frozenset()
    # The splits that a second trace, with another number of chunks, showed to fold alike.
    folding_loops: frozenset[tuple[Span, ...]] = frozenset()
    analyses: Analyses = field(default_factory=Analyses, init=False)

    @property
    def inputs(self) -> dict[str, Value]:
        return self.root.inputs

    @property
    def outputs(self) -> dict[str, Value]:
        return self.root.outputs

    @property
    def sources(self) -> list[Value]:
        groups = (self.inputs, self.params, self.buffers, self.constants)
        return [value for group in groups for value in group.values()]

    def __repr__(self) -> str:
        return f"<Program {self.name}: {len(self.calls)} calls, {len(self.params)} parameters>"
