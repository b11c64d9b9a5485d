"""A run neither takes the caller's modes, nor leaves a trace in them."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from hp_explore.targets.draws import generator_of
from hp_explore.targets.gpu import full_float32


@contextlib.contextmanager
def isolated(devices: Sequence[torch.device]) -> Iterator[None]:
    generators = {generator_of(device) for device in {torch.device("cpu"), *devices}}
    states = [(generator, generator.get_state()) for generator in generators]
    with contextlib.ExitStack() as stack:
        for generator, state in states:
            stack.callback(generator.set_state, state)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(full_float32(devices))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
