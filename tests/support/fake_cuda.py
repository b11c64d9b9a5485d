"""Fake CUDA tensors with real values: CPU memory that claims a GPU, and refuses to mix devices.

torch's own fake tensors hold no numbers to compare, and abort in autograd on a CPU-only build.
As CUDA does, these multiply no integers, sort ties in another order, give `lstsq` no rank, refuse
to differentiate an RNN in evaluation, and fail for good after an index out of range.
"""

import collections
import time
import types
import weakref

import torch
from torch.overrides import TorchFunctionMode

from hp_explore.graph.torch_private import tree_leaves
from hp_explore.targets.local import autograd

CPU = torch.device("cpu")
_MAY_MIX = ("copy_", "__getitem__", "__setitem__", "backward", "grad")
_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "addmm", "linear")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Event:
    def __init__(self, enable_timing):
        self.has_ended = False

    def record(self, stream):
        self.stream, self.seconds = stream, time.perf_counter()

    def synchronize(self):
        self.has_ended = True

    def elapsed_time(self, end):
        assert end.has_ended and end.stream == self.stream
        return 1e3 * (end.seconds - self.seconds)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class FakeCuda(TorchFunctionMode):
    def __init__(self, monkeypatch, count):
        super().__init__()
        self.places = weakref.WeakKeyDictionary()
        self.calls = collections.defaultdict(set)  # Each function's name, and where it ran.
        self.peaks, self.capacity = collections.Counter(), 1 << 40
        self.free = collections.defaultdict(lambda: 1 << 40)  # None for a GPU that refuses us.
        self.contexts = set()  # The GPUs on which this process has made one by asking.
        self.failure = None  # The text with which every call on a GPU fails.
        self.current = 0
        stand_ins = {
            "get_arch_list": lambda: ["sm_90"],
            "current_device": lambda: self.current,
            "get_device_properties": lambda gpu: types.SimpleNamespace(
                name="Fake GPU", major=9, minor=0, total_memory=1 << 40
            ),
            "is_available": lambda: True,
            "device_count": lambda: count,
            "default_generators": [torch.Generator() for _ in range(count)],
            "Event": Event,
            "current_stream": lambda gpu: gpu,
            "mem_get_info": self._memory_info,
            "memory_allocated": self.allocated,
            "memory_reserved": self.allocated,
            "max_memory_allocated": self.peaks.__getitem__,
            "reset_peak_memory_stats": lambda gpu: self.peaks.pop(gpu, None),
            "init": lambda: None,
            "empty_cache": lambda: None,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        self._follow_gradients(monkeypatch, autograd.Communicate)

    def _memory_info(self, gpu):
        if self.free[gpu] is None:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        self.contexts.add(gpu)
        return self.free[gpu], 1 << 40

    def allocated(self, gpu):
        return sum(memory.nbytes() for memory, at in self.places.items() if at == gpu)

    def device_of(self, tensor):
        return self.places.get(tensor.untyped_storage(), CPU)

    def put(self, tree, device):
        """Claim that the tensors in `tree` are on `device`."""
        for tensor in _tensors(tree) if device != CPU else ():
            if tensor.untyped_storage() not in self.places:
                self.places[tensor.untyped_storage()] = device
                self.peaks[device] = max(self.peaks[device], self.allocated(device))
        if self.peaks[device] > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory. GPU 0 has a total capacity of little")
        return tree

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            return self._property(func, args[0])
        if name == "device":
            return func(*args, **kwargs)
        wanted = torch.device("cpu") if name == "cpu" else kwargs.get("device")
        if name == "to" and isinstance(args[1:2] and args[1], torch.device | str):
            wanted, args = args[1], (args[0], CPU, *args[2:])
        elif wanted is not None and name != "cpu":
            kwargs["device"] = CPU
        given = _tensors((args, kwargs))
        devices = {self.device_of(t) for t in given if t.ndim or self.device_of(t) != CPU}
        if len(devices) > 1 and name not in _MAY_MIX:
            raise RuntimeError(f"{name} expected all tensors on one device, but found {devices}")
        home = self.device_of(given[0]) if len(devices) > 1 else next(iter(devices), CPU)
        device = home if wanted is None else torch.device(wanted)
        self.calls[name].add(str(device))
        result = func(*args, **kwargs) if device == CPU else self._on_gpu(func, args, kwargs)
        if name == "grad":
            return [self.put(g, self.device_of(x)) for g, x in zip(result, args[1], strict=True)]
        return self.put(result.clone() if given and device != home else result, device)

    def _on_gpu(self, func, args, kwargs):
        name = func.__name__
        if self.failure:
            raise RuntimeError(self.failure)
        if name in _PRODUCTS and args[0].dtype == torch.int64:
            raise NotImplementedError("\"addmm_cuda\" not implemented for 'Long'")
        if name == "argsort" and not kwargs.get("stable"):
            dim = kwargs.get("dim", args[1] if args[1:] else -1)
            return args[0].shape[dim] - 1 - func(args[0].flip(dim), *args[1:], **kwargs)
        try:
            result = func(*args, **kwargs)
        except IndexError:
            self.failure = "CUDA error: device-side assert triggered"
            raise RuntimeError(self.failure) from None
        if name in _RECURRENT and not args[6] and result[0].requires_grad:
            result[0].register_hook(_refuse_backward)
        if name == "linalg_lstsq":
            return type(result)((*result[:2], result.rank.new_empty(0), result[3]))
        return result

    def _property(self, getter, tensor):
        device = self.device_of(tensor)
        claims = {"device": device, "is_cuda": device != CPU, "is_cpu": device == CPU}
        name = getattr(getter.__self__, "__name__", "")
        return claims[name] if name in claims else self.put(getter(tensor), device)

    def _follow_gradients(self, monkeypatch, function):
        """As autograd would: a gradient comes on its value's device, and must leave on it."""
        forward, backward = function.forward, function.backward

        def devices(items):
            return [item.device if isinstance(item, torch.Tensor) else None for item in items]

        def remembering(ctx, *args):
            results = forward(ctx, *args)
            ctx.devices = devices(args), devices(results)
            return results

        def checking(ctx, *gradients):
            pairs = zip(gradients, ctx.devices[1], strict=True)
            placed = [None if g is None else self.put(g.clone(), at) for g, at in pairs]
            with self:
                results = backward(ctx, *placed)
                for found, due in zip(devices(results), ctx.devices[0], strict=True):
                    assert found in (None, due), f"a gradient is on {found}, and due on {due}"
            return results

        monkeypatch.setattr(function, "forward", staticmethod(remembering))
        monkeypatch.setattr(function, "backward", staticmethod(checking))
