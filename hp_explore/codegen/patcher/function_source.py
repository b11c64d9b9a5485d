"""The source of a forward that is to be edited, the names that it sees, and edited copies."""

import ast
import builtins
import contextlib
import copy
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hp_explore.codegen.emit.expressions import names_in
from hp_explore.codegen.emit.link_runtime import global_names
from hp_explore.codegen.emit.namespace import Namespace, import_of
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.patcher.splice import Edit, Replace
from hp_explore.codegen.runtime.install import redecorated
from hp_explore.codegen.source_index import method_of, own_nodes
from hp_explore.codegen.validate.on_shards import Rejected


class FunctionSource:
    def __init__(self, call: ModuleCall) -> None:
        self.decorated = call.unbound_forward
        self.function = inspect.unwrap(self.decorated)
        method = method_of(self.function)
        if method is None or not inspect.isfunction(self.decorated):
            raise Rejected("its source cannot be found")
        self.method = method
        nodes = list(ast.walk(method.node))
        if any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes):
            raise Rejected("it has a global or nonlocal statement")
        self.sees = dict(self.function.__globals__)
        code, closure = self.function.__code__, self.function.__closure__ or ()
        for name, cell in zip(code.co_freevars, closure, strict=True):
            with contextlib.suppress(ValueError):  # A variable that is not bound yet.
                self.sees[name] = cell.cell_contents
        stored = [x for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)]
        self.variables = {node.id for node in stored} | set(code.co_varnames)
        self.taken = self.variables | names_in(method.node)

    def compiled(self, tree: Any, names: Mapping[str, Any]) -> Callable[..., Any]:
        """Compiles an edited copy of the function, inside the original's decorators."""
        if not self.variables.isdisjoint(names):
            raise Rejected("one of its variables has the name of a collective")
        tree = copy.copy(tree)
        tree.decorator_list, tree.returns, tree.args = [], None, _bare(tree.args)
        # In a class, the copy gets a `__class__` cell for `super()`.
        holder = ast.parse("def holder(__class__): return forward")
        holder.body[0].body.insert(0, tree)  # type: ignore[attr-defined]
        tree.name, scope = "forward", self.sees | dict(names)
        exec(compile(ast.fix_missing_locations(holder), "<generated>", "exec"), scope)
        return redecorated(self.decorated, scope["holder"](self.sees.get("__class__")))

    def parsed(self, text: str) -> ast.stmt:
        try:
            return ast.parse(textwrap.dedent(text)).body[0]
        except SyntaxError:
            raise Rejected("its formatting leaves no room for an edit") from None

    def relocation_edits(self, namespace: Namespace, owner: str) -> Iterator[Edit]:
        """The edits that let the function live in the exported file, with that file's names."""
        node, home = self.method.node, self.function.__module__
        dropped: set[ast.AST] = set()
        for edit, part in self._signature_edits(home):
            dropped.update(ast.walk(part))
            yield edit
        kept = [x for part in (node.args, node.returns, *node.body) if part for x in ast.walk(part)]
        outer = global_names(ast.unparse(node)) | set(self.function.__code__.co_freevars)
        for each in kept:
            if each in dropped or not isinstance(each, ast.Name):
                continue
            if each.id in self.sees and (each.id in outer or each.id not in self.variables):
                name = namespace.global_of(each.id, self.sees[each.id], home, owner)
                if name != each.id:
                    if self.variables & {name, each.id}:
                        raise Rejected(f"the name {each.id} means two things")
                    yield Replace(each, name)
        for each in own_nodes(node):
            if isinstance(each, ast.Call) and ast.unparse(each) == "super()":
                kind = self.sees["__class__"]
                name = namespace.global_of(kind.__name__, kind, None, owner, "__class__")
                yield Replace(each, f"super({name}, {self.function.__code__.co_varnames[0]})")

    def _signature_edits(self, home: str) -> Iterator[tuple[Edit, ast.AST]]:
        """Drops annotations and defaults that cannot be imported. `patch` restores defaults."""
        node = self.method.node

        def is_portable(part: ast.AST) -> bool:
            has_string = any(isinstance(getattr(x, "value", None), str) for x in ast.walk(part))
            return not has_string and all(
                import_of(x, self.sees[x], home) if x in self.sees else hasattr(builtins, x)
                for x in names_in(part)
            )

        for each in ast.walk(node):
            note = getattr(each, "annotation", None) or getattr(each, "returns", None)
            if note and not is_portable(note):
                yield Replace(note, "Any"), note
        for default in (*node.args.defaults, *node.args.kw_defaults):
            if default and names_in(default) and not is_portable(default):
                yield Replace(default, "..."), default


def _bare(arguments: ast.arguments) -> ast.arguments:
    """The parameters without annotations and defaults, which may use the class body's names."""
    bare = copy.deepcopy(arguments)
    bare.defaults, bare.kw_defaults = [], [None] * len(bare.kwonlyargs)
    for node in ast.walk(bare):
        if isinstance(node, ast.arg):
            node.annotation = None
    return bare
