"""torch's own engine: parameters as DTensors, gathered and reduced by `fully_shard`."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from hp_explore.codegen.runtime.current_call import use_weights
from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.training.engine import Engine, weights_of
from hp_explore.codegen.runtime.training.materialize import places_of_tensors, put


def regrouped(device_mesh: DeviceMesh, groups: dict[str, tuple[str, ...]]) -> DeviceMesh:
    """The same ranks on a mesh whose axes are these groups of the given one's."""
    names = list(device_mesh.mesh_dim_names or ())
    ranks = device_mesh.mesh.permute([names.index(x) for axes in groups.values() for x in axes])
    shape = [math.prod(MESH.shape[x] for x in axes) for axes in groups.values()]
    return DeviceMesh(device_mesh.device_type, ranks.reshape(shape), mesh_dim_names=tuple(groups))


class TorchEngine(Engine):
    def __init__(self, zero: int) -> None:
        self.zero = zero

    def engine_for(self, model: Any) -> Self:
        self.reshard(model)
        return self

    def reshard(self, model: Any) -> None:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def whole_shape(self, name: str, tensor: torch.Tensor) -> Sequence[int]:
        return tensor.shape

    def splits_of(self, name: str) -> Sequence[str]:
        """How each dimension of a plain parameter is sharded already."""
        return ()

    def distribute(self, model: Any, mesh: DeviceMesh, names: Any = None) -> None:
        """Makes DTensors of these parameters, or of all. The forwards still see local tensors."""
        made = []
        for param, places in places_of_tensors(model).items():
            if type(param) is torch.nn.Parameter and (names is None or places[0][0] in names):
                shape, splits = self.whole_shape(places[0][0], param), self.splits_of(places[0][0])
                dims = {axis: d for d, split in enumerate(splits) for axis in split.split("*")}
                axes = mesh.mesh_dim_names or ()
                placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in axes]
                whole = torch.empty(shape, device="meta")
                data = DTensor.from_local(
                    param.detach(), mesh, placements, shape=whole.shape, stride=whole.stride()
                )
                made.append(put(places, param, data))
        for buffer in model.buffers():  # DTensor has moved the parameters.
            if not buffer.is_meta:
                buffer.data = buffer.data.to(MESH.device)
        use_weights(model, dict.fromkeys(made, operator.methodcaller("to_local")))

    def fully_shard(
        self, model: Any, modules: Sequence[str], mesh: DeviceMesh, names: Any = None, **dtypes: Any
    ) -> None:
        """Shards these parameters, or all, a module at a time. Gradients are summed."""
        others = {p for n, p in model.named_parameters() if names is not None and n not in names}
        for module in map(model.get_submodule, modules):
            unit: Any = fully_shard(
                module,
                mesh=mesh,
                reshard_after_forward=self.zero in (0, 3),
                mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False, **dtypes),
                ignored_params=others,
            )
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    @contextlib.contextmanager
    def microbatches(self, model: Any, splits_backward: bool) -> Iterator[Callable[[], None]]:
        def set_last(is_last: bool) -> None:
            if isinstance(model, FSDPModule):
                # A split backward pass needs the gathered weights to stay where they are.
                frees = self.zero in (0, 3) and not splits_backward
                model.set_reshard_after_forward(frees or (is_last and self.zero in (0, 3)))
                model.set_reshard_after_backward(frees or is_last)
                model.set_requires_gradient_sync(is_last or (self.zero > 1 and not splits_backward))

        set_last(False)
        try:
            yield lambda: set_last(True)
        except BaseException:
            self.refuse_further_steps(model)
            raise
        finally:
            set_last(True)

    def refuse_further_steps(self, model: Any) -> None:
        """After a failure, `fully_shard` may hold gradients that no `zero_grad` reaches."""

        def refuse(*_: Any) -> None:
            raise RuntimeError("A step failed half way. Build the model again, and resume.")

        if isinstance(model, FSDPModule) and isinstance(model, torch.nn.Module):
            model.register_forward_pre_hook(refuse, prepend=True)

    def described(self, name: str, tensor: Any, of_optimizer: bool = False) -> Any:
        return tensor

    def copies(self, name: str, param: Any) -> int:
        sizes = zip(param.device_mesh.shape, param.placements, strict=True)
        return MESH.grid.numel() // math.prod(n for n, each in sizes if not each.is_replicate())

    def optimizer(self, model: Any, make: Callable[..., Any]) -> torch.optim.Optimizer:
        return make({name: p for name, p in weights_of(model) if isinstance(p, DTensor)})
