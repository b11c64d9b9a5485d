"""What a rank does with torch's and transformers' own parallelism, and how that is judged."""

import copy
import functools
import json

import torch
import torch._dynamo  # DTensor imports it on first use, which would be once on every rank.
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard  # noqa: F401
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import hp_explore as hp
from tests.support.gloo import succeeded
from tests.support.models import tiny_program

_KINDS = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}
_KINDS["alltoall"] = "all_to_all"


class Collectives(TorchDispatchMode):
    """Lists what torch.distributed is asked for: the kind, and the elements that a rank puts in."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = str(operator).replace("_", "")
        for word, kind in _KINDS.items():
            if "c10d" in name and word in name:
                given = args[0][0] if isinstance(args[0], list) else args[0]
                self.seen.append((kind, given.numel()))
        return operator(*args, **(kwargs or {}))


def cut(tensor, layout, rank):
    for dim, held in enumerate(layout.indices(tensor.shape, rank)):
        tensor = tensor.index_select(dim, torch.tensor(held, dtype=torch.long))
    return tensor


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def with_torch(script, model, axes):
    namespace = {}
    exec(script, namespace)
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    return namespace["parallelize"](copy.deepcopy(model), mesh)


def with_transformers(config, model_class, folder):
    return model_class.from_pretrained(folder, distributed_config=json.loads(config)).eval()


def read_back(build, family, rank):
    return hp.import_plan(tiny_program(family), build())


class Trial:
    """One training step of a library's parallel model, beside the unsharded one."""

    def __init__(self, sharded, build, divisor=1):
        self.sharded, self.build, self.divisor = sharded, build, divisor
        model, (args, kwargs) = copy.deepcopy(sharded.program.root.callee), sharded.program.example
        self.output = first(model(*args, **kwargs))
        weights = torch.randn(self.output.shape, generator=torch.Generator().manual_seed(1))
        (self.output * weights).sum().backward()
        self.grads = {name: weight.grad for name, weight in model.named_parameters()}
        shares = [self._share(rank, weights) for rank in range(sharded.plan.mesh.size)]
        self.job = functools.partial(_step, build, shares)

    def _share(self, rank, weights):
        (args, kwargs), layouts = self.sharded.program.example, iter(self.sharded.inputs)

        def own(item):
            return cut(item.detach(), next(layouts), rank) if torch.is_tensor(item) else item

        args, kwargs = [own(arg) for arg in args], {key: own(arg) for key, arg in kwargs.items()}
        return args, kwargs, cut(weights, self.sharded.outputs[0], rank)

    def judge(self, results):
        """Outputs and gradients are the shards that the plan says, of the unsharded ones."""
        for rank, result in enumerate(succeeded(results)):
            expected = cut(self.output.detach(), self.sharded.outputs[0], rank)
            torch.testing.assert_close(result["output"], expected, rtol=1e-4, atol=1e-4)
            assert result["grads"].keys() == self.grads.keys()
            for name, whole in self.grads.items():
                if whole is not None:
                    expected = cut(whole, self.sharded.params[name], rank)
                    got = result["grads"][name] * self.divisor
                    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3, msg=name)

    def listed(self, phase, axis="tp"):
        """The plan's collectives along one axis, as `Collectives` would see them."""
        return [
            (each.kind, torch.Size(each.hop.source.local_shape(value.type.shape)).numel())
            for each in self.sharded.collectives
            if each.phase == phase and each.axes[0].startswith(axis)
            for value in [(getattr(each.step, "source", None) or each.step.local).value]
        ]


def _step(build, shares, rank):
    model, (args, kwargs, weights) = build(), shares[rank]
    with Collectives() as forward:
        output = first(model(*args, **kwargs))
    with Collectives() as backward:
        (output * weights).sum().backward()
    grads = {}
    for name, weight in model.named_parameters():
        grad = weight.grad
        if isinstance(grad, DTensor):  # A norm's is left as a sum until the optimizer reads it.
            grad = grad.redistribute(placements=weight.placements)
        grads[name] = None if grad is None else local(grad) + 0
    with torch.no_grad(), Collectives() as inference:
        model(*args, **kwargs)
    seen = {"forward": forward.seen, "backward": backward.seen, "inference": inference.seen}
    return {"output": output.detach() + 0, "grads": grads, **seen}
