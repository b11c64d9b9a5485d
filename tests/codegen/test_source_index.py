import linecache
import subprocess
import sys

import pytest

from hp_explore.codegen.source_index import Parameter, SourceFile, method_of

TEXT = '''\
import functools

class Größe:
    @functools.cache
    @staticmethod
    def forward(self, a, /, b, c=1, *rest, d, e=2, **named):  # trailing — comment
        """Doc."""
        import math
        from os import path
        ü = "é"; total = a + b
        def inner():
            return 1, 2
        if c:
            return a, b
        if d:
            return {"a": a}
        return total

    def short(self, x): return x

class Child(Größe):
    pass
'''
SPELLINGS = {
    "plain": TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "tabs": TEXT.replace("    ", "\t"),
    "bom": "\ufeff" + TEXT,
}


@pytest.fixture(params=SPELLINGS)
def source(request):
    return SourceFile(SPELLINGS[request.param])


def method(source, name):
    return next(each for each in source.methods if each.qualified_name == name)


def test_classes_and_methods_stand_where_they_are_written(source):
    assert {name: node.lineno for name, node in source.classes.items()} == {"Größe": 3, "Child": 21}
    assert [(m.qualified_name, m.first_line, m.last_line) for m in source.methods] == [
        ("Größe.forward", 4, 17),
        ("Größe.forward.<locals>.inner", 11, 12),
        ("Größe.short", 19, 19),
    ]
    assert method(source, "Größe.forward").decorators == ["functools.cache", "staticmethod"]


def test_parameters_of_every_kind_are_told_apart(source):
    assert method(source, "Größe.forward").parameters == [
        Parameter("self", "positional-only"),
        Parameter("a", "positional-only"),
        Parameter("b", "either"),
        Parameter("c", "either", has_default=True),
        Parameter("rest", "*"),
        Parameter("d", "keyword-only"),
        Parameter("e", "keyword-only", has_default=True),
        Parameter("named", "**"),
    ]


def test_the_body_begins_after_the_docstring_and_imports(source):
    assert source.text_of(method(source, "Größe.forward").first_statement) == 'ü = "é"'
    assert source.text_of(method(source, "Größe.short").first_statement) == "return x"


def test_returns_of_nested_functions_do_not_count(source):
    returns = method(source, "Größe.forward").returns
    assert [(node.lineno, shape) for node, shape in returns] == [
        (14, "tuple"),
        (16, "other"),
        (17, "value"),
    ]


def test_columns_count_bytes_as_the_interpreter_does(source):
    line = source.lines[9].encode()
    node = method(source, "Größe.forward").node_at(10, line.index(b"a + b"), 10, len(line))
    assert source.text_of(node) == "a + b"


def test_an_inherited_method_of_a_notebook_cell_is_found(monkeypatch):
    cell = "class A:\n    def forward(self): pass\nclass B(A): pass\nf = lambda: 1\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), scope := {})
    assert method_of(scope["B"]().forward).qualified_name == "A.forward"
    assert method_of(scope["f"]) is None


def test_the_index_loads_no_torch():
    check = "import sys, hp_explore.codegen.source_index; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
