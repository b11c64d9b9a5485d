"""Lists of qualified names as short expressions, with repeated layers folded."""

from collections.abc import Iterable

from hp_explore.codegen.emit.expressions import quoted
from hp_explore.plan.layer_numbers import around_layer


def _folded(names: Iterable[str]) -> dict[tuple[str, str | None], list[int]]:
    """The text before and after each name's first number, with the numbers that stand there."""
    groups: dict[tuple[str, str | None], list[int]] = {}
    for name in dict.fromkeys(names):
        if found := around_layer(name):
            groups.setdefault((found[0], found[2]), []).append(found[1])
        else:
            groups[name, None] = []
    return groups


def names_text(names: Iterable[str]) -> str:
    parts = []
    for (before, after), numbers in _folded(names).items():
        if len(numbers) < 2:
            parts.append(quoted(f"{before}{numbers[0]}{after}" if numbers else before))
            continue
        run = range(numbers[0], numbers[-1] + 1)
        ends = f"{run.start}, {run.stop}" if run.start else str(run.stop)
        which = f"range({ends})" if len(run) == len(numbers) and [*run] == numbers else str(numbers)
        arguments = [quoted(before), which, *([quoted(after)] if after else [])]
        parts.append(f"*numbered({', '.join(arguments)})")
    return parts[0][1:] if len(parts) == 1 and parts[0][0] == "*" else f"[{', '.join(parts)}]"


def names_summary(names: Iterable[str], most: int = 3) -> str:
    """A short list for a comment, such as `layers.*.mlp, head`."""
    parts = [
        before if not numbers else f"{before}{'*' if numbers[1:] else numbers[0]}{after}"
        for (before, after), numbers in _folded(names).items()
    ]
    more = f" and {len(parts) - most} more" if len(parts) > most else ""
    return ", ".join(part or "the model" for part in parts[:most]) + more
