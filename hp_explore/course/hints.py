"""What to tell a student about a wrong answer: the fact that they have missed, not the answer."""

from collections.abc import Collection, Sequence

from hp_explore.display import listed
from hp_explore.inference.steps import Collective
from hp_explore.layout import Layout, route
from hp_explore.layout.split import axes_of
from hp_explore.views.program.collective import WHAT_IT_DOES
from hp_explore.views.program.steps import value_sent
from hp_explore.views.program.tensors import ShownTensor

_TYPE_IT = " The buttons cannot make every layout, so you may have to type it."


def layout_hint(
    guess: Layout,
    truth: ShownTensor,
    given: Sequence[ShownTensor],
    collectives: Sequence[Collective],
) -> str:
    """A hint about a guessed layout; empty if every rank really holds what it says."""
    real, shape = truth.layout, truth.shape
    if not route(guess, real, shape) and not route(real, guess, shape):
        return ""
    for name, size in real.mesh.shape.items():
        if size > 1 and _role(guess, name) != _role(real, name):
            users = [tensor.name for tensor in given if _role(tensor.layout, name) is not None]
            sent = [each for each in collectives if any(name in axis for axis in each.axes)]
            return _axis_hint(name, guess, truth, users, sent)
    for rank in real.mesh.ranks:
        pairs = zip(guess.indices(shape, rank), real.indices(shape, rank), strict=True)
        for dim, (thought, held) in enumerate(pairs):
            if list(thought) != list(held):
                return (
                    f"The axes are on the right dimensions, but they split dimension {dim} in "
                    f"another way: rank {rank} holds {_few(held)} of it, and {guess} would give "
                    f"it {_few(thought)}. Think of the order of axes, and of blocks as in 3*tp."
                    + _TYPE_IT
                )
    return "The right axes are partial, but their reductions apply in another order."


def _role(layout: Layout, name: str) -> int | str | None:
    """The dimension that an axis splits, or its partial reduction, or None if it replicates."""
    for dim, split in enumerate(layout.dims):
        if any(axis.name == name for axis in axes_of(split)):
            return dim
    return next((reduction for axis, reduction in layout.partials if axis.name == name), None)


def _few(indices: Sequence[int]) -> str:
    return f"{list(indices[:8])}".replace("]", ", …]" if len(indices) > 8 else "]")


def _axis_hint(
    name: str, guess: Layout, truth: ShownTensor, users: list[str], sent: list[Collective]
) -> str:
    thought, real = _role(guess, name), _role(truth.layout, name)
    ranks = f"the ranks along {name}"
    if sent:
        return f"There is a reshard over {name}. {sent[0].why} Where does that leave {name}?"
    if real is None:
        if not users:
            return f"No input is sharded over {name}, so {ranks} all compute the same numbers."
        return f"{listed(users)} differ along {name}, but not in anything that the result needs."
    have = f"have different parts of {listed(users)}" if users else "keep different parts"
    if thought is None:
        return (
            f"Your answer says that the result is replicated over {name}. But {ranks} {have}, and "
            "nothing is sent between them. " + _shape_clue(truth, isinstance(real, str))
        )
    if isinstance(thought, str) and isinstance(real, str):
        return f"It is partial over {name}, but the ranks' {thought} is not the result." + (
            _TYPE_IT * (real != "sum")
        )
    if isinstance(thought, str):
        return (
            f"Nothing is reduced over what {name} splits, so each rank's numbers are final. "
            + _shape_clue(truth, False)
        )
    local, full = truth.layout.local_shape(truth.shape), truth.shape
    if local[thought] == full[thought]:
        extent = f"all {full[thought]} entries of dimension {thought}"
        return f"Each rank's result has {extent}, so {name} does not split that one. " + (
            "What became of the dimension that it split in the inputs?"
        )
    origin = listed(users or ["the plan"])
    return f"Dimension {thought} is split, but not by {name}. Follow {name} from {origin}."


def _shape_clue(truth: ShownTensor, is_partial: bool) -> str:
    if is_partial:
        return "Has one rank seen enough of the inputs to finish any element?"
    local = list(truth.layout.local_shape(truth.shape))
    return f"The first rank's result has shape {local}, of {list(truth.shape)}."


def collectives_hint(chosen: Collection[str], collectives: Sequence[Collective]) -> str:
    """A hint about the chosen kinds of collective; empty if they are exactly those needed."""
    real = {each.kind: each for each in reversed(collectives)}
    extra = [kind for kind in chosen if kind not in real]
    missed = [each for kind, each in real.items() if kind not in chosen]
    if extra and not real:
        return (
            f"{WHAT_IT_DOES[extra[0]]}. Does any rank lack something for its own part of the work?"
        )
    if extra and missed:
        return f"{WHAT_IT_DOES[extra[0]]}. But in this plan, {_change(missed[0])}."
    if extra:
        return (
            f"{WHAT_IT_DOES[extra[0]]}. Nothing here needs that; the rest of your answer is right."
        )
    if missed:
        start = "That is needed, and more." if chosen else "A collective is needed."
        return f"{start} {missed[0].why}"
    return ""


def _change(collective: Collective) -> str:
    name = "a gradient" if collective.of_gradient else "a tensor"
    value, hop = value_sent(collective).value, collective.hop
    if value.producer is None:
        name = f"the gradient of {value.name}" if collective.of_gradient else value.name
    if hop is None:
        return f"{name} is needed in another stage"
    return f"{name} goes from {hop.source} to {hop.target}"
