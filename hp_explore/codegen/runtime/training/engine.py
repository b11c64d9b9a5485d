"""What the training functions ask of the engine that shards a model: ours, or torch's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.mesh import MESH


class Engine:
    def attach(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Takes the weights as they are now. It is called before anything that uses them."""

    def before_call(self) -> None:
        """Raises if the model may not be called now."""

    def reshard(self, model: Any) -> None:
        """Puts back the shards of any weights that are gathered."""

    def unattached(self) -> Self:
        """The engine for a copy of the model."""
        return self

    def microbatches(
        self, model: Any, splits_backward: bool
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """A context for one step. It gives a function to call before the last backward pass."""
        raise NotImplementedError

    def stepped(self, param: torch.Tensor) -> torch.Tensor:
        """What the optimizer steps for this parameter, which also has its gradient."""
        return param

    def described(self, name: str, tensor: torch.Tensor, of_optimizer: bool = False) -> Any:
        """This rank's part of a tensor, with its place in the whole. None if it has no part."""
        raise NotImplementedError

    def whole_shape(self, name: str, tensor: torch.Tensor) -> Sequence[int]:
        raise NotImplementedError

    def copies(self, name: str, param: torch.Tensor) -> int:
        """How many ranks of the mesh hold each element of the parameter's gradient."""
        raise NotImplementedError

    def optimizer(self, model: Any, make: Callable[..., Any]) -> torch.optim.Optimizer:
        """Calls `make` with what is to be stepped, by name."""
        raise NotImplementedError


def engine_of(model: Any) -> Any:
    if not hasattr(model, "parallel_plan"):
        raise ValueError("Pass the model that parallelize() returned.")
    return model.parallel_plan.engine_for(model)


def reduced(x: torch.Tensor, axes: Iterable[str], op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    """All-reduces a copy of `x` over these axes of the mesh."""
    x = x.detach().to(MESH.device, memory_format=torch.contiguous_format, copy=True)
    for axis in axes:
        dist.all_reduce(x, op, MESH.groups[axis].process_group)
    return x


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def weights_of(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters by their names in the unsharded model, whatever wraps its modules now."""
    for name, param in model.named_parameters():
        yield name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", ""), param
