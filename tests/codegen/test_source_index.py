import linecache
import subprocess
import sys

import pytest

from hp_explore.codegen.source_index import SourceFile, method_of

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
    return next(each for each in source.methods if each.node.name == name)


def test_functions_stand_where_they_are_written(source):
    places = [(each.node.name, each.first_line, each.last_line) for each in source.methods]
    assert places == [("forward", 4, 17), ("inner", 11, 12), ("short", 19, 19)]
    assert [each.node.name for each in source.around(12)] == ["forward", "inner"]


def test_the_body_begins_after_the_docstring_and_imports(source):
    assert source.text_of(method(source, "forward").first_statement) == 'ü = "é"'
    assert source.text_of(method(source, "short").first_statement) == "return x"


def test_returns_of_nested_functions_do_not_count(source):
    assert sorted(node.lineno for node in method(source, "forward").returns) == [14, 16, 17]


def test_columns_count_bytes_as_the_interpreter_does(source):
    line = source.lines[9].encode()
    node = method(source, "forward").node_at(10, line.index(b"a + b"), 10, len(line))
    assert source.text_of(node) == "a + b"


def test_an_inherited_method_of_a_notebook_cell_is_found(monkeypatch):
    cell = "class A:\n    def forward(self): pass\nclass B(A): pass\nf = lambda: 1\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), scope := {})
    assert method_of(scope["B"]().forward).first_line == 2
    assert method_of(scope["f"]) is None


def test_the_index_loads_no_torch():
    check = "import sys, hp_explore.codegen.source_index; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
