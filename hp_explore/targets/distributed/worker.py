"""One rank of the `distributed` target: it runs the generated file, as a user's job would."""

import contextlib
import datetime
import gc
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hp_explore.graph.pytree import tensors_in, with_tensors
from hp_explore.targets.common.gpu import PeakMemory
from hp_explore.targets.common.rng_replay import RngRecorder, seeded
from hp_explore.targets.common.shards import roots_and_seeds
from hp_explore.targets.common.tf32 import full_float32
from hp_explore.targets.distributed import serialize
from hp_explore.targets.distributed.messages import (
    RankInputs,
    RankReport,
    SharedInputs,
    WorkRequest,
)
from hp_explore.targets.distributed.profiler_hooks import CallProfiler
from hp_explore.targets.job import Timing

_MODULE_NAME = "hp_explore_generated"


def do_work(request: WorkRequest) -> None:
    os.chdir(request.directory)
    sys.path[:] = request.search_path
    importlib.invalidate_caches()
    torch.set_num_threads(request.threads)
    if request.device.type == "cuda":
        torch.cuda.set_device(request.device)
    dist.init_process_group(
        request.backend,
        store=dist.FileStore(str(request.folder / "store"), request.size),  # A file needs no port.
        rank=request.place,
        world_size=request.size,
        # Longer than the owner waits, so that it finds the rank that hangs and not its victims.
        timeout=datetime.timedelta(seconds=2 * request.timeout + 60),
    )
    shared = serialize.load(request.folder / "shared")
    serialize.provide(shared.names)
    own = serialize.load(request.folder / f"inputs{request.place}")
    file = request.folder / f"parallel_{request.place}.py"
    report = run_rank(shared, own, request.device, file, ProcessGroups())
    torch.save(report, request.folder / f"report{request.place}")
    dist.barrier()
    dist.destroy_process_group()
    del shared, own, report
    gc.collect()
    if request.device.type == "cuda":
        torch.cuda.empty_cache()


