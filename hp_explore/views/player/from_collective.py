"""The player for one of a plan's collectives, with a run's own numbers where there are any."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from hp_explore.errors import RunError
from hp_explore.inference.steps import Collective, Exchange, Reshard, Send
from hp_explore.layout import Mesh
from hp_explore.layout.split import ways
from hp_explore.targets.local.collectives import perform, transfers
from hp_explore.targets.ranks import Shards, take
from hp_explore.views.layout.devices import first_place, nth_positions
from hp_explore.views.player.frames import SHOWN_VALUES, RankColumns, player_html
from hp_explore.views.player.hops import Animation, Chunk, borders_sent, direct, passed_round, ring

MOST_RANKS = 8
_MOST_ELEMENTS = 1 << 20
_RANKS_IN_AN_EXAMPLE = 4


def chunk_of(tensor: Any, rank: int) -> Chunk:
    first = tensor.flatten()[: SHOWN_VALUES + 1].tolist()
    return Chunk(tuple(first), tensor.numel() * tensor.element_size(), frozenset({rank}))


def chunks_of(tensor: Any, rank: int, count: int) -> list[Chunk]:
    return [chunk_of(part, rank) for part in tensor.flatten().tensor_split(count)]


def example_chunks(kind: str, ranks: int, size: float) -> list[list[Chunk]]:
    """Example chunks: small numbers for a sum, and otherwise 10 * (rank + 1) + the chunk's row."""

    def number(rank: int, row: int) -> int:
        if kind in ("all_reduce", "reduce_scatter"):
            return (3 * rank + 2 * row + rank * row * 2) % 9 + 1
        return 10 * (rank + 1) + row

    return [
        [Chunk((number(rank, row),), size, frozenset({rank})) for row in range(ranks)]
        for rank in range(ranks)
    ]


def collective_player(collective: Collective, mesh: Mesh, run: Any = None) -> Markup:
    """The player for the group of ranks that has the mesh's first device."""
    hop, step = collective.hop, collective.step
    if isinstance(step, Send):
        axis = mesh.axis(collective.axes[0])
        stages = [step.source.stage or 0, step.target.stage or 0]
        places = [first_place(mesh, ((axis, stage % axis.size),)) for stage in stages]
        shards = _sent(collective, run)
        shard = chunk_of(shards[places[0]], 0) if shards else _example_shard(collective.bytes, 0)
        places = places if collective.phase == "forward" else places[::-1]
        return _framed(direct("send", [shard, None], [1]), mesh, places, bool(shards))
    axes = hop.axes if hop else (mesh.axis(collective.axes[0]),)
    holders = sorted({stage % axes[0].size for stage in getattr(step, "stages", ())})
    count = ways(axes) if hop else len(holders)
    if count > MOST_RANKS:
        return _small_example(collective, count)
    start = 0
    if hop and isinstance(step, Reshard) and (shards := _sent(collective, run)):
        start = next(place for place, shard in enumerate(shards) if shard is not None)
    else:
        shards = None
    members = range(count) if hop else holders
    places = [start + first_place(mesh, nth_positions(axes, n)) for n in members]
    if isinstance(step, Exchange):
        animation = _between_neighbours(step, collective.bytes, count)
    elif hop and hop.kind == "permute":
        ranks = [mesh.ranks[place] for place in places]
        receivers = {hop.sender(rank): position for position, rank in enumerate(ranks)}
        own = [
            chunk_of(shards[place], n) if shards else _example_shard(collective.bytes, n)
            for n, place in enumerate(places)
        ]
        animation = direct("permute", own, [receivers[rank] for rank in ranks])
    else:
        chunks = _real(collective, shards, places) if shards else _examples(collective, count)
        animation = ring(collective.kind, chunks, (hop and hop.reduction) or "sum")
    return _framed(animation, mesh, places, bool(shards))


def _between_neighbours(step: Exchange, size: float, ranks: int) -> Animation:
    """All hops of the step's algorithm, of which a collective is one."""
    shards, together = [_example_shard(size, rank) for rank in range(ranks)], step.communication
    if together.then is None:
        return passed_round(shards, ranks - 1)
    return borders_sent(shards, together.call.kwargs["before"], together.call.kwargs["after"])


def _framed(animation: Animation, mesh: Mesh, places: Sequence[int], real: bool) -> Markup:
    numbers = (
        "The numbers are those of the run: the first of each chunk."
        if real
        else "The numbers are examples. After a run, a small forward collective shows its own."
    )
    return player_html(RankColumns(animation, mesh, places), numbers)


def _example_shard(size: float, rank: int) -> Chunk:
    return Chunk((10 * (rank + 1),), size, frozenset({rank}))


def _examples(collective: Collective, count: int) -> list[list[Chunk]]:
    hops = (count - 1) * (2 if collective.kind == "all_reduce" else 1)
    return example_chunks(collective.kind, count, collective.bytes / hops)


def _small_example(collective: Collective, count: int) -> Markup:
    ranks = _RANKS_IN_AN_EXAMPLE
    if isinstance(collective.step, Exchange):
        animation = _between_neighbours(collective.step, 4, ranks)
    elif collective.kind == "permute":
        shards = [_example_shard(4, rank) for rank in range(ranks)]
        animation = direct("permute", shards, [(rank + 1) % ranks for rank in range(ranks)])
    else:
        reduction = (collective.hop and collective.hop.reduction) or "sum"
        animation = ring(collective.kind, example_chunks(collective.kind, ranks, 4), reduction)
    why = f"A group of {count:,} is too wide to draw, so this is a small one with example numbers."
    return player_html(RankColumns(animation, Mesh(group=ranks), range(ranks)), why)


def _sent(collective: Collective, run: Any) -> Shards | None:
    """What the ranks hold just before a forward collective."""
    step = collective.step
    if run is None or run.is_twin or collective.phase != "forward":
        return None
    if not isinstance(step, Reshard | Send) or getattr(step, "offsets", None):
        return None
    kind = step.source.value.type
    if kind.numel > _MOST_ELEMENTS or kind.dtype.is_complex:
        return None
    try:
        shards = run.fetch(step.source)
    except RunError:
        return None
    for hop in step.forward if isinstance(step, Reshard) else ():
        if hop is collective.hop:
            break
        shards = perform(hop, shards, kind.shape)
    return shards


def _real(collective: Collective, shards: Shards, places: Sequence[int]) -> list[list[Chunk]]:
    held: list[Any] = [shards[place] for place in places]
    if collective.kind == "all_gather":
        return [[chunk_of(shard, rank)] for rank, shard in enumerate(held)]
    if collective.kind == "all_reduce":
        return [chunks_of(shard, rank, len(held)) for rank, shard in enumerate(held)]
    assert collective.hop is not None and isinstance(collective.step, Reshard)
    incoming = transfers(collective.hop, collective.step.source.value.type.shape)

    def part(rank: int, receiver: int) -> Chunk:
        boxes = [each.read for each in incoming[receiver] if each.sender == places[rank]]
        return chunk_of(take(held[rank], boxes[0]) if boxes else held[rank].new_empty(0), rank)

    return [[part(rank, receiver) for receiver in places] for rank in range(len(held))]
