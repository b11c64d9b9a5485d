"""A few of the classes that benchmarks/sweep_causal_lms.py goes through, one of each build."""

import pytest

from tests.support.causal_lms import verdict_on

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
    verdict, detail = verdict_on(name)
    assert verdict == "works", detail


def test_experts_that_are_chosen_in_python_are_refused_at_their_line():
    verdict, detail = verdict_on("JetMoeForCausalLM")
    assert verdict == "refused"
    assert "modeling_jetmoe.py:" in detail and "depends on the weights" in detail
