import fnmatch
import random

import pytest

from hp_explore import PlanError
from hp_explore.plan.compress import compress
from hp_explore.plan.patterns import escape, matching, resolve

WEIGHTS = [
    f"model.layers.{layer}.{name}_proj.weight"
    for layer in range(32)
    for name in ("attn.q", "attn.k", "attn.v", "attn.o", "mlp.up", "mlp.down")
] + ["lm_head.weight"]


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("*", ["a", "a.b", "a.b.c", "ab", "a*", "a?", "[a]"]),
        ("a*c", ["a.b.c"]),
        ("a.b", ["a.b"]),
        ("a{,b}", ["a", "ab"]),
        ("a{.b{,.c}, b}", ["a.b", "a.b.c", "ab"]),
        (r"a\*", ["a*"]),
        ("a?", ["a?"]),
        ("[a]", ["[a]"]),
        ("a*a", []),
    ],
)
def test_only_stars_braces_and_backslashes_are_special(pattern, matched):
    assert matching(pattern, ["a", "a.b", "a.b.c", "ab", "a*", "a?", "[a]"]) == matched


def test_stars_match_what_fnmatch_matches():
    rng = random.Random(0)
    names = list({"".join(rng.choices("ab.", k=rng.randrange(7))) for _ in range(300)})
    for _ in range(300):
        pattern = "".join(rng.choices("ab.*", k=rng.randrange(6)))
        assert matching(pattern, names) == [n for n in names if fnmatch.fnmatchcase(n, pattern)]


def test_many_stars_do_not_backtrack():
    assert matching("*a" * 200 + "*b*", ["a" * 5000]) == []


def test_the_last_match_wins():
    assert resolve(["*", "b*", "*c"], ["a", "b", "bc"], "params") == {
        "a": "*",
        "b": "b*",
        "bc": "*c",
    }


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("*.up_prj.weight", "*.up_proj.weight"),
        ("*.up_proj", "*.up_proj.weight"),
        ("layers.*.mlp.up_proj.weight", "model.layers.*.mlp.up_proj.weight"),
        ("lm_haed.weight", "lm_head.weight"),
    ],
)
def test_a_pattern_that_matches_nothing_names_the_nearest(typed, meant):
    with pytest.raises(PlanError, match="matches nothing") as error:
        resolve([typed], WEIGHTS, "params")
    assert f"Did you mean {meant!r}" in str(error.value)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("{a,b", "never closed"),
        ("a}", "closes nothing"),
        ("a\\", "escapes nothing"),
        ("{a,b}" * 40, "more than 4,096 names"),
        ("{" * 2000, "nested deeper"),
        ("a" * 10_001, "longer than the limit"),
    ],
    ids=range(6),
)
def test_a_malformed_or_huge_pattern_is_refused(pattern, cause):
    with pytest.raises(PlanError, match=cause):
        matching(pattern, ["a"])


def test_repeated_layers_compress_to_one_line_and_an_edit_to_one_more():
    pins = {name: "row" if ".o_" in name else "column" for name in WEIGHTS if ".attn." in name}
    pins["model.layers.3.attn.q_proj.weight"] = "whole"
    assert list(compress(pins, WEIGHTS).items()) == [
        ("model.layers.*.attn.{q,k,v}_proj.weight", "column"),
        ("model.layers.*.attn.o_proj.weight", "row"),
        ("model.layers.3.attn.q_proj.weight", "whole"),
    ]


def test_compressed_patterns_resolve_to_exactly_the_pins():
    rng = random.Random(1)
    parts = ["0", "1", "12", "q_proj", "k_proj", "_", "a,b", "*", "{", "x y", "\\", "", "1:add#1"]
    for _ in range(400):
        pool = rng.sample(parts, 4)
        names = sorted({".".join(rng.choices(pool, k=rng.randint(1, 3))) for _ in range(40)})
        pins = {name: rng.random() < 0.8 for name in names if rng.random() < 0.9}
        patterns = compress(pins, names)
        assert {n: patterns[p] for n, p in resolve(patterns, names, "params").items()} == pins
        assert all(matching(escape(name), names) == [name] for name in names[:5])
