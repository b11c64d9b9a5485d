"""A script's variables, and the expansion of words under them."""

import fnmatch
import re
from collections.abc import Callable, Iterator

from hp_explore.errors import PlanError
from hp_explore.importers.shell.arithmetic import evaluate
from hp_explore.importers.shell.statements import Assignment
from hp_explore.importers.shell.unknown import unknown, unknown_in, unset, without_unset
from hp_explore.importers.shell.words import Arithmetic, Parameter, Text, Word

_MOST_CHARACTERS = 5_000_000
_LONGEST_TRIMMED = 1000
_IDENTIFIER = re.compile(r"(?<![\w$])[A-Za-z_]\w*", re.ASCII)
_CASES = {",,": str.lower, "^^": str.upper}


class Variables:
    def __init__(self, substitute: Callable[[str], str]) -> None:
        """`substitute` gives what the commands in `$(...)` print."""
        self.values: dict[str, list[str]] = {"@": []}  # A scalar is an array of one.
        self._substitute, self._expanded = substitute, 0

    def assign(self, assignment: Assignment) -> None:
        name, subscript, appends, value = assignment
        old = self.values.get(name, []) if appends else []
        if subscript is not None:
            self.values[name] = [unknown(f"${{{name}[...]}}")]
        elif isinstance(value, list):
            self.values[name] = [*old, *(each for word in value for each in self.fields(word))]
        else:
            self.values[name] = ["".join(old[:1]) + self.text(value), *old[1:]]

    def text(self, word: Word) -> str:
        return "".join(" " if piece is None else piece for piece, _ in self._pieces(word))

    def fields(self, word: Word) -> list[str]:
        """Expand a word, and split what is not quoted."""
        if word == (Text("", True), word[-1]) and self._is_empty_array(word[-1]):
            return []
        found: list[list[str]] = [[]]
        for piece, is_quoted in self._pieces(word):
            if piece is not None and is_quoted:
                found[-1].append(piece)
                continue
            for at, part in enumerate(re.split(r"[ \t\n]+", " " if piece is None else piece)):
                found += [[] for _ in range(bool(at))]
                found[-1] += [part] * bool(part)
        return ["".join(parts) for parts in found if parts]

    def calculate(self, expression: str) -> str:
        def value(name: re.Match[str]) -> str:
            return f"({''.join(self.values.get(name[0], [unset(name[0])])[:1])})"

        numbers = expression if unknown_in(expression) else _IDENTIFIER.sub(value, expression)
        if (result := evaluate(numbers)) is not None:
            return str(result)
        return unknown(next(iter(unknown_in(numbers)), f"$({expression})"))

    def _is_empty_array(self, part: object) -> bool:
        return isinstance(part, Parameter) and not part.operator and self._lookup(part) == []

    def _pieces(self, word: Word) -> Iterator[tuple[str | None, bool]]:
        """Yield text and whether it is quoted. None stands between the elements of an array."""
        for part in word:
            if isinstance(part, Text):
                elements = [part.text]
            elif isinstance(part, Parameter):
                if self._takes_operand(part) and not part.is_quoted:
                    yield from self._pieces(part.operand)  # Its own quotes hold.
                    continue
                elements = self._parameter(part)
            elif isinstance(part, Arithmetic):
                elements = [self.calculate(self.text(part.expression))]
            else:
                elements = [self._substitute(part.source)]
            for at, element in enumerate(elements):
                self._expanded += len(element) + 1
                if self._expanded > _MOST_CHARACTERS:
                    raise PlanError(
                        f"It expands past the limit of {_MOST_CHARACTERS:,} characters."
                    )
                yield from [(None, False)] * bool(at)
                yield element, part.is_quoted

    def _lookup(self, parameter: Parameter) -> list[str] | None:
        name, arguments = parameter.name, self.values["@"]
        subscript = name if name in "@*" else self.text(parameter.subscript or (Text("0"),))
        if name == "#":
            return [str(len(arguments))]
        if name in "0?$!-":
            return [unknown(f"${name}")]
        if name.isdigit():
            return arguments[int(name[:9]) - 1 :][:1] or None
        if (values := self.values.get("@" if name == "*" else name)) is None:
            return None
        if subscript in ("@", "*"):
            return values if subscript == "@" else [" ".join(values)]
        index = self.calculate(subscript)
        if unknown_in(index):
            return [index]
        return [values[int(index)]] if -len(values) <= int(index) < len(values) else None

    def _is_missing(self, parameter: Parameter) -> bool:
        found = self._lookup(parameter)
        is_empty = not without_unset("".join(found or ()))
        return is_empty if parameter.operator.startswith(":") else found is None

    def _takes_operand(self, parameter: Parameter) -> bool:
        sign = parameter.operator.lstrip(":")
        return sign in ("-", "+") and self._is_missing(parameter) == (sign == "-")

    def _parameter(self, parameter: Parameter) -> list[str]:
        name, operator, found = parameter.name, parameter.operator, self._lookup(parameter)
        given, is_missing = without_unset("".join(found or ())), self._is_missing(parameter)
        values = [unset(name)] if found is None else found
        match operator:
            case ":-" | "-" | ":=" | "=" if is_missing:
                values = [self.text(parameter.operand)]
                self.values |= {name: values} if "=" in operator else {}
            case ":+" | "+":
                values = [] if is_missing else [self.text(parameter.operand)]
            case "" | ":-" | "-" | ":=" | "=" | ":?" | "?":
                pass
            case _ if unknown_in("".join(values)):
                values = [unknown(unknown_in("".join(values))[0])]
            case "length":
                is_array = parameter.subscript and self.text(parameter.subscript) in ("@", "*")
                values = [str(len(values if is_array or name == "@" else given))]
            case _:
                operand = self.text(parameter.operand)
                other = unknown(f"${{{name}{operator}{operand}}}")
                edited = (_edited(value, operator, operand) for value in values)
                values = [other if each is None or unknown_in(operand) else each for each in edited]
        return values


def _edited(value: str, operator: str, operand: str) -> str | None:
    if operator in _CASES:
        return _CASES[operator](value)
    if operator in ("/", "//") and not set(operand) & set("*?[#%"):
        old, _, new = operand.partition("/")
        is_short = old and max(len(value), len(new)) <= _LONGEST_TRIMMED
        return value.replace(old, new, 1 if operator == "/" else -1) if is_short else None
    if operator[0] not in "#%" or len(value) > _LONGEST_TRIMMED:
        return None
    cuts = [(value[:at], value[at:]) for at in range(len(value) + 1)]
    if operator[0] == "%":
        cuts = [(end, start) for start, end in reversed(cuts)]
    kept = [rest for removed, rest in cuts if fnmatch.fnmatchcase(removed, operand)] or [value]
    return kept[0] if len(operator) == 1 else kept[-1]
