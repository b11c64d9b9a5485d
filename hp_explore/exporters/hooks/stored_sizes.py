"""Finds the attributes, such as a head count, that a rank must divide for hooks to be right."""

import contextlib
import itertools
from collections import defaultdict

from hp_explore.exporters.hooks.check import HookedModel
from hp_explore.exporters.hooks.parallel_modules import ModuleKind
from hp_explore.exporters.hooks.stubs import Attributes
from hp_explore.exporters.refusal import ExportError

_MOST_TRIALS = 15  # Each is a trace of the model.


def divided_attributes(found: HookedModel, ranks: int) -> Attributes:
    """Validate the hooks with the fewest attributes divided by `ranks`, and give those."""
    try:
        found.validate()
    except ExportError:
        by_name = _candidates(found, ranks)
        sizes = range(1, len(by_name) + 1)
        choices = (each for size in sizes for each in itertools.combinations(by_name, size))
        for names in itertools.islice(choices, _MOST_TRIALS):
            chosen = {key: value for name in names for key, value in by_name[name].items()}
            with contextlib.suppress(ExportError):
                found.validate(chosen)
                return chosen
        raise
    return {}


def _candidates(found: HookedModel, ranks: int) -> dict[str, dict[tuple[str, str], int]]:
    """The integers that the callers of column-parallel layers read of themselves."""
    callers = (x.parent for x, hook in found.hooks.items() if hook.kind is ModuleKind.COLUMNS)
    by_name: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)
    for region in (region for region in callers if region and region.name and ranks > 1):
        for read in region.state:
            number = vars(region.callee).get(read.key) if read.holder is region.callee else None
            if type(number) is int and number > 0 and number % ranks == 0:
                by_name[read.key][region.name, read.key] = number // ranks
    return by_name
