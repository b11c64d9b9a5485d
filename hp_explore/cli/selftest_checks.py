"""What `hp-explore selftest` runs: a small model under each kind of plan, and every operator."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from hp_explore.capture import trace
from hp_explore.errors import TraceError
from hp_explore.graph.pytree import substitute
from hp_explore.layout import Layout, Mesh
from hp_explore.plan import Plan
from hp_explore.planning.presets import preset
from hp_explore.rules import register_rule
from hp_explore.rules.examples import example_of, operators
from hp_explore.sharded import Sharded, infer
from hp_explore.targets import Run, target_registry

_WIDTH, _HEADS, _WORDS = 32, 4, 64
_PLANS: dict[str, tuple[Mesh, dict[str, Any]]] = {
    "tensor": (Mesh(tp=2), {"tensor": "tp"}),
    "pipeline": (Mesh(pp=2), {"pipeline": "pp"}),
    "context": (Mesh(cp=2), {"context": "cp"}),
    "FSDP and sequence": (
        Mesh(dp=2, tp=2),
        {"data": "dp", "tensor": "tp", "sequence": True, "zero": 3},
    ),
}


class Check(NamedTuple):
    """One check of the self-test. `run` takes the options of `Sharded.run`."""

    name: str
    run: Callable[..., Run]
    expected: str = "matches"
    target: str = "local"

    @property
    def is_operator(self) -> bool:
        return self.name.startswith("operator ")


class TransformerBlock(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.first_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, _WIDTH // _HEADS)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class LanguageModel(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_WORDS, _WIDTH)
        self.layers = nn.Sequential(*(TransformerBlock(dropout) for _ in range(2)))
        self.head = nn.Linear(_WIDTH, _WORDS)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(input_ids)))


def all_checks() -> Iterator[Check]:
    """Yield the checks, the quickest and most telling first, in case time runs out."""
    for plan in _PLANS:
        yield Check(f"model, {plan}", functools.partial(_run_model, plan, dropout=0.1))
    for dtype in ("bfloat16", "float16"):
        run = functools.partial(_run_model, "tensor", dtype=getattr(torch, dtype))
        yield Check(f"model, tensor, {dtype}", run)
    yield Check("a wrong rule is caught", _run_wrong_rule, expected="wrong")
    for plan in _PLANS:
        run = functools.partial(_run_model, plan, dropout=0.1)
        yield Check(f"distributed, {plan}", run, target="distributed")
    for each in operators():
        yield Check(f"operator {each.name}", functools.partial(_run_operator, each.name))
    for name in target_registry.names():
        if name not in ("local", "distributed"):  # Of an MLP alone, since compiling takes long.
            yield Check(f"{name}, tensor", _run_mlp, target=name)


def _run_model(
    plan: str,
    dropout: float = 0.0,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Run:
    torch.default_generator.manual_seed(0)
    program = trace(LanguageModel(dropout).to(dtype), (torch.randint(_WORDS, (4, 8)),))
    mesh, roles = _PLANS[plan]
    return infer(program, preset(program, mesh, **roles)).run(backward=True, **options)


def _run_mlp(**options: Any) -> Run:
    torch.default_generator.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(_WIDTH, _WORDS), nn.ReLU(), nn.Linear(_WORDS, _WIDTH))
    program = trace(mlp, (torch.randn(8, _WIDTH),))
    return infer(program, preset(program, Mesh(tp=2), tensor="tp")).run(backward=True, **options)


def _run_wrong_rule(**options: Any) -> Run:
    register_rule(torch.cumsum, "i -> i")
    try:
        program = trace(torch.cumsum, (torch.ones(8), 0))
        return infer(program, Plan(Mesh(tp=2), ["[tp]"])).run(**options)
    finally:
        register_rule(torch.cumsum, None)


def _run_operator(name: str, **options: Any) -> Run:
    """Run an operator's example, with gradients where torch has them."""
    try:
        return _split(name, gradients=True).run(backward=True, **options)
    except TraceError:
        return _split(name, gradients=False).run(**options)


def _split(name: str, gradients: bool) -> Sharded:
    """Infer the operator's example, with the first and last dimension of each operand sharded."""

    def leaf(item: Any) -> Any:
        is_float = isinstance(item, torch.Tensor) and item.is_floating_point()
        return item.requires_grad_(gradients) if is_float else item

    fn, *arguments = example_of(name)
    program, mesh = trace(fn, *substitute(arguments, leaf)), Mesh(dp=2, tp=2)
    return infer(program, Plan(mesh, [_layout(mesh, v.type.ndim) for v in program.inputs.values()]))


def _layout(mesh: Mesh, ndim: int) -> Layout:
    dims = ["dp", *["_"] * (ndim - 2), "tp"][:ndim]
    return mesh.layout(f"[{', '.join(dims)}]")
