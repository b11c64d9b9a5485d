"""The global names of an exported file: what each refers to, and how the file gets it."""

import builtins
import functools
import importlib.machinery
import inspect
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from hp_explore.codegen.emit.expressions import identifier, is_method, is_name, unused
from hp_explore.codegen.emit.link_runtime import Import, library
from hp_explore.codegen.runtime.training import settings
from hp_explore.graph import properties, rewrites
from hp_explore.graph.op_names import function_class
from hp_explore.graph.torch_private import CustomOpDef, OpOverload, OpOverloadPacket, qualified_name
from hp_explore.rules import kernels

_OWN_NAMES = frozenset(
    {"parallelize", "forward", "pipeline_stage", "annotations"}
    | {"model", "device_mesh", "constants", "bucket_bytes", "traced", "reductions", "function"}
    | {"engine", "mesh", "train_step", "batch", *filter(str.isupper, vars(settings)), "loss_counts"}
)
_LINKED = (kernels.__name__, properties.__name__, rewrites.__name__)
_TORCH_MODULES = ("torch.special", "torch.fft", "torch.linalg", "torch.nn.functional", "torch")


class Borrowed(NamedTuple):
    """Something that cannot be imported, which `parallelize` takes from the model instead."""

    module: str  # The qualified name of the module whose forward sees it,
    path: str  # and what it is called there.


class Number(int):
    """A named constant that the file defines, such as `TP`."""


class Binding(NamedTuple):
    value: Any
    origin: Import | Borrowed | None


@functools.cache
def _torch_functions() -> dict[int, tuple[Any, str]]:
    return {
        id(function): (sys.modules[module], name)
        for module in _TORCH_MODULES
        for name, function in sorted(vars(sys.modules[module]).items(), reverse=True)
        if callable(function)
        if name == getattr(function, "__name__", name) or not name.startswith("_")
    }


@functools.lru_cache(maxsize=256)
def _is_found(package: str) -> bool:
    if package in ("__main__", "__mp_main__", "hp_explore") or not is_name(package):
        return False
    specs = (x.find_spec(package, None) for x in sys.meta_path if hasattr(x, "find_spec"))
    # Any folder passes for a namespace package, which has no origin.
    return package in sys.stdlib_module_names or any(spec and spec.origin for spec in specs)


def is_importable(module: str | None) -> bool:
    """Whether another process with the same packages and path could import the module."""
    return module is not None and module in sys.modules and _is_found(module.partition(".")[0])


class Namespace:
    def __init__(self) -> None:
        self.bindings: dict[str, Binding] = {}
        self._names: dict[int, str] = {}
        self._unloaded: dict[str, object] = {}
        self._numbers: dict[tuple[str, int], Number] = {}

    def __contains__(self, name: object) -> bool:
        """Whether the name is taken."""
        own = library()
        tables = (self.bindings, own.definitions, own.imports, _OWN_NAMES, vars(builtins))
        return any(name in table for table in tables)

    def bind(self, name: str, value: Any, origin: Import | Borrowed | None) -> str:
        """The name that `value` has in the file: `name`, unless that means something else."""
        if name in self.bindings and self.bindings[name].value is value:
            return name
        if (ours := library().imports.get(name)) and _imported(ours) is value:
            return name
        if name in self:
            if id(value) in self._names:
                return self._names[id(value)]
            name = unused(name, self)
        origin = origin._replace(alias=name) if isinstance(origin, Import) else origin
        self.bindings[name] = Binding(value, origin)
        self._names.setdefault(id(value), name)
        return name

    def global_of(
        self, name: str, value: Any, home: str | None, owner: str, known_as: str = ""
    ) -> str:
        """Binds a global of the Python module `home`, by import or from `owner`'s forward."""
        origin = import_of(name, value, home) or Borrowed(owner, known_as or name)
        return self.bind(name, value, origin)

    def by_path(self, dotted: str) -> str:
        """Binds a dotted path that the file will import, without importing it now."""
        module, _, name = dotted.rpartition(".")
        unloaded = self._unloaded.setdefault(dotted, object())
        return self.bind(name, unloaded, Import(module, name, name))

    def constant(self, name: str, number: int) -> str:
        """Binds a number that the file defines after its imports."""
        return self.bind(name, self._numbers.setdefault((name, number), Number(number)), None)

    def refer(self, value: Any) -> str:
        """An expression for a function, class or other object that has no literal."""
        if is_method(value):
            return f"torch.Tensor.{value.__name__}"
        if isinstance(value, OpOverload | OpOverloadPacket):
            return f"torch.ops.{value}"
        if isinstance(value, CustomOpDef):
            return f"torch.ops.{qualified_name(value).replace('::', '.')}"
        if not isinstance(value, type) and (owner := function_class(value)):
            return f"{self.refer(owner)}.apply"
        if getattr(value, "__module__", None) in _LINKED:
            return value.__name__
        if found := _torch_functions().get(id(value)):
            module, name = found
            if module is torch.nn.functional:
                return f"{self.bind('F', module, Import(module.__name__, None, 'F'))}.{name}"
            return f"{module.__name__}.{name}"
        name = identifier(getattr(value, "__name__", None) or type(value).__name__.lower())
        if getattr(torch.return_types, name, None) is value:
            return f"torch.return_types.{name}"
        return self.bind(name, value, _import_by_own_name(value) or Borrowed("", name))

    def imports(self, names: Iterable[str]) -> list[Import]:
        origins = {name: binding.origin for name, binding in self.bindings.items()}
        found = [origins.get(name) or library().imports.get(name) for name in names]
        return [origin for origin in found if isinstance(origin, Import)]


def _imported(line: Import) -> Any:
    module = importlib.import_module(line.module)
    return getattr(module, line.name) if line.name else module


def import_of(name: str, value: Any, home: str | None) -> Import | None:
    """The import of `value` from where it is defined, or else as `name` from `home`."""
    if own := _import_by_own_name(value):
        return own
    is_there = home and is_importable(home) and vars(sys.modules[home]).get(name) is value
    return Import(home or "", name, name) if is_there else None


def _import_by_own_name(value: Any) -> Import | None:
    if inspect.ismodule(value):
        return Import(value.__name__, None, "") if is_importable(value.__name__) else None
    name, home = getattr(value, "__name__", None), getattr(value, "__module__", None)
    if not (isinstance(name, str) and isinstance(home, str) and is_importable(home)):
        return None
    # Private modules, such as _operator, have a public counterpart.
    for module in (home.lstrip("_"), home):
        if module in sys.modules and vars(sys.modules[module]).get(name) is value:
            return Import(module, name, name)
    return None
