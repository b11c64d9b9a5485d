"""Running an exported file on a rank, and holding what it gives against the unsharded model."""

import copy
import itertools
import sys
import types
import unittest

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._pytree import tree_leaves, tree_map_only

import hp_explore as hp
from hp_explore.codegen import generate
from hp_explore.sharded import rank_program_of

_NUMBERS = itertools.count()
_MESHES = {}


def code_of(sharded):
    return generate(rank_program_of(sharded))


def inferred(model, args, mesh, kwargs=None, **pins):
    return hp.infer(hp.trace(model, args, kwargs), hp.Plan(mesh, **pins))


def forms_of(sharded):
    return {name: each.form for each in code_of(sharded).forwards for name in each.modules}


def refused(message, error=ValueError):
    """As `pytest.raises`, whose own failure a worker does not catch."""
    return unittest.TestCase().assertRaisesRegex(error, message)


def load(text):
    module = sys.modules.setdefault(name := f"exported_{next(_NUMBERS)}", types.ModuleType(name))
    exec(compile(text, name, "exec"), vars(module))
    return module


def device_mesh(mesh):
    key = tuple(mesh.shape.items())
    if key not in _MESHES:
        names, sizes = zip(*key, strict=True)
        _MESHES[key] = init_device_mesh("cpu", sizes, mesh_dim_names=names)
    return _MESHES[key]


def cut(tensor, layout, rank):
    for dim, held in enumerate(layout.indices(tensor.shape, rank)):
        tensor = tensor.index_select(dim, torch.tensor(held, dtype=torch.long))
    return tensor


def tensors(tree):
    tree = (
        vars(tree) if hasattr(tree, "__dataclass_fields__") and not isinstance(tree, dict) else tree
    )
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def close(got, want, name):
    scale = want.abs().max().item() if want.is_floating_point() and want.numel() else 0
    torch.testing.assert_close(
        got, want, rtol=1e-4, atol=1e-4 * scale + 1e-5, msg=lambda text: f"{name}: {text}"
    )


class Export:
    """All that a worker needs of a `Sharded`, and the checks that it makes."""

    def __init__(self, sharded, *, other_sizes=False):
        code = code_of(sharded)
        self.text = code.text if other_sizes else code.text_as_traced
        self.model, self.example = sharded.program.root.callee, sharded.program.example
        self.mesh, self.params = sharded.plan.mesh, sharded.params
        self.inputs, self.outputs = sharded.inputs, sharded.outputs

    def parallelized(self, **options):
        file = load(self.text)
        return file, file.parallelize(copy.deepcopy(self.model), device_mesh(self.mesh), **options)

    def shards(self, rank, call=None):
        layouts = iter(self.inputs)

        def shard(tensor):
            return cut(tensor.detach(), next(layouts), rank).requires_grad_(tensor.requires_grad)

        return tree_map_only(torch.Tensor, shard, call or self.example)

    def check(self, rank, *calls):
        """Outputs for each of `calls`, and the gradients that they add up to."""
        whole, (_, parallel) = copy.deepcopy(self.model), self.parallelized()
        for call in calls or [self.example] * 2:
            args, kwargs = copy.deepcopy(call)
            own_args, own_kwargs = self.shards(rank, call)
            wanted, gotten = (
                tensors(whole(*args, **kwargs)),
                tensors(parallel(*own_args, **own_kwargs)),
            )
            whole_loss = own_loss = 0
            for index, (got, want, at) in enumerate(zip(gotten, wanted, self.outputs, strict=True)):
                close(got, cut(want, at, rank), f"output {index}")
                weights = torch.randn(want.shape, generator=torch.Generator().manual_seed(index))
                whole_loss += (want * weights).sum()
                own_loss += (got * cut(weights, at, rank)).sum()
            if whole_loss.requires_grad:
                whole_loss.backward()
                own_loss.backward()
            given = zip(
                tensors((own_args, own_kwargs)), tensors((args, kwargs)), self.inputs, strict=True
            )
            for got, want, at in given:
                if want.grad is not None:
                    close(got.grad, cut(want.grad, at, rank), "an input's gradient")
        if isinstance(whole, torch.nn.Module):
            self.check_gradients(rank, parallel, whole)
            for got, want in zip(parallel.buffers(), whole.buffers(), strict=True):
                close(got, want, "a buffer")

    def check_gradients(self, rank, parallel, whole):
        own = dict(parallel.named_parameters())
        assert list(own) == [name for name, _ in whole.named_parameters()]
        for name, param in whole.named_parameters():
            if param.grad is not None and own[name].requires_grad:
                close(own[name].grad, cut(param.grad, self.params[name], rank), name)
