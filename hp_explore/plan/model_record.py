"""The record, in a plan, of the model and inputs that it was made for."""

import re
from dataclasses import dataclass, field
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.plan.fields import at, count, mapping, record, short, text
from hp_explore.plan.pins import Pins

_TYPE = re.compile(r"(\w+)\[((?:[0-9]{1,18},)*[0-9]{1,18})?\]")


@dataclass(frozen=True, slots=True)
class ModelRecord:
    """A model's name, its parameter count, and each input's type, as in `int64[2, 16]`."""

    name: str | None = None
    parameters: int | None = None
    inputs: Pins[str, str] = field(default_factory=Pins)

    @classmethod
    def of(cls, program: Any) -> "ModelRecord":
        """The record of a traced `Program`."""
        inputs = {name: value.type.text for name, value in program.inputs.items()}
        parameters = sum(value.type.numel for value in program.params.values())
        return cls(program.name, parameters, Pins(inputs))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall("[0-9]+", self.inputs[name].partition("[")[2])))

    def differences(self, program: Any) -> list[str]:
        """A sentence for each recorded fact that does not hold for `program`."""
        now, found = ModelRecord.of(program), []
        if self.name not in (None, now.name):
            found.append(f"The plan was made for {self.name}, not {now.name}.")
        if self.parameters not in (None, now.parameters):
            found.append(
                f"The plan was made for {self.parameters:,} parameters, not {now.parameters:,}."
            )
        for name in {**self.inputs, **now.inputs} if self.inputs else ():
            then, given = (side.inputs.get(name, "absent") for side in (self, now))
            if then != given:
                found.append(f"Input {name} was {then} when the plan was made, and is {given}.")
        return found

    def data(self) -> dict[str, Any]:
        data = {"name": self.name, "parameters": self.parameters, "inputs": dict(self.inputs)}
        return {key: value for key, value in data.items() if value not in (None, {})}


def read_model(spec: Any) -> ModelRecord | None:
    if spec is None or isinstance(spec, ModelRecord):
        return spec
    if isinstance(spec, str):
        return ModelRecord(str(spec))
    given = dict(record(spec, ("name", "parameters", "inputs")))
    if "name" in given:
        with at("name"):
            given["name"] = text(given["name"], "the model's name")
    if "parameters" in given:
        with at("parameters"):
            given["parameters"] = count(given["parameters"], least=0)
    inputs = {}
    with at("inputs"):
        for name, written in mapping(given.get("inputs"), "{input_ids: 'int64[2, 16]'}").items():
            with at(str(name)):
                inputs[str(name)] = _tensor_type(written)
    return ModelRecord(given.get("name"), given.get("parameters"), Pins(inputs))


def _tensor_type(spec: Any) -> str:
    compact = "".join(spec.split()) if isinstance(spec, str) else ""
    if not _TYPE.fullmatch(compact):
        raise PlanError(f"Expected a dtype and a shape, as in int64[2, 16]; got {short(spec)}.")
    return compact.replace(",", ", ")
