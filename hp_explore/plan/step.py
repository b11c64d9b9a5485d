"""The sections of a plan that shape its training step, beside the pipeline and the precision."""

from typing import Any

from hp_explore.plan.fields import as_list, at, count, truth
from hp_explore.plan.patterns import checked

# Beside these, `recompute` takes patterns for modules.
RECOMPUTE_NAMES = ("layers", "attention", "pointwise")


def read_count(spec: Any) -> int:
    return 1 if spec is None else count(spec, least=1)


def read_recompute(spec: Any) -> tuple[str, ...]:
    if spec is None or spec == "none" or truth(spec) is not None:
        return ("layers",) if truth(spec) else ()
    found = []
    for index, entry in enumerate(as_list(spec)):
        with at(index):
            found.append(checked(entry))
    return tuple(dict.fromkeys(found))
