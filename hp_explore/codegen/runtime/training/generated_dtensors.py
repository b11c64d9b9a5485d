"""torch's engine under generated forwards, with their pipeline stages and sharded buffers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hp_explore.codegen.runtime.autograd import Hop, along, redistribute
from hp_explore.codegen.runtime.current_call import use_weights
from hp_explore.codegen.runtime.install import STORED, find, found, stored_as
from hp_explore.codegen.runtime.training.dtensors import TorchEngine
from hp_explore.codegen.runtime.training.engine import local
from hp_explore.codegen.runtime.training.local_shards import described_shard


class OnOtherStage(torch.Tensor):
    """The gradient of a weight that this rank lacks. A norm that would leave it out raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "norm" in func.__name__:
            raise RuntimeError("A rank has one stage's gradients. Use this file's clip_grad_norm_.")
        return super().__torch_function__(func, types, args, kwargs)


class GeneratedEngine(TorchEngine):
    def __init__(self, zero: int) -> None:
        super().__init__(zero)
        self.shared: dict[str, Callable[[list[torch.Tensor]], list[torch.Tensor]]] = {}
        self.is_in_step = False

    def whole_shape(self, name: str, tensor: torch.Tensor) -> Sequence[int]:
        return stored_as(name, tensor).whole

    def splits_of(self, name: str) -> Sequence[str]:
        return STORED[name].splits

    def distribute(self, model: Any, mesh: Any, names: Any = None) -> None:
        super().distribute(model, mesh, self.here(model, names))

    def fully_shard(
        self, model: Any, modules: Sequence[str], mesh: Any, names: Any = None, **dtypes: Any
    ) -> None:
        super().fully_shard(model, modules, mesh, self.here(model, names), **dtypes)

    def here(self, model: Any, names: Any) -> set[str]:
        names = dict(model.named_parameters()) if names is None else names
        return {name for name in names if STORED[name].is_here}

    def reduce(self, model: Any, names: list[str], hops: list[Hop]) -> None:
        """Reduces these gradients in each backward pass, over axes that `fully_shard` lacks."""
        tensors = [x for x in found(model, names) if x.requires_grad]
        use_weights(model, dict.fromkeys(tensors, lambda x: redistribute(x, backward=hops)))
        for tensor in (x for x in tensors if not isinstance(x, torch.nn.Parameter)):
            tensor.register_hook(functools.partial(along, hops))

    def finish(self, model: Any) -> None:
        """Has the guard expect DTensors, and `model.state_dict()` give what this rank has."""
        for name, _ in model.named_parameters():
            STORED[name] = STORED[name]._replace(shape=STORED[name].whole)

        def describe(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
            for key in [key for key in state if key.startswith(prefix)]:
                state[key] = self.described(key.removeprefix(prefix), state[key])
                if state[key] is None:
                    del state[key]

        model.register_state_dict_post_hook(describe)

    def before_call(self) -> None:
        if self.shared and torch.is_grad_enabled() and not self.is_in_step:
            raise RuntimeError("Stages share a weight, whose gradient only train_step adds up.")

    @contextlib.contextmanager
    def microbatches(self, model: Any, splits_backward: bool) -> Iterator[Callable[[], None]]:
        shared = {find(model, n): total for n, total in self.shared.items() if STORED[n].is_here}
        earlier = {param: param.grad for param in shared}
        for param in shared:
            param.grad = None
        self.is_in_step = True
        try:
            with super().microbatches(model, splits_backward) as before_last:
                yield before_last
        finally:
            self.is_in_step = False
        with torch.no_grad():
            for param in (param for param in shared if param.requires_grad):
                grad = torch.zeros_like(param) if param.grad is None else param.grad
                local(grad).copy_(shared[param]([local(grad)])[0])
                param.grad = grad if earlier[param] is None else earlier[param].add_(grad)
        for name, param in model.named_parameters():
            if not STORED[name].is_here:
                param.grad = torch.zeros_like(param).as_subclass(OnOtherStage)

    def described(self, name: str, tensor: Any, of_optimizer: bool = False) -> Any:
        return tensor if hasattr(tensor, "to_local") else described_shard(name, tensor)

    def copies(self, name: str, param: Any) -> int:
        return round(super().copies(name, param) * STORED[name].share_of_stages)
