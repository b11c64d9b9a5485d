"""The page that shows the mesh on a cluster's nodes, one axis's groups at a time."""

from hp_explore.views.html.markup import Child, badge, button, do, note, tag
from hp_explore.views.html.words import bytes_text, counted
from hp_explore.views.workbench.cluster import (
    Groups,
    cluster_svg,
    crossing_text,
    groups_html,
    groups_of,
)
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.common import card, options_of, page


@page("Devices")
def devices(session: Session) -> Child:
    mesh, hardware, view = session.plan.mesh, options_of(session).hardware, session.view
    axes = {name: groups_of(mesh, name, hardware.node_size) for name in mesh.shape}
    groups = axes.get(view.lit_axis) or list(axes.values())[-1]
    chosen = view.lit_group if view.lit_group < groups.count else 0

    def axis_button(each: Groups) -> Child:
        speed = hardware.network_bandwidth if each.crossing else hardware.link_bandwidth
        facts = (
            tag("b", each.axis),
            tag("span", f"{counted(each.count, 'group')} of {mesh.shape[each.axis]:,}"),
            badge(
                f"{crossing_text(each)}: {bytes_text(speed)}/s", "warn" if each.crossing else "good"
            ),
        )
        return button(
            facts,
            do("set_view", lit_axis=each.axis, lit_group=0),
            on=each is groups,
            aria_label=f"Light the groups of {each.axis}",
        )

    return tag(
        "div",
        tag("div", map(axis_button, axes.values()), cls="hpx-wb-axes wide", data_key="axes"),
        card(
            f"{counted(mesh.size, 'device')} on {counted(groups.node_count, 'node')}",
            tag("div", cluster_svg(groups, chosen), cls="hpx-wb-cluster"),
            note(
                f"Lit: the group {groups.name(chosen)}. "
                f"A collective over {groups.axis} runs within each group."
            ),
            key="cluster",
        ),
        card("Groups", groups_html(groups, chosen), more=tag("code", groups.axis)),
        cls="hpx-wb-cards",
        data_key="devices",
    )
