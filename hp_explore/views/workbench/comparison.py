"""Two plans for one program, side by side: cost, pins, collectives and code."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from hp_explore.codegen import Forward, generate
from hp_explore.cost import Cost
from hp_explore.inference.steps import Collective
from hp_explore.plan.difference import differences
from hp_explore.views.html.markup import Child, badge, classes, join, note, tag
from hp_explore.views.html.words import bytes_text, counted, seconds_text
from hp_explore.views.layout.layout_summary import layout_html, parts_html
from hp_explore.views.program.code import diff_html
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import axes_used, collective_text
from hp_explore.views.program.tensors import PARAMETER_SECTIONS
from hp_explore.views.workbench.charts import MEMORY_KINDS
from hp_explore.views.workbench.module_index import ModuleIndex, modules_of
from hp_explore.views.workbench.pinned_layouts import PinnedLayouts, pinned_words

_MOST_ROWS = 40
_MOST_LISTINGS = 8
_NOT_LAYOUTS = ("mesh", "pipeline", "module_overrides", "injections", "rules")


@dataclass(frozen=True)
class Side:
    """One of the two plans."""

    name: str
    index: ProgramIndex
    cost: Cost


class CollectiveGroup(NamedTuple):
    """Collectives that differ only in the number of their layer."""

    module: str
    what: str
    phase: str


class ComparisonRow(NamedTuple):
    heading: Child
    left: Child
    right: Child
    differs: bool


def group_of(modules: ModuleIndex, collective: Collective) -> CollectiveGroup:
    module = modules.folded_name(collective.module)
    return CollectiveGroup(module, collective_text(collective), collective.phase)


def grouped_collectives(
    index: ProgramIndex, training: bool
) -> dict[CollectiveGroup, list[Collective]]:
    modules, found = modules_of(index.program), defaultdict(list)
    for each in index.collectives:
        if training or each.phase == "forward":
            found[group_of(modules, each)].append(each)
    return dict(found)


def change_html(before: float, after: float, text: Callable[[float], str]) -> Child:
    """By how much `after` is more, which is worse, or less."""
    if text(before) == text(after):
        return None
    more = after > before
    amount = text(abs(after - before))
    return tag(
        "span",
        f"{'▲' if more else '▼'} {amount}",
        cls=f"hpx-wb-change {'worse' if more else 'better'}",
    )


def _table(
    title: str, names: Sequence[str], rows: Iterable[ComparisonRow], same: str = ""
) -> Markup:
    """A table of both plans. With `same`, a noun, equal rows are folded away under their count."""

    def drawn(some: Sequence[ComparisonRow]) -> Markup:
        lines = [
            tag(
                "div",
                tag("div", row.heading, role="rowheader"),
                [tag("div", cell or "–", role="cell") for cell in (row.left, row.right)],
                cls=classes("hpx-wb-pair", differs=row.differs),
                role="row",
            )
            for row in some[:_MOST_ROWS]
        ]
        return join(lines, len(some) > _MOST_ROWS and note(f"And {len(some) - _MOST_ROWS:,} more."))

    rows = list(rows)
    agreeing = [row for row in rows if same and not row.differs]
    head = [tag("div", text, role="columnheader") for text in (title, *names)]
    return tag(
        "section",
        tag("div", head, cls="hpx-wb-pair head", role="row"),
        drawn([row for row in rows if row.differs or not same]),
        bool(agreeing)
        and tag(
            "details",
            tag("summary", f"{counted(len(agreeing), same)} alike in both"),
            drawn(agreeing),
        ),
        not rows and note("None in either."),
        cls="hpx-wb-pairs",
        role="table",
        aria_label=title,
        data_key=title,
    )


def cost_rows(left: Cost, right: Cost) -> list[ComparisonRow]:
    def rows(
        total: str, parts: Callable[[Cost], Mapping[str, float]], text: Callable[[float], str]
    ) -> Iterator[ComparisonRow]:
        ours, theirs = parts(left), parts(right)
        pairs: list[tuple[Child, float, float]] = [
            (total, sum(ours.values()), sum(theirs.values()))
        ]
        pairs += [
            (tag("span", name, cls="hpx-wb-part"), ours.get(name, 0), theirs.get(name, 0))
            for name in {**ours, **theirs}
            if ours.get(name) or theirs.get(name)
        ]
        for heading, before, after in pairs:
            change = change_html(before, after, text)
            yield ComparisonRow(heading, text(before), (text(after), change), change is not None)

    def verdict(cost: Cost) -> Child:
        return "yes" if cost.fits else badge("no", "bad")

    fits = f"fits {bytes_text(left.hardware.memory)}"
    return [
        *rows("step", time_parts, seconds_text),
        *rows("memory", lambda c: {MEMORY_KINDS[k][0]: n for k, n in c.memory.items()}, bytes_text),
        ComparisonRow(fits, verdict(left), verdict(right), left.fits != right.fits),
        *rows(
            "sent", lambda c: {f"over {a}": n for a, n in c.bytes_by("axis").items()}, bytes_text
        ),
    ]


def time_parts(cost: Cost) -> dict[str, float]:
    parts = {"compute": cost.compute, "communication": cost.communication}
    return parts | {"pipeline bubble": cost.bubble}


def _pins_by_tensor(index: ProgramIndex) -> dict[tuple[str, str], dict[str, list[str]]]:
    """For a section and a tensor of all repeats: each pinned layout, and the names that have it."""
    modules = modules_of(index.program)
    found: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
    for section, name, layout in PinnedLayouts(index).by_name():
        found[section, modules.folded_name(name)].setdefault(str(layout), []).append(name)
    return found


def pin_rows(left: ProgramIndex, right: ProgramIndex) -> list[ComparisonRow]:
    """A row per pinned tensor, since two plans may spell the same pin with other patterns."""
    modules, sides = modules_of(left.program), (_pins_by_tensor(left), _pins_by_tensor(right))

    def cell(layouts: dict[str, list[str]]) -> Child:
        return [
            tag(
                "div",
                layout_html(layout, pinned=True),
                len(names) < len(modules.counterparts(names[0]))
                and tag(
                    "small", f" in {counted(len(names), 'repeat')}", title=", ".join(names[:8])
                ),
            )
            for layout, names in layouts.items()
        ]

    rows = [
        ComparisonRow(
            (tag("small", change.section), " ", change.key), change.before, change.after, True
        )
        for change in differences(left.plan, right.plan)
        if change.section in _NOT_LAYOUTS
    ]
    for section, name in sides[0] | sides[1]:
        ours, theirs = (side.get((section, name), {}) for side in sides)
        first = next(iter((ours or theirs).values()))[0]
        words, module = pinned_words(left.program, section, first), modules.owner(first).name
        folded = modules.folded_name(module).join(words.rsplit(module, 1)) if module else words
        heading = tag("small", section), " ", name if section in PARAMETER_SECTIONS else folded
        rows.append(ComparisonRow(heading, cell(ours), cell(theirs), ours != theirs))
    return rows


def collective_rows(left: Side, right: Side) -> list[ComparisonRow]:
    sides = [grouped_collectives(side.index, side.cost.training) for side in (left, right)]
    rows = []
    for kind in sides[0] | sides[1]:
        counts = [len(side.get(kind, ())) for side in sides]
        sent = [sum(each.bytes for each in side.get(kind, ())) for side in sides]
        cells = [
            f"{n:,} × {bytes_text(size / n)}" if n else "none"
            for n, size in zip(counts, sent, strict=True)
        ]
        heading = tag("b", kind.what), " ", tag("small", kind.phase), tag("br"), kind.module
        differs = (counts[0], sent[0]) != (counts[1], sent[1])
        rows.append(
            ComparisonRow(
                heading, cells[0], (cells[1], change_html(sent[0], sent[1], bytes_text)), differs
            )
        )
    return rows


def figures_html(left: Side, right: Side) -> Markup:
    names = left.name, right.name
    return join(
        _table("Estimated cost", names, cost_rows(left.cost, right.cost)),
        parts_html(axes_used([*left.index.collectives, *right.index.collectives])),
        _table("Pins", names, pin_rows(left.index, right.index), same="pin"),
        _table("Collectives", names, collective_rows(left, right), same="kind"),
    )


def differing_code(left: Side, right: Side) -> list[tuple[str, Forward, Forward]]:
    """The modules whose generated `forward` differs, repeats once."""
    modules = modules_of(left.index.program)
    codes = [generate(side.index.rank_program).forwards for side in (left, right)]
    ours, theirs = ({name: each for each in code for name in each.modules} for code in codes)
    pairs: dict[tuple[str, str], tuple[list[str], Forward, Forward]] = {}
    for name in filter(theirs.__contains__, ours):
        texts = ours[name].generated_text, theirs[name].generated_text
        if texts[0] != texts[1]:
            pairs.setdefault(texts, ([], ours[name], theirs[name]))[0].append(name)
    found = []
    for names, one, other in pairs.values():
        folded = list(dict.fromkeys(map(modules.folded_name, names)))
        title = names[0] if len(names) == 1 else folded[0]
        more = f" and {len(folded) - 1} more" if folded[1:] else ""
        found.append(((title or modules.root.label) + more, one, other))
    return found


def code_html(left: Side, right: Side) -> Markup:
    differing = differing_code(left, right)
    listings = [
        tag(
            "details",
            tag("summary", title),
            diff_html(one.generated_text, other.generated_text, (left.name, right.name)),
            open=n < 3,
            data_key=title,
        )
        for n, (title, one, other) in enumerate(differing[:_MOST_LISTINGS])
    ]
    more = len(differing) - len(listings)
    return join(
        listings or note("The generated code is the same."),
        more > 0 and note(f"And {counted(more, 'more module')}."),
    )
