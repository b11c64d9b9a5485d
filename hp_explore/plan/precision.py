"""The dtypes in which a plan stores weights, computes, and reduces gradients."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from hp_explore.errors import PlanError, suggest
from hp_explore.plan.fields import at, record, short, text, truth

ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
_DTYPES = {name: name for name in ITEMSIZES} | {
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
}


@dataclass(frozen=True, slots=True)
class Precision:
    """Mixed precision as FSDP and Megatron-LM do it: the model runs on casts of its weights.

    With `fp8`, an estimate runs the linear layers' products in 8 bits. Runs use `compute`.
    """

    compute: str
    stored: str = "float32"  # Of the master weights, which the optimizer updates.
    reduce: str = "float32"  # In which gradients are accumulated and sent.
    fp8: bool = False


PRECISIONS = {
    "fp32": Precision("float32"),
    "bf16": Precision("bfloat16"),
    "fp16": Precision("float16"),
    "fp8": Precision("bfloat16", fp8=True),
}


def read_precision(spec: Any) -> Precision | None:
    """Read a name such as "bf16", or the dtypes one by one."""
    if spec is None:
        return None
    if isinstance(spec, Precision):
        spec = dataclasses.asdict(spec)
    if not hasattr(spec, "keys"):
        name = _spelling(spec)
        return PRECISIONS["fp8"] if name == "fp8" else Precision(_dtype(name, also="fp8"))
    given = record(spec, ("compute", "stored", "reduce", "fp8"), required=("compute",))
    dtypes = {}
    for key in ("compute", "stored", "reduce"):
        with at(key):
            dtypes[key] = _dtype(_spelling(given.get(key, "float32")))
    if ITEMSIZES[dtypes["stored"]] < ITEMSIZES[dtypes["compute"]]:
        raise PlanError(
            f"Weights that are stored as {dtypes['stored']} gain nothing from {dtypes['compute']}. "
            "Store them at least as wide as they are computed."
        )
    with at("fp8"):
        if (fp8 := truth(given.get("fp8", False))) is None:
            raise PlanError(f"Expected true or false; got {short(given['fp8'])}.")
    return Precision(**dtypes, fp8=fp8)


def precision_data(precision: Precision) -> Any:
    """Give the precision as a file holds it: its short name, if it has one."""
    names = [name for name, named in PRECISIONS.items() if named == precision]
    return names[0] if names else dataclasses.asdict(precision)


def precision_text(precision: Precision) -> str:
    if isinstance(name := precision_data(precision), str):
        return name
    products = " with fp8 products" * precision.fp8
    kept = f"stored as {precision.stored}, reduced in {precision.reduce}"
    return f"{precision.compute}{products} ({kept})"


def _spelling(spec: Any) -> str:
    is_dtype = type(spec).__module__ == "torch"
    name = str(spec) if is_dtype else text(spec, "a precision such as 'bf16'")
    return name.strip().lower().removeprefix("torch.")


def _dtype(name: str, also: str = "") -> str:
    if name not in _DTYPES:
        choices = ["bf16", "fp16", "fp32", *also.split()]
        raise PlanError(
            f"There is no precision {short(name)}; choose from {', '.join(choices)}."
            + suggest(name, [*choices, *_DTYPES])
        )
    return _DTYPES[name]
