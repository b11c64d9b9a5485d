"""The estimated step as Chrome trace events, which Perfetto opens."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hp_explore.cost import Cost, Event, estimate
from hp_explore.cost.tasks import COMPUTE, STREAMS
from hp_explore.inference import RankProgram
from hp_explore.views.workbench.timeline_bars import check_size

Record = dict[str, Any]

_MOST_CALLS = 200_000
_PASSES = "passes"
_THREADS = (_PASSES, *STREAMS)
# Times are in microseconds. Eighths of one are exact both as floats and in Perfetto's nanoseconds.
_TICKS = 8


def perfetto_trace(rank_program: RankProgram, cost: Mapping[str, Any]) -> str:
    """A process for each pipeline stage, with a thread for each stream and a counter for memory."""
    estimated = estimate(rank_program, **cost)
    check_size(estimated)
    by_call = estimated.full_timeline.call_count <= _MOST_CALLS
    about = {
        "estimate": str(estimated),
        "detail": "each call" if by_call else "each pass, with its collectives added up",
    }
    encode = json.JSONEncoder(separators=(",", ":")).encode
    records = ",\n".join(map(encode, _records(estimated, by_call)))
    return f'{{"traceEvents":[\n{records}\n],\n"otherData":{encode(about)}}}\n'


def _records(cost: Cost, by_call: bool) -> Iterator[Record]:
    threads: dict[tuple[int, str], list[Event]] = defaultdict(list)
    for event in cost.full_timeline.events(by_call):
        threads[event.stage, event.stream].append(event)
    for event in cost.full_timeline.events(False) if by_call else ():
        if event.stream == COMPUTE:
            threads[event.stage, _PASSES].append(event)
    tid = len(levels := cost.memory_over_time())
    for stage, points in enumerate(levels):
        process = {"pid": stage + 1}  # Perfetto reserves 0 for the idle process.
        yield process | _metadata("process_name", name=f"stage {stage}")
        yield process | _metadata("process_sort_index", sort_index=stage)
        for name in _THREADS:
            for number, lane in enumerate(_lanes(threads[stage, name]), 1):
                thread = process | {"tid": (tid := tid + 1)}
                yield thread | _metadata(
                    "thread_name", name=f"{name} {number}" if number > 1 else name
                )
                yield thread | _metadata("thread_sort_index", sort_index=tid)
                yield from (thread | record for record in lane)
        for tick, size in {_tick(at): size for at, size in points}.items():
            counter = {"ph": "C", "name": "memory", "ts": tick / _TICKS}
            yield process | counter | {"args": {"bytes": round(size)}}


def _metadata(what: str, /, **arguments: object) -> Record:
    return {"ph": "M", "name": what, "args": arguments}


def _tick(seconds: float) -> int:
    return round(seconds * 1e6 * _TICKS)


def _lanes(events: Iterable[Event]) -> list[list[Record]]:
    """Spread events that overlap over several threads: on one, the format lets them only nest."""
    lanes: list[list[Record]] = []
    ends: list[int] = []
    for event in events:
        start = _tick(event.start)
        # One tick of overlap comes from rounding.
        at = next((at for at, end in enumerate(ends) if end <= start + 1), len(ends))
        if at == len(ends):
            lanes.append([])
            ends.append(0)
        start = max(start, ends[at])
        ends[at] = max(start, _tick(event.start + event.seconds))
        times = {"ph": "X", "ts": start / _TICKS, "dur": (ends[at] - start) / _TICKS}
        lanes[at].append(times | _described(event))
    return lanes


def _described(event: Event) -> Record:
    name, arguments = (
        event.name,
        dict[str, object]({"module": event.module} if event.module else {}),
    )
    if event.microbatch is not None:
        arguments |= {"microbatch": event.microbatch + 1, "virtual_stage": event.virtual_stage}
        if name in ("forward", "backward", "weight gradient"):
            name += f" {event.microbatch + 1}"
    return {"name": name, "cat": event.phase, "args": arguments}
