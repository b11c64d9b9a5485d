"""What an edit takes out of a plan, in words, so that nothing goes unnoticed."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hp_explore.graph.program import Program
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.tensors import result_name
from hp_explore.views.workbench.pinned_layouts import PinnedLayouts

_MOST_NAMED = 4
_MOST_RANKS_NAMED = 16
_LABELS = {
    "params_used": "the pin of {} as used",
    "grads": "the pin of {}'s gradient",
    "optimizer": "the pin of {}'s optimizer state",
    "module_inputs": "the input pin of {}",
    "module_outputs": "the output pin of {}",
    "ranks": "the ranks",
    "pipeline": "the pipeline",
    "rules": "the rule of {}",
    "source rules": "the source rule for {}",
}


class Entry(NamedTuple):
    """One thing that a plan decides. A pin is one for each tensor, whatever its pattern."""

    section: str
    name: str = ""


Decisions = Mapping[Entry, str]


def decisions_of(scene: ProgramIndex) -> dict[Entry, str]:
    return dict(_decisions(scene))


def _decisions(scene: ProgramIndex) -> Iterator[tuple[Entry, str]]:
    plan = scene.plan
    for name, signature in plan.rules.items():
        yield Entry("rules", name), signature
    for rule in plan.source_rules:
        yield Entry("source rules", ", ".join(rule.match)), ", ".join(rule.targets.values())
    if not isinstance(ranks := plan.mesh.ranks, range):
        more = len(ranks) - _MOST_RANKS_NAMED
        listed = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
        yield Entry("ranks"), f"{listed} and {more:,} more" if more > 0 else listed
    if stages := plan.pipeline:
        cuts = f"cut at {', '.join(stages.starts)}" if stages.starts else "one stage"
        yield Entry("pipeline"), f"over {stages.axis}, {cuts}, {stages.microbatches} microbatches"
    pins = sorted(PinnedLayouts(scene).by_name(), key=lambda pin: pin[0] == "outputs")
    for section, name, layout in pins:
        yield Entry(section, name), str(layout)


def has_tensor(program: Program, entry: Entry) -> bool:
    """False for a pin on an input or an inner value that this program lacks."""
    if entry.section == "values":
        return entry.name in facts_of(program).values
    return entry.section != "inputs" or entry.name in program.inputs


def losses(before: Decisions, after: Decisions, program: Program) -> list[str]:
    """A sentence for what is gone from `before`, which is of `program`, and one for changes."""
    removed, changed = [], []
    for entry, old in before.items():
        if entry not in after:
            removed.append((_label(entry, program), f"({old})"))
        elif after[entry] != old:
            changed.append((_label(entry, program), f"from {old} to {after[entry]}"))
    return [
        f"{verb} {_listed(items)}."
        for verb, items in (("Removed", removed), ("Changed", changed))
        if items
    ]


def _label(entry: Entry, program: Program) -> str:
    name = entry.name.removeprefix(":")
    if entry.section == "outputs":
        name = result_name(name, len(program.outputs))
    return _LABELS.get(entry.section, "the pin of {}").format(name)


def _listed(items: list[tuple[str, str]]) -> str:
    """Items that differ only in a layer's number stand once."""
    alike: dict[tuple[str, str], list[str]] = {}
    for label, detail in items:
        alike.setdefault((re.sub(r"(?<=\.)[0-9]+\b", "*", label), detail), []).append(label)
    groups = list(alike.items())
    parts = [
        f"{folded} ×{len(labels)} {detail}" if labels[1:] else f"{labels[0]} {detail}"
        for (folded, detail), labels in groups[:_MOST_NAMED]
    ]
    if others := sum(len(labels) for _, labels in groups[_MOST_NAMED:]):
        parts.append(f"{others:,} more")
    return " and ".join(filter(None, ["; ".join(parts[:-1]), parts[-1]]))
