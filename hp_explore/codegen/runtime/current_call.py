"""The call of the model that is running, and its weights as that call sees them."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Which of the traced calls it is like, and its sizes on this rank.
CALL = types.SimpleNamespace(like=0, batch=0, sequence=0, is_running=False, sizes_agree=False)


@contextlib.contextmanager
def in_call(**facts: Any) -> Iterator[None]:
    before = {name: getattr(CALL, name) for name in facts}
    vars(CALL).update(facts)
    try:
        yield
    finally:
        vars(CALL).update(before)


class WeightsInUse(dict[str, Any]):
    """A module's parameters, which its forward sees as local tensors or in another dtype."""

    changes: dict[str, tuple[Callable[[Any], Any], ...]]

    def __getitem__(self, key: str) -> Any:
        weight = super().__getitem__(key)
        for change in self.changes.get(key, ()) if CALL.is_running else ():
            weight = change(weight)
        return weight

    def items(self) -> Any:
        return ((key, self[key]) for key in self) if CALL.is_running else super().items()


def use_weights(model: torch.nn.Module, changes: dict[torch.Tensor, Callable[[Any], Any]]) -> None:
    """While the model runs, each of these parameters goes through its function when it is read."""
    for module in model.modules():
        for key, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if param in changes:
                if not isinstance(own := vars(module)["_parameters"], WeightsInUse):
                    own = vars(module)["_parameters"] = WeightsInUse(own)
                    own.changes = {}
                own.changes[key] = (*own.changes.get(key, ()), changes[param])


def running(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with in_call(is_running=True):
            return forward(*args, **kwargs)

    return call
