"""`Plan`: a mesh, and the layouts that are pinned on it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hp_explore.display import Drawn
from hp_explore.errors import LayoutError, PlanError
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.plan.fields import KeyPath, at, count, mapping, record, saying_where, short, text
from hp_explore.plan.model_record import ModelRecord, read_model
from hp_explore.plan.patterns import PatternBudget
from hp_explore.plan.pins import Pins
from hp_explore.plan.pipeline import Pipeline, read_pipeline
from hp_explore.plan.precision import Precision, precision_data, read_precision
from hp_explore.plan.source_rules import SourceRule, read_rules
from hp_explore.plan.step import read_count, read_recompute

Spec = str | Sequence[Any] | Layout
Boundary = tuple[Layout | None, ...] | Pins[str, Layout]


def _pins(mesh: Mesh, spec: Any, read: Callable[[Mesh, Any], Any] = Mesh.layout) -> Pins[str, Any]:
    pins, budget = {}, PatternBudget()
    for pattern, pin in mapping(spec, "{'*.up_proj.weight': '[tp, _]'}").items():
        with at(pattern):
            pins[budget.checked(pattern)] = read(mesh, pin)
    return Pins(pins)


def _by_operator(spec: Any, operator: str, example: str, what: str) -> Pins[str, str]:
    """Read a text for each operator, sorted by name. It is checked when the plan is inferred."""
    found = {}
    for name, given in mapping(spec, repr({operator: example})).items():
        with at(name):
            key = text(name, "an operator's name")
            found[key] = text(given, f"{what} such as {example!r}").strip()
    return Pins(sorted(found.items()))


def _boundary(mesh: Mesh, specs: Any) -> Boundary:
    if not isinstance(specs, list | tuple | str | Layout):
        return _pins(mesh, specs)
    layouts = []
    for index, spec in enumerate([specs] if isinstance(specs, str | Layout) else specs):
        if isinstance(spec, str) and "[" not in spec:
            raise LayoutError(
                f"This is a list with a layout for each tensor, and {short(spec)} is no layout. "
                "For one tensor, write two pairs of brackets, as in [[dp, _]]."
            )
        with at(index):
            layouts.append(None if spec is None else mesh.layout(spec))
    return tuple(layouts) or Pins()


def _ports(mesh: Mesh, spec: Any) -> Pins[str | int, Layout]:
    """Read a module's pins. Digits are a position, since JSON has only text for keys."""
    ports: dict[str | int, Layout] = {}
    for key, layout in mapping(spec, "{hidden_states: '[dp, _, _]'} or {0: '[dp, _, _]'}").items():
        with at(key):
            is_name = isinstance(key, str) and not (key.isascii() and key.isdigit())
            port = str(key) if is_name else count(key, least=0)
            if port in ports:
                raise PlanError(f"Position {port} is pinned twice; remove one of the two.")
            ports[port] = mesh.layout(layout)
    return Pins(ports)


# The reader of each section, in the order of the file. A new section also needs an attribute and an
# argument of `Plan`, an entry in the schema and, if its order counts, one in ordered.py.
_READERS: dict[str, Callable[[Mesh, Any], Any]] = {
    **dict.fromkeys(("inputs", "outputs"), _boundary),
    **dict.fromkeys(("params", "params_used", "grads", "optimizer"), _pins),
    **dict.fromkeys(("module_inputs", "module_outputs"), functools.partial(_pins, read=_ports)),
    "values": _pins,
    "pipeline": read_pipeline,
    "microbatches": lambda mesh, spec: read_count(spec),
    "recompute": lambda mesh, spec: read_recompute(spec),
    "precision": lambda mesh, spec: read_precision(spec),
    "loss_chunks": lambda mesh, spec: read_count(spec),
    "module_overrides": lambda mesh, spec: read_rules("module_overrides", spec),
    "injections": lambda mesh, spec: read_rules("injections", spec),
    "rules": lambda mesh, spec: _by_operator(spec, "my::product", "i k, k j -> i j", "a rule"),
    "implementations": lambda mesh, spec: _by_operator(
        spec, "scaled_dot_product_attention", "ring", "a name"
    ),
}
SECTIONS = tuple(_READERS)
_FIELDS = ("mesh", *SECTIONS, "model")


