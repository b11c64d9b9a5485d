"""Reads and writes the text of a plan file."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.layout import Layout, Mesh
from hp_explore.plan.document import MAX_BYTES, Document, document_text, is_json
from hp_explore.plan.fields import as_list, at, count, mapping, record, saying_where
from hp_explore.plan.model_record import ModelRecord
from hp_explore.plan.ordered import from_entries, to_entries
from hp_explore.plan.pins import Pins
from hp_explore.plan.pipeline import Pipeline
from hp_explore.plan.plan import SECTIONS, Plan, given_sections
from hp_explore.plan.precision import Precision, precision_data
from hp_explore.plan.source_rules import SourceRule, rule_data

FORMAT = 2
KEYS = ("$schema", "format", "model", "mesh", *SECTIONS)


def plan_to_text(plan: Plan, name: str = "plan.yaml") -> str:
    """Write the plan as the text of a file called `name`: JSON for .json, or else YAML."""
    text = document_text(file_data(plan), as_json=is_json(name), one_line=("mesh",))
    if len(text.encode()) > MAX_BYTES:
        raise PlanError(
            f"{name}: the plan takes more than the limit of {MAX_BYTES:,} bytes, so it could not "
            "be loaded again. Use patterns in place of single names."
        )
    return text


def plan_from_text(text: str | bytes, name: str = "plan.yaml") -> Plan:
    """Read what a file called `name` holds. Errors name the file, the line and the key."""
    document = Document(text, name)
    with document.naming_mistakes():
        with saying_where():
            number = _read_format(mapping(document.data, "{format: 2, mesh: [dp: 2, tp: 4]}"))
            given = record(document.data, KEYS, required=("mesh",))
            given = from_entries(given, keys_have_order=number == 1)
            with at("mesh"):
                mesh = _read_mesh(given["mesh"])
        return Plan(mesh, **{key: given.get(key) for key in (*SECTIONS, "model")})  # type: ignore[arg-type]


def plan_data(plan: Plan) -> dict[str, Any]:
    """Convert the plan to plain dicts, lists, text and numbers, without its empty sections."""
    sections = {"model": plan.model, "mesh": plan.mesh, **given_sections(plan)}
    return {key: _plain(value) for key, value in sections.items() if value}


def file_data(plan: Plan) -> dict[str, Any]:
    """Give the data of a plan file, in which the order of keys means nothing."""
    return {"format": FORMAT} | to_entries(plan_data(plan))


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Read a file's bytes, or enough of them to tell that it is past the limit."""
    with Path(path).expanduser().open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _plain(value: Any) -> Any:
    match value:
        case Layout():
            return str(value)
        case Pins():
            return {key: _plain(pin) for key, pin in value.items()}
        case tuple():
            return [_plain(entry) for entry in value]
        case Mesh(shape=shape, ranks=ranks):
            return dict(shape) | ({} if isinstance(ranks, range) else {"ranks": list(ranks)})
        case Pipeline():
            return _plain(Pins(dataclasses.asdict(value)))
        case Precision():
            return precision_data(value)
        case SourceRule():
            return rule_data(value)
        case ModelRecord():
            return value.data()
    return value


def _read_format(data: Any) -> int:
    with at("format"):
        number = count(data.get("format", 1), least=1)
        if number > FORMAT:
            raise PlanError(
                f"This file has format {number}, and this version of hp-explore reads up to "
                f"format {FORMAT}. Upgrade hp-explore."
            )
    return number


def _read_mesh(spec: Any) -> Mesh:
    arguments: dict[str, Any] = {}
    for name, size in mapping(spec, "[dp: 2, tp: 4]").items():
        with at(name):
            if name == "ranks":
                arguments[name] = [count(rank, least=0) for rank in as_list(size)] or None
            else:
                arguments[name] = count(size, least=1)
    return Mesh(**arguments)
