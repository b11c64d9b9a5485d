"""A plan of each kind, as first saved. Never rewrite these files: users have their like."""

from pathlib import Path

import pytest
import torch

import hp_explore as hp
from tests.support.models import tiny_program

KINDS = Path(__file__).parent / "saved" / "kinds"

# The model, and the kinds of collective that this way of parallelising is known for.
EXPECTED = {
    "operator": (None, {"all_reduce"}),
    "data": ("llama", {"all_reduce"}),
    "zero1": ("llama", {"all_gather"}),
    "zero2": ("llama", {"reduce_scatter", "all_gather"}),
    "zero3": ("llama", {"reduce_scatter", "all_gather"}),
    "tensor": ("gpt2", {"all_reduce"}),
    "few_heads": ("llama", {"all_reduce"}),
    "sequence": ("llama", {"reduce_scatter", "all_gather"}),
    "context": ("llama", {"all_to_all"}),
    "expert": ("mixtral", {"all_to_all"}),
    "pipeline": ("llama", {"send"}),
    "imported": ("phi3", {"all_reduce", "all_gather"}),
}


@pytest.mark.filterwarnings("error:The plan was made for")
@pytest.mark.parametrize("kind", EXPECTED)
def test_a_saved_plan_still_applies_and_runs_right(kind):
    family, collectives = EXPECTED[kind]
    factors = (torch.randn(8, 16, requires_grad=True), torch.randn(16, 32))
    program = tiny_program(family) if family else hp.trace(torch.matmul, factors)
    sharded = hp.infer(program, hp.Plan.load(KINDS / f"{kind}.yaml"))
    assert collectives <= {each.kind for each in sharded.collectives}
    assert sharded.run(backward=True).ok