class ProcessGroups:
    """Meshes and process groups, each made once. It stands in for a file's `torch.distributed`."""

    def __init__(self) -> None:
        self._made: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    def new_group(self, *args: Any, **kwargs: Any) -> Any:
        return self._once(dist.new_group, *args, **kwargs)

    def mesh(self, shared: SharedInputs, device: torch.device) -> DeviceMesh:
        grid = torch.tensor(shared.grid).reshape(tuple(shared.mesh.values()))
        # Left to itself, a mesh on gloo may add NCCL, which refuses two ranks on one GPU.
        shares_gpu = device.type == "cuda" and dist.get_backend() == "gloo"
        backends = (("gloo", None),) * grid.ndim if shares_gpu else None
        options = {"mesh_dim_names": tuple(shared.mesh), "backend_override": backends}
        return self._once(DeviceMesh, device.type, grid.tolist(), **options)

    def _once(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (key := repr((make.__name__, args, kwargs))) not in self._made:
            self._made[key] = make(*args, **kwargs)
        return self._made[key]


def run_rank(
    shared: SharedInputs, own: RankInputs, device: torch.device, file: Path, groups: ProcessGroups
) -> RankReport:
    """Run one pass to be compared, and then a warm one to be timed."""
    memory = PeakMemory([device])
    with (
        _imported(shared.text, file) as generated,
        full_float32([device]),
        seeded(device, shared.seed),
    ):
        vars(generated)["dist"] = groups
        rank = _Rank(shared, own, device, generated, groups.mesh(shared, device))
        vars(generated)["dist"] = dist
        report = rank.checked_pass()
        report.spans = rank.timed_pass()
        rank.release()
    report.peak_memory = memory.peak()
    return report


@contextlib.contextmanager
def _imported(text: str, file: Path) -> Iterator[types.ModuleType]:
    file.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        yield module
    finally:
        del sys.modules[_MODULE_NAME]
        vars(module).clear()  # With it go its process groups, whose threads would keep polling.


class _Rank:
    def __init__(
        self,
        shared: SharedInputs,
        own: RankInputs,
        device: torch.device,
        generated: Any,
        mesh: DeviceMesh,
    ) -> None:
        self.shared, self.own, self.device, self.generated = shared, own, device, generated
        self.profiler = CallProfiler(device)
        self.before: dict[tuple[str, str], torch.Tensor] = {}  # The sources that get written to.
        for key, values in shared.meta_values.items():
            _fill(shared.sources[key], values)
        constants = {name: tensor for (_, name), tensor in shared.sources.items()}
        options = {"constants": constants} if hasattr(generated, "CONSTANTS") else {}
        options |= shared.parallelize_options
        self.model = generated.parallelize(shared.callee, mesh, **options)
        self.forward: Callable[..., Any] = self.model
        if shared.compile_backend:
            torch.compiler.reset()
            self.forward = torch.compile(self.model, backend=shared.compile_backend)
            if hasattr(generated, "issue"):
                generated.issue = torch.compiler.disable(self.profiler.around(generated.issue))

    def _held(self) -> dict[tuple[str, str], torch.Tensor]:
        """This rank's part of each source but the inputs, wherever the generated code keeps it."""
        constants = getattr(self.generated, "CONSTANTS", {})
        named: dict[str, torch.Tensor] = {}
        if isinstance(self.model, nn.Module):
            named.update(self.model.named_parameters(remove_duplicate=False))
            named.update(self.model.named_buffers(remove_duplicate=False))
        return {
            (kind, name): constants.get(name, named.get(name, tensor))
            for (kind, name), tensor in self.shared.sources.items()
        }

    def _inputs(self) -> tuple[dict[tuple[str, str], torch.Tensor], list[torch.Tensor]]:
        """The leaves, and what the model is given: no one may write to a leaf."""
        leaves = {}
        for name, shard in self.own.inputs.items():
            copy = shard.detach().to(self.device, copy=True)
            leaves["input", name] = copy.requires_grad_(shard.requires_grad)
        return leaves, [t.clone() if key in self.shared.written else t for key, t in leaves.items()]

    def _call(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = with_tensors(self.shared.example, inputs)
        with torch.set_grad_enabled(self.own.cotangents is not None):
            return tensors_in(self.forward(*args, **kwargs))

    def _backward(self, outputs: list[torch.Tensor]) -> None:
        seeds = self.own.cotangents or []
        if not self.own.holds_outputs:  # An earlier stage gets a scalar to start backward from.
            seeds = [torch.ones_like(output) for output in outputs]
        torch.autograd.backward(*roots_and_seeds(zip(outputs, seeds, strict=True)))

    def checked_pass(self) -> RankReport:
        leaves, inputs = self._inputs()
        self.before = {k: _on_cpu(t) for k, t in self._held().items() if k in self.shared.written}
        with self._one_step():
            with self._recording() as drawn:
                outputs = self._call(inputs)
            if self.own.cotangents is not None:
                self._backward(outputs)
        sources = (self._held() | leaves).items() if self.own.cotangents is not None else ()
        gradients: dict[Any, Any] = {key: t.grad for key, t in sources if t.grad is not None}
        gathered = [key for key, grad in gradients.items() if hasattr(grad, "full_tensor")]
        gradients |= {key: gradients[key].full_tensor() for key in gathered}
        now = self._held() | dict(zip(leaves, inputs, strict=True))
        return RankReport(
            outputs=[_on_cpu(output) for output in outputs],
            gradients={key: _on_cpu(grad.to_dense()) for key, grad in gradients.items()},
            updates={key: _on_cpu(now[key]) for key in self.shared.written},
            drawn=[_on_cpu(tensor) for tensor in drawn],
            gathered=gathered,
        )

    @contextlib.contextmanager
    def _one_step(self) -> Iterator[None]:
        """On DTensors, the end of a step is what adds up a weight that stages share."""
        if not hasattr(self.generated, "TorchEngine"):
            yield
            return
        with self.generated.engine_of(self.model).microbatches(self.model, False) as before_last:
            before_last()
            yield

    @contextlib.contextmanager
    def _recording(self) -> Iterator[list[torch.Tensor]]:
        if not self.shared.is_random or self.shared.compile_backend:
            yield []
            return
        recorder = RngRecorder(self.device)
        # The seeds of the streams are no part of the model.
        if hasattr(self.generated, "next_seed"):
            self.generated.next_seed = recorder.unseen(self.generated.next_seed)
        with recorder.watching():
            yield recorder.drawn

    def timed_pass(self) -> list[Timing]:
        for key, tensor in self._held().items():
            tensor.grad = None
            if key in self.before:
                tensor.detach().copy_(self.before[key])
        profiler, is_compiled = self.profiler, bool(self.shared.compile_backend)
        optimizer = None
        if self.shared.steps_optimizer:
            optimizer = self.generated.sharded_optimizer(self.model, torch.optim.SGD, lr=0.0)
        first = len(profiler.spans())
        if not is_compiled and hasattr(self.generated, "issue"):
            self.generated.issue = profiler.around(self.generated.issue)
        if not is_compiled and isinstance(self.model, nn.Module):
            profiler.follow_modules(self.model)
        _, inputs = self._inputs()
        profiler.phase = "forward"
        dist.barrier()
        with self._one_step():
            with (
                profiler.timing("pass", "forward"),
                contextlib.nullcontext() if is_compiled else profiler,
            ):
                outputs = self._call(inputs)
            if self.own.cotangents is not None:
                profiler.phase = "backward"
                with profiler.timing("pass", "backward"):
                    self._backward(outputs)
                    if optimizer:  # Its all-gathers are listed in the backward pass.
                        optimizer.step()
        return profiler.spans()[first:]

    def release(self) -> None:
        """Free the parameters. Gradient hooks tie them in cycles that the collector cannot see."""
        for tensor in self._held().values():
            if not hasattr(tensor, "full_tensor"):
                tensor.grad, tensor.data = None, tensor.new_empty(0)


def _fill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a tensor other values, on another device or in another dtype, as the same object."""
    filled = values.detach().clone().requires_grad_(tensor.requires_grad)
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(
        tensor, nn.Parameter(filled, tensor.requires_grad) if is_parameter else filled
    )


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True).as_subclass(torch.Tensor)
