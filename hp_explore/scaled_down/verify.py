"""Checking that a scaled-down model makes the calls of the original, module by module."""

import collections
from collections.abc import Callable, Collection
from typing import Any

import torch

from hp_explore.errors import TraceError
from hp_explore.graph.op_names import FLOAT_CASTS
from hp_explore.graph.program import Call, Program
from hp_explore.graph.walk import calls_in, regions_in
from hp_explore.scaled_down.init_weights import HALVES

VANISHING_CASTS = FLOAT_CASTS - {"double"}  # Those that a model may skip once it is all in float32.


def other_paths(
    small: Program,
    original: Program,
    shortened: Callable[[], Program],
    left_out: Collection[str],
    ignore_casts: bool,
) -> list[str]:
    """The modules that make other calls in `small`, only because its inputs are shorter.

    The original must make those calls too on `shortened` inputs, as a module that works through a
    large batch in chunks does. Any other difference is an error.
    """
    ours, theirs = (_by_module(each, left_out, ignore_casts) for each in (small, original))
    unlike = [name for name in theirs | ours if ours.get(name) != theirs.get(name)]
    short = _by_module(shortened(), left_out, ignore_casts) if unlike else {}
    for name in unlike:
        if ours.get(name) != short.get(name):
            raise TraceError(f"at a smaller size, {name or original.name} makes other calls.")
    return unlike


def _by_module(program: Program, left_out: Collection[str], ignore_casts: bool) -> dict[str, Any]:
    layers = (region for region in regions_in(program.root) if region.name in left_out)
    absent = {inner for layer in layers for inner in regions_in(layer)}
    found = collections.defaultdict(list)
    for call in calls_in(program.root, into_bodies=True):
        if call.region not in absent and not (ignore_casts and call.op.name in VANISHING_CASTS):
            found[call.region.name].append(_without_sizes(call))
    return dict(found)


def _without_sizes(call: Call) -> tuple[Any, ...]:
    return call.op.name, *(
        (kind.ndim, kind.requires_grad, torch.float32 if kind.dtype in HALVES else kind.dtype)
        for kind in (*call.op.operands, *call.op.results)
    )
