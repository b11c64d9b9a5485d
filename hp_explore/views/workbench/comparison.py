"""Two plans for one program, side by side: cost, pins, collectives and code."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from hp_explore.codegen import Forward, generate
from hp_explore.cost import Cost
from hp_explore.cost.result import Sent
from hp_explore.inference.steps import Collective
from hp_explore.plan import Plan
from hp_explore.plan.difference import Change, differences
from hp_explore.views.html.markup import Child, badge, classes, join, note, tag
from hp_explore.views.html.words import bytes_text, counted, seconds_text
from hp_explore.views.layout.layout_summary import layout_html, parts_html
from hp_explore.views.program.code import diff_html
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import axes_used, collective_text
from hp_explore.views.program.tensors import PARAMETER_SECTIONS
from hp_explore.views.workbench.charts import MEMORY_KINDS
from hp_explore.views.workbench.headlines import rates
from hp_explore.views.workbench.module_index import ModuleIndex, modules_of
from hp_explore.views.workbench.pinned_layouts import PinnedLayouts, pinned_words

_MOST_ROWS = 40
_MOST_LISTINGS = 8
_MOST_STARTS = 3
_NOT_LAYOUTS = (
    "mesh",
    "pipeline",
    "microbatches",
    "recompute",
    "precision",
    "loss_chunks",
    "module_overrides",
    "injections",
    "rules",
    "implementations",
)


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


class SentTotal(NamedTuple):
    """What a group of collectives sends in a step."""

    places: int  # How many of the listed collectives it has.
    times: int
    bytes: int
    why: str


def sent_by_group(index: ProgramIndex, cost: Cost) -> dict[CollectiveGroup, SentTotal]:
    """The step's collectives as the trainer sends them. Their bytes add up to its total."""
    modules, found = modules_of(index.program), defaultdict[CollectiveGroup, list[Sent]](list)
    for sent in cost.sent:
        what = f"{sent.kind.replace('_', '-')} over {', '.join(sent.collective.axes)}"
        found[group_of(modules, sent.collective)._replace(what=what)].append(sent)
    return {
        group: SentTotal(
            len(alike),
            sum(each.times for each in alike),
            sum(each.bytes for each in alike),
            alike[0].collective.why,
        )
        for group, alike in found.items()
    }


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
    title: str,
    names: Sequence[str],
    rows: Iterable[ComparisonRow],
    same: str = "",
    totals: Sequence[ComparisonRow] = (),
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
        drawn(totals),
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
        *(
            ComparisonRow(name, ours, theirs, ours != theirs)
            for name, ours in rates(left).items()
            for theirs in [rates(right).get(name)]
        ),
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


def _starts_text(plan: Plan) -> str | None:
    if not (starts := plan.pipeline and plan.pipeline.starts):
        return None
    more = ", …" * (len(starts) > _MOST_STARTS)
    return f"{len(starts) + 1} stages: {', '.join(starts[:_MOST_STARTS])}{more}"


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

    changes = [each for each in differences(left.plan, right.plan) if each.section in _NOT_LAYOUTS]
    # Each stage's first module may differ, and those rows must not crowd out the rest.
    starts = [each for each in changes if each.key.startswith("starts")]
    if len(starts) > _MOST_STARTS:
        changes = [each for each in changes if each not in starts]
        changes.append(Change("pipeline", "starts", *map(_starts_text, (left.plan, right.plan))))
    rows = [
        ComparisonRow((tag("small", each.section), " ", each.key), each.before, each.after, True)
        for each in changes
    ]
    for section, name in sides[0] | sides[1]:
        ours, theirs = (side.get((section, name), {}) for side in sides)
        first = next(iter((ours or theirs).values()))[0]
        words, module = pinned_words(left.program, section, first), modules.owner(first).name
        folded = modules.folded_name(module).join(words.rsplit(module, 1)) if module else words
        heading = tag("small", section), " ", name if section in PARAMETER_SECTIONS else folded
        rows.append(ComparisonRow(heading, cell(ours), cell(theirs), ours != theirs))
    return rows


def _sent_row(heading: Child, *sides: Sequence[SentTotal]) -> ComparisonRow:
    times = [sum(each.times for each in side) for side in sides]
    sent = [sum(each.bytes for each in side) for side in sides]
    cells = [
        (bytes_text(size), " ", tag("small", f"in {counted(count, 'call')}")) if count else "none"
        for count, size in zip(times, sent, strict=True)
    ]
    differs = (times[0], sent[0]) != (times[1], sent[1])
    change = change_html(sent[0], sent[1], bytes_text)
    return ComparisonRow(heading, cells[0], (cells[1], change), differs)


def collectives_html(left: Side, right: Side) -> Markup:
    sides = [sent_by_group(side.index, side.cost) for side in (left, right)]
    rows = [
        _sent_row(
            (tag("b", group.what), " ", tag("small", group.phase), tag("br"), group.module),
            *([side[group]] if group in side else [] for side in sides),
        )
        for group in sides[0] | sides[1]
    ]
    total = _sent_row(tag("b", "all, in a step"), *([*side.values()] for side in sides))
    total = total._replace(differs=False)
    return _table("Collectives", (left.name, right.name), rows, "kind", [total] if rows else [])


def figures_html(left: Side, right: Side) -> Markup:
    names = left.name, right.name
    return join(
        _table("Estimated cost", names, cost_rows(left.cost, right.cost)),
        parts_html(axes_used([*left.index.collectives, *right.index.collectives])),
        _table("Pins", names, pin_rows(left.index, right.index), same="pin"),
        collectives_html(left, right),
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
