"""The module tree: the rows that are in view, each with its layouts, memory and communication."""

import functools
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from hp_explore.cost import Cost
from hp_explore.errors import PlanError
from hp_explore.graph.program import Value
from hp_explore.layout import Layout
from hp_explore.plan.patterns import matching
from hp_explore.views.html.markup import Child, badge, do, join, note, tag
from hp_explore.views.html.words import bytes_text, counted
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.workbench.module_index import Module, ModuleIndex
from hp_explore.views.workbench.pinned_layouts import PinnedLayouts

MOST_ROWS = 150
_ROWS_AT_FIRST = 14

# Bytes of memory and bytes sent, for each module together with those inside it.
Amounts = tuple[Counter[Module], Counter[Module]]


@dataclass(frozen=True, slots=True)
class Row:
    """A row of the tree. `module` stands for `alike`: itself in every repeat of its layers."""

    module: Module
    alike: tuple[Module, ...]
    key: str
    depth: int
    is_open: bool


def first_open(modules: ModuleIndex) -> set[str]:
    """The keys of the rows that start open: level by level, while they fit a screen."""
    keys: set[str] = set()
    level, shown = [modules.root], 1
    while level:
        below = [child for module in level for child in _leaders(module)]
        shown += len(below)
        if keys and shown > _ROWS_AT_FIRST:
            break
        keys.update(modules.folded_name(module.name) for module in level)
        level = below
    return keys


def _leaders(module: Module) -> list[Module]:
    return [child for child in module.children if child.repeats[0] is child]


def visible_rows(
    modules: ModuleIndex, chosen: Module, opened: Container[str], query: str = ""
) -> list[Row]:
    """The open rows. A query keeps the modules that match all its patterns, and their parents."""
    preferred, wanted = set(chosen.lineage()), None
    if words := query.lower().split():
        wanted = _matches(modules, words)

    def under(module: Module, alike: tuple[Module, ...], depth: int) -> Iterator[Row]:
        key = modules.folded_name(module.name)
        groups = [
            [each for each in child.repeats if wanted is None or each in wanted]
            for child in _leaders(module)
        ]
        is_open = key in opened if wanted is None else any(groups)
        yield Row(module, alike, key, depth, is_open)
        for group in filter(None, groups if is_open else ()):
            child = next((each for each in group if each in preferred), group[0])
            yield from under(child, modules.alike(child), depth + 1)

    if wanted is not None and not wanted:
        return []
    return list(under(modules.root, (modules.root,), 0))


def _matches(modules: ModuleIndex, words: Sequence[str]) -> set[Module]:
    left = {f"{each.name} {each.kind}".lower(): each for each in modules.by_name.values()}
    for word in words:
        try:
            left = {text: left[text] for text in matching(f"*{word}*", left)}
        except PlanError:  # A pattern that is half typed.
            left = {text: module for text, module in left.items() if word in text}
    return {around for module in left.values() for around in module.lineage()}


class RowLayouts:
    """The layouts that the rows show under one plan, each looked up when it comes into view."""

    def __init__(self, index: ProgramIndex, pinned: PinnedLayouts) -> None:
        self._index, self._pinned = index, pinned
        self._drawn: dict[Module, Markup] = {}

    def _held(self, module: Module) -> list[Layout]:
        """The layouts of a module's stored parameters, and then of its results."""
        sources = self._index.rank_program.sources
        held = [sources[value].local.layout for value in module.params.values()]
        held += self._index.leaving(module.region).values()
        return held

    def _mark(self, name: str, value: Value, layout: Layout) -> Markup:
        pinned = self._pinned.holds(value, layout)
        tip = f"{name}, {'pinned' if pinned else 'inferred'}"
        return layout_html(layout, pinned=pinned, title=tip)

    def html(self, row: Row) -> Markup:
        """The layouts of a row's first parameter and result, and whether its repeats differ."""
        if (module := row.module) not in self._drawn:
            held, marks = self._held(module), []
            for name, value in list(module.params.items())[:1]:
                marks.append(self._mark(name, value, held[0]))
            for value in list(module.region.outputs.values())[:1]:
                marks += [tag("span", "→"), self._mark("result", value, held[len(module.params)])]
            if others := sum(self._held(each) != held for each in row.alike):
                tip = f"Other layouts in {counted(others, 'repeat')} of {len(row.alike)}"
                marks.append(badge("varies", "warn", title=tip))
            self._drawn[module] = join(marks)
        return self._drawn[module]


