"""The notice that names the pins, rules and ranks that an edit removes from a plan or changes."""

from collections.abc import Mapping
from typing import NamedTuple

from hp_explore.graph.program import Program
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.plan.layer_numbers import fold_layers
from hp_explore.views.html.step_words import step_settings
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.workbench.pinned_layouts import PinnedLayouts, pinned_words

_MOST_NAMED = 4
_MOST_RANKS_NAMED = 16
_LABELS = {
    "params_used": "the pin of {} as used",
    "grads": "the pin of {}'s gradient",
    "optimizer": "the pin of {}'s optimizer state",
    "ranks": "the ranks",
    "pipeline": "the pipeline",
    "microbatches": "the microbatches",
    "recompute": "the recomputation",
    "precision": "the precision",
    "loss_chunks": "the loss chunks",
    "rules": "the rule of {}",
    "implementations": "the implementation of {}",
    "source rules": "the source rule for {}",
}


class Entry(NamedTuple):
    """One thing that a plan decides. A pin is one for each tensor, whatever its pattern."""

    section: str
    name: str = ""


Decisions = Mapping[Entry, str]


def decisions_of(index: ProgramIndex) -> dict[Entry, str]:
    plan = index.plan
    found = {Entry("rules", name): signature for name, signature in plan.rules.items()}
    found |= {Entry("implementations", name): how for name, how in plan.implementations.items()}
    for rule in plan.source_rules:
        found[Entry("source rules", ", ".join(rule.match))] = ", ".join(rule.targets.values())
    if not isinstance(ranks := plan.mesh.ranks, range):
        more = len(ranks) - _MOST_RANKS_NAMED
        listed = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
        found[Entry("ranks")] = f"{listed} and {more:,} more" if more > 0 else listed
    if stages := plan.pipeline:
        at = f"split at {', '.join(stages.starts)}" if stages.starts else "one stage"
        at = f"{len(stages.starts) + 1} stages" if len(stages.starts) > _MOST_NAMED else at
        found[Entry("pipeline")] = f"over {stages.axis}, {at}, {stages.schedule}"
    found |= {Entry(section): text for section, text in step_settings(plan).items()}
    pins = sorted(PinnedLayouts(index).by_name(), key=lambda pin: pin[0] == "outputs")
    return found | {Entry(section, name): str(layout) for section, name, layout in pins}


def has_tensor(program: Program, entry: Entry) -> bool:
    """Whether the program has the input or intermediate value that `entry` pins, if it pins one."""
    if entry.section == "values":
        return entry.name in facts_of(program).values
    return entry.section != "inputs" or entry.name in program.inputs


def losses(before: Decisions, after: Decisions, program: Program) -> list[str]:
    """One sentence for what is removed and one for what changes. `before` is of `program`."""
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
    name = pinned_words(program, entry.section, entry.name)
    return _LABELS.get(entry.section, "the pin of {}").format(name)


def _listed(items: list[tuple[str, str]]) -> str:
    """The items as a phrase, in which those that differ only in a layer's number stand once."""
    alike: dict[tuple[str, str], list[str]] = {}
    for label, detail in items:
        alike.setdefault((fold_layers(label), detail), []).append(label)
    groups = list(alike.items())
    parts = [
        f"{folded} ×{len(labels)} {detail}" if labels[1:] else f"{labels[0]} {detail}"
        for (folded, detail), labels in groups[:_MOST_NAMED]
    ]
    if others := sum(len(labels) for _, labels in groups[_MOST_NAMED:]):
        parts.append(f"{others:,} more")
    return " and ".join(filter(None, ["; ".join(parts[:-1]), parts[-1]]))
