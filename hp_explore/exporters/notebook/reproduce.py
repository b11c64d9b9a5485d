"""Python source that rebuilds a traced program, in the most readable way that is faithful."""

import base64
import copy
import inspect
import io
import pkgutil
import sys
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hp_explore.capture.hub.load import is_hub_model
from hp_explore.codegen.emit.expressions import RawSource, literal
from hp_explore.errors import RunError
from hp_explore.exporters.multiline import block
from hp_explore.exporters.refusal import ExportError
from hp_explore.graph.program import Program
from hp_explore.graph.pytree import substitute
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.targets.distributed import serialize

IMPORTS = "import torch\nimport torch.nn.functional as F\n\nimport hp_explore as hp"
_MOST_NUMBERS_WRITTEN_OUT = 256
_MOST_BYTES_OF_WEIGHTS = 1_000_000
_NAMESPACES = ("", ".nn.functional", ".linalg", ".fft", ".special", ".Tensor")  # Of torch.
_TRACE = "program = hp.trace(model, args, kwargs)"


def rebuilding_code(program: Program, source: str | None) -> str:
    """A cell that defines `program`, to follow `IMPORTS`."""
    if source and source != program.origin:
        return _under_autocast(_from_file(program, source), program)
    inputs = _inputs(program)
    if program.origin:
        return _under_autocast(_from_origin(program, inputs), program)
    for model in _readable_models(program.root.callee) if inputs else ():
        code = _under_autocast(f"{model}\n\n{inputs}\n{_TRACE}", program)
        if _is_faithful(code, program):
            return code
    return _under_autocast(_pickled(program, inputs), program)


def _under_autocast(code: str, program: Program) -> str:
    """`code` with its last line, which traces, inside the autocast block of the first trace."""
    if program.autocast is None:
        return code
    before, _, last = code.rpartition("\n")
    entering = f"with torch.autocast({literal(program.device_type)}, {program.autocast}):"
    return f"{before}\n{entering}\n    {last}".lstrip()


def _sizes(program: Program) -> str:
    sizes = zip(("batch", "tokens"), input_sizes(program), strict=True)
    return "".join(f", {name}={size}" for name, size in sizes if size)


def _from_file(program: Program, source: str) -> str:
    file, _, function = source.rpartition(":")
    path = Path(file).expanduser().resolve()
    sizes = _sizes(program) if is_hub_model(program.root.callee) else ""
    return (
        "import importlib\nimport sys\n\n"
        f"sys.path.insert(0, {literal(str(path.parent))})\ntorch.manual_seed(0)\n"
        f"made = getattr(importlib.import_module({literal(path.stem)}), {literal(function)})()\n"
        f"program = hp.trace(*made) if isinstance(made, tuple) else hp.trace(made{sizes})"
    )


def _from_origin(program: Program, inputs: str | None) -> str:
    assert program.origin is not None
    local = Path(program.origin).expanduser()
    name = literal(str(local.resolve()) if local.exists() else program.origin)
    options = ""
    if any(value.data is not None and not value.data.is_meta for value in program.params.values()):
        options += ", pretrained=True"
    if not type(program.root.callee).__module__.startswith("transformers."):
        options += ", trust_remote_code=True"
    if inputs is None:
        return f"program = hp.trace({name}{_sizes(program)}{options})"
    return f"{inputs}\nprogram = hp.trace({name}, args, kwargs{options})"


def _readable_models(callee: Any) -> Iterator[str]:
    """Candidate sources that define `model`. The caller tries each."""
    if is_hub_model(callee):
        config_class, fields = literal(type(callee.config).__name__), callee.config.to_diff_dict()
        fields |= {
            "architectures": [type(callee).__name__],
            "dtype": str(callee.dtype).removeprefix("torch."),
        }
        yield (
            "import transformers\n\n# The architecture, without weights: a run draws random ones.\n"
            f"fields = {block(fields)}\n"
            f"model = getattr(transformers, {config_class}).from_dict(fields)"
        )
    name = getattr(callee, "__name__", "")
    for space in _NAMESPACES if name.isidentifier() else ():
        if getattr(pkgutil.resolve_name(f"torch{space}"), name, None) is callee:
            yield f"model = torch{space}.{name}"
    if inspect.isfunction(callee) and name.isidentifier():
        try:
            yield f"{textwrap.dedent(inspect.getsource(callee))}\n\nmodel = {name}"
        except OSError:
            return


