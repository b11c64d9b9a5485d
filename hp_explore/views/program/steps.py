"""What the ranks do and why, as a short list: calls, collectives, and their reasons."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from hp_explore.display import listed
from hp_explore.graph.program import Call, Region
from hp_explore.graph.wording import module_words, value_words
from hp_explore.inference.steps import (
    Collective,
    Compute,
    Reshard,
    Send,
    ShardedValue,
    Source,
    Step,
)
from hp_explore.layout import Axis, Hop, Layout
from hp_explore.plan.layer_numbers import fold_layers
from hp_explore.views.html.markup import Child, badge, button, classes, do, join, note, tag
from hp_explore.views.html.words import bytes_text, counted
from hp_explore.views.layout.layout_summary import layout_html, parts_html
from hp_explore.views.program.index import Focus, ProgramIndex
from hp_explore.views.program.tensors import gradient_name, short_name

# Past this many calls, those that need nothing are left out.
FEW_CALLS = 5
# Past this many lines, like ones are folded.
MOST_STEPS = 24
# Up to this many calls can be listed in full.
MOST_CALLS = 200


@dataclass(frozen=True, slots=True)
class StepLine:
    """One call or reshard in the list. `collective` is its number in the `ProgramIndex`."""

    title: str
    subject: str
    before: tuple[Layout, ...]
    after: tuple[Layout, ...]
    why: str = ""
    remedy: str = ""
    call: Call | None = None
    collective: int | None = None
    has_rule: bool = True


def collective_text(collective: Collective) -> str:
    return f"{collective.kind.replace('_', '-')} over {', '.join(collective.axes)}"


def local_hop_text(hop: Hop) -> str:
    """The name of a hop that sends nothing."""
    return "slice" if hop.kind == "slice" else "make partial"


def axes_used(collectives: Iterable[Collective]) -> list[Axis]:
    return [axis for each in collectives if each.hop for axis in each.hop.axes]


def value_sent(collective: Collective) -> ShardedValue:
    """The value that a collective sends, or sends the gradient of."""
    assert collective.step is not None
    return collective.step.local if isinstance(collective.step, Source) else collective.step.source


def lines_of(
    index: ProgramIndex,
    focus: Focus,
    phase: str = "forward",
    wrong: Call | None = None,
    *,
    every: bool = False,
) -> list[StepLine]:
    """The steps of `focus`. Of many calls, unless `every`, it keeps only the noteworthy."""
    region = focus.region if isinstance(focus, Call) else focus
    steps = index.steps_of(focus)
    count = count_calls(index, focus)
    brief = count > (MOST_CALLS if every else FEW_CALLS)
    lines: list[StepLine] = []
    for step in steps if phase == "forward" else reversed(steps):
        if isinstance(step, Compute):
            is_wrong = wrong is not None and wrong in (step.call, step.part_of)
            if (
                not brief
                or not step.has_rule
                or is_wrong
                or (count <= MOST_CALLS and _leaves_partial(step, phase))
            ):
                lines += _call_lines(step, region, phase)
        if index.sent_by(step) or (not brief and isinstance(step, Reshard)):
            lines += _reshard_lines(index, step, region, phase, brief)
    if phase == "backward":
        used = {local.value for step in steps for local in getattr(step, "operands", ())}
        for value, source in index.rank_program.sources.items():
            if value in used or region.parent is None:
                lines += _reshard_lines(index, source, region, phase, brief)
    return lines


def count_calls(index: ProgramIndex, focus: Focus) -> int:
    return sum(isinstance(step, Compute) for step in index.steps_of(focus))


def _leaves_partial(step: Compute, phase: str) -> bool:
    return phase == "forward" and any(
        len(local.layout.partials) > len(step.passed) for local in step.results
    )


def _call_lines(step: Compute, region: Region, phase: str) -> Iterator[StepLine]:
    name, call = step.call.op.name, step.recorded_call
    inside = step.region.name.removeprefix(region.name).lstrip(".")
    inside = inside and f"in {module_words(inside)}"
    if phase == "forward":
        before = tuple(local.layout for local in step.operands)
        after = tuple(local.layout for local in step.results)
        yield StepLine(name, inside, before, after, step.why, call=call, has_rule=step.has_rule)
        return
    before = tuple(local.grad for local in step.results if local.grad)
    after = tuple(local.grad for local in step.operands if local.grad)
    if before and after:
        partial = [
            value_words(local.value)
            for local in step.operands
            if local.grad and local.grad.partials
        ]
        why = "Each rank differentiates its own call."
        if partial:
            why += f" That leaves the gradient of {listed(partial)} as a partial sum."
        yield StepLine(name, inside, before, after, why, call=call, has_rule=step.has_rule)


def _reshard_lines(
    index: ProgramIndex, step: Step | Source, region: Region, phase: str, brief: bool
) -> Iterator[StepLine]:
    numbers = [n for n, each in index.sent_by(step).items() if each.phase == phase]
    if isinstance(step, Reshard) and phase == "forward" and not brief:
        name = short_name(step.source.value, region)
        for hop in step.forward:
            if hop.communicates:
                yield _collective_line(index, numbers.pop(0), region)
            else:
                kept = "its own shard" if hop.kind == "slice" else f"a term of the {hop.reduction}"
                why = f"Each rank keeps {kept}; nothing is sent."
                yield StepLine(local_hop_text(hop), name, (hop.source,), (hop.target,), why)
    yield from (_collective_line(index, number, region) for number in numbers)


def _collective_line(index: ProgramIndex, number: int, region: Region) -> StepLine:
    collective = index.collective(number)
    local, hop = value_sent(collective), collective.hop
    name = short_name(local.value, region)
    name = gradient_name(name) if collective.of_gradient else name
    if isinstance(collective.step, Send):
        name += f", stage {collective.step.source.stage} and {collective.step.target.stage}"
    before, after = ((hop.source,), (hop.target,)) if hop else ((), ())
    return StepLine(
        collective_text(collective),
        name,
        before,
        after,
        collective.why,
        collective.remedy,
        collective=number,
    )


def traffic_html(index: ProgramIndex, lines: Sequence[StepLine]) -> Markup:
    numbers = [line.collective for line in lines if line.collective is not None]
    if not numbers:
        return badge("no communication", "good")
    sent = bytes_text(sum(index.collective(number).bytes for number in numbers))
    says = f"{counted(len(numbers), 'collective')}, {sent} in this pass"
    return badge(says, "sends", title="What a device sends in this pass, for one microbatch")


def _folded(lines: Sequence[StepLine]) -> list[tuple[StepLine, int]]:
    """Lines that differ only in a layer's number, once each, with how many there are."""
    if sum(line.collective is not None or not line.has_rule for line in lines) <= MOST_STEPS // 2:
        return [(line, 1) for line in lines]
    first: dict[object, StepLine] = {}
    counts: Counter[object] = Counter()
    for line in lines:
        key = (line.title, fold_layers(line.subject, leading=True), line.before, line.after)
        first.setdefault(key, line)
        counts[key] += 1
    return [(line, counts[key]) for key, line in first.items()]


