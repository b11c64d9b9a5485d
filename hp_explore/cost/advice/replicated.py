"""Advice on a mesh axis that leaves much of the weights or the activations replicated."""

from collections.abc import Iterator

from hp_explore.inference.replication import replication_in
from hp_explore.inference.steps import RankProgram


def replicated_shares(ranks: RankProgram) -> Iterator[tuple[str, str, str]]:
    """Yield the title, the detail and the module of each finding."""
    for each in replication_in(ranks):
        effect = f"Every rank along {each.axis} stores and computes that part in full."
        yield each.title, f"{each.why} {effect}", each.module
