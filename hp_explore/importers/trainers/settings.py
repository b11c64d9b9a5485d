"""A job's settings by name. It remembers which were read, so that the rest can be named."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from hp_explore.display import listed
from hp_explore.errors import PlanError
from hp_explore.importers.shell import readable, unknown_in
from hp_explore.plan.fields import KeyPath, count, short, truth

T = TypeVar("T")

_MOST_NAMED = 200
# An unset variable with such a name stands for further flags, and not for a flag's value.
_FOR_FLAGS = re.compile(r"(?i)(args?|opts?|options|flags|extra)(\b|_)|\(.*--")


class Setting(NamedTuple):
    label: str  # As it was typed.
    value: Any  # A flag has the list of the words after it.
    place: str


class Settings:
    """Keys are in lower case with underscores, and dots between levels. A later setting wins."""

    def __init__(self) -> None:
        self._given: dict[str, Setting] = {}
        self._asked = set[str]()
        self._loose: list[str] = []
        self.notes: list[str] = []

    def add_flags(self, words: Sequence[str], places: Sequence[str]) -> None:
        values: list[str] | None = None
        for whole, place in zip(words, places, strict=True):
            for word in whole.split() if whole.startswith("--") else [whole]:
                is_unknown = unknown_in(word) == [readable(word)]
                if word.startswith("--"):
                    label, equals, value = word.partition("=")
                    values = [value] if equals else []
                    self._given[_key(label[2:])] = Setting(readable(label), values, place)
                elif is_unknown and (values is None or values or _FOR_FLAGS.search(word)):
                    self._loose.append(readable(word))
                elif values is not None:
                    values.append(word)

    def add_data(
        self, data: Mapping[Any, Any], place: Callable[[KeyPath], str], keys: KeyPath = ()
    ) -> None:
        for name, value in data.items():
            label = ".".join(map(str, path := (*keys, name)))
            if isinstance(value, Mapping):
                self.add_data(value, place, path)
            elif value is not None:
                value = [value] if isinstance(value, list | tuple) else value
                self._given[_key(label)] = Setting(label, value, place(path))

    def update(self, other: "Settings") -> None:
        self._given |= other._given
        self._loose += other._loose

    def rename(self, new: Callable[[str], str]) -> None:
        self._given = {new(key): setting for key, setting in self._given.items()}

    def discard(self, *keys: str) -> None:
        self._given = {key: setting for key, setting in self._given.items() if key not in keys}

    @property
    def has_unknown_flags(self) -> bool:
        return bool(self._loose)

    def __contains__(self, key: str) -> bool:
        return key in self._given

    def error(self, key: str, message: str) -> PlanError:
        setting = self._given[key]
        return PlanError(f"{setting.place}: {setting.label}: {message}")

    def value(self, *keys: str) -> Any:
        """Give the value of the first of `keys` that is set. A flag alone is True."""
        self._asked.update(keys)
        if (key := self._first(keys)) is None:
            return None
        value = self._given[key].value
        if isinstance(value, list):
            if len(value) > 1:
                raise self.error(
                    key, f"Expected one value; got {short(readable(' '.join(value)))}."
                )
            value = value[0] if value else True
        if isinstance(value, str) and (sources := unknown_in(value)):
            raise self.error(
                key,
                f"Its value depends on {listed(sources)}, which the script does not give. Nothing "
                "in it is run, so write the value there.",
            )
        return value.strip().strip("'\"") if isinstance(value, str) else value

    def path(self, key: str) -> str:
        """Give a file's name, of which parts may be unknown."""
        self._asked.add(key)
        value = self._given[key].value
        return str(value[0] if isinstance(value, list) and value else value).strip("'\"")

    def words(self, key: str) -> list[str]:
        self._asked.add(key)
        value = self._given[key].value if key in self else []
        if not isinstance(value, list):
            return re.split(r"[\s,]+", str(value))
        words = value[0] if value and isinstance(value[0], list | tuple) else value
        return re.findall(r"[^\s,]+", readable(" ".join(map(str, words))))

    def count(self, *keys: str, least: int = 1, open_words: Iterable[str] = ()) -> int | None:
        """`open_words` are those that leave it open, such as "auto"."""
        if (value := self.value(*keys)) is None or str(value) in open_words:
            return None
        try:
            return count(str(value) if isinstance(value, float) else value, least)
        except PlanError as error:
            message = "It needs a number after it." if value is True else str(error)
            raise self.error(self._first(keys) or "", message) from None

    def flag(self, *keys: str, default: bool = False) -> bool:
        key = self._first(keys)
        if key and isinstance(words := self._given[key].value, list):
            loose = [word for word in words if isinstance(word, str) and unknown_in(word)]
            self._loose += map(readable, loose)
            words[:] = [word for word in words if word not in loose]
        if (value := self.value(*keys)) is None or value == "auto":
            return default
        if (found := {"0": False, "1": True}.get(str(value), truth(value))) is None:
            raise self.error(key or "", f"Expected true or false; got {short(value)}.")
        return found

    def choice(self, key: str, options: Mapping[str, T], default: T) -> T:
        if (value := self.value(key)) is None:
            return default
        by_case = {name.lower(): meaning for name, meaning in options.items()}
        if str(value).lower() not in by_case:
            raise self.error(key, f"Expected {listed(options, 'or')}; got {short(value)}.")
        return by_case[str(value).lower()]

    def assume(self, key: str, *usual: object) -> None:
        """Pass over a setting that has one of the values that the plan and the estimate assume."""
        if key in self and " ".join(self.words(key)).lower() not in (str(u).lower() for u in usual):
            self._asked.discard(key)

    def remark(self, key: str, text: str) -> None:
        self.notes.append(f"{self._given[key].label}: {text}")

    def unread(self, irrelevant: str) -> list[str]:
        """Name what was not read. `irrelevant` has globs for keys that no plan depends on."""
        skipped = re.compile("|".join(map(fnmatch.translate, irrelevant.split())))
        keys = [key for key in self._given if key not in self._asked and not skipped.match(key)]
        notes = []
        if keys:
            names = [self._named(key) for key in keys[:_MOST_NAMED]]
            names += [f"{len(keys) - _MOST_NAMED} more"] * (len(keys) > _MOST_NAMED)
            notes.append(f"Not understood, so in neither plan nor estimate: {', '.join(names)}.")
        if loose := list(dict.fromkeys(self._loose))[:_MOST_NAMED]:
            notes.append(f"The script does not give {listed(loose)}; no flag in that was read.")
        return notes

    def _first(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if key in self), None)

    def _named(self, key: str) -> str:
        label = self._given[key].label[:100]
        near = difflib.get_close_matches(key[:100], self._asked - self._given.keys(), 1, 0.92)
        if not near:
            return label
        meant = f"--{near[0]}".replace("_", "-") if label.startswith("--") else near[0]
        return f"{label} (did you mean {meant}?)"


def _key(label: str) -> str:
    return label.lower().replace("-", "_")
