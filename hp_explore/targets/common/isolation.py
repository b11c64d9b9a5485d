"""Shielding a run from the caller's torch modes, and those modes from the run."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from hp_explore.capture.state.snapshot import random_state_kept
from hp_explore.graph.autocast_state import autocasting
from hp_explore.graph.program import Program
from hp_explore.targets.common.tf32 import full_float32
from hp_explore.targets.common.uninitialised import unset_memory_filled


@contextlib.contextmanager
def isolated(program: Program, devices: Sequence[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(random_state_kept())
        stack.enter_context(torch.inference_mode(False))
        held_on = [value.data.device for value in program.sources if value.data is not None]
        stack.enter_context(full_float32([*devices, *held_on], program))
        stack.enter_context(autocasting())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(unset_memory_filled(program))
        yield