def amounts_of(modules: ModuleIndex, cost: Cost) -> Amounts:
    memory = {name: sum(kinds.values()) for name, kinds in cost.memory_by_module().items()}
    return _rolled_up(modules, memory), _rolled_up(modules, cost.bytes_by("module"))


def _rolled_up(modules: ModuleIndex, own: Mapping[str, int]) -> Counter[Module]:
    totals: Counter[Module] = Counter()
    for name, amount in own.items():
        for module in modules.owner(name).lineage() if amount else ():
            totals[module] += amount
    return totals


def tree_html(
    rows: Sequence[Row], layouts: RowLayouts, amounts: Amounts | None, chosen: Module
) -> Markup:
    """The tree. `amounts` are None while they are being estimated."""
    if not rows:
        return note("No module has such a name or class.")
    lines = [_row(row, layouts, amounts, row.module is chosen) for row in rows[:MOST_ROWS]]
    more = len(rows) - MOST_ROWS
    return join(
        tag("div", lines, cls="hpx-wb-rows", role="tree", aria_label="Modules"),
        more > 0 and note(f"{more:,} more rows: search, or close a branch."),
    )


def _row(row: Row, layouts: RowLayouts, amounts: Amounts | None, chosen: bool) -> Markup:
    module, repeats = row.module, len(row.module.repeats)
    twist = module.children and tag(
        "button",
        cls="hpx-wb-twist",
        tabindex=-1,
        data_do=do("fold_module", key=row.key),
        aria_label=f"{'Close' if row.is_open else 'Open'} {row.key or module.label}",
    )
    name = tag(
        "button",
        tag("span", _breakable(module.folded_label)),
        repeats > 1 and tag("small", f"×{repeats}"),
        cls="hpx-wb-name",
        aria_label=module.folded_label,
        tabindex=None if chosen else -1,
        title=f"{module.name} {module.kind}".strip(),
    )
    return tag(
        "div",
        twist or tag("span"),
        name,
        _amount(amounts[0] if amounts else None, row, "memory"),
        _amount(amounts[1] if amounts else None, row, "sent"),
        tag("div", layouts.html(row), cls="hpx-wb-layouts"),
        cls="hpx-wb-row",
        style=f"--depth:{min(row.depth, 8)}",
        role="treeitem",
        aria_level=row.depth + 1,
        aria_selected=str(chosen).lower(),
        aria_expanded=str(row.is_open).lower() if module.children else None,
        data_key=row.key or ".",
        data_do=do("focus_module", name=module.name),
        data_reveal=chosen,
    )


def _amount(totals: Counter[Module] | None, row: Row, kind: str) -> Child:
    """A figure over a bar that shows its share of the model's."""
    if totals is None:
        return tag("span", "…", cls=f"hpx-wb-amount {kind} none")
    amount = sum(totals[module] for module in row.alike)
    if not amount:
        return tag("span", "–", cls=f"hpx-wb-amount {kind} none")
    share = amount / max(totals[list(row.module.lineage())[-1]], 1)
    return tag(
        "span", bytes_text(amount), cls=f"hpx-wb-amount {kind}", style=f"--share:{share:.1%}"
    )


@functools.lru_cache(maxsize=1024)
def _breakable(name: str) -> Markup:
    """The name with line breaks allowed after underscores and between capitalised words."""
    return Markup("<wbr>").join(re.split(r"(?<=_)|(?<=[a-z])(?=[A-Z])", name))
