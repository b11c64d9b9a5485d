"""Random programs, meshes and plans. A failing seed shrinks with `python -m tests.support.fuzz`."""

import collections

import pytest

from hp_explore.inference.passes import backward
from tests.support import fuzz

pytestmark = pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")


def endings(seeds, target, most_devices):
    counts = collections.Counter()
    for seed in seeds:
        case = fuzz.random_case(seed, most_devices)
        try:
            counts[fuzz.check(case, target)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed} on {target}:\n{case}") from error
    return counts


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_outputs_and_gradients_match_unsharded_torch(first):
    assert endings(range(first, first + 100), "local", 12)["right"] >= 85


def test_exported_code_matches_unsharded_torch_on_real_processes():
    assert endings(range(25), "distributed", 4)["right"] >= 20


def test_the_fuzzer_notices_gradients_that_are_left_unreduced(monkeypatch):
    monkeypatch.delenv("HP_EXPLORE_VERIFY")  # The verifier would notice first.
    monkeypatch.setattr(backward, "gradient_partials", lambda layout, split, partials: ())
    with pytest.raises(AssertionError) as caught:
        endings(range(20), "local", 12)
    assert "The gradient of" in str(caught.value.__cause__)
