"""The searchable list of operators, and the manual's table of them."""

import runpy
from pathlib import Path

import pytest
import torch

import hp_explore as hp
from hp_explore.rules.example_calls import ARGUMENTS
from hp_explore.rules.examples import example_of, search_operators
from hp_explore.rules.registry import built_in

DOCS = Path(__file__).parents[2] / "docs"
CONSTRAINTS = DOCS.parent / "constraints.txt"


@pytest.mark.skipif(
    f"torch=={torch.__version__.partition('+')[0]}" not in CONSTRAINTS.read_text(),
    reason="the table is written with the pinned torch, and others lack some of its operators",
)
def test_the_operator_table_is_current():
    page = runpy.run_path(str(DOCS / "make_operators.py"))["page"]()
    assert (DOCS / "operators.md").read_text("utf-8") == page, "run docs/make_operators.py"


@pytest.mark.parametrize(
    ("typed", "first"),
    [
        ("sort", "torch.sort"),
        ("  Layer Norm ", "F.layer_norm"),
        ("torch.linalg.inv", "torch.linalg.inv"),
        ("cross_ent", "F.cross_entropy"),
    ],
)
def test_a_search_puts_the_operator_of_that_name_first(typed, first):
    assert search_operators(typed)[0].title == first


def test_a_search_also_reads_the_rules():
    assert "log_softmax" in [found.name for found in search_operators("vocabulary")]
    assert search_operators("no such thing") == []


def test_an_example_is_the_same_every_time_and_draws_nothing_from_the_users_generator():
    state = torch.get_rng_state()
    assert torch.equal(example_of("argsort").args[0], example_of("argsort").args[0])
    assert torch.equal(state, torch.get_rng_state())


def test_an_unknown_operator_gets_a_suggestion():
    with pytest.raises(hp.LayoutError, match="Did you mean 'argsort'"):
        example_of("argsrot")


def test_no_example_is_for_an_operator_without_a_rule():
    assert sorted(ARGUMENTS.keys() - built_in().keys()) == []
