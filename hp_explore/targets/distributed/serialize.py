"""Sending a model to another process, even one that was defined in a notebook."""

import ast
import os
import pickle
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from hp_explore.errors import RunError
from hp_explore.graph.program import Program
from hp_explore.graph.walk import regions_in

_INSTALLED = (
    *site.getsitepackages(),
    *(folder for folder in sys.path if folder.endswith("-packages")),  # Of other environments too.
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
)


class Modules:
    """The Python modules behind a program and its generated text, by how a worker gets them."""

    def __init__(self, program: Program, text: str, rule_paths: Iterable[str]) -> None:
        self.libraries: set[str] = set()  # Installed: imported once for all workers.
        self.versions: dict[str, float] = {}  # The user's files, with the time of their last edit.
        self.by_value: list[types.ModuleType] = []  # No other process could import these.
        imported = _imported_names(text) + [path.rpartition(".")[::2] for path in rule_paths]
        callees = [region.callee for region in regions_in(program.root)]
        callees += [call.op.fn for call in program.calls]
        names = {getattr(callee, "__module__", None) or "" for callee in callees}
        for name in sorted(names | {module for module, _ in imported}):
            if module := sys.modules.get(name):
                self._add(name, module)
        # What the text imports from a module that only this process has.
        self.names = {
            (module, name): getattr(sys.modules[module], name)
            for module, name in imported
            if sys.modules.get(module) in self.by_value and hasattr(sys.modules[module], name)
        }

    def _add(self, name: str, module: types.ModuleType) -> None:
        file = getattr(module, "__file__", None) or ""
        if file.startswith(_INSTALLED) or name.partition(".")[0] in ("torch", "hp_explore"):
            self.libraries.add(name)
        elif name in sys.builtin_module_names:
            return
        elif name != "__main__" and file and _file_of(name) == os.path.realpath(file):
            self.versions[name] = os.path.getmtime(file)
        else:
            self.by_value.append(module)


def _file_of(name: str) -> str | None:
    """The file that importing `name` afresh would read."""
    folders, spec = sys.path, None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, list(folders))) is None:
            return None
        folders = [os.path.join(folder, part) for folder in folders]
    return os.path.realpath(spec.origin) if spec and spec.origin else None


def _imported_names(text: str) -> list[tuple[str, str]]:
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    return [(node.module or "", alias.name) for node in imports for alias in node.names]


def save(item: Any, destination: Path | IO[bytes], by_value: Iterable[types.ModuleType]) -> None:
    already = cloudpickle.list_registry_pickle_by_value()
    added = [module for module in by_value if module.__name__ not in already]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        torch.save(item, destination, pickle_module=cloudpickle)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise RunError(
            f"The model cannot be sent to the workers: {error}. Remove that object from it, "
            "define it in a file that can be imported, or use target='local'."
        ) from error
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def load(source: Path | IO[bytes]) -> Any:
    """Read what `save` wrote. Workers share the pages of a file until they write to them."""
    return torch.load(source, "cpu", weights_only=False, mmap=isinstance(source, Path))


def provide(names: Mapping[tuple[str, str], Any]) -> None:
    """Let `from module import name` work for what came by value."""
    for (path, name), item in names.items():
        parts = path.split(".")
        modules = [
            sys.modules.setdefault(prefix, types.ModuleType(prefix))
            for prefix in (".".join(parts[: end + 1]) for end in range(len(parts)))
        ]
        for parent, part, child in zip(modules, parts[1:], modules[1:], strict=False):
            setattr(parent, part, child)
        setattr(modules[-1], name, item)
