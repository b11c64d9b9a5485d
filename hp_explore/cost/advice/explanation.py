"""Explains one collective: which pins and operator cause it, and what would remove it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hp_explore.cost.advice.remedies import Remedies
from hp_explore.cost.hardware import HardwareSpec
from hp_explore.cost.settings import settings_for
from hp_explore.graph.program import Call
from hp_explore.inference.steps import Collective, RankProgram
from hp_explore.plan import Plan


@dataclass(frozen=True)
class Explanation:
    pins: list[tuple[str, str]]  # The plan's sections and keys, the nearest first.
    call: Call | None
    plan: Plan | None  # Inferred, and seen to do without the collective.
    change: str  # How `plan` differs, and what that does to time and memory.


def explain(
    ranks: RankProgram,
    collective: Collective,
    hardware: HardwareSpec = "h100",
    *,
    earlier: Sequence[Plan] = (),
    **options: Any,
) -> Explanation:
    """Explain `collective`, and look for a plan without it. `options` are those of `estimate`."""
    remedies = Remedies(ranks, settings_for(ranks.program, hardware, **options), earlier=earlier)
    alike = list(remedies.like_other_layers(collective))
    best = remedies.removal(collective, alike) if alike else None
    best = best or remedies.removal(collective, remedies.small_edits(collective))
    best = best or remedies.removal(collective, remedies.last_resort(collective))
    return Explanation(
        list(dict.fromkeys((pin.section, pin.key) for pin in remedies.causes.behind(collective))),
        remedies.causes.operator(collective),
        best.plan if best else None,
        remedies.effect(best) if best else "",
    )
