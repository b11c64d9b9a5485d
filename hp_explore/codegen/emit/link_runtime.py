"""Links the runtime and the rules' kernels into an exported file, one definition at a time."""

import ast
import functools
import inspect
import symtable
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hp_explore.graph import properties, rewrites, state_values
from hp_explore.graph.torch_private import after_backward, version_of
from hp_explore.rules import kernels
from hp_explore.rules.algorithms import halo, protocol, ring

_TRAINING = (
    *("batches", "step", "schedule", "causal_lm", "precision", "optimizer", "materialize"),
    *("checkpoint", "local_shards", "pretrained", "dtensors", "generated_dtensors"),
)
# Base classes, decorators and types stand before their users.
_RUNTIME = (
    *("mesh", "current_call", "autograd", "collectives", "irregular", "transport", "regather"),
    *("zigzag", "neighbours"),
    *("rng_streams", "experts", "install", "forward_helpers", "value_checks", "training/engine"),
    *("gradients", "guard", "pipeline"),
    *(f"training/{name}" for name in _TRAINING),
)


class Definition(NamedTuple):
    text: str
    uses: frozenset[str]


class Import(NamedTuple):
    """`from module import name as alias`; without a name, `import module as alias`."""

    module: str
    name: str | None
    alias: str


class Library(NamedTuple):
    definitions: dict[str, Definition]  # Each after those that it needs at import time.
    imports: dict[str, Import]


def global_names(text: str) -> set[str]:
    """The names that `text` looks up in its module, annotations included."""
    # Annotations of local variables are never evaluated, but a linter wants their names defined.
    annotations = [n.annotation for n in ast.walk(ast.parse(text)) if isinstance(n, ast.AnnAssign)]
    found = {n.id for each in annotations for n in ast.walk(each) if isinstance(n, ast.Name)}
    tables = [symtable.symtable(text, "<generated>", "exec")]
    for table in tables:
        tables += table.get_children()
        found |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return found


@functools.cache
def library() -> Library:
    folder = Path(__file__).parent.parent / "runtime"
    files = [Path(inspect.getfile(module)) for module in (protocol, ring, halo)]
    files += [folder / f"{name}.py" for name in _RUNTIME]
    files += [
        Path(inspect.getfile(module)) for module in (kernels, properties, rewrites, state_values)
    ]
    found = Library({}, {})
    for source in [file.read_text(encoding="utf-8") for file in files]:
        _read(source, found)
    for function in (after_backward, version_of):
        _read(inspect.getsource(function), found)
    return found


def _read(source: str, found: Library) -> None:
    lines = source.split("\n")
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = getattr(node, "module", "")
            for each in node.names if not origin.startswith("hp_explore") else ():
                module, member = (origin, each.name) if origin else (each.name, None)
                alias = each.asname or each.name
                found.imports[alias] = Import(module, member, alias)
        elif name := _defined(node):
            start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            text = "\n".join(lines[start - 1 : node.end_lineno])
            assert name not in found.definitions, f"{name} is defined twice"
            found.definitions[name] = Definition(text, frozenset(global_names(text)))


def _defined(node: ast.stmt) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return target.id if isinstance(target, ast.Name) else None


def needed(names: Iterable[str]) -> tuple[list[str], set[str]]:
    """The source of the definitions that `names` depend on, and all the names that those use."""
    definitions = library().definitions
    seen, stack = set(), list(names)
    while stack:
        if (name := stack.pop()) not in seen:
            seen.add(name)
            stack += definitions[name].uses if name in definitions else ()
    return [each.text for name, each in definitions.items() if name in seen], seen
