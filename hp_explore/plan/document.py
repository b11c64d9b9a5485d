"""Reads and writes YAML and JSON as plain data, tolerating how people type them.

Every scalar is text or None, and whoever reads a key decides what it means. So an axis called
`on` is no boolean, a module called `0` no number, and no tag can ever build an object.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import yaml

from hp_explore.errors import ExploreError, PlanError
from hp_explore.plan.fields import KeyPath, located, path_text, short

MAX_BYTES = 2_000_000
MAX_DEPTH = 32
MAX_ENTRIES = 300_000

_NULLS = frozenset({"", "~", "null", "Null", "NULL", "None"})
_TAGS = frozenset(f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map", "int", "null"))
_PARTIAL_LAYOUT = re.compile(r"\[[^\[\]\r\n]*\](?: *\w+ *\([^()\r\n]*\))+")
_TENSOR_TYPE = re.compile(r"\w+\[[0-9, ]*\](?= *[,}])")
_ALTERNATIVES = re.compile(r"\{[^\s:{}'\"][^:{}\r\n]*[{}]")
_ALIAS = re.compile(r"\*([\w-]+)(?=[\s\0,\]}])")
_SAFE_BARE = re.compile(r"(?!None$|\w+:[0-9]+$)[A-Za-z_][\w.*{},#:]*", re.ASCII)
_ONE_ENTRY = re.compile(r"\{\n +(\S[^\n]*)\n +\}")
_TOO_DEEP = f"It is nested deeper than the limit of {MAX_DEPTH} levels."


def is_json(name: str) -> bool:
    return name.lower().endswith(".json")


class Document:
    """The parsed `data` of a file called `name`, with the line of each key for errors."""

    def __init__(self, text: str | bytes, name: str) -> None:
        self.name = name
        self._lines: dict[KeyPath, int] = {}
        self._entries = 0
        raw = text.encode(errors="surrogatepass") if isinstance(text, str) else bytes(text)
        if len(raw) > MAX_BYTES:
            raise self._error(None, f"It is larger than the limit of {MAX_BYTES:,} bytes.")
        if re.match(rb"\s*```", raw):
            raise self._error(1, "It begins with a Markdown fence (```); remove that and the last.")
        self.data = self._read_json(raw) if is_json(name) else self._read_yaml(raw)
        if self.data is None:
            raise self._error(None, "It is empty.")

    @contextlib.contextmanager
    def naming_mistakes(self) -> Iterator[None]:
        """Add the file and line to an error about the data."""
        try:
            yield
        except ExploreError as error:
            keys = located(error)
            # An entry of a list is known by its key too, without its position.
            lines = {
                tuple(key for key in path if isinstance(key, str)): line
                for path, line in reversed(self._lines.items())
            } | self._lines
            known = (lines.get(keys[:length]) for length in range(len(keys), 0, -1))
            raise self._error(next(filter(None, known), None), str(error)) from None

    def place(self, keys: KeyPath) -> str:
        """Give the file, and the key's line if that is known."""
        return f"{self.name}, line {self._lines[keys]}" if keys in self._lines else self.name

    def _error(self, line: int | None, message: str) -> PlanError:
        return PlanError(f"{self.name}{f', line {line}' if line else ''}: {message}")

    def _read_json(self, raw: bytes) -> Any:
        def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            entries: dict[str, Any] = {}
            for key, value in pairs:
                if key in entries:
                    raise self._error(None, f"The key {short(key)} is repeated; keep one.")
                entries[key] = value
            return entries

        try:
            return json.loads(
                raw if raw.strip() else "null",
                object_pairs_hook=unique,
                parse_int=str,
                parse_float=str,
            )
        except json.JSONDecodeError as error:
            raise self._error(
                error.lineno,
                f"{error.msg} at column {error.colno}. JSON needs double quotes, and has no "
                "comments or trailing commas; a .yaml file may have all three.",
            ) from None
        except UnicodeDecodeError:
            raise self._error(None, "It is not UTF-8 text; save it as UTF-8.") from None
        except RecursionError:
            raise self._error(None, _TOO_DEEP) from None

    def _read_yaml(self, raw: bytes) -> Any:
        try:
            root = _Loader(raw).get_single_node()
        except yaml.reader.ReaderError as error:
            raise self._error(
                None,
                f"It is not plain UTF-8 text at position {error.position} ({error.reason}); "
                "save it as UTF-8.",
            ) from None
        except yaml.MarkedYAMLError as error:
            said = ", ".join(filter(None, [error.context, error.problem]))
            began = f" (from line {error.context_mark.line + 1})" if error.context_mark else ""
            raise self._error(
                error.problem_mark.line + 1 if error.problem_mark else None,
                f"This is not valid YAML: {said:.300}{began}. {_likely_cause(raw)}",
            ) from None
        except (ValueError, OverflowError) as error:
            raise self._error(None, f"{error}") from None
        return None if root is None else self._convert(root, ())

    def _convert(self, node: yaml.Node, keys: KeyPath) -> Any:
        line = node.start_mark.line + 1
        self._lines.setdefault(keys, line)
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise self._error(
                line, f"Its lists and aliases expand past the limit of {MAX_ENTRIES:,} entries."
            )
        if len(keys) > MAX_DEPTH:
            raise self._error(line, _TOO_DEEP)
        if node.tag not in _TAGS:
            raise self._error(line, f"The tag {short(node.tag)} is not read; a plan is plain data.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*keys, index)) for index, item in enumerate(node.value)]
        entries: dict[str, Any] = {}
        for key_node, value in node.value:
            key = self._key(key_node, keys, entries)
            entries[key] = self._convert(value, (*keys, key))
        return entries

    def _key(self, node: yaml.Node, keys: KeyPath, earlier: Collection[str]) -> str:
        line = node.start_mark.line + 1
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(line, "A key cannot be a list or a mapping; put it in quotes.")
        if node.value == "<<" and node.style is None:
            raise self._error(line, "A merge key (<<) leaves the order open; write the keys out.")
        place = (*keys, node.value)
        if node.style is None and re.fullmatch(r"\w+:[0-9]+", node.value):
            raise self._error(line, f"{short(node.value)} needs a space after the colon.")
        if node.value in earlier:
            raise self._error(
                line, f"{path_text(place)} is repeated from line {self._lines[place]}; keep one."
            )
        self._lines[place] = line
        return node.value


def _likely_cause(raw: bytes) -> str:
    for pattern, what in ((rb"(?m)^ *\t", "a tab"), (rb"\xc2\xa0", "a no-break space")):
        if found := re.search(pattern, raw):
            line = raw.count(b"\n", 0, found.start()) + 1
            return f"Line {line} has {what}; use plain spaces."
    return (
        "Check the indentation, the brackets and the space after each colon, and put an unusual "
        "name in quotes."
    )


class _Loader(yaml.BaseLoader):
    """A YAML loader in which `[dp, _] sum(tp)`, `*.weight` and `{q,k}_proj` need no quotes."""

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        self.buffer: str = self.buffer.expandtabs()
        self._anchor_names: set[str] = set()
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise PlanError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def fetch_flow_sequence_start(self) -> None:
        if not self._fetch_as_text(_PARTIAL_LAYOUT):
            super().fetch_flow_sequence_start()

    def fetch_plain(self) -> None:
        if not self._fetch_as_text(_TENSOR_TYPE):
            super().fetch_plain()

    def fetch_flow_mapping_start(self) -> None:
        if not self.flow_level and _ALTERNATIVES.match(self.buffer, self.pointer):
            self.fetch_plain()
        else:
            super().fetch_flow_mapping_start()

    def fetch_anchor(self) -> None:
        super().fetch_anchor()
        self._anchor_names.add(vars(self.tokens[-1])["value"])

    def fetch_alias(self) -> None:
        alias = _ALIAS.match(self.buffer, self.pointer)
        if alias and alias[1] in self._anchor_names:
            super().fetch_alias()
        else:
            self.fetch_plain()

    def _fetch_as_text(self, form: re.Pattern[str]) -> bool:
        found = form.match(self.buffer, self.pointer)
        if found:
            self.save_possible_simple_key()
            self.allow_simple_key = False
            start = self.get_mark()
            self.forward(len(found[0]))
            self.tokens.append(yaml.ScalarToken(found[0], True, start, self.get_mark()))
        return bool(found)


class _Dumper(yaml.SafeDumper):
    """Writes standard YAML that any tool reads, with indented lists."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if _SAFE_BARE.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def document_text(data: dict[str, Any], *, as_json: bool, one_line: Collection[str] = ()) -> str:
    """Write `data` in its own order.

    The keys in `one_line` hold lists of mappings with one key, which YAML writes as `[a: 1, b: 2]`.
    """
    if as_json:
        return _ONE_ENTRY.sub(r"{\1}", json.dumps(data, indent=2)) + "\n"
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": MAX_BYTES}

    def pair(entry: dict[str, Any]) -> str:
        return yaml.dump(entry, Dumper=_Dumper, default_flow_style=True, **options).strip()[1:-1]

    return "".join(
        f"{key}: [{', '.join(map(pair, value))}]\n"
        if key in one_line
        else yaml.dump({key: value}, Dumper=_Dumper, **options)
        for key, value in data.items()
    )
