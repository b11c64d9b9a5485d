"""Reads and writes quantities as people do: 80 GB, 400 Gb/s, 989 TFLOP/s, 5 us, 70%."""

import re
import unicodedata
from typing import NamedTuple

from hp_explore.errors import PlanError

SIZE, BANDWIDTH, FLOPS = "a size", "a bandwidth", "a rate of arithmetic"
TIME, SHARE, COUNT = "a time", "a share", "a count"

_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_PREFIXES |= {f"{prefix}i": 1024.0**power for power, prefix in enumerate("kmgtp", 1)}
_PREFIXES |= {"kilo": 1e3, "mega": 1e6, "giga": 1e9, "tera": 1e12, "peta": 1e15}
_FRACTIONS = {"": 1, "m": 1e3, "milli": 1e3, "u": 1e6, "μ": 1e6, "micro": 1e6, "n": 1e9}
_PREFIX, _SECOND = "|".join(_PREFIXES), r"(?:s|secs?|seconds?)"
_PER_SECOND = rf"(?:/{_SECOND}|ps|persecond)"
_QUANTITY = re.compile(r"([-+]?(?:\d[\d_,]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)(.*)", re.I | re.S)
_DATA = re.compile(rf"({_PREFIX})(bytes?|bits?|b|)({_PER_SECOND}|(?<=b)e|)", re.I)
_ARITHMETIC = re.compile(rf"({_PREFIX})(?:flops?{_PER_SECOND}?|f(?:/s)?)", re.I)
_DURATION = re.compile(rf"({'|'.join(_FRACTIONS)}){_SECOND}", re.I)
# The units that are written, from the smallest.
WRITTEN = {
    SIZE: ("B", "kB", "MB", "GB", "TB"),
    BANDWIDTH: ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"),
    FLOPS: ("MFLOP/s", "GFLOP/s", "TFLOP/s", "PFLOP/s"),
    TIME: ("us", "ms", "s"),
    SHARE: ("%",),
    COUNT: ("",),
}


class Quantity(NamedTuple):
    value: float  # In bytes and seconds.
    kind: str | None  # None for a number without a unit.
    number: float  # As written, before the unit.


def read_quantity(text: str, wanted: str) -> Quantity:
    """Read a number and its unit. An error's text continues "memory is '80 Gb', "."""
    found = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", text).strip())
    if not found:
        raise PlanError("which is not a number")
    digits, unit = found[1].replace("_", ""), "".join(found[2].split())
    if "," in digits and not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", digits):
        raise PlanError("which has a comma where a decimal point is expected")
    number = float(digits.replace(",", ""))
    if not unit or (unit == "x" and wanted == SHARE):
        return Quantity(number, None, number)
    if unit == "%":
        return Quantity(number / 100, SHARE, number)
    if match := _DURATION.fullmatch(unit):
        return Quantity(number / _FRACTIONS[match[1].casefold()], TIME, number)
    if match := _ARITHMETIC.fullmatch(unit):
        return Quantity(number * _PREFIXES[match[1].casefold()], FLOPS, number)
    if match := _DATA.fullmatch(unit):
        prefix, base, per = match.groups()
        scale = _PREFIXES[prefix.casefold()] / _units_in_a_byte(prefix, base, per, wanted)
        return Quantity(number * scale, BANDWIDTH if per else SIZE, number)
    raise PlanError(f"and there is no unit {unit!r:.30}")


def _units_in_a_byte(prefix: str, base: str, per: str, wanted: str) -> int:
    is_bits = base.lower().startswith("bit") or (base == "b" and not prefix.islower())
    if wanted == SIZE and is_bits and not per:
        raise PlanError("which is in bits; bytes have a capital B")
    # Text in one case throughout says nothing by the case of its b.
    unclear = not base or (base == "b" and not is_bits) or (base == "B" and per in ("PS", "E"))
    if wanted == BANDWIDTH and unclear and (per or not base):
        raise PlanError("which could be bits (Gb/s) or bytes (GB/s), eight times as much")
    return 8 if is_bits else 1


def with_unit(number: float, unit: str) -> str:
    return f"{float(f'{number:.4g}'):g}{'' if unit in ('', '%') else ' '}{unit}"


def quantity_text(value: float, kind: str) -> str:
    """Write a value to four digits, in the largest unit that leaves it at 1 or more."""
    if kind == COUNT or (kind == SHARE and value > 1):
        return with_unit(value, "")
    scales = [(read_quantity(f"1 {unit}", kind).value, unit) for unit in WRITTEN[kind]]
    scale, unit = max((each for each in scales if each[0] <= value), default=scales[0])
    return with_unit(value / scale, unit)
