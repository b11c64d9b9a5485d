"""`hardware_for`, which reads hardware however it is given: by name, as a dict, or in a file."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hp_explore.cost.hardware.cards import HARDWARE, card_named
from hp_explore.cost.hardware.figures import DEVICES, read_figure
from hp_explore.cost.hardware.measurements import Measurement, read_kind, read_row
from hp_explore.cost.hardware.nccl_tests import read_log
from hp_explore.cost.hardware.record import Hardware
from hp_explore.errors import PlanError, suggest
from hp_explore.plan.document import Document
from hp_explore.plan.fields import as_list, at, mapping, record, saying_where, text
from hp_explore.plan.files import read_file

HardwareSpec = str | os.PathLike[str] | Hardware | Mapping[str, Any]
_SUFFIXES = (".yaml", ".yml", ".json")
_FIELDS = {field.name: field for field in dataclasses.fields(Hardware)}


def hardware_for(spec: HardwareSpec) -> Hardware:
    """Look up a card by name, or read figures from a dict or a file; `like` supplies the rest."""
    return _hardware(spec, Path(), ())


def hardware_data(hardware: Hardware) -> str | dict[str, Any]:
    """Give the plain data that `hardware_for` reads back: a known card's name, or all figures."""
    if HARDWARE.get(hardware.name) == hardware:
        return hardware.name
    return vars(hardware) | {"collectives": [tuple(row) for row in hardware.collectives]}


def _hardware(spec: Any, folder: Path, reading: tuple[Path, ...]) -> Hardware:
    """Paths are relative to `folder`. `reading` has the files whose `like` led here."""
    if isinstance(spec, Hardware):
        return spec
    if isinstance(spec, Mapping):
        return _from_figures(dict(spec), folder, reading)
    if isinstance(spec, str) and (card := card_named(spec)):
        return card
    if isinstance(spec, os.PathLike) or (
        isinstance(spec, str) and (spec.lower().endswith(_SUFFIXES) or os.path.isfile(spec))
    ):
        return _from_file(folder / os.path.expanduser(spec), reading)
    raise PlanError(
        f"There is no hardware {spec!r:.60}; choose from {', '.join(HARDWARE)}, name a .yaml or "
        ".json file, or give your own figures, as in {'like': 'h100', 'memory': '40 GB'}."
        + suggest(str(spec).lower(), HARDWARE)
    )


def _from_file(path: Path, reading: tuple[Path, ...]) -> Hardware:
    try:
        document = Document(read_file(path), str(path))
    except OSError as error:
        raise PlanError(f"{path}: {error.strerror}.") from None
    if path.resolve() in reading:
        raise PlanError(f"{path} is like itself. Name a card, as in like: h100.")
    with document.naming_mistakes():
        figures = dict(mapping(document.data, "{like: h100, network_bandwidth: 400 Gb/s}"))
        return _from_figures(figures, path.parent, (*reading, path.resolve()))


def _from_figures(figures: dict[str, Any], folder: Path, reading: tuple[Path, ...]) -> Hardware:
    for key in figures:
        if key not in _FIELDS and key != "like":
            with at(str(key)):
                raise PlanError(
                    f"Hardware has no figure {key!r:.60}."
                    + (suggest(str(key).lower(), _FIELDS) or f" They are {', '.join(_FIELDS)}.")
                )
    is_changed, entries = len(figures) > 1, as_list(figures.get("collectives"))
    if "collectives" in figures:  # Logs are read once the size of a node is known.
        figures["collectives"] = ()
    if "like" in figures:
        with at("like"):
            base = _hardware(figures.pop("like"), folder, reading)
        name = f"custom {base.name.removeprefix('custom ')}" if is_changed else base.name
        hardware = dataclasses.replace(base, **{"name": name, **figures})
    else:
        required = [name for name, it in _FIELDS.items() if it.default is dataclasses.MISSING]
        if missing := [name for name in required if name not in figures]:
            raise PlanError(
                f"For hardware, give {', '.join(missing)} too, or take them from the table with "
                "'like': 'h100'."
            )
        hardware = Hardware(**figures)
    rows: list[Measurement] = []
    for index, entry in enumerate(entries):
        with saying_where(), at("collectives", index):
            rows += _rows(entry, folder, hardware.node_size)
    return dataclasses.replace(hardware, collectives=tuple(rows)) if rows else hardware


def _rows(entry: Any, folder: Path, node_size: int) -> list[Measurement]:
    """Read an entry of `collectives`: a row, a log, or a log with what it does not say."""
    if isinstance(entry, str | os.PathLike):
        entry = {"file": entry}
    if not (isinstance(entry, Mapping) and "file" in entry):
        return [read_row(entry)]
    entry = record(entry, ("file", "kind", "devices"), required=("file",))
    file = entry["file"]
    name = os.fspath(file) if isinstance(file, os.PathLike) else text(file, "a file's name")
    kind = read_kind(entry["kind"]) if "kind" in entry else None
    devices = None
    if "devices" in entry:
        devices = int(read_figure("devices", entry["devices"], DEVICES._replace(least=2)))
    path = folder / os.path.expanduser(name)
    try:
        return read_log(path, node_size, kind, devices)
    except OSError as error:
        raise PlanError(f"{str(path)[:200]}: {error.strerror}.") from None