def _is_faithful(code: str, program: Program) -> bool:
    namespace: dict[str, Any] = {"__name__": "__main__"}
    try:
        with torch.random.fork_rng(devices=[]):
            exec(f"{IMPORTS}\n{code}", namespace)
    except Exception:  # Such as a name that the user's function takes from elsewhere.
        return False
    return _summary(namespace["program"]) == _summary(program)


def _summary(program: Program) -> list[Any]:
    sources = [(value.name, value.type, value.other_names) for value in program.sources]
    calls = [
        (call.op.name, repr(call.op.args), repr(call.op.kwargs), [v.name for v in call.operands])
        for call in program.calls
    ]
    return [sources, calls]


def _inputs(program: Program) -> str | None:
    """The source of the example inputs, or None if they are more than tensors and plain data."""
    try:
        args, kwargs = substitute(program.example, _argument)
    except TypeError:
        return None
    if {*map(type, _containers((args, kwargs)))} - {tuple, list, dict, RawSource}:
        return None
    return f"torch.manual_seed(0)\nargs = {block(args)}\nkwargs = {block(kwargs)}"


def _containers(tree: Any) -> Iterator[Any]:
    yield tree
    if isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _containers(item)


def _argument(leaf: Any) -> RawSource:
    if isinstance(leaf, torch.Tensor):
        return RawSource(_tensor(leaf))
    if type(leaf) in (int, float, bool, str, type(None), torch.dtype):
        return RawSource(literal(leaf))
    raise TypeError(type(leaf))


def _tensor(tensor: torch.Tensor) -> str:
    """The source of a tensor: a small integer one exactly, others drawn from the same range."""
    shape, data = list(tensor.shape), tensor.detach()
    options = f"dtype={tensor.dtype}" + ", requires_grad=True" * tensor.requires_grad
    if tensor.is_meta or not tensor.numel():
        return f"torch.empty({shape}, {options}" + ', device="meta"' * tensor.is_meta + ")"
    if tensor.is_complex():
        return f"torch.randn({shape}, {options})"
    if not data.isfinite().all():
        raise TypeError("a mask of infinities")
    if not tensor.is_floating_point():
        if tensor.numel() <= _MOST_NUMBERS_WRITTEN_OUT:
            return f"torch.tensor({data.tolist()}, {options})"
        if not data.equal(data.flatten()[0].expand_as(data)) and data.max() <= 1:
            raise TypeError("a mask, whose pattern matters")
        return f"torch.randint({int(data.min())}, {int(data.max()) + 1}, {shape}, {options})"
    if data.min() < 0:
        return f"torch.randn({shape}, {options})"
    return f"torch.rand({shape}, {options})"


def _pickled(program: Program, inputs: str | None) -> str:
    model = program.root.callee
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    note = "# The model, pickled with the same version of Python. Put your own code in its place."
    if sum(weight.nbytes for weight in weights if not weight.is_meta) > _MOST_BYTES_OF_WEIGHTS:
        empty = {id(w): nn.Parameter(w.detach().to("meta"), w.requires_grad) for w in weights}
        model = copy.deepcopy(model, empty)
        note += "\n# Its weights are left out: a run draws random ones."
    modules = serialize.Modules(program, "", ())
    own = [*modules.by_value, *(sys.modules[name] for name in modules.versions)]
    packed = io.BytesIO()
    try:
        serialize.save(model if inputs else (model, *program.example), packed, own)
    except RunError as error:
        reason = f"The model cannot be pickled ({error.__cause__}), and has no name to load it by."
        raise ExportError("A notebook", [reason]) from None
    names = "model" if inputs else "model, args, kwargs"
    text = base64.b64encode(zlib.compress(packed.getvalue())).decode()
    return (
        f'import base64\nimport io\nimport zlib\n\n{note}\npacked = "{text}"\n'
        "file = io.BytesIO(zlib.decompress(base64.b64decode(packed)))\n"
        f'{names} = torch.load(file, "cpu", weights_only=False)\n'
        f"{inputs or ''}\n{_TRACE}"
    )
