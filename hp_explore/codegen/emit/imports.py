"""Import statements, sorted and wrapped as ruff's default rule I001 requires."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from hp_explore.codegen.emit.link_runtime import Import

_NARROWEST_LIMIT = 88


def import_block(imports: Iterable[Import]) -> list[str]:
    """A paragraph each for the standard library, torch, and the model's own packages."""
    members: dict[tuple[str, str], list[str]] = defaultdict(list)  # An alias gets its own line.
    sections: dict[int, list[tuple[Any, str]]] = defaultdict(list)
    for module, name, alias in set(imports):
        if name is None and module.endswith(f".{alias}"):
            module, name = module.removesuffix(f".{alias}"), alias
        if name is None:
            line = f"import {module}" + (f" as {alias}" if alias != module else "")
            sections[_section(module)].append(((False, module.lower(), alias != module), line))
        else:
            members[module, alias * (alias != name)].append(name)
    for (module, alias), names in members.items():
        names.sort(key=_member_order)
        order = (True, module.lower(), _member_order(names[0]), alias)
        line = _from(module, [f"{names[0]} as {alias}"] if alias else names)
        sections[_section(module)].append((order, line))
    texts = {key: "\n".join(line for _, line in sorted(lines)) for key, lines in sections.items()}
    # Whether a linter takes a package for the user's own depends on where it runs.
    return [f"# isort: split\n{text}" if key > 1 else text for key, text in sorted(texts.items())]


def _section(module: str) -> int:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return 0
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return 1 if "-packages" in file else 2


def _from(module: str, names: list[str]) -> str:
    line = f"from {module} import {', '.join(names)}"
    if len(line) <= _NARROWEST_LIMIT:
        return line
    # Split like this, it stays as it is under any longer limit.
    return "\n".join([f"from {module} import (", *(f"    {name}," for name in names), ")"])


def _member_order(name: str) -> tuple[int, str]:
    return 0 if name.isupper() and len(name) > 1 else 1 if name[0].isupper() else 2, name.lower()
