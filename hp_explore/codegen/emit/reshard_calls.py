"""Reshards and their routes, written as calls of the runtime."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hp_explore.codegen.emit.expressions import literal, quoted
from hp_explore.inference.steps import Reshard
from hp_explore.layout import Axis, Hop, Route
from hp_explore.layout.split import (
    ZIGZAG,
    Blocks,
    Split,
    axes_of,
    is_even,
    piece_count,
    split_text,
    without,
)

Shape = tuple[int, ...]


class ReshardText(NamedTuple):
    """A reshard as text to put around its operand: `function(operand, *arguments)`."""

    function: str
    arguments: tuple[str, ...]

    def on(self, operand: str) -> str:
        return f"{self.function}({', '.join([operand, *self.arguments])})"


class RuntimeCall(NamedTuple):
    """A call of the runtime on one tensor."""

    function: str
    options: dict[str, object]

    def text(self, *more: str, function: str = "") -> ReshardText:
        named = (f"{name}={literal(value)}" for name, value in self.options.items())
        return ReshardText(function or self.function, (*named, *more))


def group_text(axes: Sequence[Axis]) -> str:
    return "*".join(map(str, axes))


@functools.lru_cache(maxsize=4096)
def route_calls(hops: Route, shape: Shape) -> tuple[RuntimeCall, ...]:
    return tuple(call for hop in hops for call in _hop_calls(hop, shape))


def groups_of(hops: Route, shape: Shape) -> list[str]:
    """The process groups that a route's calls use."""
    options = [call.options for call in route_calls(hops, shape)]
    return [str(each["group"]) for each in options if "group" in each]


def _hop_calls(hop: Hop, shape: Shape) -> list[RuntimeCall]:
    dims = enumerate(zip(shape, hop.source.dims, hop.target.dims, strict=True))
    changed = {dim: (size, old, new) for dim, (size, old, new) in dims if old != new}
    changes = {dim: (n, split_text(old), split_text(new)) for dim, (n, old, new) in changed.items()}
    op: dict[str, object] = {"op": hop.reduction} if hop.reduction not in (None, "sum") else {}
    group: dict[str, object] = {"group": group_text(hop.axes)}
    if hop.kind == "all_reduce":
        return [RuntimeCall("all_reduce", group | op)]
    if hop.kind == "permute":
        members = hop.source.mesh.group(hop.source.mesh.ranks[0], hop.axes)
        senders = tuple(members.index(hop.sender(member)) for member in members)
        return [RuntimeCall("permute", group | {"senders": senders})]
    if hop.kind == "pend":
        calls = [RuntimeCall("fill_out", {"changes": changes, **op})] if changes else []
        replicated = without(hop.axes, hop.source.split_axes)
        if replicated and hop.reduction != "avg":
            calls.insert(0, RuntimeCall("on_first_rank", {"group": group_text(replicated), **op}))
        return calls

    if len(changed) == 1 and (zigzag := _zigzag_options(hop, *changed)):
        name = "part" if hop.kind == "slice" else hop.kind
        return [RuntimeCall(f"zigzag_{name}", zigzag | op)]
    if hop.kind == "slice" and len(changed) > 1 and ZIGZAG in sum(hop.target.dims, ()):
        return [call for each in _by_dimension(hop, changed) for call in _hop_calls(each, shape)]
    grown = {dim: _added(n, old, new) for dim, (n, old, new) in changed.items()}
    shrunk = {dim: _added(n, new, old) for dim, (n, old, new) in changed.items()}
    if hop.kind == "slice":
        if all(grown.values()):
            return [
                RuntimeCall("own_part", {"dim": dim, "group": group_text(axes)})
                for dim, axes in grown.items()
            ]
        return [RuntimeCall("irregular_part", {"changes": changes})]
    splits = [dim for dim, axes in grown.items() if set(axes) == set(hop.axes)]
    gathers = [dim for dim, axes in shrunk.items() if set(axes) == set(hop.axes)]
    if len(changed) == 1 and splits + gathers and hop.kind != "all_to_all":
        (dim,) = changed
        axes = grown[dim] or shrunk[dim]
        return [RuntimeCall(hop.kind, {"dim": dim, "group": group_text(axes)} | op)]
    if len(changed) == 2 and splits and gathers and grown[splits[0]] == shrunk[gathers[0]]:
        options = {"gather": gathers[0], "split": splits[0], "group": group_text(grown[splits[0]])}
        return [RuntimeCall("all_to_all", options)]
    return [RuntimeCall(f"irregular_{hop.kind}", {**group, "changes": changes, **op})]


