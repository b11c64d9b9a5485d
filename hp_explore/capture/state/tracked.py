"""Numbers and containers that log what traced code decides by them.

The numbers subclass numpy's scalars. torch takes those wherever it takes a number and, unlike a
subclass of `int`, they cannot become a plain number without one of their methods being called.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

from hp_explore.graph.program import StateRead
from hp_explore.graph.spans import is_shown

Division = tuple[Any, Any]  # The dividend and the divisor of a `//`, `%` or rounding.


class Decision(NamedTuple):
    """A comparison of sizes. A size that became a plain number, as in `range(n)`, has no `test`."""

    file: str
    line: int
    test: Callable[[Any, Any], bool] | None
    left: Any
    right: Any = 0
    divisions: tuple[Division, ...] = ()
    grows: bool = True  # Neither side falls when the batch or the sequence grows.
    function: str = ""


@dataclass
class DecisionLog:
    decisions: list[Decision] = field(default_factory=list)
    decided_by: set[StateRead] = field(default_factory=set)
    keys: dict[StateRead, set[Any]] = field(default_factory=dict)  # Those looked up in a dict.
    is_open: bool = True
    hashable: bool = False  # Libraries such as einops go around their caches if hashing fails.


class Provenance(NamedTuple):
    """What a tracked number was computed from."""

    log: DecisionLog
    state: frozenset[StateRead] = frozenset()
    has_size: bool = False
    divisions: tuple[Division, ...] = ()
    grows: bool = True


class Tracked:
    value: Any
    provenance: Provenance

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # For `isinstance(n, int)`.
        asker: Any = sys._getframe(1)
        asker = asker.f_back if asker.f_code.co_name == "__instancecheck__" else asker
        # torch's own parser of arguments asks too, from whichever frame calls it.
        asks = "isinstance" in asker.f_code.co_names and is_shown(asker.f_code.co_filename)
        if asks and self.provenance.log.is_open:
            self.provenance.log.decided_by |= self.provenance.state
        return type(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __copy__(self) -> Tracked:
        return self

    def __deepcopy__(self, memo: Any) -> Tracked:
        return self

    def __hash__(self) -> int:
        if (
            self.provenance.log.is_open
            and self.provenance.has_size
            and not self.provenance.log.hashable
        ):
            raise TypeError("a tracked size cannot be hashed")
        return hash(_released(self))

    def __bool__(self) -> bool:
        return _compared(operator.ne, self, 0)

    def __neg__(self) -> Any:
        return tracked(-self.value, self.provenance._replace(grows=False))

    def __pos__(self) -> Tracked:
        return self

    def __abs__(self) -> Any:
        return -self if _compared(operator.lt, self, 0) else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other  # type: ignore[operator]

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_released, inputs), **options)

    def bit_length(self) -> int:
        return _released(self).bit_length()

    def is_integer(self) -> bool:
        return float(_released(self)).is_integer()


class _Int(Tracked, numpy.int64):  # type: ignore[misc]
    __hash__ = Tracked.__hash__

    def __index__(self) -> int:
        return _released(self)


class _Float(Tracked, numpy.longdouble):  # type: ignore[misc]
    __hash__ = Tracked.__hash__


def tracked(value: Any, provenance: Provenance) -> Any:
    if type(value) not in (int, float) or (type(value) is int and abs(value) >= 1 << 63):
        _decide(provenance, None, value)
        return value
    made = (_Int if type(value) is int else _Float)(value)
    made.value, made.provenance = value, provenance
    return made


def is_tracked(item: Any) -> bool:
    return type(item) is _Int or type(item) is _Float


def plain(item: Any) -> Any:
    return item.value if is_tracked(item) else item


def _decide(provenance: Provenance, test: Any, left: Any, right: Any = 0) -> None:
    if not provenance.log.is_open:
        return
    provenance.log.decided_by |= provenance.state
    if provenance.has_size:
        frame: Any = sys._getframe(1)
        while frame.f_back and not is_shown(frame.f_code.co_filename):
            frame = frame.f_back
        where = frame.f_code.co_filename, frame.f_lineno
        decision = Decision(
            *where, test, left, right, provenance.divisions, provenance.grows, frame.f_code.co_name
        )
        provenance.log.decisions.append(decision)


def rounds(left: Any, right: Any) -> bool:
    """Stands as the test of a `Decision` that only passes a rounded size to a torch call."""
    return True


def note_rounding(number: Tracked) -> None:
    """A rounded size rises in steps, so two samples say nothing of the sizes between them."""
    if number.provenance.divisions:
        _decide(number.provenance, rounds, 0)


def _released(item: Any) -> Any:
    """The plain number, with which the code may do anything unseen."""
    if is_tracked(item):
        _decide(item.provenance, None, item.value)
    return plain(item)


def _joined(left: Any, right: Any) -> Provenance:
    if not (is_tracked(left) and is_tracked(right)):
        return (left if is_tracked(left) else right).provenance
    one, other = left.provenance, right.provenance
    return Provenance(
        one.log,
        one.state | other.state,
        one.has_size or other.has_size,
        tuple(dict.fromkeys(one.divisions + other.divisions)),
        one.grows and other.grows,
    )


def _compared(test: Callable[[Any, Any], bool], left: Any, right: Any) -> Any:
    if not isinstance(right, int | float | numpy.number):
        return NotImplemented
    _decide(_joined(left, right), test, plain(left), plain(right))
    return bool(test(plain(left), plain(right)))


def _computed(name: str, left: Any, right: Any) -> Any:
    if not all(isinstance(each, int | float | numpy.number) for each in (left, right)):
        return NotImplemented
    a, b = (x.item() if isinstance(x, numpy.number) else x for x in map(plain, (left, right)))
    provenance = _joined(left, right)
    if name in ("and", "or", "xor"):
        return getattr(operator, f"__{name}__")(_released(left), _released(right))
    if name in ("floordiv", "mod", "rshift"):
        division = (a, 1 << b if name == "rshift" else b)
        provenance = provenance._replace(divisions=(*provenance.divisions, division))
    is_inverse = name in ("sub", "truediv", "floordiv", "mod", "rshift") and is_tracked(right)
    if is_inverse or (name in ("mul", "truediv", "pow") and min(a, b) < 0):
        provenance = provenance._replace(grows=False)
    return tracked(getattr(operator, name)(a, b), provenance)


def _rounded(how: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Tracked, *digits: Any) -> Any:
        if digits:
            return how(_released(self), *digits)
        divisions = (*self.provenance.divisions, (self.value, 1))
        return tracked(how(self.value), self.provenance._replace(divisions=divisions))

    return method


def _add_methods() -> None:
    arithmetic = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
    methods: dict[str, Callable[..., Any]] = {}
    for name in arithmetic.split():
        methods[name] = lambda self, other, name=name: _computed(name, self, other)
        methods[f"r{name}"] = lambda self, other, name=name: _computed(name, other, self)
    for test in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        methods[test.__name__] = lambda self, other, test=test: _compared(test, self, other)
    for convert in (int, float, complex, operator.invert):
        methods[convert.__name__] = lambda self, convert=convert: convert(_released(self))
    for how in (math.floor, math.ceil, math.trunc, round):
        methods[how.__name__] = _rounded(how)
    for name, method in methods.items():
        setattr(Tracked, f"__{name}__", method)


_add_methods()

_LOOK_UPS = ("__getitem__", "get", "__contains__", "setdefault", "pop")
_READS = "__iter__ __len__ __eq__ __ne__ __reversed__ __add__ __mul__ __or__ __and__ copy count"
_READS += " index items keys values popitem isdisjoint issubset issuperset"


def tracked_container(items: Any, read: StateRead, log: DecisionLog) -> Any:
    """A copy of a list, dict or set that logs each read. Adding to it is no read."""

    def logging(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            if log.is_open and name in _LOOK_UPS and type(items) is dict:
                log.keys.setdefault(read, set()).add(args[0])
            elif log.is_open:
                log.decided_by.add(read)
            return getattr(type(items), name)(self, *args)

        return method

    names = [name for name in (*_LOOK_UPS, *_READS.split()) if hasattr(items, name)]
    return type("Tracked", (type(items),), {name: logging(name) for name in names})(items)
