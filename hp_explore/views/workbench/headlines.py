"""The figures that stand beside a step's time, on the screen and in the report."""

from hp_explore.cost import Cost
from hp_explore.views.html.markup import Child, badge


def rates(cost: Cost) -> dict[str, str]:
    """MFU and tokens a second, where the model has products and its inputs are sequences."""
    found = {"MFU": f"{cost.mfu:.1%}"} if cost.mfu else {}
    if tokens := cost.tokens_per_second:
        found["tokens a second"] = f"{float(f'{tokens:.3g}'):,.{0 if tokens >= 100 else 2}f}"
    return found


def error_badge(cost: Cost) -> Child:
    text = f"time ±{cost.expected_error:.0%}" + ", not calibrated" * bool(cost.uncalibrated)
    return badge(text, "warn" if cost.uncalibrated else "good", title=cost.accuracy)
