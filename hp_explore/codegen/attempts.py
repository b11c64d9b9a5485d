"""Trying forms 1 to 3 in turn. Each stands only if it traces back to the per-rank program."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hp_explore.codegen.emit.listing import Form, Line, Rewrite, text_of
from hp_explore.codegen.emit.namespace import Borrowed, Namespace
from hp_explore.codegen.emit.reshard_calls import reshard_text
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.modules.reshard_trees import ReshardTrees
from hp_explore.codegen.patcher.function_source import FunctionSource
from hp_explore.codegen.patcher.insert_collectives import CollectiveInserter
from hp_explore.codegen.patcher.local_sizes import LocalSizeMode, Resize, own_devices, streams
from hp_explore.codegen.patcher.original import calls_by_line
from hp_explore.codegen.patcher.splice import Edit, EditedLines
from hp_explore.codegen.patcher.value_map import ValueMap
from hp_explore.codegen.patcher.wrap import Boundary
from hp_explore.codegen.printer.local_calls import stream_of
from hp_explore.codegen.validate.compare import (
    Maker,
    RetraceOnShards,
    check,
    kinds_of_rank,
    rehearsed,
)
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.inference.steps import Compute


@dataclass(frozen=True)
class Selection:
    """The form of all frames that are alike. `make` gives the forward that was traced back."""

    form: Form
    why: str
    make: Maker | None = None
    subject: FunctionSource | None = None
    edits: Sequence[Edit] = ()
    resizes: Sequence[Resize] = ()


def simplest_form(frame: ModuleCall) -> Selection:
    """For `Form.PRINTED`, `why` is only the reason."""
    flow = ReshardTrees(frame)
    attempts: list[Callable[[ReshardTrees], Selection]] = [_edited]
    draws = any(isinstance(x, Compute) and stream_of(x) for x in flow.items)
    if not (flow.moves or draws or frame.region.named_devices):
        attempts.insert(0, _untouched)
    because = ""
    for attempt in attempts:
        try:
            return attempt(flow)
        except Rejected as failure:
            because = str(failure)
    try:
        return _wrapped(flow, because)
    except Rejected:
        return Selection(Form.PRINTED, because)


def _untouched(flow: ReshardTrees) -> Selection:
    def make(names: dict[str, Any]) -> Any:
        return flow.frame.unbound_forward

    check(flow.frame, make)
    return Selection(Form.UNTOUCHED, "Untouched: as it is written, it does each rank's part.", make)


def _edited(flow: ReshardTrees) -> Selection:
    subject = FunctionSource(flow.frame)
    list(subject.standing_alone(Namespace(), ""))  # It may refuse.
    seen = ValueMap(flow.frame, subject)
    placed: list[Edit] | None = None
    failure = None
    for early in (True, False):
        try:
            before, placed = placed, CollectiveInserter(flow, seen, subject.taken, early).edits
            if placed != before:
                return _with_calls_edited(flow, subject, seen, placed)
        except Rejected as error:
            failure = failure or error
    assert failure is not None
    raise failure


def _with_calls_edited(
    flow: ReshardTrees,
    subject: FunctionSource,
    seen: ValueMap,
    placed: list[Edit],
) -> Selection:
    frame, drawn = flow.frame, list(streams(flow, seen))
    devices = list(own_devices(frame.region, subject.method))
    placed = [*devices, *placed]

    def maker(*edits: Edit) -> Maker:
        lines = EditedLines(subject.method, frame, rehearsed).lines([*edits, *drawn, *placed], {})
        return functools.partial(subject.compiled, subject.parsed(text_of(lines)))

    forcing = LocalSizeMode(flow, seen)
    if forcing.edits:
        run = RetraceOnShards(frame, kinds_of_rank(frame)[0])
        run.run(maker(*forcing.edits)(run.names | {"force_size": forcing.force_size}))
    resizes = forcing.resizes
    make = maker(*(edit for each in resizes for edit in each.edits(lambda _, n: str(n))))
    check(frame, make)
    used = {spelt.function for move in flow.moves if (spelt := reshard_text(move))}
    if subject.variables & used:
        raise Rejected("one of its variables has the name of a collective")
    done = [
        _counted(len({e.moves[0] for e in placed if hasattr(e, "moves")}), "change", "of layout"),
        _counted(len(resizes), "size argument", "adapted"),
        _counted(len(devices), "device", "made this rank's"),
        _counted(len(drawn), "random call", "drawing by shard"),
    ]
    why = f"Edited: its own source with {' and '.join(filter(None, done))}, traced back to check."
    return Selection(Form.EDITED, why, make, subject, [*drawn, *placed], resizes)


def _counted(count: int, noun: str, rest: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)} {rest}" if count else ""


def _wrapped(flow: ReshardTrees, because: str) -> Selection:
    boundary, body = Boundary(flow), flow.frame.unbound_forward
    if boundary.inner or not flow.moves or flow.frame.region.named_devices:
        raise Rejected("it moves values inside")
    namespace = Namespace()
    text = text_of(boundary.lines(lambda _: "original_body", rehearsed, namespace.refer))
    scope = {name: binding.value for name, binding in namespace.bindings.items()}

    def make(names: dict[str, Any]) -> Any:
        exec(text, found := scope | names | {"original_body": body, "torch": torch})
        return found["forward"]

    check(flow.frame, make)
    return Selection(Form.WRAPPED, f"Wrapped around the original forward, because {because}.", make)


def can_be_wrapped(verdict: Selection, frame: ModuleCall) -> bool:
    """Whether the original body does the frame's work, once its arguments have been moved."""
    if verdict.form is not Form.EDITED:
        return verdict.form is not Form.PRINTED
    try:
        return bool(_wrapped(ReshardTrees(frame), ""))
    except Rejected:
        return False


def written(verdict: Selection, frame: ModuleCall, namespace: Namespace) -> Rewrite:
    """The lines of form 1, 2 or 3 for one frame."""
    lines: list[Line] = []
    if subject := verdict.subject:
        edits = [*subject.standing_alone(namespace, frame.region.name)]
        edits += [edit for each in verdict.resizes for edit in each.edits(namespace.constant)]
        edits += verdict.edits
        calls = calls_by_line(frame.region, subject.function)
        lines = EditedLines(subject.method, frame, reshard_text).lines(edits, calls)
    elif verdict.form is Form.WRAPPED:
        body = functools.partial(original_body, frame, namespace)
        lines = Boundary(ReshardTrees(frame)).lines(body, reshard_text, namespace.refer)
    return Rewrite(verdict.form, verdict.why, tuple(lines))


def original_body(frame: ModuleCall, namespace: Namespace, owner: str) -> str:
    if frame.module is not None:
        return f"type({owner}).forward"
    return namespace.bind("original", frame.region.callee, Borrowed("", ""))
