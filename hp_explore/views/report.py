"""A plan as one HTML page that loads nothing: estimates, pins, collectives, pictures and code."""

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from markupsafe import Markup

from hp_explore.codegen import generate
from hp_explore.cost import HARDWARE, Cost, Hardware, estimate
from hp_explore.errors import PlanError
from hp_explore.inference import RankProgram
from hp_explore.plan.files import plan_to_text
from hp_explore.views.cell import overview_html, style_sheet
from hp_explore.views.html.markup import Child, badge, chart, classes, note, table, tag
from hp_explore.views.html.step_words import step_phrases
from hp_explore.views.html.words import bytes_text, counted, seconds_text, type_text
from hp_explore.views.layout.layout_summary import parts_html
from hp_explore.views.program.code import forward_html
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import axes_used
from hp_explore.views.workbench import charts
from hp_explore.views.workbench.comparison import sent_by_group, time_parts
from hp_explore.views.workbench.headlines import error_badge, rates
from hp_explore.views.workbench.module_index import modules_of
from hp_explore.views.workbench.timeline import timeline_html
from hp_explore.views.workbench.timeline_bars import step_bars

_MOST_MODULES = 60
_ROWS_IN_VIEW = 8
# The browser itself then refuses to fetch anything.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"


def report_html(rank_program: RankProgram, hardware: Any = "h100", **step: Any) -> str:
    """The report's page. `hardware` and `step` are the arguments of `estimate`."""
    index, cost = ProgramIndex(rank_program), estimate(rank_program, hardware, **step)
    program, has_charts = index.program, importlib.util.find_spec("plotly") is not None
    is_model = bool(modules_of(program).root.children)
    title = f"{program.name} on {index.mesh}"
    head = (
        Markup('<meta charset="utf-8">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", title),
        tag("style", Markup(style_sheet() + _own_file("report.css"))),
    )
    main = (
        tag("h1", title),
        _subject(index),
        _headlines(cost),
        note(
            f"Estimates of one {_step_text(cost, step)} on "
            f"{index.mesh.size:,} × {cost.hardware.name}, {_figures_text(cost.hardware)}. Nothing "
            f"here was measured. {cost.accuracy}"
        ),
        [tag("p", text, cls="hpx-report-warning") for text in cost.notes],
        has_charts and _timeline(cost),
        has_charts and tag("div", _charts(index, cost), cls="hpx-report-charts"),
        tag("h2", "Tensors"),
        _legend(),
        tag(
            "div",
            overview_html(index, program.root),
            cls=classes("hpx-report-root", model=is_model),
        ),
        tag("h2", "Collectives"),
        _collectives(index, cost),
        tag("h2", "Modules and their code"),
        _modules(index),
        tag("h2", "Plan file"),
        tag("pre", plan_to_text(index.plan), cls="hpx-source", tabindex=0),
    )
    body = tag("body", tag("main", main), has_charts and _scripts(), cls="hpx hpx-report")
    return f"<!doctype html>\n{tag('html', tag('head', head), body, lang='en')}\n"


def _step_text(cost: Cost, step: Mapping[str, Any]) -> str:
    plan, recompute = cost.costs.ranks.plan, cost.costs.settings.recompute
    if recompute is not None or not cost.training:
        plan = plan.replace(recompute=recompute if cost.training else None)
    details = [f"optimizer {step.get('optimizer', 'adam')}"] * cost.training
    details += [*step_phrases(plan), f"trainer {cost.trainer}"]
    return f"{'training' if cost.training else 'inference'} step ({', '.join(details)})"


def _timeline(cost: Cost) -> Child:
    try:
        drawn = timeline_html(cost, step_bars(cost))
    except PlanError as too_large:
        drawn = note(str(too_large))
    return tag(
        "figure",
        tag("figcaption", "Timeline of a step", cls="hpx-heading"),
        drawn,
        cls="hpx-report-timeline",
    )


def _figures_text(hardware: Hardware) -> str:
    if HARDWARE.get(hardware.name) == hardware:
        return "from its data sheet"
    return (
        f"with {hardware.flops / 1e12:g} TFLOP/s, {hardware.node_size} devices in a node, "
        f"{bytes_text(hardware.link_bandwidth)}/s in a node and "
        f"{bytes_text(hardware.network_bandwidth)}/s between nodes"
    )


def _own_file(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _scripts() -> Child:
    from plotly.offline import get_plotlyjs

    return [tag("script", Markup(source)) for source in (get_plotlyjs(), _own_file("report.js"))]


def _subject(index: ProgramIndex) -> Markup:
    program = index.program
    parameters = sum(value.type.numel for value in program.params.values())
    inputs = [
        tag("code", f"{name} {type_text(value.type.dtype, value.type.shape)}")
        for name, value in program.inputs.items()
    ]
    return tag("p", tag("span", counted(parameters, "parameter")), inputs, cls="hpx-row hpx-muted")


def _headlines(cost: Cost) -> Markup:
    def tile(title: str, figure: Child, parts: dict[str, str]) -> Markup:
        listed = [(tag("dt", name), tag("dd", value)) for name, value in parts.items()]
        return tag(
            "section", tag("h3", title, cls="hpx-heading"), tag("p", figure), tag("dl", listed)
        )

    times = time_parts(cost)
    sent, room = cost.bytes_by("axis"), bytes_text(cost.hardware.memory)
    verdict = badge(
        f"fits {room}" if cost.fits else f"does not fit {room}", "good" if cost.fits else "bad"
    )
    held = {charts.MEMORY_KINDS[kind][0]: size for kind, size in cost.memory.items()}
    return tag(
        "div",
        tile(
            "Step",
            (seconds_text(cost.seconds), error_badge(cost)),
            {k: seconds_text(v) for k, v in times.items() if v} | rates(cost),
        ),
        tile(
            "Memory on the fullest device",
            (bytes_text(cost.total_memory), verdict),
            {kind: bytes_text(size) for kind, size in held.items() if size},
        ),
        tile(
            "Sent in a step",
            bytes_text(sum(sent.values())),
            {f"over {axes}": bytes_text(size) for axes, size in sent.items()},
        ),
        cls="hpx-report-tiles",
    )


def _charts(index: ProgramIndex, cost: Cost) -> Iterator[Markup]:
    modules = modules_of(index.program)
    figures = {"Memory by kind": charts.memory_figure({"this plan": cost})}
    if cost.bytes_by("axis"):
        figures["Bytes by mesh axis"] = charts.bytes_by_axis_figure(cost)
    if modules.root.children:
        figures["Memory by module"] = charts.memory_by_module_figure(modules, cost)
    if modules.root.children and cost.bytes_by("axis"):
        figures["Bytes by module"] = charts.bytes_by_module_figure(modules, index.mesh, cost)
    for title, figure in figures.items():
        yield tag("figure", tag("figcaption", title, cls="hpx-heading"), chart(figure, title))


def _legend() -> Markup:
    return note(
        "A layout has one entry per dimension: the mesh axes that shard it, or _ for none. ",
        tag("code", "sum(tp)"),
        " after it marks a partial sum: each rank along tp holds a term. Numbers in a picture are "
        "ranks, and each rank keeps its colour. The pictures and their counts are of the "
        "forward pass.",
    )


def _collectives(index: ProgramIndex, cost: Cost) -> Child:
    groups = sorted(sent_by_group(index, cost).items(), key=lambda item: -item[1].bytes)
    if not groups:
        return note("This plan needs no communication.")
    rows: list[list[Child]] = [
        [
            tag("code", group.module or index.program.name),
            group.what,
            group.phase,
            f"{sent.places:,}",
            f"{sent.times:,}",
            bytes_text(sent.bytes),
            sent.why,
        ]
        for group, sent in groups
    ]
    header = ("module", "collective", "pass", "count", "times sent", "sent", "why")
    smaller = [sent.bytes for _, sent in groups[_ROWS_IN_VIEW:]]
    rest = f"{counted(len(smaller), 'smaller kind')}, {bytes_text(sum(smaller))} together"
    total = bytes_text(sum(sent.bytes for _, sent in groups))
    return (
        note(
            f"The rows add up to the step's {total}. The count is of places in the program, and "
            "microbatches and recomputation may send each several times.",
            index.plan.pipeline is not None and " They add up one device from each stage.",
        ),
        table(header, rows[:_ROWS_IN_VIEW]),
        bool(smaller) and tag("details", tag("summary", rest), table(header, rows[_ROWS_IN_VIEW:])),
        parts_html(axes_used(index.collectives)),
    )


def _modules(index: ProgramIndex) -> Iterator[Child]:
    modules, forwards = modules_of(index.program), generate(index.rank_program).forwards
    for forward in forwards[:_MOST_MODULES]:
        module = modules.owner(forward.modules[0])
        folded = dict.fromkeys(map(modules.folded_name, forward.modules))
        names = module.name if len(forward.modules) == 1 else ", ".join(folded)
        count = len(forward.modules) > 1 and badge(f"×{len(forward.modules)}")
        yield tag(
            "details",
            tag("summary", tag("b", forward.title), tag("code", names), count),
            module.parent is not None and overview_html(index, module.region),
            forward_html(forward),
            open=len(forwards) == 1,
        )
    if len(forwards) > _MOST_MODULES:
        yield note(f"And {counted(len(forwards) - _MOST_MODULES, 'more module')}.")
