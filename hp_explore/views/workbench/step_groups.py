"""A module's steps, cut into the pieces that its diagram shows as one node each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hp_explore.graph.program import Call, Region
from hp_explore.graph.walk import is_leaf
from hp_explore.inference.steps import Compute, Control, Enter, Reshard, Send, Step
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.workbench.module_index import outline_of


@dataclass(eq=False, slots=True)
class StepGroup:
    """A move, the calls of one line of source, a module, or a run of repeated `modules`."""

    steps: list[Step]
    modules: tuple[Region, ...] = ()

    @property
    def move(self) -> Reshard | Send | None:
        first = self.steps[0]
        return first if isinstance(first, Reshard | Send) and not self.modules else None

    @property
    def calls(self) -> list[Call]:
        found = (call_of(step) for step in self.steps if isinstance(step, Compute | Control))
        return list(dict.fromkeys(found))

    @property
    def is_leaf(self) -> bool:
        return len(self.modules) == 1 and is_leaf(self.modules[0])


def call_of(step: Compute | Control) -> Call:
    return step.recorded_call if isinstance(step, Compute) else step.call


def pieces_of(scene: ProgramIndex, region: Region) -> list[StepGroup]:
    pieces: list[StepGroup] = []
    for piece in _folded(scene, _nested(scene, region)):
        if len(piece.modules) == 1:
            pieces += _with_moves_outside(piece)
        elif piece.modules or piece.move or not _joins_line(scene, pieces, piece.steps[0]):
            pieces.append(piece)
    return pieces


def _nested(scene: ProgramIndex, region: Region) -> Iterator[StepGroup]:
    """Each step of the module's own, and the steps of each module that it calls."""
    steps, index, in_blocks = scene.steps_of(region), 1, 0
    while index < len(steps) - 1:
        step = steps[index]
        if isinstance(step, Enter):
            inside = list(scene.steps_of(step.region))
            yield StepGroup(inside[1:-1] or inside, (step.region,))
            index += len(inside)
            continue
        if isinstance(step, Control):
            in_blocks = _count_inside(step)
        yield StepGroup(list(steps[index : index + 1 + in_blocks]))
        index, in_blocks = index + 1 + in_blocks, 0


def _count_inside(control: Control) -> int:
    inner = [step for block in control.blocks for step in block.steps]
    return len(inner) + sum(_count_inside(step) for step in inner if isinstance(step, Control))


def _folded(scene: ProgramIndex, pieces: Iterator[StepGroup]) -> list[StepGroup]:
    """Repeats that follow each other become one piece, with whatever stands between them."""
    modules = outline_of(scene.program).modules
    folded: list[StepGroup] = []
    last = -1  # The latest piece that is a module.
    for piece in pieces:
        if piece.modules and last >= 0:
            this, before = modules[piece.modules[0].name], modules[folded[last].modules[-1].name]
            if this is not before and this.repeats is before.repeats:
                folded[last].steps += [
                    s for each in (*folded[last + 1 :], piece) for s in each.steps
                ]
                folded[last].modules += piece.modules
                del folded[last + 1 :]
                continue
        last = len(folded) if piece.modules else last
        folded.append(piece)
    return folded


def _with_moves_outside(module: StepGroup) -> list[StepGroup]:
    """What a module does to its inputs first and to its results last stands before and after."""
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


def _joins_line(scene: ProgramIndex, pieces: list[StepGroup], step: Step) -> bool:
    """Add a call to the piece before it, if that is of its line and no collective is between."""
    quiet = len(pieces)
    while quiet and pieces[quiet - 1].move and not scene.sent_by(pieces[quiet - 1].move):
        quiet -= 1
    if not quiet or pieces[quiet - 1].modules or not _same_line(pieces[quiet - 1].steps[-1], step):
        return False
    pieces[quiet - 1].steps += [*(piece.steps[0] for piece in pieces[quiet:]), step]
    del pieces[quiet:]
    return True


def _same_line(one: Step, other: Step) -> bool:
    if not isinstance(one, Compute) or not isinstance(other, Compute):
        return False
    spans: Sequence = one.call.spans[:1] + other.call.spans[:1]
    if len(spans) == 2 and spans[0] == spans[1]:
        return True
    follows = not set(one.results).isdisjoint(other.operands)
    return len(spans) == 2 and spans[0].line == spans[1].line and follows
