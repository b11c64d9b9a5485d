"""A few of the classes that benchmarks/sweep_models.py goes through, one of each build."""

import pytest

from tests.support.causal_lms import tiny_causal_lm
from tests.support.zoo.verdict import verdict_on

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "name",
    [
        "BloomForCausalLM",
        "DeepseekV3ForCausalLM",
        "FalconForCausalLM",
        "Gemma2ForCausalLM",
        "GPTNeoXForCausalLM",
        "MambaForCausalLM",
    ],
)
def test_the_tensor_preset_gives_the_unsharded_logits_and_gradients(name):
    verdict = verdict_on(lambda: tiny_causal_lm(name))
    assert verdict.kind == "works" and verdict.sharded > 0.8, verdict


def test_a_branch_on_the_weights_is_refused_at_its_line():
    verdict, detail, *_ = verdict_on(lambda: tiny_causal_lm("BltForCausalLM"))
    assert verdict == "refused"
    assert "modeling_blt.py:" in detail and "depends on the weights" in detail