class Plan(Drawn):
    """A mesh and the layouts pinned on it; `infer` finds the rest. It is immutable: see `replace`.

    Keys are name patterns (`*`, `{a,b}`), and the last one that matches a name wins. `inputs` and
    `outputs` may instead be lists in pytree order, with `None` for a tensor that is left open.
    `microbatches`, `recompute`, `precision` and `loss_chunks` shape the step, as in `preset`.
    `rules` gives operators, by name, a signature as `register_rule` does, but for this plan alone.
    `implementations` names, by operator, how its ranks work together, such as "ring".
    `model` notes what the plan was made for, and is no part of equality.
    """

    __slots__ = (*_FIELDS, "_hash")

    mesh: Mesh
    inputs: Boundary
    outputs: Boundary
    params: Pins[str, Layout]
    params_used: Pins[str, Layout]
    grads: Pins[str, Layout]
    optimizer: Pins[str, Layout]
    module_inputs: Pins[str, Pins[str | int, Layout]]
    module_outputs: Pins[str, Pins[str | int, Layout]]
    values: Pins[str, Layout]
    pipeline: Pipeline | None
    microbatches: int  # Of a replica's batch. With a pipeline, it is `pipeline.microbatches`.
    recompute: tuple[str, ...]
    precision: Precision | None
    loss_chunks: int
    module_overrides: tuple[SourceRule, ...]
    injections: tuple[SourceRule, ...]
    rules: Pins[str, str]
    implementations: Pins[str, str]
    model: ModelRecord | None
    _hash: int

    def __init__(
        self,
        mesh: Mesh,
        inputs: Sequence[Spec | None] | Mapping[str, Spec] | None = None,
        outputs: Sequence[Spec | None] | Mapping[str, Spec] | None = None,
        params: Mapping[str, Spec] | None = None,
        *,
        params_used: Mapping[str, Spec] | None = None,
        grads: Mapping[str, Spec] | None = None,
        optimizer: Mapping[str, Spec] | None = None,
        module_inputs: Mapping[str, Mapping[Any, Spec]] | None = None,
        module_outputs: Mapping[str, Mapping[Any, Spec]] | None = None,
        values: Mapping[str, Spec] | None = None,
        pipeline: Pipeline | Mapping[str, Any] | None = None,
        microbatches: int | None = None,
        recompute: bool | str | Sequence[str] | None = None,
        precision: Precision | Mapping[str, Any] | str | None = None,
        loss_chunks: int | None = None,
        module_overrides: Sequence[SourceRule | Mapping[str, Any]] = (),
        injections: Sequence[SourceRule | Mapping[str, Any]] = (),
        rules: Mapping[str, str] | None = None,
        implementations: Mapping[str, str] | None = None,
        model: ModelRecord | Mapping[str, Any] | str | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise PlanError(
                f"A plan starts with a mesh such as Mesh(dp=2, tp=4), not {short(mesh)}."
            )
        given = locals()
        object.__setattr__(self, "mesh", mesh)
        with saying_where():
            for name, read in _READERS.items():
                with at(name):
                    object.__setattr__(self, name, read(mesh, given[name]))
            with at("model"):
                object.__setattr__(self, "model", read_model(model))
            self._check_pipeline_axis()
            self._agree_on_microbatches(microbatches is not None)
        object.__setattr__(self, "_hash", hash(self._key()))

    @property
    def source_rules(self) -> tuple[SourceRule, ...]:
        """`module_overrides` and then `injections`, as one list."""
        return self.module_overrides + self.injections

    def replace(self, **sections: Any) -> Plan:
        """Return a copy of the plan with these sections, or this mesh, in place of its own."""
        with saying_where():
            record(sections, _FIELDS)
        fields = self._fields()
        if "pipeline" in sections and (self.pipeline or sections["pipeline"]):
            fields["microbatches"] = None
        elif "microbatches" in sections and self.pipeline:
            fields["pipeline"] = dataclasses.replace(self.pipeline, microbatches=1)
        return Plan(**fields | sections)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON if `path` ends in .json, or else as YAML."""
        from hp_explore.plan.files import plan_to_text
        from hp_explore.plan.writing import write_file

        write_file(path, plan_to_text(self, os.fspath(path)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a plan file. Nothing that it names is imported or run."""
        from hp_explore.plan.files import plan_from_text, read_file

        return plan_from_text(read_file(path), os.fspath(path))

    def _check_pipeline_axis(self) -> None:
        if self.pipeline is None:
            return
        for keys, layout in pinned_layouts(self):
            if any(axis.name == self.pipeline.axis for axis in layout.axes):
                with at(*keys):
                    raise PlanError(
                        f"{layout} uses {self.pipeline.axis}, which holds the pipeline's stages. "
                        "Shard over another axis."
                    )

    def _agree_on_microbatches(self, is_given: bool) -> None:
        if (pipeline := self.pipeline) is None:
            return
        if not is_given:
            object.__setattr__(self, "microbatches", pipeline.microbatches)
        elif pipeline.microbatches not in (1, self.microbatches):
            raise PlanError(
                f"microbatches is {self.microbatches}, and the pipeline's is "
                f"{pipeline.microbatches}. Give it once."
            )
        spec = dataclasses.replace(pipeline, microbatches=self.microbatches)
        object.__setattr__(self, "pipeline", read_pipeline(self.mesh, spec))

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}

    def _key(self) -> tuple[Any, ...]:
        return (self.mesh, *(getattr(self, name) for name in SECTIONS))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Plan) and self._key() == other._key())

    def __hash__(self) -> int:
        return self._hash

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A plan never changes; use plan.replace({name}=...).")

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Plan, **self._fields()), ()

    def __repr__(self) -> str:
        sections = given_sections(self)
        if self.precision:
            sections["precision"] = repr(precision_data(self.precision))
        given = (f", {name}={section}" for name, section in sections.items())
        return f"Plan({self.mesh}{''.join(given)})"


def given_sections(plan: Plan) -> dict[str, Any]:
    """Give the sections that say something. A pipeline has the microbatches in it."""
    sections = {name: getattr(plan, name) for name in SECTIONS}
    sections |= {"microbatches": 1} if plan.pipeline else {}
    return {name: section for name, section in sections.items() if section and section != 1}


def pinned_layouts(plan: Plan) -> Iterator[tuple[KeyPath, Layout]]:
    """Yield every layout in the plan, in order, with the section and keys that lead to it."""

    def under(keys: KeyPath, pins: Any) -> Iterator[tuple[KeyPath, Layout]]:
        if isinstance(pins, Layout):
            yield keys, pins
        elif isinstance(pins, Pins | tuple):
            for key, pin in pins.items() if isinstance(pins, Pins) else enumerate(pins):
                yield from under((*keys, key), pin)

    for section in SECTIONS:
        yield from under((section,), getattr(plan, section))


def sharding_axes(plan: Plan) -> tuple[Axis, ...]:
    """The axes that can shard a tensor: those larger than 1, except the pipeline's."""
    mesh, stages = plan.mesh, plan.pipeline and plan.pipeline.axis
    return tuple(mesh.axis(n) for n, size in mesh.shape.items() if size > 1 and n != stages)
