"""The manual's API page and the package agree on what is public."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import hp_explore as hp

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text(encoding="utf-8")


def test_the_page_lists_exactly_the_public_names():
    assert set(re.findall(r"`hp\.(\w+)", PAGE)) == set(hp.__all__)


def names_in(listed):
    return [each.split("=")[0].strip("* ") for each in listed.split(", ") if each != "*"]


def test_each_function_has_the_arguments_that_the_page_gives():
    functions = PAGE.partition("## Functions")[2].partition("## Classes")[0]
    for name, listed in re.findall(r"`hp\.(\w+)\((.*?)\)` \|", functions):
        assert names_in(listed) == list(inspect.signature(getattr(hp, name)).parameters)


@pytest.mark.parametrize("name", ["cost", "run", "export"])
def test_each_method_of_sharded_has_the_arguments_that_the_page_gives(name):
    (listed,) = re.findall(rf"`{name}\((.*?)\)`", PAGE)
    assert ["self", *names_in(listed)] == list(
        inspect.signature(getattr(hp.Sharded, name)).parameters
    )


def test_each_listed_member_exists():
    plan = hp.Plan(hp.Mesh(tp=2), inputs=["[tp]"], outputs=["[_]"])
    sharded = hp.infer(hp.trace(torch.neg, (torch.ones(2),)), plan)
    owners = {
        "hp.Mesh": plan.mesh,
        "hp.Sharded": sharded,
        "hp.target_registry": hp.target_registry,
        "sharded.collectives": sharded.collectives[0],
        "sharded.cost": sharded.cost(),
        "sharded.run": sharded.run(),
    }
    for start, owner in owners.items():
        (row,) = (line for line in PAGE.splitlines() if line.startswith(f"| `{start}"))
        members = re.findall(r"`(\w+)", row.split("|")[2])
        assert members
        assert [member for member in members if not hasattr(owner, member)] == []