def _by_dimension(hop: Hop, dims: Iterable[int]) -> Iterator[Hop]:
    """A slice of several dimensions, as one slice for each."""
    source = hop.source
    for dim in dims:
        target = source.with_dim(dim, hop.target.dims[dim])
        yield Hop("slice", axes_of(target.dims[dim][len(source.dims[dim]) :]), source, target)
        source = target


def _zigzag_options(hop: Hop, dim: int) -> dict[str, object]:
    """The options of a hop that only adds or removes the innermost axes of a zigzag."""
    coarse, fine = sorted((hop.source.dims[dim], hop.target.dims[dim]), key=len)
    blocks = [term for term in fine if isinstance(term, Blocks)]
    if hop.kind == "all_to_all" or blocks[-1:] != [ZIGZAG] or any(each.sizes for each in blocks):
        return {}
    axes = axes_of(fine[len(coarse) :])
    if fine[: len(coarse)] != coarse or fine[-len(axes) :] != axes or set(axes) != set(hop.axes):
        return {}
    count = piece_count(blocks[:-1])
    return {"dim": dim, "group": group_text(axes)} | ({"blocks": count} if count > 1 else {})


def _added(size: int, coarse: Split, fine: Split) -> tuple[Axis, ...]:
    """The axes by which `fine` splits each shard of `coarse` evenly, if that is all it does."""
    extra = fine[len(coarse) :]
    plain = fine[: len(coarse)] == coarse and axes_of(fine) == fine
    return axes_of(extra) if plain and is_even(size, fine) else ()


def _short_backward(there: RuntimeCall, back: RuntimeCall) -> str | None:
    """The function that does the backward call when given the forward call's options."""
    if there.options == back.options:
        return back.function
    swapped = there.options | {"gather": there.options.get("split")}
    swapped["split"] = there.options.get("gather")
    return "reverse_all_to_all" if back == RuntimeCall("all_to_all", swapped) else None


def _lambda(call: RuntimeCall, name: str) -> str:
    return f"lambda {name}: {call.text().on(name)}"


def _backward_argument(calls: Sequence[RuntimeCall]) -> list[str]:
    return [f"backward=[{', '.join(_lambda(call, 'grad') for call in calls)}]"] if calls else []


def layouts_note(step: Reshard) -> str:
    if step.offsets:
        return "rows go to their experts" if step.target.ragged else "and back to their tokens"
    if not step.forward and step.backward:
        return f"gradient: {step.backward[0].source} -> {step.backward[-1].target}"
    return f"{step.source.layout} -> {step.target.layout}"


def resharded(wrapping: ReshardText | None, operand: str, path: Sequence[object]) -> str:
    """The source that reshards the tensor at `path` inside `operand`."""
    assert wrapping is not None
    if not path:
        return wrapping.on(operand)
    return f"changed_at({operand}, {literal(tuple(path))}, lambda x: {wrapping.on('x')})"


def reshard_text(step: Reshard, offsets: str = "") -> ReshardText | None:
    """The call for a reshard, or None if neither the value nor its gradient changes."""
    shape = step.source.value.type.shape
    if step.offsets:
        function = "all_to_all_to_experts" if step.target.ragged else "all_to_all_from_experts"
        group = f"group={quoted(group_text(step.forward[0].axes))}"
        backward = _backward_argument(route_calls(step.backward[1:], shape))
        return ReshardText(function, (offsets, group, *backward))
    there, back = route_calls(step.forward, shape), route_calls(step.backward, shape)
    if not there and not back:
        return None
    if step.target.grad is None and step.target.value.type.requires_grad:
        # Autograd may still come by, with zeros for a tensor whose shape alone was read.
        back = (RuntimeCall("no_gradient", there[0].options if len(there) == 1 else {}),)
    if not there and back == (("all_reduce", {"group": back[0].options.get("group")}),):
        return back[0].text(function="sum_gradient")
    regathers = step.regather and step.target.grad is not None
    alike = len(there) == len(back) == 1 and there[0].options == back[0].options
    if regathers and alike and there[0].function == "all_gather":
        return there[0].text(f"backward={back[0].function}", function="all_gather_twice")
    if len(there) == 1 and len(back) <= 1 and not regathers:
        if not back:
            return there[0].text()
        if short := _short_backward(there[0], back[0]):
            return there[0].text(f"backward={short}")
    arguments = [_lambda(call, "t") for call in there] + _backward_argument(back)
    return ReshardText("redistribute_twice" if regathers else "redistribute", tuple(arguments))


def bucket_calls(hops: Route, shape: Shape) -> list[str]:
    """The calls of a route for a bucket of tensors, merged wherever shards are equal."""
    mergeable = ("all_reduce", "all_gather", "reduce_scatter")
    return [
        call.text(function="merged" if call.function in mergeable else "singly").on(call.function)
        for call in route_calls(hops, shape)
    ]
