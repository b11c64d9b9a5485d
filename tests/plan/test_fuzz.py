"""Whatever is typed, the parsers give a value that survives saving, or one of our own errors."""

import contextlib
import os
import random
from pathlib import Path

import pytest

import hp_explore as hp
from hp_explore.plan.files import plan_from_text, plan_to_text
from hp_explore.plan.patterns import resolve

ROUNDS = int(os.environ.get("HP_EXPLORE_FUZZ_ROUNDS", "400"))
PIECES = [*"[](){},*+/%_:#&!|>'\"\\-?~. \t\n\r\x00\x85²é٣0129", "dp", "tp", "sum(", "null", ": "]
PIECES += ["9" * 5000, "\n  ", "- ", "&a ", "*a", "!!set ", '"\\U99999999"', "%YAML 1.", "[]", "{}"]


def mutated(rng, text):
    for _ in range(rng.randint(1, 3)):
        start, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        inserted = rng.choice([rng.choice(PIECES), text[other : other + rng.randrange(30)]])
        text = text[:start] + inserted + text[start + rng.choice([0, 0, 1, 5]) :]
    return text


def any_data(rng, depth=0):
    keys = ["match", "axis", "starts", "factory", "inner_wrapper", "inputs", "name", "0", 0, None]
    kind = rng.randrange(4 if depth < 4 else 2)
    if kind == 2:
        return [any_data(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 3:
        return {rng.choice(keys): any_data(rng, depth + 1) for _ in range(rng.randrange(3))}
    return rng.choice([None, True, -1, 2, 2.5, "dp", "[dp]", "a.b", "", b"x", "9" * 5000])


def test_any_text_is_a_layout_or_a_layout_error():
    rng, mesh, read = random.Random(0), hp.Mesh(dp=2, tp=8), 0
    for _ in range(ROUNDS * 10):
        text = mutated(rng, rng.choice(["[dp, 3*tp/2] sum(tp%2)", "[(4+2+2)*tp, _]", "[]"]))
        try:
            layout = mesh.layout(text)
        except hp.LayoutError:
            continue
        read += 1
        assert mesh.layout(str(layout)) == layout
    assert read > ROUNDS / 10


def test_any_text_is_a_pattern_or_a_plan_error():
    rng, names, read = random.Random(0), ["a.0.q_proj.weight", "a.0.k_proj.bias"], 0
    for _ in range(ROUNDS * 5):
        with contextlib.suppress(hp.PlanError):
            read += bool(resolve([mutated(rng, "*.{q,k}_proj.{w*,bias}")], names, "params"))
    assert read > ROUNDS / 10


@pytest.mark.parametrize(
    "name",
    ["every_section.json", "typed_by_hand.yaml", "format_2.yaml", "format_2_typed_by_hand.yaml"],
)
def test_any_file_is_a_plan_or_a_plan_error(name):
    rng, clean, read = random.Random(0), (Path(__file__).parent / "saved" / name).read_text(), 0
    for _ in range(ROUNDS):
        try:
            plan = plan_from_text(mutated(rng, clean), name)
        except hp.PlanError as error:
            assert str(error).startswith(name) and len(str(error)) < 1000
            continue
        read += 1
        assert plan_from_text(plan_to_text(plan, name), name) == plan
    assert read > ROUNDS / 50


def test_any_data_is_a_section_or_one_of_our_errors():
    rng, empty = random.Random(0), hp.Plan(hp.Mesh(dp=2))
    sections = ["inputs", "params", "module_inputs", "pipeline", "injections", "model", "mesh"]
    for _ in range(ROUNDS * 5):
        try:
            plan = empty.replace(**{rng.choice(sections): any_data(rng)})
        except (hp.PlanError, hp.LayoutError):
            continue
        assert plan_from_text(plan_to_text(plan)) == plan
