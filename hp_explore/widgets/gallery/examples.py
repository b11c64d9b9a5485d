"""The gallery's calls: a few featured ones, and the example of every operator with a rule."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.widgets.gallery.typed_call import TypedCall, made_up, read_type
from hp_explore.widgets.plan_edits import on_mesh

MESH = Mesh(dp=2, tp=4)


@dataclass(frozen=True)
class Featured:
    """An entry of the gallery's menu. `tensors` gives each name a type and a layout on `MESH`."""

    title: str
    lesson: str
    text: str
    tensors: Mapping[str, tuple[str, str]]
    outputs: list[str] = field(default_factory=list)
    spread: int = 3
    distinct: bool = False  # A GPU's sort orders ties otherwise than the CPU's.

    def call(self) -> TypedCall:
        tensors = {
            name: made_up(name, *read_type(name, kind, torch.float32), self.spread)
            for name, (kind, _) in self.tensors.items()
        }
        if self.distinct:
            tensors = {name: _without_ties(tensor) for name, tensor in tensors.items()}
        return TypedCall(self.text, tensors)

    def plan(self, mesh: Mesh) -> Plan:
        """The example's plan on `mesh`, whose first and last axes stand in for dp and tp."""
        inputs = {name: layout for name, (_, layout) in self.tensors.items()}
        tensor = "tp" if "tp" in mesh.shape else list(mesh.shape)[-1]
        others = [name for name in ("dp", *mesh.shape) if name in mesh.shape and name != tensor]
        renamed = {"dp": others[0] if others else "", "tp": tensor}
        return on_mesh(Plan(MESH, inputs, self.outputs), mesh, renamed)


def _without_ties(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with each element replaced by its position in sorted order."""
    return tensor.flatten().argsort(stable=True).argsort().to(tensor.dtype).view(tensor.shape)


FEATURED = (
    Featured(
        "matmul",
        "A sharded inner dimension leaves a partial sum",
        "torch.matmul(a, b)",
        {"a": ("f32[8, 16]", "[dp, tp]"), "b": ("f32[16, 8]", "[tp, _]")},
    ),
    Featured(
        "argsort",
        "Any dimension may be sharded but the sorted one",
        "torch.argsort(x, dim=-1)",
        {"x": ("f32[8, 8]", "[dp, _]")},
        spread=99,
        distinct=True,
    ),
    Featured(
        "add",
        "A broadcast operand is sharded to match",
        "x + bias",
        {"x": ("f32[8, 16]", "[dp, tp]"), "bias": ("f32[16]", "[tp]")},
    ),
    Featured(
        "linear",
        "Row-parallel: the bias is added once",
        "F.linear(x, weight, bias)",
        {
            "x": ("f32[8, 16]", "[dp, tp]"),
            "weight": ("f32[8, 16]", "[_, tp]"),
            "bias": ("f32[8]", "[_]"),
        },
        ["[dp, _]"],
    ),
    Featured(
        "MLP",
        "Column-parallel, then row-parallel: one all-reduce",
        "torch.relu(x @ up) @ down",
        {
            "x": ("f32[8, 8]", "[dp, _]"),
            "up": ("f32[8, 16]", "[_, tp]"),
            "down": ("f32[16, 8]", "[tp, _]"),
        },
        ["[dp, _]"],
    ),
    Featured(
        "mean",
        "Uneven and empty shards",
        "x.mean(dim=1)",
        {"x": ("f32[7, 5]", "[dp, tp]")},
    ),
    Featured(
        "softmax",
        "Its own dimension must be unsharded",
        "torch.softmax(x, dim=-1)",
        {"x": ("f32[8, 8]", "[dp, tp]")},
    ),
    Featured(
        "view",
        "Sharded features become sharded heads",
        "x.view(4, 8, 2)",
        {"x": ("f32[4, 16]", "[dp, tp]")},
        spread=99,
    ),
    Featured(
        "chunk",
        "Fused Q, K and V: three blocks, each sharded",
        "qkv.chunk(3, dim=-1)",
        {"qkv": ("f32[4, 24]", "[dp, 3*tp]")},
        spread=99,
    ),
    Featured(
        "embedding",
        "A sharded vocabulary: look up, mask, sum",
        "F.embedding(ids, table)",
        {"ids": ("i64[8]", "[dp]"), "table": ("f32[16, 4]", "[tp, _]")},
        spread=15,
    ),
    Featured(
        "attention",
        "Batch and heads are independent",
        "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        dict.fromkeys("qkv", ("f32[2, 4, 8, 4]", "[dp, tp, _, _]")),
        spread=1,
    ),
    Featured(
        "cross_entropy",
        "A loss over a sharded vocabulary, without gathering",
        "F.cross_entropy(logits, labels)",
        {"logits": ("f32[8, 16]", "[dp, tp]"), "labels": ("i64[8]", "[dp]")},
        ["[]"],
    ),
)


def call_of(operator: str) -> TypedCall:
    """The example call of an operator in `rules.examples`, as text."""
    from hp_explore.rules.examples import example_of, operators

    title = next(found.title for found in operators() if found.name == operator)
    _, args, kwargs = example_of(operator)
    tensors: dict[str, torch.Tensor] = {}
    names = itertools.chain("xyzuvw", (f"t{number}" for number in itertools.count(7)))

    def spelt(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            tensors[name := next(names)] = value
            return name
        if isinstance(value, list):
            return f"[{', '.join(map(spelt, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(spelt, value))}{',' * (len(value) == 1)})"
        return f"math.{value}" if repr(value) in ("inf", "nan") else repr(value)

    written = [*map(spelt, args), *(f"{key}={spelt(value)}" for key, value in kwargs.items())]
    return TypedCall(_call_text(operator, title, written), tensors)


def _call_text(operator: str, title: str, written: list[str]) -> str:
    first, rest, last = "".join(written[:1]), ", ".join(written[1:]), "".join(written[-1:])
    special = {
        "getitem": f"{first}[{rest}]",
        "setitem": f"({first}.__setitem__({rest}), {first})[1]",
        "rdiv": f"{rest} / {first}",
        # Capture makes these of idioms: the count is of choices that are known to be in range.
        "index_each_row": f"{first}[torch.arange(len({first}))[:, None], {last}]",
        "count_each": f"torch.bincount(torch.eye({rest})[{first}].argmax(-1), minlength={rest})",
    }
    if operator in special:
        return special[operator]
    if not title.startswith("Tensor."):
        return f"{title}({', '.join(written)})"
    method = title.removeprefix("Tensor.")
    return f"{first}.{method}" + (f"({rest})" if callable(getattr(torch.Tensor, method)) else "")


def made_for(plan: Plan | None) -> TypedCall | None:
    """The call that a plan was exported from, if it is one of the gallery's own.

    A plan file's text is only compared with ours, never run.
    """
    from hp_explore.rules.examples import operators

    if plan is None or plan.model is None or not (text := plan.model.name):
        return None
    named = (found.name for found in operators() if found.title.rpartition(".")[2] in text)
    known = itertools.chain((entry.call() for entry in FEATURED), map(call_of, named))
    call = next((call for call in known if call.text == text), None)
    return call and call.edited(call.text, plan.model.inputs)