def lines_html(
    index: ProgramIndex,
    lines: Sequence[StepLine],
    *,
    live: bool = False,
    wrong: Call | None = None,
    chosen: Collective | None = None,
    new: Sequence[StepLine] = (),
) -> Markup:
    """The list. With `live`, its steps are buttons, and their reasons open on demand.

    `wrong` is the call that failed a run, and `new` are the lines that the last edit added.
    """
    if not lines:
        return note("Each rank works on its own shards, and nothing is sent.")
    folded = _folded(lines)
    shown = folded[: MOST_CALLS + MOST_STEPS]
    # The line to be read first: it is scrolled to, and its reason is open.
    urgent = [line for line, _ in shown if wrong is not None and line.call is wrong]
    urgent += [line for line, _ in shown if line in new]
    urgent += [line for line, _ in shown if line.collective is not None or not line.has_rule]
    rows = []
    for line, count in shown:
        is_first = bool(urgent) and line is urgent[0]
        is_open = not urgent or (len(new) <= 1 and (is_first or len(shown) <= 2))
        reason = _reason(line, is_open) if live else tag("p", line.why)
        marks = count > 1 and badge(f"×{count}"), line in new and badge("new", "new")
        rows.append(_row(index, line, marks, reason, live, wrong, chosen, is_first))
    left_out = len(folded) - len(rows)
    sent = [index.collective(line.collective) for line, _ in folded if line.collective is not None]
    axes = [axis for line, _ in folded for each in line.before + line.after for axis in each.axes]
    return join(
        tag("ol", rows, cls="hpx-steps"),
        left_out > 0 and note(f"And {left_out:,} more."),
        parts_html([*axes, *axes_used(sent)]),
    )


def _reason(line: StepLine, is_open: bool) -> Child:
    text = tag("p", line.why, line.remedy and tag("span", f" {line.remedy}", cls="hpx-remedy"))
    # The browser keeps what the user has opened, until the key changes.
    return tag("details", tag("summary", "why"), text, open=is_open, data_key=str(is_open))


def _row(
    index: ProgramIndex,
    line: StepLine,
    marks: Child,
    reason: Child,
    live: bool,
    wrong: Call | None,
    chosen: Collective | None,
    is_first: bool,
) -> Markup:
    is_open = line.collective is not None and index.collective(line.collective) is chosen
    label: Child = line.title
    action = None
    if line.collective is not None:
        label = line.title, tag("small", bytes_text(index.collective(line.collective).bytes))
        action = (
            do("close_collective") if is_open else do("open_collective", number=line.collective)
        )
    elif live and line.call and line.call.results and len(index.program.calls) > 1:
        action = do("focus_call", value=line.call.results[0].name)
    head = (
        button(label, action, on=is_open or None, cls="hpx-what")
        if live and action
        else tag("span", label, cls="hpx-what")
    )
    made = line.call.results if live and line.call and not line.has_rule else ()
    is_wrong = wrong is not None and line.call is wrong
    flow = [
        map(layout_html, line.before),
        bool(line.after) and tag("span", "→"),
        map(layout_html, line.after),
    ]
    return tag(
        "li",
        tag(
            "div",
            head,
            marks,
            tag("span", flow, cls="hpx-layouts"),
            line.subject and tag("span", line.subject, cls="hpx-subject", title=line.subject),
            not line.has_rule and badge("no rule", "warn"),
            [button("Guess a rule", do("guess_rule", value=value.name)) for value in made[:1]],
            is_wrong and badge("first wrong result", "bad"),
            cls="hpx-flow",
        ),
        reason,
        cls=classes("hpx-step", sends=line.collective is not None, wrong=is_wrong),
        data_reveal=live and is_first and f"{line.title} {line.subject} {line.before}",
    )
