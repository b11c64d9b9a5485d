"""A module's steps, in the groups that its diagram shows as one node each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hp_explore.graph.program import Call, Region
from hp_explore.graph.walk import is_leaf
from hp_explore.inference.steps import Compute, Enter, Reshard, Send, Step, all_steps
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.workbench.module_index import modules_of


@dataclass(eq=False, slots=True)
class StepGroup:
    """A reshard, the calls of one line of source, a module, or a run of repeated `modules`."""

    steps: list[Step]
    modules: tuple[Region, ...] = ()

    @property
    def reshard(self) -> Reshard | Send | None:
        first = self.steps[0]
        return first if isinstance(first, Reshard | Send) and not self.modules else None

    @property
    def calls(self) -> list[Call]:
        return list(dict.fromkeys(filter(None, (step.recorded_call for step in self.steps))))

    @property
    def is_leaf(self) -> bool:
        return len(self.modules) == 1 and is_leaf(self.modules[0])


def step_groups_of(index: ProgramIndex, region: Region) -> list[StepGroup]:
    groups: list[StepGroup] = []
    for group in _folded(index, _nested(index, region)):
        if len(group.modules) == 1:
            groups += _with_reshards_outside(group)
        elif group.modules or group.reshard or not _joins_line(index, groups, group.steps[0]):
            groups.append(group)
    return groups


def _nested(index: ProgramIndex, region: Region) -> Iterator[StepGroup]:
    """Each step of the module's own, and the steps of each module that it calls."""
    steps, position = index.steps_of(region), 1
    while position < len(steps) - 1:
        if isinstance(step := steps[position], Enter):
            inside = list(index.steps_of(step.region))
            yield StepGroup(inside[1:-1] or inside, (step.region,))
        else:
            inside = list(all_steps([step]))
            yield StepGroup(inside)
        position += len(inside)


def _folded(index: ProgramIndex, groups: Iterator[StepGroup]) -> list[StepGroup]:
    """The groups with consecutive repeats of a module merged, along with the steps between."""
    modules = modules_of(index.program).by_name
    folded: list[StepGroup] = []
    last = -1  # The latest group that is a module.
    for group in groups:
        if group.modules and last >= 0:
            this, before = modules[group.modules[0].name], modules[folded[last].modules[-1].name]
            if this is not before and this.repeats is before.repeats:
                folded[last].steps += [
                    s for each in (*folded[last + 1 :], group) for s in each.steps
                ]
                folded[last].modules += group.modules
                del folded[last + 1 :]
                continue
        last = len(folded) if group.modules else last
        folded.append(group)
    return folded


def _with_reshards_outside(module: StepGroup) -> list[StepGroup]:
    """A module's group, with the reshards of its inputs and results as groups around it."""
    blocks = [block for step in module.steps for block in step.inner_blocks]
    needed = {local for block in blocks for local in (*block.reads, *block.results)}
    made = {local for block in blocks for local in block.arguments}
    last: list[Step] = []
    for step in reversed(module.steps):
        if isinstance(step, Reshard) and step.target not in needed:
            last.insert(0, step)
        else:
            needed.update(step.reads)
    first: list[Step] = []
    kept: list[Step] = []
    shows_parameters = module.is_leaf
    for step in module.steps:
        if step in last:
            continue
        given = isinstance(step, Reshard) and step.source not in made
        if given and (shows_parameters or not step.reads[0].value.is_stored):
            first.append(step)
        else:
            kept.append(step)
            made.update(step.makes)
    inner = StepGroup(kept or [Enter(module.modules[0], {})], module.modules)
    return [*(StepGroup([step]) for step in first), inner, *(StepGroup([step]) for step in last)]


def _joins_line(index: ProgramIndex, groups: list[StepGroup], step: Step) -> bool:
    """Add a call to the group before it, if that is of its line and no collective is between."""
    quiet = len(groups)
    while quiet and groups[quiet - 1].reshard and not index.sent_by(groups[quiet - 1].reshard):
        quiet -= 1
    if not quiet or groups[quiet - 1].modules or not _same_line(groups[quiet - 1].steps[-1], step):
        return False
    groups[quiet - 1].steps += [*(group.steps[0] for group in groups[quiet:]), step]
    del groups[quiet:]
    return True


def _same_line(one: Step, other: Step) -> bool:
    if not isinstance(one, Compute) or not isinstance(other, Compute):
        return False
    spans: Sequence = one.call.spans[:1] + other.call.spans[:1]
    if len(spans) == 2 and spans[0] == spans[1]:
        return True
    follows = not set(one.results).isdisjoint(other.operands)
    return len(spans) == 2 and spans[0].line == spans[1].line and follows
