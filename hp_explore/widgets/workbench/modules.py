"""The Modules page: the tree, the breadcrumb of the chosen module, and its data-flow diagram."""

from dataclasses import dataclass
from typing import Any

from hp_explore.graph.program import Call, Region, Value
from hp_explore.graph.walk import is_leaf
from hp_explore.inference.steps import Collective, Source
from hp_explore.views.html.markup import Child, button, choice, do, field, note, tag
from hp_explore.views.workbench.diagram import Diagram, value_text
from hp_explore.views.workbench.flow import FlowNode, flow_of
from hp_explore.views.workbench.module_index import Module, modules_of
from hp_explore.views.workbench.pinned_layouts import PinnedLayouts
from hp_explore.views.workbench.tree import (
    RowLayouts,
    amounts_of,
    first_open,
    tree_html,
    visible_rows,
)
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session, is_model
from hp_explore.widgets.workbench.common import cost_if_any

# A module of this few calls is shown in the diagram of the module around it.
_FEW_CALLS = 4
_SIDES = {"tree": "Tree", "flow": "Data flow", "mesh": "Mesh"}


@dataclass
class TreeState:
    query: str = ""
    opened: set[str] | None = None
    followed: str = ""  # The module that the tree last opened its way to.


@dataclass
class _ClickedInDiagram:
    """The collective that was opened from a diagram, and the module that the diagram showed."""

    collective: Collective | None = None
    region: Region | None = None


def chosen_module(session: Session) -> Module:
    return modules_of(session.program).by_name[session.region.name]


@pane("side", order=10, when=is_model)
def side_switch(session: Session) -> Child:
    side = session.view.side
    buttons = [
        button(label, do("set_view", side=name), on=name == side) for name, label in _SIDES.items()
    ]
    return tag("div", buttons, cls="hpx-segmented hpx-wb-sides", data_side=side)


@pane("side", when=is_model)
def tree(session: Session) -> Child:
    modules, state = modules_of(session.program), session.state(TreeState)
    chosen = chosen_module(session)
    if session.collective:
        chosen = modules.owner(session.collective.module)
    if state.opened is None:
        state.opened = first_open(modules)
    if state.followed != chosen.name:
        state.followed = chosen.name
        state.opened.update(modules.folded_name(module.name) for module in chosen.lineage())
    layouts = session.cached(
        RowLayouts, session.index, session.cached(PinnedLayouts, session.index)
    )
    cost = cost_if_any(session)
    amounts = session.cached(amounts_of, modules, cost) if cost else None
    find = field(
        state.query,
        do("find_modules"),
        "Find a module",
        type="search",
        placeholder="Find a module",
        data_live=True,
    )
    columns = (
        tag("span", "memory", title="Estimated, on the fullest device; all repeats together"),
        tag("span", "sent", title="In a step, by a device of its stage; all repeats together"),
    )
    return tag(
        "nav",
        tag("header", find, columns),
        tree_html(
            visible_rows(modules, chosen, state.opened, state.query), layouts, amounts, chosen
        ),
        cls="hpx-wb-tree",
    )


@action
def find_modules(session: Session, value: str) -> None:
    session.state(TreeState).query = value[:200]


@action
def fold_module(session: Session, key: str) -> None:
    state = session.state(TreeState)
    state.opened = (state.opened or set()) ^ {key}


@pane("tensors", order=5, when=is_model)
def breadcrumb(session: Session) -> Child:
    chosen = chosen_module(session)
    crumbs = [tag("li", _crumb(session, module)) for module in list(chosen.lineage())[::-1]]
    if isinstance(session.focus, Call):
        crumbs.append(tag("li", tag("b", session.focus.op.name)))
    way = tag("ol", crumbs, aria_label="Path of the chosen module")
    return tag("div", way, _scope(session, chosen), cls="hpx-wb-crumbs", data_key="crumbs")


def _crumb(session: Session, module: Module) -> Child:
    is_here, go = module.region is session.focus, do("focus_module", name=module.name)
    marks: dict[str, Any] = {
        "cls": "quiet",
        "aria_current": is_here and "page",
        "title": module.kind,
    }
    if len(module.repeats) == 1:
        return button(module.label if module.parent or is_here else "top", go, **marks)
    stem, _, number = module.label.rpartition(".")
    numbers = [each.label.rpartition(".")[2] for each in module.repeats]
    which = do("choose_repeat", name=module.name)
    return (
        button(stem or module.kind, go, **marks),
        choice(numbers, number, which, f"Which of {module.folded_label}"),
    )


def _scope(session: Session, chosen: Module) -> Child:
    count = len(modules_of(session.program).counterparts(chosen.name))
    everywhere = session.view.edit_all_repeats
    return count > 1 and tag(
        "div",
        tag("span", "Edit", cls="hpx-muted"),
        tag(
            "div",
            button(f"all {count:,}", do("set_view", edit_all_repeats=True), on=everywhere),
            button("only this", do("set_view", edit_all_repeats=False), on=not everywhere),
            cls="hpx-segmented",
        ),
        cls="hpx-wb-scope",
    )


@action
def choose_repeat(session: Session, name: str, value: str) -> None:
    """Choose the module on screen in repeat number `value` of the layer `name`."""
    stem, dot, _ = name.rpartition(".")
    wanted = stem + dot + value + session.region.name.removeprefix(name)
    session.focus, session.collective = modules_of(session.program).owner(wanted).region, None


def diagram_region(session: Session) -> Region:
    clicked = session.results(_ClickedInDiagram)
    if clicked.region and clicked.collective is session.collective:
        return clicked.region
    region = session.region
    return (
        region.parent
        if region.parent and is_leaf(region) and len(region.nodes) <= _FEW_CALLS
        else region
    )


def _diagram(session: Session, region: Region, phase: str) -> Diagram | None:
    def describe(value: Value) -> str:
        return value_text(value, session.dimension_names(value))

    index = session.index
    nodes, pinned = flow_of(index, region, phase), session.cached(PinnedLayouts, index)
    return Diagram(index, nodes, phase, pinned, describe) if nodes else None


@pane("flow", when=is_model)
def flow(session: Session) -> Child:
    region, phase = diagram_region(session), session.phase
    diagram = session.cached(_diagram, session, region, phase)
    label = modules_of(session.program).by_name[region.name].label
    title = f"{'Data' if phase == 'forward' else 'Gradient'} flow"
    return tag(
        "section",
        tag(
            "header",
            tag("span", title, cls="hpx-heading"),
            tag("span", label, cls="hpx-muted", title=label),
        ),
        tag("div", diagram.html(lambda node: _is_chosen(session, node), f"{title} of {label}"))
        if diagram
        else note("Nothing flows through this module."),
        cls="hpx-wb-flow",
        data_key="flow",
    )


def _is_chosen(session: Session, node: FlowNode) -> bool:
    if session.collective:
        held = node.inside if node.collective is None else [node.collective]
        return any(session.index.collective(number) is session.collective for number in held)
    return session.focus in node.calls or session.region in node.modules


@action
def show_collective(session: Session, number: int, in_diagram: bool = False) -> None:
    """Open a collective and the module that it stands in. A diagram that was clicked stays."""
    if collective := session.index.find(number):
        clicked = session.results(_ClickedInDiagram)
        clicked.region = diagram_region(session) if in_diagram else None
        clicked.collective = collective
        step, owner = collective.step, modules_of(session.program).owner(collective.module)
        session.focus = owner.region if step is None or isinstance(step, Source) else step.region
        session.collective, session.phase, session.page = collective, collective.phase, ""
