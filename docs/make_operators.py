"""Write docs/operators.md from the rules: `python docs/make_operators.py`."""

import warnings
from pathlib import Path

import hp_explore as hp
from hp_explore.rules import rule_text
from hp_explore.rules.examples import description_of, example_of, operators
from hp_explore.rules.registry import FAMILY_TITLES, Family, built_in

PAGE = Path(__file__).with_name("operators.md")
LONGEST_SIGNATURE = 170

HEAD = """\
# Operators

These {count} operators have a rule. Any other is still right: its operands are gathered, and the
explorer marks it as having no rule. [Rules](rules.md) explains the signatures and how to write one.

One name stands for all spellings: `add` is also `x + y`, `x.add_(y)` and `torch.ops.aten.add`, and
`linalg_inv` is `torch.linalg.inv`. Each signature is that of the row's first operator, on its
example call in the gallery. `python docs/make_operators.py` writes this page.
"""


def page() -> str:
    names: dict[Family, list[str]] = {}
    for name, family in built_in().items():
        names.setdefault(family, []).append(name)
    lines = [HEAD.format(count=len(built_in()))]
    for module, title in FAMILY_TITLES.items():
        lines += [f"## {title}", "", "| Operators | Rule | Signature |", "|---|---|---|"]
        lines += [
            row(family, own)
            for family, own in names.items()
            if family.__module__.endswith(f".{module}")
        ]
        lines.append("")
    return "\n".join(lines)


def row(family: Family, names: list[str]) -> str:
    signature = "no example"
    if names[0] in {each.name for each in operators()}:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (call,) = hp.trace(*example_of(names[0])).calls
        text = str(rule_text(call.op)).replace("|", r"\|")
        signature = f"`{text}`" if len(text) <= LONGEST_SIGNATURE else "see the explorer"
    return (
        f"| {', '.join(f'`{name}`' for name in names)} | {description_of(family)} | {signature} |"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
