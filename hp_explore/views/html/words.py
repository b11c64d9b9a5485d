"""Sizes, types and counts as people read them."""

from collections.abc import Sequence

from hp_explore.display import bytes_text as bytes_text
from hp_explore.display import seconds_text as seconds_text

_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def dtype_text(dtype: object) -> str:
    """`f32` for `torch.float32`."""
    name = str(dtype).removeprefix("torch.")
    for long, short in _SHORT_DTYPES.items():
        if name.startswith(long):
            return short + name.removeprefix(long)
    return name


def type_text(dtype: object, shape: Sequence[int]) -> str:
    return f"{dtype_text(dtype)}{list(shape)}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def number_text(number: complex) -> str:
    """A tensor's element in a few characters."""
    if isinstance(number, bool):
        return "T" if number else "F"
    if isinstance(number, int):
        return str(number)
    if isinstance(number, float) and abs(number) < 1e5:
        decimals = 0 if abs(number) >= 100 else 1 if abs(number) >= 10 else 2
        if number == 0 or abs(number) >= 0.005:
            return f"{round(number, decimals) + 0.0:g}"
    return f"{number:.{3 if abs(number) >= 1 else 1}g}".replace("e-0", "e-").replace("e+0", "e")
