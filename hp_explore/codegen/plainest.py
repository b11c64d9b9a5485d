"""Trying forms 1 to 3 in turn. Each stands only if it traces back to the per-rank program."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hp_explore.codegen.edits import Edit, Page
from hp_explore.codegen.flow import Flow
from hp_explore.codegen.frames import Frame
from hp_explore.codegen.listing import EDITED, PRINTED, UNTOUCHED, WRAPPED, Line, Rewrite, text_of
from hp_explore.codegen.local_calls import stream_of
from hp_explore.codegen.moves import spell_move
from hp_explore.codegen.namespace import Borrowed, Namespace
from hp_explore.codegen.original import calls_by_line, file_of
from hp_explore.codegen.outline import Outline
from hp_explore.codegen.placing import Placing
from hp_explore.codegen.rehearsal import Unproved
from hp_explore.codegen.sightings import Sightings
from hp_explore.codegen.sizing import Forcing, Resize, own_devices, streams
from hp_explore.codegen.subject import Subject, unbound_forward
from hp_explore.codegen.trace_back import Maker, OnShards, check, kinds_of_rank, rehearsed
from hp_explore.codegen.wrapping import Boundary
from hp_explore.inference.steps import Compute


@dataclass(frozen=True)
class Verdict:
    """The form of all frames that are alike. `make` gives the forward that was traced back."""

    form: int
    why: str
    make: Maker | None = None
    subject: Subject | None = None
    edits: Sequence[Edit] = ()
    resizes: Sequence[Resize] = ()


def plainest(outline: Outline, frame: Frame) -> Verdict:
    """For `PRINTED`, `why` is only the reason."""
    flow = Flow(frame)
    attempts: list[Callable[[Outline, Flow], Verdict]] = [_edited]
    draws = any(isinstance(x, Compute) and stream_of(x) for x in flow.items)
    if not (flow.moves or draws or frame.region.named_devices):
        attempts.insert(0, _untouched)
    because = ""
    for attempt in attempts:
        try:
            return attempt(outline, flow)
        except Unproved as failure:
            because = str(failure)
    try:
        return _wrapped(outline, flow, because)
    except Unproved:
        return Verdict(PRINTED, because)


def _untouched(outline: Outline, flow: Flow) -> Verdict:
    forward = unbound_forward(flow.frame)

    def make(names: dict[str, Any]) -> Any:
        return forward

    check(outline, flow.frame, make)
    return Verdict(UNTOUCHED, "Untouched: as it is written, it does each rank's part.", make)


def _edited(outline: Outline, flow: Flow) -> Verdict:
    subject = Subject(flow.frame)
    list(subject.standing_alone(Namespace(), ""))  # It may refuse.
    seen = Sightings(outline, flow.frame, subject)
    placed: list[Edit] | None = None
    failure = None
    for early in (True, False):
        try:
            before, placed = placed, Placing(flow, seen, subject.taken, early).edits
            if placed != before:
                return _with_calls_edited(outline, flow, subject, seen, placed)
        except Unproved as error:
            failure = failure or error
    assert failure is not None
    raise failure


def _with_calls_edited(
    outline: Outline, flow: Flow, subject: Subject, seen: Sightings, placed: list[Edit]
) -> Verdict:
    frame, drawn = flow.frame, list(streams(flow, seen))
    devices = list(own_devices(frame.region, subject.method))
    placed = [*devices, *placed]

    def maker(*edits: Edit) -> Maker:
        text = text_of(Page(subject.method, frame, rehearsed).lines([*edits, *drawn, *placed], {}))
        return functools.partial(subject.compiled, subject.parsed(text))

    forcing = Forcing(flow, seen)
    if forcing.edits:
        run = OnShards(outline, frame, kinds_of_rank(outline, frame)[0])
        run.run(maker(*forcing.edits)(run.names | {"force_size": forcing.force_size}))
    resizes = forcing.resizes
    make = maker(*(edit for each in resizes for edit in each.edits(lambda _, n: str(n))))
    check(outline, frame, make)
    used = {spelt.function for move in flow.moves if (spelt := spell_move(move))}
    if subject.variables & used:
        raise Unproved("one of its variables has the name of a collective")
    done = [
        _counted(len({e.moves[0] for e in placed if hasattr(e, "moves")}), "change", "of layout"),
        _counted(len(resizes), "size argument", "adapted"),
        _counted(len(devices), "device", "made this rank's"),
        _counted(len(drawn), "random call", "drawing by shard"),
    ]
    why = f"Edited: its own source with {' and '.join(filter(None, done))}, traced back to check."
    return Verdict(EDITED, why, make, subject, [*drawn, *placed], resizes)


def _counted(count: int, noun: str, rest: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)} {rest}" if count else ""


def _wrapped(outline: Outline, flow: Flow, because: str) -> Verdict:
    boundary, body = Boundary(flow), unbound_forward(flow.frame)
    if boundary.inner or not flow.moves or flow.frame.region.named_devices:
        raise Unproved("it moves values inside")
    namespace = Namespace()
    text = text_of(boundary.lines(lambda _: "original_body", rehearsed, namespace.refer))
    scope = {name: binding.value for name, binding in namespace.bindings.items()}

    def make(names: dict[str, Any]) -> Any:
        exec(text, found := scope | names | {"original_body": body, "torch": torch})
        return found["forward"]

    check(outline, flow.frame, make)
    return Verdict(WRAPPED, f"Wrapped, with the original body kept whole, because {because}.", make)


def can_be_wrapped(verdict: Verdict, outline: Outline, frame: Frame) -> bool:
    """Whether the original body does the frame's work, once its arguments have been moved."""
    if verdict.form != EDITED:
        return verdict.form != PRINTED
    try:
        return bool(_wrapped(outline, Flow(frame), ""))
    except Unproved:
        return False


def written(verdict: Verdict, frame: Frame, namespace: Namespace) -> Rewrite:
    """The lines of form 1, 2 or 3 for one frame."""
    lines: list[Line] = []
    if subject := verdict.subject:
        edits = [*subject.standing_alone(namespace, frame.region.name)]
        edits += [edit for each in verdict.resizes for edit in each.edits(namespace.constant)]
        edits += verdict.edits
        calls = calls_by_line(frame.region, file_of(subject.function))
        lines = Page(subject.method, frame, spell_move).lines(edits, calls)
    elif verdict.form == WRAPPED:
        body = functools.partial(original_body, frame, namespace)
        lines = Boundary(Flow(frame)).lines(body, spell_move, namespace.refer)
    return Rewrite(verdict.form, verdict.why, tuple(lines))


def original_body(frame: Frame, namespace: Namespace, owner: str) -> str:
    if frame.module is not None:
        return f"type({owner}).forward"
    return namespace.bind("original", frame.region.callee, Borrowed("", ""))
