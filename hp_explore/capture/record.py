"""`record`, which runs a function or module under the tracer and builds its `Program`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from hp_explore.capture.calls.assumptions import Assumptions
from hp_explore.capture.calls.proxies import Proxies
from hp_explore.capture.calls.recorder import Recorder, TraceCancelled
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import shared_trials, trials_shared, type_of
from hp_explore.capture.calls.sources import Sources, check_source, check_written_apart
from hp_explore.capture.calls.trial_call import copy_with_strides
from hp_explore.capture.fold_chunks import fold_chunks
from hp_explore.capture.kv_cache import cache_modules, caches_in, held_by
from hp_explore.capture.leaf_functions import is_leaf_function
from hp_explore.capture.patches import listening
from hp_explore.capture.second_trace import checked_trace
from hp_explore.capture.state.snapshot import Snapshot, random_state_kept
from hp_explore.capture.tracer import Tracer
from hp_explore.errors import TraceError
from hp_explore.graph.autocast_state import autocasting
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.graph.op_names import function_class, op_name
from hp_explore.graph.program import KVCache, Program, Region, Value
from hp_explore.graph.pytree import map_arguments, map_named, unique, with_tensors
from hp_explore.graph.spans import is_shown, place, raised_at
from hp_explore.graph.torch_private import TorchOperator, own_tensors
from hp_explore.graph.walk import reads, regions_in


def record(
    callee: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    progress: Callable[[int], Any] | None = None,
    *,
    device_type: str | None = None,
    autocast: Mapping[str, torch.dtype | None] = MappingProxyType({}),
    compute_dtype: torch.dtype | None = None,
    make_tracer: Callable[[Proxies], Tracer] = Tracer,
) -> Program:
    """Run `callee` under the tracer. Gradients are on, whatever the caller's mode.

    Proxies report the device of the model or its inputs, or one of `device_type`. `autocast` gives
    a dtype by type of device, in place of the caller's. Floating-point parameters and inputs are
    seen in `compute_dtype`, if there is one.
    """

    def attempt(assumed: Assumptions) -> Program:
        recorder = Recorder(Region("", callee), is_operator(callee), progress)
        proxies = Proxies(recorder, Sources(snapshot := Snapshot(), compute_dtype))
        proxies.assumed = assumed
        return _attempt(make_tracer(proxies), snapshot, args, kwargs, device_type, autocast)

    with trials_shared():
        return checked_trace(attempt, may_coarsen=not is_operator(callee))


def _attempt(
    tracer: Tracer,
    snapshot: Snapshot,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device_type: str | None,
    autocast: Mapping[str, torch.dtype | None],
) -> Program:
    proxies, root = tracer.proxies, tracer.recorder.scope.region
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            random_state_kept() as has_drawn,
            collector_paused(),
            autocasting(),
        ):
            return _record(tracer, root, args, kwargs, device_type, autocast, has_drawn)
    except TraceCancelled as cancelled:
        raise cancelled.args[0] from None
    except Refusal as refusal:
        raise TraceError(str(refusal)) from None
    except TraceError:
        raise
    except Exception as error:
        if tracer.refusal:
            raise tracer.refusal from None
        module = tracer.failed_in[1] if tracer.failed_in else ""
        where = place(module, raised_at(error)) or f"{_name(root.callee)}: "
        raise TraceError(f"{where}{type(error).__name__}: {error}") from error
    finally:
        snapshot.restore()
        with autocasting():
            proxies.release()


def record_like(
    program: Program,
    callee: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    progress: Callable[[int], Any] | None = None,
    **options: Any,
) -> Program:
    """As `record`, under the autocast and in the precision that `program` was traced with."""
    kind = program.device_type
    alike: dict[str, Any] = {"compute_dtype": program.compute_dtype}
    if program.root.has_autocast:
        alike |= {"device_type": kind, "autocast": {kind: program.autocast}}
    with trials_shared():
        shared_trials().folding |= program.folding_loops
        again = record(callee, args, kwargs, progress, **alike | options)
    again.origin, again.from_config = program.origin, program.from_config
    return again


def _record(
    tracer: Tracer,
    root: Region,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device_type: str | None,
    autocast: Mapping[str, torch.dtype | None],
    has_drawn: Callable[[], bool],
) -> Program:
    proxies, sources = tracer.proxies, tracer.proxies.sources
    sources.discover(root.callee)
    names, _ = tracer.signature(root.callee, len(args))
    for name, arg in (*zip(names, args, strict=True), *kwargs.items()):
        sources.look_into(name, arg)
    inputs: dict[str, Value] = {}
    given: dict[Value, torch.Tensor] = {}

    def copy_input(path: str, tensor: torch.Tensor) -> torch.Tensor:
        check_source(path, tensor)
        data = copy_with_strides(tensor.detach().as_subclass(torch.Tensor))
        if sources.compute_dtype and data.is_floating_point():
            data = data.to(sources.compute_dtype)
        name = unique(path, inputs)
        data.requires_grad_(tensor.requires_grad)
        value = Value(name, "input", type_of(data), data=data)
        inputs[name], given[value] = value, tensor
        return data

    example = map_arguments(names, args, kwargs, copy_input)
    cells = [proxies.source_cell(value, tensor.is_leaf) for value, tensor in given.items()]
    args, kwargs = with_tensors(example, map(proxies.new, cells))
    stored = [value.data for value in sources.params.values() if value.data is not None]
    proxies.is_on_meta = any(tensor.is_meta for tensor in stored or given.values())
    if proxies.is_on_meta and not device_type and not autocast.get("cpu"):
        device_type = next((kind for kind, dtype in autocast.items() if dtype), None)
    proxies.device = _device_of([*given.values(), *stored], device_type)
    proxies.is_on_meta &= device_type is None
    around = autocast.get(proxies.device.type)
    passed = dict(zip(names, args, strict=True)) | dict(kwargs)
    caches = [*caches_in(passed), *cache_modules(sources.modules.values())]
    filled = list(held_by(caches))
    with listening(tracer), autocasting(proxies.device.type, around), tracer:
        tracer.unobserved(tracer.state.start, root)
        result = tracer.run_region(root, args, kwargs)
    if tracer.refusal:
        raise tracer.refusal
    state = tracer.state.finish(proxies.follows_from_sizes, has_drawn())
    if not root.outputs:
        map_named(root.result, "", lambda path, tensor: tensor, _refuse_object)
    kv_cache = _kv_cache(proxies, filled, [*caches_in(result)], caches)
    updates = _updates(proxies, given)
    program = Program(
        _name(root.callee),
        root,
        proxies.recorder.calls,
        sources.params,
        sources.buffers,
        sources.constants,
        example,
        updates,
        state=state,
        device_type=proxies.device.type,
        autocast=around,
        compute_dtype=sources.compute_dtype,
        kv_cache=kv_cache,
    )
    for name, value in program.outputs.items():
        if value.ragged is not None:
            raise Refusal(f"the shape of output {name} depends on the weights, through a router.")
    _drop_unused_implicit_calls(program)
    fold_chunks(program)
    return program


def _kv_cache(
    proxies: Proxies, filled: list[torch.Tensor], returned: list[Any], passed: list[Any]
) -> KVCache:
    """`filled` has the tensors that the passed caches held before the call."""
    # A cache that is returned supersedes the one passed, which may be a tuple of its old tensors.
    held = list(held_by(returned)) or list(held_by(passed))
    before = (proxies.known_cell(tensor) for tensor in filled)
    sources = {id(cell): value for value, cell in proxies.source_cells.items()}
    after = (proxies.traced(tensor).value for tensor in held if proxies.known_cell(tensor))
    return KVCache(
        tuple(dict.fromkeys(sources[id(cell)] for cell in before if id(cell) in sources)),
        tuple(dict.fromkeys(after)),
    )


def _device_of(tensors: Sequence[torch.Tensor], device_type: str | None) -> torch.device:
    """The device that proxies report. It is a new object, so the tracer can recognise it."""
    if device_type not in (None, "cpu"):
        return torch.device(str(device_type), 0)
    devices = (tensor.device for tensor in tensors if device_type is None)
    return torch.device(next((str(x) for x in devices if x.type not in ("cpu", "meta")), "cpu"))


def _refuse_object(result: Any) -> None:
    """Refuse a result whose tensors are hidden: with no outputs, every plan would pass."""
    if hasattr(result, "__dict__") or isinstance(result, Iterator):
        raise Refusal(
            f"the result is a {type(result).__name__}, whose tensors cannot be found. Return "
            "them alone, or in a tuple, list, dict or dataclass."
        )


def _updates(proxies: Proxies, given: dict[Value, torch.Tensor]) -> dict[Value, Value]:
    cells = proxies.source_cells
    updates = {value: cell.traced.value for value, cell in cells.items() if cell.writes}
    if updates:
        held = {value: value.data for value in cells if value.data is not None}
        check_written_apart(updates, held | given)
    for path, module in proxies.sources.modules.items():
        for key, tensor in own_tensors(module)[1].items():
            buffer = proxies.sources.buffers.get(f"{path}.{key}" if path else key)
            if buffer and tensor is not None and tensor is not buffer.data:
                last = proxies.traced(tensor).value  # As in `self.steps = self.steps + 1`.
                if (last.type.shape, last.type.dtype) == (buffer.type.shape, buffer.type.dtype):
                    updates[buffer] = last
    return updates


def _drop_unused_implicit_calls(program: Program) -> None:
    """Remove the calls that carry a write to a base tensor which is never read again."""
    if not any(call.implicit for call in program.calls):
        return
    regions = list(regions_in(program.root))
    used = set(program.updates.values())
    for region in regions:
        used.update(region.inputs.values(), region.outputs.values())
    unused = set()
    for call in reversed(program.calls):
        if call.implicit and call.results and used.isdisjoint(call.results):
            unused.add(call)
        else:
            used.update(reads(call))
    program.calls = [call for call in program.calls if call not in unused]
    for region in regions:
        region.nodes[:] = [node for node in region.nodes if node not in unused]


def is_operator(callee: Any) -> bool:
    """Whether `callee` is recorded as one call, and not traced into."""
    if isinstance(callee, TorchOperator | torch.jit.ScriptFunction) or function_class(callee):
        return True
    if inspect.isfunction(callee):
        return is_leaf_function(callee) or not is_shown(inspect.unwrap(callee).__code__.co_filename)
    return inspect.isbuiltin(callee) or inspect.ismethoddescriptor(callee)


def _name(callee: Any) -> str:
    if is_operator(callee):
        return op_name(callee)
    return getattr(callee, "__name__", type(callee).__name__)
